"""The binomial distribution."""

import torch
from torch import Tensor

from cobnut._special.logarithms import safe_log
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import Trials, entropy_terms, share_after_first_event
from cobnut.distributions._base.probability import ByProbability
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
        promoted = self._for_density()
        return entropy_terms(promoted._log_prob(promoted._outcomes(len(self.batch_shape)))).sum(0).to(self._dtype)


class Binomial(ByProbability, SuccessCounts, torch.distributions.Binomial):
    """The successes in `total_count` trials, each with probability `probs`, or sigmoid(`logits`)."""

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_probability(probs, logits, validate_args, total_count=total_count)
        self._keep_trials(total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * self._probability().q()

    def _log_mass(self, count: Tensor) -> Tensor:
        return log_binomial(count, self.total_count, self._probability())

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        # The clamp matters only if total_count is 0, and that result is discarded.
        failures = (self.total_count - value).clamp(min=1)
        return log_beta_tail(value + 1, failures, self.logits, upper=not upper)

    def _log_hazard_of_zero(self) -> Tensor:
        return safe_log(self.total_count) + self._probability().log_hazard()

    def _draw(self, shape: torch.Size) -> Tensor:
        return draw_binomial(self.total_count.expand(shape), self._probability())

    def _draw_nonzero(self, shape: torch.Size) -> Tensor:
        total, probability = self.total_count.clamp(min=1), self._probability()
        later = (total * share_after_first_event(-total * probability.log_q(), shape)).floor()
        return 1 + draw_binomial(torch.minimum(later, total - 1), probability)
