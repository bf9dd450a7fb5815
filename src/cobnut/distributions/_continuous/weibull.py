"""The Weibull distribution."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import safe_log, times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, TransformedInTorch
from cobnut.distributions._base.family import on_demand
from cobnut.distributions._base.tail_forms import finite_exp, hazard_tail, log_hazard_of


class Weibull(TransformedInTorch, torch.distributions.Weibull):
    """The distribution with P(X > x) = exp(-(x / scale)^concentration), for x > 0."""

    _needs_float64 = True

    def __init__(self, scale: Parameter, concentration: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale, "concentration": concentration}, validate_args)

    @on_demand
    def concentration_reciprocal(self) -> Tensor:
        return self.concentration.reciprocal()

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - self.concentration_reciprocal).clamp(min=0) ** self.concentration_reciprocal

    def _log_prob(self, value: Tensor) -> Tensor:
        power, log_ratio = self.concentration, safe_log(value) - self.scale.log()
        return power.log() - self.scale.log() + times_log(power - 1, log_ratio) - times_log(power, log_ratio).exp()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return hazard_tail(self.concentration * (safe_log(value) - self.scale.log()), upper)

    def _feasible_value(self) -> Tensor:
        """A value so small that raising it to the concentration cannot overflow."""
        return torch.full((), 1e-30, dtype=self._dtype, device=self._device)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.scale * (log_hazard_of(log_cdf, log_survival) / self.concentration).exp()


class Frechet(Continuous):
    """The reciprocal of a Weibull variable, with P(X <= x) = exp(-(x / `scale`)^-`concentration`)."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    _needs_float64 = True
    scale: Tensor
    concentration: Tensor

    def __init__(self, scale: Parameter, concentration: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale, "concentration": concentration}, validate_args)

    @property
    def mean(self) -> Tensor:
        return torch.where(self.concentration > 1, self.scale * (1 - 1 / self.concentration).lgamma().exp(), math.inf)

    def _log_rate(self, value: Tensor) -> Tensor:
        return self.concentration * (self.scale.log() - value.log())

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.concentration.log() - value.log() + self._log_rate(value) - self._log_rate(value).exp()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return hazard_tail(self._log_rate(value), not upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.scale * finite_exp(-log_hazard_of(log_survival, log_cdf) / self.concentration)
