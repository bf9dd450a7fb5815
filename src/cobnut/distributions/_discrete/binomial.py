"""The successes in a number of trials."""

import torch
from torch import Tensor
from torch import distributions as stock

from cobnut._special.logarithms import safe_log
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.chance import ByChance
from cobnut.distributions._base.discrete import Trials, entropy_terms, share_after_first_event
from cobnut.distributions._discrete.count_draws import draw_binomial
from cobnut.distributions._discrete.count_masses import log_binomial


class SuccessCounts(Trials):
    """A univariate count of successes, whose outcomes can be listed."""

    has_enumerate_support = True

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self._outcomes(len(self.batch_shape))
        if not isinstance(self._unbroadcasted_trials, int | float) and (self.total_count != values[-1]).any():
            raise NotImplementedError("enumerate_support needs one total_count for the whole batch.")
        return values.expand(-1, *self.batch_shape) if expand else values

    def entropy(self) -> Tensor:
        ready = self._precise()
        return entropy_terms(ready._log_prob(ready._outcomes(len(self.batch_shape)))).sum(0).to(self._dtype)


class Binomial(ByChance, SuccessCounts, stock.Binomial):
    """The successes in `total_count` trials, each with probability `probs`, or sigmoid(`logits`)."""

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_chance(probs, logits, validate_args, total_count=total_count)
        self._keep_trials(total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * self._chance().q()

    def _log_mass(self, count: Tensor) -> Tensor:
        return log_binomial(count, self.total_count, self._chance())

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        failures = (self.total_count - value).clamp(min=1)  # With no trials there is no value short of them all.
        return log_beta_tail(value + 1, failures, self.logits, upper=not upper)

    def _log_hazard_of_zero(self) -> Tensor:
        return safe_log(self.total_count) + self._chance().log_hazard()

    def _draw(self, shape: torch.Size) -> Tensor:
        return draw_binomial(self.total_count.expand(shape), self._chance())

    def _draw_nonzero(self, shape: torch.Size) -> Tensor:
        total, chance = self.total_count.clamp(min=1), self._chance()
        later = (total * share_after_first_event(-total * chance.log_q(), shape)).floor()
        return 1 + draw_binomial(torch.minimum(later, total - 1), chance)
