"""The Kumaraswamy distribution."""

import math

import torch
from torch import Tensor

from cobnut._special.logarithms import log1mexp, safe_log, times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import TransformedInTorch
from cobnut.distributions._base.tail_forms import hazard_tail, log_hazard_of


class Kumaraswamy(TransformedInTorch, torch.distributions.Kumaraswamy):
    """The distribution on (0, 1) whose CDF is 1 - (1 - x^concentration1)^concentration0."""

    _needs_float64 = True

    def __init__(self, concentration1: Parameter, concentration0: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"concentration1": concentration1, "concentration0": concentration0}, validate_args)

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return torch.where((a < 1) | (b < 1), math.nan, ((a - 1) / (a * b - 1)) ** (1 / a))

    def _log_prob(self, value: Tensor) -> Tensor:
        a, b, log_value = self.concentration1, self.concentration0, safe_log(value)
        # This is log(1 - x^a). The second term is zero, and restores the gradient at x = 0 that log(x) loses.
        log_complement = log1mexp(times_log(a, log_value)) - torch.where((value == 0) & (a == 1), value, 0.0)
        return a.log() + b.log() + times_log(a - 1, log_value) + times_log(b - 1, log_complement)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        log_power = self.concentration1 * value.log()
        return hazard_tail(self.concentration0.log() + log_hazard_of(log_power, log1mexp(log_power)), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        log_power = hazard_tail(log_hazard_of(log_cdf, log_survival) - self.concentration0.log(), upper=False)
        return (log_power / self.concentration1).exp()
