"""The gamma distribution, its special cases the chi-squared and the exponential, and the inverse gamma."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut import random
from cobnut._special.logarithms import log1mexp, safe_log
from cobnut._special.tails import log_gamma_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, TransformedInTorch
from cobnut.distributions._base.family import STORED
from cobnut.distributions._base.gamma_kernel import gamma_kernel, log_peak
from cobnut.distributions._base.tail_forms import finite_exp
from cobnut.random._gamma import gamma_with_rate


class _ByShapeAndRate(Continuous):
    concentration = rate = STORED
    _needs_float64 = True

    def __init__(self, concentration: Parameter, rate: Parameter, validate_args: bool | None = None) -> None:
        given = self._declare({"concentration": concentration, "rate": rate}, validate_args)
        self._unbroadcasted_concentration = given["concentration"]


class Gamma(_ByShapeAndRate, torch.distributions.Gamma):
    """The density on x > 0 in proportion to x^(concentration - 1) exp(-rate x). Draws are never zero."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_with_logs(value, safe_log(value))

    def _log_prob_with_logs(self, value: Tensor, log_value: Tensor, log_complement: Tensor | None = None) -> Tensor:
        a = self._unbroadcasted_concentration
        return gamma_kernel(a, self.rate, value, log_value, a - self.rate * value) + log_peak(a)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return log_gamma_tail(self.concentration, self.rate * value, upper)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        return gamma_with_rate(self.concentration.expand(shape), self.rate.expand(shape))


class Chi2(Gamma, torch.distributions.Chi2):
    """Gamma(df / 2, 1 / 2)."""

    df = STORED

    def __init__(self, df: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"df": df}, validate_args)
        self.concentration = self._unbroadcasted_concentration = 0.5 * self.df
        self.rate = self.df.new_full((), 0.5).expand(self.batch_shape)


class InverseGamma(_ByShapeAndRate, TransformedInTorch, torch.distributions.InverseGamma):
    """The distribution of 1 / X for X from Gamma(concentration, rate)."""

    def _log_prob(self, value: Tensor) -> Tensor:
        a, log_value = self._unbroadcasted_concentration, value.log()
        return gamma_kernel(a, self.rate, 1 / value, -log_value, a - self.rate / value) + log_peak(a) - 2 * log_value

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return log_gamma_tail(self.concentration, self.rate / value, not upper)

    def _draw(self, shape: torch.Size) -> Tensor:
        return finite_exp(self.rate.log() - random.log_gamma(self.concentration.expand(shape)))


class Exponential(Continuous, torch.distributions.Exponential):
    """The density rate exp(-rate x), for x >= 0."""

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"rate": rate}, validate_args)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * value

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        hazard = self.rate * value
        if upper:
            return -hazard
        small = hazard < 1e-9  # The product may have underflowed.
        return torch.where(
            small, self.rate.log() + value.log() - 0.5 * hazard, log1mexp(-torch.where(small, 1.0, hazard))
        )

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return -log_survival / self.rate
