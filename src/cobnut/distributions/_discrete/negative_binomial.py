"""The negative binomial distribution, in terms of its probability of success or of its mean."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._compiler.tracing.readable import known_false
from cobnut._special.logarithms import log1mexp, safe_log
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter, exactly_one
from cobnut.distributions._base.discrete import Counts, share_after_first_event, uniform
from cobnut.distributions._base.probability import ByProbability, Derived, FromLogits, FromOdds, Probability
from cobnut.distributions._discrete.count_draws import draw_negative_binomial
from cobnut.distributions._discrete.count_masses import log_negative_binomial

_NEGLIGIBLE = 1e-8  # Below this size, the general formula's gradient cancels at a count of zero.


class _ProbabilityBelowOne(constraints.half_open_interval):
    _description = "values of 0 or more, and below 1"


class NegativeBinomial(ByProbability, Counts, torch.distributions.NegativeBinomial):
    """The successes before `total_count` failures, where a trial succeeds with `probs`, or sigmoid(`logits`)."""

    arg_constraints = {**torch.distributions.NegativeBinomial.arg_constraints, "probs": _ProbabilityBelowOne(0.0, 1.0)}  # noqa: RUF012
    _boundaries: Any = (("probs", (0.0,)), ("total_count", (0.0,)), ("_unbroadcasted_size", (0.0,)))

    def __init__(
        self,
        total_count: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = self._declare_probability(probs, logits, validate_args, total_count=total_count)
        self._unbroadcasted_size = given["total_count"]

    @property
    def mean(self) -> Tensor:
        return self.total_count * self._probability().odds()

    @property
    def variance(self) -> Tensor:
        return self.mean / self._probability().q()

    def _log_mass(self, count: Tensor) -> Tensor:
        size, probability = self._unbroadcasted_size, self._probability()
        if "concentration" in self._argument_names or known_false(size < _NEGLIGIBLE):
            return log_negative_binomial(count, size, probability)
        general = log_negative_binomial(count, torch.where(size == 0, 1.0, size), probability)
        return torch.where(count == 0, size * probability.log_q(), torch.where(size == 0, -math.inf, general))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        none = self.total_count == 0
        tail = log_beta_tail(value + 1, torch.where(none, 1.0, self.total_count), self.logits, upper=not upper)
        return torch.where(none, -math.inf if upper else 0.0, tail)

    def _log_hazard_of_zero(self) -> Tensor:
        return safe_log(self._unbroadcasted_size) + self._probability().log_hazard()

    def _draw(self, shape: torch.Size) -> Tensor:
        return draw_negative_binomial(self.total_count.expand(shape), self._probability().odds())

    def _draw_nonzero(self, shape: torch.Size) -> Tensor:
        """The count is a Poisson sum of logarithmic variables. The first is drawn by Kemp's method (1981)."""
        size, log_q = self.total_count, self._probability().log_q()
        ratio = log1mexp(log_q * (1 - uniform(shape, self._device)))
        jump = 1 + ((-uniform(shape, self._device)).log1p() / ratio).floor()
        later = size * share_after_first_event(-size * log_q, shape)
        return jump.to(self._dtype) + draw_negative_binomial(later, self._probability().odds())


class NegativeBinomial2(NegativeBinomial):
    """Has mean `mean`, or exp(`log_mean`), and variance mean + mean^2 / `concentration`."""

    arg_constraints = {  # noqa: RUF012
        "mean": constraints.nonnegative,
        "log_mean": constraints.real,
        "concentration": constraints.positive,
    }
    _boundaries = (("mean", (0.0,)),)
    concentration: Tensor
    mean: Any = Derived(lambda self: self.log_mean.exp())
    log_mean: Any = Derived(lambda self: safe_log(self.mean))
    total_count: Any = Derived(lambda self: self._unbroadcasted_size.expand(self.batch_shape))

    def __init__(
        self,
        mean: Parameter | None = None,
        concentration: Parameter | None = None,
        validate_args: bool | None = None,
        *,
        log_mean: Parameter | None = None,
    ) -> None:
        exactly_one("NegativeBinomial2", mean=mean, log_mean=log_mean)
        if concentration is None:
            raise ValueError("NegativeBinomial2: concentration is missing. Give positive values, by name.")
        given = self._declare({"mean": mean, "log_mean": log_mean, "concentration": concentration}, validate_args)
        # An infinite concentration gives the Poisson distribution, and the clamped one equals it to within rounding.
        self._unbroadcasted_size = given["concentration"].clamp(max=min(1e30, torch.finfo(self._dtype).max))

    def _probability(self) -> Probability:
        if "mean" in self._argument_names:
            return FromOdds(self.mean, self._unbroadcasted_size)
        return FromLogits(self.log_mean - self._unbroadcasted_size.log())
