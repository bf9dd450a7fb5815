"""The hypergeometric and the beta negative binomial distributions."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut import random
from cobnut._special.logarithms import log1mexp, log_sum_exp
from cobnut._special.stirling import log_rising_factorial
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import Counts, uniform
from cobnut.distributions._discrete.count_draws import draw_negative_binomial


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()


def _masses_up_to(family: Counts, largest: Tensor) -> tuple[Tensor, Tensor]:
    """The counts from 0, and their log masses along a last axis. Finding how many waits for the device."""
    end = int(largest.nan_to_num(0.0).max()) + 1 if largest.numel() else 1
    counts = torch.arange(end, dtype=largest.dtype, device=largest.device)
    return counts, family._log_prob(counts.reshape(-1, *[1] * len(family.batch_shape))).movedim(0, -1)


class Hypergeometric(Counts):
    """The successes in `total_count` draws without replacement, from an urn of `successes` and `failures`."""

    arg_constraints = dict.fromkeys(("total_count", "successes", "failures"), constraints.nonnegative_integer)
    total_count: Tensor
    successes: Tensor
    failures: Tensor

    def __init__(
        self, total_count: Parameter, successes: Parameter, failures: Parameter, validate_args: bool | None = None
    ) -> None:
        self._declare({"total_count": total_count, "successes": successes, "failures": failures}, validate_args)

    @property
    def support(self) -> constraints.Constraint:
        least = (self.total_count - self.failures).clamp(min=0)
        return constraints.integer_interval(least, self.total_count.minimum(self.successes))

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.successes / (self.successes + self.failures)

    def _log_mass(self, count: Tensor) -> Tensor:
        ways = _log_choose(self.successes, count) + _log_choose(self.failures, self.total_count - count)
        return ways - _log_choose(self.successes + self.failures, self.total_count)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        counts, masses = _masses_up_to(self, self.total_count)
        tail = log_sum_exp(torch.where((counts > value.unsqueeze(-1)) == upper, masses, -math.inf))
        return torch.where(value.isnan(), math.nan, tail.clamp(max=0))

    def _draw(self, shape: torch.Size) -> Tensor:
        totals = _masses_up_to(self._widest(), self.total_count)[1].exp().cumsum(-1)
        return (totals <= uniform(shape, self._device).unsqueeze(-1) * totals[..., -1:]).sum(-1).to(self._dtype)


class BetaNegativeBinomial(Counts):
    """NegativeBinomial(`total_count`, p), where p is Beta(`concentration1`, `concentration0`)."""

    arg_constraints = dict.fromkeys(("concentration1", "concentration0", "total_count"), constraints.positive)
    support = constraints.nonnegative_integer
    concentration1: Tensor
    concentration0: Tensor
    total_count: Tensor

    def __init__(
        self,
        concentration1: Parameter,
        concentration0: Parameter,
        total_count: Parameter,
        validate_args: bool | None = None,
    ) -> None:
        arguments = {"concentration1": concentration1, "concentration0": concentration0, "total_count": total_count}
        self._declare(arguments, validate_args)

    @property
    def mean(self) -> Tensor:
        mean = self.total_count * self.concentration1 / (self.concentration0 - 1)
        return torch.where(self.concentration0 > 1, mean, math.inf)

    def _log_mass(self, count: Tensor) -> Tensor:
        size, first, second = self.total_count, self.concentration1, self.concentration0
        rising = log_rising_factorial
        # The gamma functions are paired so that the largest argument cancels within each pair.
        small = rising(size, count) - (count + 1).lgamma() + rising(first, count) - rising(first + second, size + count)
        ways = rising(count + 1, size) - (count + size).log() - size.lgamma()
        large = ways + rising(first, second) - rising(first + count, second + size)
        return rising(second, size) + torch.where(count > second + size, large, small)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        """A sum over the outcomes, since there is no closed form."""
        counts, masses = _masses_up_to(self, value)
        below = log_sum_exp(torch.where(counts <= value.unsqueeze(-1), masses, -math.inf)).clamp(max=0)
        return torch.where(value.isnan(), math.nan, log1mexp(below) if upper else below)

    def _draw(self, shape: torch.Size) -> Tensor:
        first, second = (random.log_gamma(each.expand(shape)) for each in (self.concentration1, self.concentration0))
        return draw_negative_binomial(self.total_count.expand(shape), (first - second).exp())
