"""The LKJ distribution over correlation matrices, and over their Cholesky factors."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut._operators.strided import has_kernels
from cobnut._support.torch_internals import tracer_is_active
from cobnut.constraints._matrices import correlation_from, known_log_diagonal
from cobnut.constraints._supports import corr_matrix, factorise, rounding_allowance, widest_dtype
from cobnut.distributions._base.arguments import Parameter, broadcast_shape
from cobnut.distributions._base.family import Family
from cobnut.distributions._multivariate.lkj_density import factor_exponents, log_constant
from cobnut.distributions._multivariate.lkj_operator import fused_log_density
from cobnut.random import lkj_cholesky


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


class _LKJ(Family):
    arg_constraints = {"concentration": constraints.positive}  # noqa: RUF012
    has_rsample = True
    concentration: Tensor

    def __init__(self, dim: int, concentration: Parameter = 1.0, validate_args: bool | None = None) -> None:
        if not (isinstance(dim, int) or hasattr(dim, "__index__")) or dim < 1:
            raise ValueError(f"{type(self).__name__}: dim is {dim!r:.60}. Give the matrices' size, 1 or more.")
        self.dim = dim if isinstance(dim, int) else operator.index(dim)
        self._declare({"concentration": concentration}, validate_args, event_shape=(self.dim, self.dim))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Parameter) -> Tensor:
        if not isinstance(value, Tensor) or value.shape[-2:] != self.event_shape:
            raise ValueError(
                f"{type(self).__name__}: the value has shape {tuple(getattr(value, 'shape', ()))}. "
                f"Give a tensor whose shape ends in {tuple(self.event_shape)}."
            )
        known = known_log_diagonal(value)
        return self._from_value(value) if known is None else self._from_log_diagonal(known)

    def _from_value(self, value: Tensor) -> Tensor:
        return super().log_prob(value)

    def _from_log_diagonal(self, logs: Tensor) -> Tensor:
        """The log density, from the logarithm of the Cholesky factor's diagonal."""
        raise NotImplementedError


class LKJCholesky(_LKJ, torch.distributions.LKJCholesky):
    """Lower triangles L for which L Lᵀ is `LKJCorr(dim, concentration)`. The density is that of the entries below
    the diagonal."""

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return lkj_cholesky(self.dim, self.concentration.expand((*sample_shape, *self.batch_shape)))

    def _from_log_diagonal(self, logs: Tensor) -> Tensor:
        eta = self.concentration
        return (factor_exponents(self.dim, eta) * logs[..., 1:]).sum(-1) + log_constant(self.dim, eta)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._from_log_diagonal(_diagonal(value).log())

    def _from_value(self, value: Tensor) -> Tensor:
        if not has_kernels(value.device) or tracer_is_active():
            return super()._from_value(value)
        promoted, factors, dtype = self._promoted_with(value)
        batch, eta = value.shape[:-2], promoted.concentration
        if eta.dim():
            batch = broadcast_shape(type(self).__name__, {"the value": batch, "the batch": self.batch_shape})
            factors = factors.expand(batch + self.event_shape)
        allowance = rounding_allowance(value) if self._validate_args else 0.0
        result = fused_log_density(factors, eta.expand(batch), allowance)
        return result if result.dtype == dtype else result.to(dtype)


class LKJCorr(_LKJ):
    """Correlation matrices with a density proportional to det^(concentration - 1), in the entries below the diagonal.

    Each correlation is 2 B - 1, for B from Beta(a, a) with a = concentration - 1 + dim / 2.
    """

    support = corr_matrix

    @property
    def mean(self) -> Tensor:
        return torch.eye(self.dim, dtype=self._dtype, device=self._device).expand(self.batch_shape + self.event_shape)

    @property
    def variance(self) -> Tensor:
        return (1 - self.mean) / (2 * self.concentration + (self.dim - 1))[..., None, None]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws are positive definite as they are stored, however near to singular."""
        eta = self._for_sampling().concentration.expand((*sample_shape, *self.batch_shape))
        factor = lkj_cholesky(self.dim, eta).to(widest_dtype(self._device))
        matrix = correlation_from(factor * factor.square().sum(-1, keepdim=True).rsqrt())
        identity = torch.eye(self.dim, dtype=matrix.dtype, device=matrix.device)
        # Rounding moves an eigenvalue by at most the total error in a row (Gershgorin). Shrinking towards the identity
        # by that much keeps every eigenvalue positive.
        largest_row = (matrix.detach() - identity).abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
        margin = largest_row * (torch.finfo(self._dtype).eps / 2) + 4 * self.dim * torch.finfo(matrix.dtype).eps
        return (identity + (matrix - identity) * (1 - margin)).to(self._dtype)

    def _from_log_diagonal(self, logs: Tensor) -> Tensor:
        return 2 * (self.concentration - 1) * logs.sum(-1) + log_constant(self.dim, self.concentration)

    def _log_prob(self, value: Tensor) -> Tensor:
        matrix = (value + value.mT) / 2
        factor, exists = factorise(matrix)
        # A diagonal entry of the factor near 1 has lost digits, which a large concentration would magnify. So its
        # logarithm is computed from the rest of its row.
        loss = factor.tril(-1).square().sum(-1) - (_diagonal(matrix) - 1)
        near = loss.abs() < 0.5
        logs = torch.where(near, (-torch.where(near, loss, 0.0)).log1p() / 2, _diagonal(factor).log())
        log_prob = self._from_log_diagonal(torch.where(exists.unsqueeze(-1), logs, 0.0).to(value.dtype))
        return torch.where(exists, log_prob, torch.where(value.isnan().any((-2, -1)), math.nan, -math.inf))
