"""The beta-binomial distribution."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut import random
from cobnut._special.logarithms import log_sum_exp
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import mixed_tail
from cobnut.distributions._base.probability import FromLogits, FromOdds
from cobnut.distributions._discrete.binomial import SuccessCounts
from cobnut.distributions._discrete.count_draws import draw_binomial
from cobnut.distributions._discrete.count_masses import log_dirichlet_multinomial


class BetaBinomial(SuccessCounts):
    """Binomial(`total_count`, p), where p is Beta(`concentration1`, `concentration0`)."""

    arg_constraints = {  # noqa: RUF012
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "total_count": constraints.nonnegative_integer,
    }
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self,
        concentration1: Parameter,
        concentration0: Parameter,
        total_count: Parameter = 1,
        validate_args: bool | None = None,
    ) -> None:
        arguments = {"concentration1": concentration1, "concentration0": concentration0, "total_count": total_count}
        self._declare(arguments, validate_args)
        self._keep_trials(total_count)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * FromOdds(self.concentration1, self.concentration0).p()

    @property
    def variance(self) -> Tensor:
        size, q = self.concentration1 + self.concentration0, FromOdds(self.concentration1, self.concentration0).q()
        return self.mean * q * ((size + self.total_count) / (size + 1))

    def _log_mass(self, count: Tensor) -> Tensor:
        counts = torch.stack(torch.broadcast_tensors(count, self.total_count - count), -1)
        return log_dirichlet_multinomial(counts, torch.stack([self.concentration1, self.concentration0], -1))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        """A sum over the outcomes, since there is no closed form."""
        outcomes = self._outcomes(len(self.batch_shape))
        masses = self._log_prob(outcomes).movedim(0, -1)
        counted = (outcomes.flatten() > value.unsqueeze(-1)) == upper
        complement = torch.where(counted, 0.0, masses.exp()).sum(-1)
        tail = mixed_tail(log_sum_exp(torch.where(counted, masses, -math.inf)), complement)
        return torch.where(value.isnan(), math.nan, tail)

    def _draw(self, shape: torch.Size) -> Tensor:
        first, second = (random.log_gamma(each.expand(shape)) for each in (self.concentration1, self.concentration0))
        return draw_binomial(self.total_count, FromLogits(first - second))
