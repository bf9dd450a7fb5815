"""The Gumbel distribution of maxima."""

import torch
from torch import Tensor

from cobnut.distributions._base.continuous import LocationScale, TransformedInTorch
from cobnut.distributions._base.tail_forms import hazard_tail, log_hazard_of


class Gumbel(LocationScale, TransformedInTorch, torch.distributions.Gumbel):
    """The distribution whose CDF is exp(-exp(-(x - loc) / scale))."""

    def _log_prob(self, value: Tensor) -> Tensor:
        z = self._standardised(value)
        return -z - (-z).exp() - self.scale.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return hazard_tail(-self._standardised(value), not upper)

    def _feasible_value(self) -> Tensor:
        return self.loc.detach()

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc - self.scale * log_hazard_of(log_survival, log_cdf)
