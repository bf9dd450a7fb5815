"""The Bernoulli distribution."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cobnut._compiler.tracing.readable import known_false
from cobnut._operators.checks import require
from cobnut._special.logarithms import times_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import Discrete, entropy_terms
from cobnut.distributions._base.probability import ByProbability
from cobnut.distributions._discrete.count_draws import draw_boolean


class Bernoulli(ByProbability, Discrete, torch.distributions.Bernoulli):
    """1 with probability `probs`, or sigmoid(`logits`), and otherwise 0."""

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        self._declare_probability(probs, logits, validate_args)

    @property
    def variance(self) -> Tensor:
        return self._probability().p() * self._probability().q()

    def entropy(self) -> Tensor:
        return entropy_terms(self._probability().log_p()) + entropy_terms(self._probability().log_q())

    def _log_prob(self, value: Tensor) -> Tensor:
        """Linear in the value, as torch's is, since people use it unvalidated as a cross entropy of soft labels."""
        probability = self._probability()
        if "logits" in self._argument_names and not value.requires_grad and known_false((value != 0) & (value != 1)):
            return logsigmoid((2 * value - 1) * self.logits)
        return times_log(value, probability.log_p()) + times_log(1 - value, probability.log_q())

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return self._probability().log_p() if upper else self._probability().log_q()

    def _draw(self, shape: torch.Size) -> Tensor:
        valid = (self.probs >= 0) & (self.probs <= 1)
        if not self._validate_args:
            require(valid, self.probs, "Bernoulli: probs holds {}. Give values from 0 to 1.")
        return torch.where(valid, draw_boolean(self._probability(), shape).to(self._dtype), math.nan)
