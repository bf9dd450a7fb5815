"""The Laplace distribution."""

import torch
from torch import Tensor

from cobnut.distributions._base.continuous import LocationScale
from cobnut.distributions._base.tail_forms import LOG_TWO, symmetric_quantile, symmetric_tail


class Laplace(LocationScale, torch.distributions.Laplace):
    """The density exp(-|x - loc| / scale) / (2 scale)."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return -(value - self.loc).abs() / self.scale - (self.scale.log() + LOG_TWO)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return symmetric_tail(self._standardised(value), lambda t: -t - LOG_TWO, upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * symmetric_quantile(log_cdf, log_survival, lambda tail: -tail - LOG_TWO)
