"""The Poisson distribution."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut import random
from cobnut._special.logarithms import safe_log
from cobnut._special.tails import log_gamma_tail
from cobnut.distributions._base.arguments import Parameter, exactly_one
from cobnut.distributions._base.discrete import Counts, share_after_first_event
from cobnut.distributions._base.family import REPLACEMENTS
from cobnut.distributions._base.probability import Derived
from cobnut.distributions._discrete.count_masses import log_factorial, log_poisson


class Poisson(Counts, torch.distributions.Poisson):
    """A count whose mean and variance are `rate`, or exp(`log_rate`)."""

    arg_constraints = {"rate": constraints.nonnegative, "log_rate": constraints.real}  # noqa: RUF012
    _boundaries = (("rate", (0.0,)),)
    rate: Any = Derived(lambda self: self.log_rate.exp())
    log_rate: Any = Derived(lambda self: safe_log(self.rate))

    def __init__(
        self, rate: Parameter | None = None, validate_args: bool | None = None, *, log_rate: Parameter | None = None
    ) -> None:
        exactly_one("Poisson", rate=rate, log_rate=log_rate)
        self._declare({"rate": rate, "log_rate": log_rate}, validate_args)

    def _log_mass(self, count: Tensor) -> Tensor:
        return log_poisson(count, self.rate, self.log_rate)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        if not upper:
            return log_gamma_tail(value + 1, self.rate, upper=True)
        # For a tiny rate, which may have underflowed, the upper tail is just the mass of the next count.
        rare = self.log_rate < -40
        next_count = (value + 1) * self.log_rate - log_factorial(value + 1)
        return torch.where(rare, next_count, log_gamma_tail(value + 1, torch.where(rare, 1.0, self.rate), upper=False))

    def _log_hazard_of_zero(self) -> Tensor:
        return self.log_rate

    def _draw(self, shape: torch.Size) -> Tensor:
        return random.poisson(self.rate.expand(shape))

    def _draw_nonzero(self, shape: torch.Size) -> Tensor:
        return 1 + random.poisson(self.rate * share_after_first_event(self.rate, shape))


REPLACEMENTS[torch.distributions.Poisson] = Poisson, ("rate",)  # torch's has no log_rate.
