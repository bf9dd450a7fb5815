"""The Dirichlet distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut import random
from cobnut._special.logarithms import safe_log
from cobnut.distributions._base.arguments import as_tensors
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.gamma_kernel import gamma_kernel, log_peak


class Dirichlet(Continuous, torch.distributions.Dirichlet):
    """The density on the simplex, along the last axis, in proportion to the product of x^(concentration - 1)."""

    _needs_float64 = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        given = as_tensors(type(self).__name__, {"concentration": concentration})
        self._declare(
            given, validate_args, event_dims={"concentration": 1}, event_shape=given["concentration"].shape[-1:]
        )
        self._rounding = 4 * torch.finfo(self._dtype).eps

    @property
    def mode(self) -> Tensor:
        """Where no concentration exceeds 1, the vertex of the largest."""
        a = self.concentration
        excess, vertex = (a - 1).clamp(min=0), torch.arange(a.shape[-1], device=a.device) == a.argmax(-1, keepdim=True)
        return torch.where((a < 1).all(-1, keepdim=True), vertex.to(a.dtype), excess / excess.sum(-1, keepdim=True))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_with_logs(value, safe_log(value))

    def _log_prob_with_logs(self, value: Tensor, log_value: Tensor, log_complement: Tensor | None = None) -> Tensor:
        a, excess = self.concentration, value.sum(-1) - 1
        total = a.sum(-1, keepdim=True)
        kernels = gamma_kernel(a, total, value, log_value, a - total * value) + log_peak(a)
        # The last term is zero on the simplex, but a huge total would magnify its rounding error. So that error is
        # removed from the value, and the gradient is kept.
        excess = excess - torch.where(excess.abs() <= self._rounding, excess.detach(), 0.0)
        return kernels.sum(-1) - log_peak(total.squeeze(-1)) + total.squeeze(-1) * excess

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return random.dirichlet(self.concentration.expand(self._extended_shape(torch.Size(sample_shape))))
