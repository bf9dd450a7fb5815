"""The exponentially modified normal distribution, a common model of reaction times."""

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import log_add_exp, log_diff_exp
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.tail_forms import tail_or_complement
from cobnut.distributions._continuous.normal import log_mills_ratio, standard_tail


class ExGaussian(Continuous):
    """The sum of Normal(`loc`, `scale`) and Exponential(`rate`)."""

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
        left = log_mills_ratio(torch.where(is_left, ratio - z, 0.0)) - 0.5 * z * z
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
