"""Arguments for the continuous relatives of the Bernoulli distribution."""

import torch
from torch import Tensor

from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.chance import ByChance
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.family import STORED


class ByOdds(ByChance, Continuous):
    """Takes `probs` or `logits`. torch's conversions between them clamp, so these replace them."""

    _cancels = True
    _closed = ()
    probs = logits = STORED

    def _declare_odds(
        self, probs: Parameter | None, logits: Parameter | None, validate_args: bool | None, **others: Parameter
    ) -> None:
        self._declare_chance(probs, logits, validate_args, **others)
        if probs is None:
            self.probs = self.logits.sigmoid()
        else:
            self.logits = self._log_odds()

    def _log_odds(self) -> Tensor:
        """In the precision of the calculation. Probabilities of 0 and 1 have no density, and count as just inside."""
        if "logits" in self._argument_names:
            return self.logits
        limits = torch.finfo(self.probs.dtype)
        return self.probs.clamp(min=limits.tiny).log() - (1 - self.probs).clamp(min=limits.eps / 2).log()
