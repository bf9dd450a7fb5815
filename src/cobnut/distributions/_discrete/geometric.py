"""The geometric distribution."""

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._special.logarithms import times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import Counts, entropy_terms
from cobnut.distributions._base.family import REPLACEMENTS
from cobnut.distributions._base.probability import ByProbability
from cobnut.distributions._base.tail_forms import hazard_tail, log_hazard_of
from cobnut.distributions._discrete.count_draws import draw_negative_binomial


class _PositiveProbability(constraints.interval):
    _description = "values above 0, up to 1"

    def check(self, value: Tensor) -> Tensor:
        return (value > 0) & (value <= 1)


class Geometric(ByProbability, Counts, torch.distributions.Geometric):
    """The failures before the first success, where a trial succeeds with probability `probs`, or sigmoid(`logits`)."""

    arg_constraints = {"probs": _PositiveProbability(0.0, 1.0), "logits": constraints.real}  # noqa: RUF012
    _needs_float64 = False

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        self._declare_probability(probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        return self._probability().q() / self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def entropy(self) -> Tensor:
        return entropy_terms(self._probability().log_q()) / self.probs - self._probability().log_p()

    def _log_mass(self, count: Tensor) -> Tensor:
        return times_log(count, self._probability().log_q()) + self._probability().log_p()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        if upper:
            return times_log(value + 1, self._probability().log_q())
        return hazard_tail(value.log1p() + self._probability().log_hazard(), upper=False)

    def _log_hazard_of_zero(self) -> Tensor:
        probability = self._probability()
        return log_hazard_of(probability.log_q(), probability.log_p())

    def _draw(self, shape: torch.Size) -> Tensor:
        return draw_negative_binomial(self.probs.new_ones(()).expand(shape), self.mean)

    def _draw_nonzero(self, shape: torch.Size) -> Tensor:
        return 1 + self._draw(shape)


REPLACEMENTS[torch.distributions.Geometric] = (
    Geometric,
    ("probs",),
)  # torch's does not record which argument it was given.
