"""The logistic and the log-logistic distributions."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, LocationScale
from cobnut.distributions._base.tail_forms import finite_exp, magnitude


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


class LogLogistic(Continuous):
    """The distribution whose CDF is 1 / (1 + (x / `scale`)^-`concentration`). Its median is `scale`."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    _needs_float64 = True
    scale: Tensor
    concentration: Tensor

    def __init__(self, scale: Parameter, concentration: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale, "concentration": concentration}, validate_args)

    @property
    def mean(self) -> Tensor:
        return torch.where(self.concentration > 1, self.scale / (1 / self.concentration).sinc(), math.inf)

    def _of_logarithm(self) -> Logistic:
        return Logistic(self.scale.log(), 1 / self.concentration, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._of_logarithm()._log_prob(value.log()) - value.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return self._of_logarithm()._log_tail(value.log(), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return finite_exp(self._of_logarithm()._quantile(log_cdf, log_survival))
