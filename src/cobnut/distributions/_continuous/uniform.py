"""The uniform distribution, on an interval that includes both ends."""

import math

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from cobnut._special.logarithms import log1p_ratio
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.requirements import JointConstraint


class Uniform(Continuous, torch.distributions.Uniform):
    """The constant density from `low` to `high`, with both ends."""

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"low": low, "high": high}, validate_args)

    def _require(self, name: str, value: Tensor, constraint: Constraint) -> None:
        if name in self._argument_names:
            constraint = JointConstraint(self.low >= self.high, "bounds with low below high")
        super()._require(name, value, constraint)

    def _log_prob(self, value: Tensor) -> Tensor:
        outside = (value < self.low) | (value > self.high)
        return torch.where(outside, -math.inf, torch.where(value.isnan(), math.nan, -(self.high - self.low).log()))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        below, above = value - self.low, self.high - value
        return -(log1p_ratio(below, above) if upper else log1p_ratio(above, below))

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        width = self.high - self.low
        return torch.where(
            log_cdf < log_survival, self.low + width * log_cdf.exp(), self.high - width * log_survival.exp()
        )

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.low + (self.high - self.low) * self._uniform(shape)
