"""The Pareto distribution and its generalisation."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import log1mexp, log1p_ratio, times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous, TransformedInTorch
from cobnut.distributions._base.tail_forms import log1p_over, log_mean_decay, magnitude


class Pareto(TransformedInTorch, torch.distributions.Pareto):
    """The distribution with P(X > x) = (scale / x)^alpha, for x >= scale."""

    def __init__(self, scale: Parameter, alpha: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale, "alpha": alpha}, validate_args)

    def _hazard(self, value: Tensor) -> Tensor:
        return self.alpha * log1p_ratio(value - self.scale, self.scale)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.alpha.log() - value.log() - self._hazard(value)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return -self._hazard(value) if upper else log1mexp(-self._hazard(value))

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.scale * (-log_survival / self.alpha).exp()


class GeneralizedPareto(Continuous, torch.distributions.GeneralizedPareto):
    """The distribution with P(X > x) = (1 + concentration z)^(-1 / concentration), at z = (x - loc) / scale >= 0.

    torch's switches to the exponential near concentration zero, which loses the gradient there.
    """

    _needs_float64 = True

    def __init__(
        self, loc: Parameter, scale: Parameter, concentration: Parameter, validate_args: bool | None = None
    ) -> None:
        self._declare({"loc": loc, "scale": scale, "concentration": concentration}, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        bounded = self.concentration < 0
        end = self.loc - self.scale / torch.where(bounded, self.concentration, -1.0)
        return constraints.interval(self.loc, torch.where(bounded, end, math.inf))

    def _hazard(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        return times_log(z, log1p_over(self.concentration * z))

    def _log_prob(self, value: Tensor) -> Tensor:
        return times_log(1 + self.concentration, -self._hazard(value)) - self.scale.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return -self._hazard(value) if upper else log1mexp(-self._hazard(value))

    def log_survival_function(self, value: Parameter) -> Tensor:
        return self.log_survival(value)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        power = -log_survival * self.concentration
        growth = torch.where(power < 0, 0.0, power) + log_mean_decay(magnitude(power))  # log(expm1(power) / power)
        return torch.minimum(self.loc - self.scale * log_survival * growth.exp(), self.support.upper_bound)
