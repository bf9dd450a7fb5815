"""A probability p and its complement q, each at full precision. torch's conversions clamp both away from zero."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cobnut._special.logarithms import log1p_ratio, log_add_exp, log_weighted_sum_exp, safe_log, safe_log1p, times_log
from cobnut.distributions._base.arguments import Parameter, exactly_one
from cobnut.distributions._base.family import Family, on_demand
from cobnut.distributions._base.tail_forms import log_hazard_of


class Probability(ABC):
    """The probability p of a success, and q = 1 - p. Each subclass computes both from the form that the user gave."""

    @abstractmethod
    def p(self) -> Tensor: ...

    @abstractmethod
    def q(self) -> Tensor: ...

    @abstractmethod
    def log_p(self) -> Tensor: ...

    @abstractmethod
    def log_q(self) -> Tensor: ...

    def logit(self) -> Tensor:
        return self.log_p() - self.log_q()

    def odds(self) -> Tensor:
        return self.p() / self.q()

    def log_hazard(self) -> Tensor:
        """log(-log(q)), even where p underflows."""
        return log_hazard_of(self.log_p(), self.log_q())

    def log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        """log(p^successes q^failures)."""
        return times_log(successes, self.log_p()) + times_log(failures, self.log_q())

    def gap(self, successes: Tensor, failures: Tensor) -> Tensor:
        """The number of successes minus its expectation."""
        return successes * self.q() - failures * self.p()

    def log_mix(self, first: Tensor, second: Tensor) -> Tensor:
        """log(p exp(first) + q exp(second))."""
        terms = torch.stack(torch.broadcast_tensors(first, second), -1)
        return log_weighted_sum_exp(torch.stack([self.p(), self.q()], -1), terms)


class FromProbs(Probability):
    def __init__(self, probs: Tensor) -> None:
        self._probs = probs

    def p(self) -> Tensor:
        return self._probs

    def q(self) -> Tensor:
        return 1 - self._probs

    def log_p(self) -> Tensor:
        return safe_log(self._probs)

    def log_q(self) -> Tensor:
        return safe_log1p(-self._probs)


class FromLogits(Probability):
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def p(self) -> Tensor:
        return self._logits.sigmoid()

    def q(self) -> Tensor:
        return (-self._logits).sigmoid()

    def log_p(self) -> Tensor:
        return logsigmoid(self._logits)

    def log_q(self) -> Tensor:
        return logsigmoid(-self._logits)

    def logit(self) -> Tensor:
        return self._logits

    def odds(self) -> Tensor:
        return self._logits.exp()

    def log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        """Takes one logarithm, not two.

        Every trial adds the log probability of the likelier outcome, and each trial with the other outcome also adds
        -|logit|.
        """
        x, unlikely = self._logits, self._logits < 0
        signed_rare_count = torch.where(unlikely, successes, -failures)
        log_likelier = logsigmoid(torch.where(unlikely, -x, x))
        return (successes + failures) * log_likelier + signed_rare_count * torch.where(signed_rare_count == 0, 0.0, x)

    def log_mix(self, first: Tensor, second: Tensor) -> Tensor:
        return log_add_exp(self.log_p() + first, self.log_q() + second)


class FromOdds(Probability):
    """p : q = favour : against, where `against` is positive."""

    def __init__(self, favour: Tensor, against: Tensor) -> None:
        self._favour, self._against = favour, against

    def p(self) -> Tensor:
        return self._favour / (self._favour + self._against)

    def q(self) -> Tensor:
        return self._against / (self._favour + self._against)

    def log_p(self) -> Tensor:
        return safe_log(self._favour) - (self._favour + self._against).log()

    def log_q(self) -> Tensor:
        return -log1p_ratio(self._favour, self._against)

    def gap(self, successes: Tensor, failures: Tensor) -> Tensor:
        return (successes - self._favour * (failures / self._against)) * self.q()


class Derived:
    """A property that an attribute of the same name overrides, as when the user gave that argument.

    Unlike torch's `lazy_property`, it caches nothing.
    """

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self._compute(instance)


class ByProbability(Family):
    """A family that takes one of `probs` and `logits`, and offers both."""

    probs: Any = Derived(lambda self: self._probability().p())
    logits: Any = Derived(lambda self: self._probability().logit())
    _boundaries: Any = (("probs", (0.0, 1.0)),)

    def _declare_probability(
        self, probs: Parameter | None, logits: Parameter | None, validate_args: bool | None, **others: Parameter
    ) -> dict[str, Tensor]:
        exactly_one(type(self).__name__, probs=probs, logits=logits)
        return self._declare({**others, "probs": probs, "logits": logits}, validate_args)

    def _probability(self) -> Probability:
        return FromLogits(self.logits) if "logits" in self._argument_names else FromProbs(self.probs)

    @on_demand
    def _param(self) -> Tensor:
        return self.logits if "logits" in self._argument_names else self.probs
