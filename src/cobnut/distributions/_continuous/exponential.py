"""The exponential distribution."""

import torch
from torch import Tensor
from torch import distributions as stock

from cobnut._special.logarithms import log1mexp
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous


class Exponential(Continuous, stock.Exponential):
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
