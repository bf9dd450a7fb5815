"""The logistic distribution."""

import math

from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cobnut.distributions._base.continuous import LocationScale
from cobnut.distributions._base.tail_forms import magnitude


class Logistic(LocationScale):
    """The distribution whose CDF is sigmoid((x - loc) / scale)."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.real

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (math.pi**2 / 3)

    def entropy(self) -> Tensor:
        return self.scale.log() + 2

    def _log_prob(self, value: Tensor) -> Tensor:
        distance = magnitude(self._standardised(value))
        return 2 * logsigmoid(distance) - distance - self.scale.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        z = self._standardised(value)
        return logsigmoid(-z if upper else z)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * (log_cdf - log_survival)
