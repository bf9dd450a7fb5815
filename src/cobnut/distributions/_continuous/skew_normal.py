"""Azzalini's skew normal distribution."""

import math

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import log_diff_exp
from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.tail_forms import LOG_TWO, magnitude, tail_or_rest
from cobnut.distributions._continuous.normal import ROOT_HALF, log_normal_beyond, normal_tail

_NODES, _WEIGHTS = (tuple(each.tolist()) for each in leggauss(24))
_DECAY = 36  # The integrand is followed until it has fallen by exp(-36).


def _log_thin_tail(t: Tensor, slant: Tensor) -> Tensor:
    """log P(Z < -t) for t, alpha = slant >= 0, where the usual Phi(-t) - 2 T(t, alpha) of Owen cancels.

    With y = -z sqrt(1 + alpha^2) the density is exp(-y^2 / 2) times a slow factor, so Gauss-Legendre rules suit it.
    """
    stretch = (1 + slant * slant).sqrt()
    start = t * stretch
    length = (2 * _DECAY / (start + (start * start + 2 * _DECAY).sqrt())).detach()
    # Filled in one by one, since a list would be copied to the device, which waits.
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
        return normal_tail(self.alpha * z, upper=False) - 0.5 * z * z - (self.scale.log() + (LOG_ROOT_TWO_PI - LOG_TWO))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        mirrored = self.alpha < 0
        z = torch.where(mirrored, self.loc - value, value - self.loc) / self.scale
        t, slant = magnitude(z), magnitude(self.alpha)
        reach = torch.finfo(z.dtype).max ** 0.5 / (1 + slant.detach())  # Squares overflow beyond about this.
        thin = torch.where(t > reach, -math.inf, _log_thin_tail(torch.where(t > reach, 0.0, t), slant))
        both = log_normal_beyond(t) + LOG_TWO
        # |Z| is half normal whatever alpha is, which gives the tails at t from the one at -t.
        central = (z >= 0) & (t < 0.7)
        below = (torch.where(central, (t * ROOT_HALF).erf(), 1.0) + thin.exp()).log()
        above = log_diff_exp(both, thin)
        nearer = torch.where(z < 0, thin, torch.where(central, below, above))
        return tail_or_rest(nearer, ((z < 0) | central) == (mirrored == upper))

    def _draw(self, shape: torch.Size) -> Tensor:
        z = (self.alpha * self._normal(shape).abs() + self._normal(shape)) / (1 + self.alpha**2).sqrt()
        return self.loc + self.scale * z
