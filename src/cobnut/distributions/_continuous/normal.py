"""The normal distribution and its relatives: the half-normal, the log-normal, the skew normal and the ex-Gaussian."""

import math

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import log_add_exp, log_diff_exp, safe_log
from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, LocationScale, TransformedInTorch
from cobnut.distributions._base.family import STORED, on_demand
from cobnut.distributions._base.normal_tails import (
    ROOT_HALF,
    log_mills_ratio,
    log_upper_tail,
    standard_tail,
    upper_quantile,
)
from cobnut.distributions._base.tail_forms import (
    LOG_TWO,
    magnitude,
    symmetric_quantile,
    tail_or_complement,
)


class Normal(LocationScale, torch.distributions.Normal):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardised(value) ** 2 - (self.scale.log() + LOG_ROOT_TWO_PI)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return standard_tail(self._standardised(value), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * symmetric_quantile(log_cdf, log_survival, upper_quantile)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.loc + self.scale * self._normal(shape)

    def _rounded(self, draws: Tensor) -> Tensor:
        return draws.to(self._dtype)


class HalfNormal(TransformedInTorch, torch.distributions.HalfNormal):
    """The distribution of |X| for X from Normal(0, scale)."""

    scale = STORED

    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale}, validate_args)

    @on_demand
    def base_dist(self) -> Normal:
        return Normal(0.0, self.scale, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        terms = -0.5 * (value / self.scale) ** 2 - (self.scale.log() + (LOG_ROOT_TWO_PI - LOG_TWO))
        return torch.where(value < 0, -math.inf, terms)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        z = value / self.scale
        near = z < 0.7
        smaller = torch.where(near, safe_log((z * ROOT_HALF).erf()), log_upper_tail(z) + LOG_TWO)
        return tail_or_complement(smaller, near != upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        near = log_cdf < log_survival
        inner = torch.where(near, log_cdf, -1.0).exp().erfinv() / ROOT_HALF
        return self.scale * torch.where(near, inner, upper_quantile(log_survival - LOG_TWO))

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.scale * self._normal(shape).abs()


class LogNormal(LocationScale, TransformedInTorch, torch.distributions.LogNormal):
    """The distribution of exp(X) for X from Normal(loc, scale)."""

    loc = scale = STORED
    _needs_float64 = True

    @on_demand
    def base_dist(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist._log_prob(value.log()) - value.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return standard_tail(self._standardised(value.log()), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.base_dist._quantile(log_cdf, log_survival).exp()

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.base_dist._draw(shape).exp()


_NODES, _WEIGHTS = (tuple(each.tolist()) for each in leggauss(24))
_DECAY = 36  # The integrand is followed until it has fallen by exp(-36).


def _log_light_tail(t: Tensor, slant: Tensor) -> Tensor:
    """log P(Z < -t) for t, alpha = slant >= 0, where the usual Phi(-t) - 2 T(t, alpha), with Owen's T, cancels.

    With y = -z sqrt(1 + alpha^2) the density is exp(-y^2 / 2) times a smooth factor, which suits Gauss-Legendre.
    """
    stretch = (1 + slant * slant).sqrt()
    start = t * stretch
    length = (2 * _DECAY / (start + (start * start + 2 * _DECAY).sqrt())).detach()
    # The nodes are filled in one by one, since copying a list to a GPU would wait for it.
    nodes, weights = (torch.stack([start.new_full((), each) for each in row]) for row in (_NODES, _WEIGHTS))
    first, step = start.unsqueeze(-1), length.unsqueeze(-1) * (0.5 * nodes + 0.5)
    slow = torch.special.erfcx((slant / stretch * ROOT_HALF).unsqueeze(-1) * (first + step))
    integral = (weights * (-step * (first + 0.5 * step)).exp() * slow).sum(-1)
    return integral.log() + (0.5 * length / stretch).log() - 0.5 * start * start - LOG_ROOT_TWO_PI


class SkewNormal(Continuous):
    """The density 2 phi(z) Phi(alpha z) / scale, at z = (x - loc) / scale. A positive `alpha` skews it to the right."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "alpha": constraints.real}  # noqa: RUF012
    support = constraints.real
    loc: Tensor
    scale: Tensor
    alpha: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, alpha: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"loc": loc, "scale": scale, "alpha": alpha}, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self.alpha.atan().sin() * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (1 - self.alpha.atan().sin() ** 2 * (2 / math.pi))

    def _log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        return (
            standard_tail(self.alpha * z, upper=False) - 0.5 * z * z - (self.scale.log() + (LOG_ROOT_TWO_PI - LOG_TWO))
        )

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        mirrored = self.alpha < 0
        z = torch.where(mirrored, self.loc - value, value - self.loc) / self.scale
        t, slant = magnitude(z), magnitude(self.alpha)
        reach = torch.finfo(z.dtype).max ** 0.5 / (1 + slant.detach())  # Squares overflow beyond about this.
        thin = torch.where(t > reach, -math.inf, _log_light_tail(torch.where(t > reach, 0.0, t), slant))
        both = log_upper_tail(t) + LOG_TWO
        # |Z| is half normal whatever alpha is, which gives the tails at t from the one at -t.
        central = (z >= 0) & (t < 0.7)
        below = (torch.where(central, (t * ROOT_HALF).erf(), 1.0) + thin.exp()).log()
        above = log_diff_exp(both, thin)
        nearer = torch.where(z < 0, thin, torch.where(central, below, above))
        return tail_or_complement(nearer, ((z < 0) | central) == (mirrored == upper))

    def _draw(self, shape: torch.Size) -> Tensor:
        z = (self.alpha * self._normal(shape).abs() + self._normal(shape)) / (1 + self.alpha**2).sqrt()
        return self.loc + self.scale * z


def _far_mills_ratio(t: Tensor) -> Tensor:
    """`log_mills_ratio`, by the asymptotic series where the gradient of `erfcx` cancels."""
    is_far = t > 20
    far, series = torch.where(is_far, t, 20.0), torch.zeros_like(t)
    ratio = 1 / (far * far)
    for odd in range(17, 0, -2):
        series = -odd * ratio * (1 + series)
    return torch.where(is_far, series.log1p() - far.log() - LOG_ROOT_TWO_PI, log_mills_ratio(t.clamp(max=20)))


class ExGaussian(Continuous):
    """The sum of Normal(`loc`, `scale`) and Exponential(`rate`), a common model of reaction times."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "rate": constraints.positive}  # noqa: RUF012
    support = constraints.real
    _needs_float64 = True
    loc: Tensor
    scale: Tensor
    rate: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, rate: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"loc": loc, "scale": scale, "rate": rate}, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + 1 / self.rate

    @property
    def variance(self) -> Tensor:
        return self.scale**2 + self.rate**-2

    def _log_excess(self, z: Tensor) -> Tensor:
        """The log of the density over the rate, which is also what the exponential adds to the normal's upper tail."""
        ratio = self.rate * self.scale
        is_left = z < ratio  # There the exponent of the usual formula cancels against its tail.
        left = _far_mills_ratio(torch.where(is_left, ratio - z, 0.0)) - 0.5 * z * z
        return torch.where(is_left, left, ratio * (0.5 * ratio - z) + standard_tail(z - ratio, upper=False))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() + self._log_excess((value - self.loc) / self.scale)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        excess = self._log_excess(z := (value - self.loc) / self.scale)
        above = log_add_exp(standard_tail(z, upper=True), excess)
        is_high = above < -0.7
        smaller = torch.where(is_high, above, log_diff_exp(standard_tail(z, upper=False), excess))
        return tail_or_complement(smaller, is_high == upper)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.loc + self.scale * self._normal(shape) - self._uniform(shape).log() / self.rate
