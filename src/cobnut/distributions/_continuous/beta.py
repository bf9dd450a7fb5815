"""The beta distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut import random
from cobnut._special.logarithms import safe_log, safe_log1p
from cobnut._special.tails import log_beta_tail
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.family import STORED, on_demand
from cobnut.distributions._base.gamma_kernel import beta_log_density


class Beta(Continuous, torch.distributions.Beta):
    """The density on (0, 1) in proportion to x^(concentration1 - 1) (1 - x)^(concentration0 - 1)."""

    concentration1 = concentration0 = STORED
    _needs_float64 = True

    def __init__(self, concentration1: Parameter, concentration0: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"concentration1": concentration1, "concentration0": concentration0}, validate_args)

    @on_demand
    def _dirichlet(self) -> torch.distributions.Dirichlet:
        """torch's `entropy` reads this."""
        return torch.distributions.Dirichlet(
            torch.stack([self.concentration1, self.concentration0], -1), validate_args=False
        )

    @property
    def mode(self) -> Tensor:
        """Where both concentrations are below 1, the end that the larger one favours."""
        a, b = self.concentration1, self.concentration0
        excess_a, excess_b = (a - 1).clamp(min=0), (b - 1).clamp(min=0)
        return torch.where((a < 1) & (b < 1), (a >= b).to(a.dtype), excess_a / (excess_a + excess_b))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_with_logs(value, safe_log(value))

    def _log_prob_with_logs(self, value: Tensor, log_value: Tensor, log_complement: Tensor | None = None) -> Tensor:
        log_complement = safe_log1p(-value) if log_complement is None else log_complement
        a, b, rest = self.concentration1, self.concentration0, 1 - value
        return beta_log_density(a, b, (value, rest), (log_value, log_complement), a * rest - b * value)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return log_beta_tail(self.concentration1, self.concentration0, value.log() - (-value).log1p(), upper)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        return random.beta(self.concentration1.expand(shape), self.concentration0.expand(shape))
