"""The supports that torch lacks, and what any support says about the range of its elements."""

import math

import torch
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

Bound = float | torch.Tensor


def rounding_allowance(value: torch.Tensor) -> float:
    """How far from exact a sum may be. Generous, since values often come through text or float32."""
    if value.dtype in (torch.float16, torch.bfloat16):
        return 2 * torch.finfo(value.dtype).eps
    return 1e-6 if value.dtype == torch.float64 else 1e-4


class Ordered(Constraint):
    """Vectors that increase strictly."""

    event_dim = 1

    def check(self, value: torch.Tensor) -> torch.Tensor:
        return (value[..., 1:] > value[..., :-1]).all(-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class PositiveOrdered(Ordered):
    """Positive vectors that increase strictly."""

    lower_bound = 0.0

    def check(self, value: torch.Tensor) -> torch.Tensor:
        return super().check(value) & (value > 0).all(-1)


class SumToZero(Constraint):
    """Vectors whose elements sum to zero."""

    event_dim = 1

    def check(self, value: torch.Tensor) -> torch.Tensor:
        return value.sum(-1).abs() <= rounding_allowance(value) * value.abs().sum(-1)

    def __repr__(self) -> str:
        return "SumToZero()"


class UnitVector(Constraint):
    """Vectors of length one."""

    event_dim = 1

    def check(self, value: torch.Tensor) -> torch.Tensor:
        return (value.square().sum(-1) - 1).abs() <= 2 * rounding_allowance(value)

    def __repr__(self) -> str:
        return "UnitVector()"


class CorrMatrix(Constraint):
    """Positive definite matrices with ones on the diagonal."""

    event_dim = 2

    def check(self, value: torch.Tensor) -> torch.Tensor:
        return has_unit_diagonal(value) & factorise(value)[1]

    def __repr__(self) -> str:
        return "CorrMatrix()"


ordered, positive_ordered, sum_to_zero = Ordered(), PositiveOrdered(), SumToZero()
unit_vector, corr_matrix = UnitVector(), CorrMatrix()


def has_unit_diagonal(value: torch.Tensor) -> torch.Tensor:
    return ((value.diagonal(dim1=-2, dim2=-1) - 1).abs() <= rounding_allowance(value)).all(-1)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def factorise(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The Cholesky factor in the widest precision, and whether each matrix is symmetric and positive definite."""
    wide = value.to(widest_dtype(value.device))
    factor, failed_at = torch.linalg.cholesky_ex(wide)
    scale = wide.detach().diagonal(dim1=-2, dim2=-1).sqrt()
    symmetric = (wide - wide.mT).abs() <= rounding_allowance(value) * scale.unsqueeze(-1) * scale.unsqueeze(-2)
    return factor, symmetric.all((-2, -1)) & (failed_at == 0)


def _is_lower_cholesky(value: torch.Tensor) -> torch.Tensor:
    return (value.tril() == value).all((-2, -1)) & (value.diagonal(dim1=-2, dim2=-1) > 0).all(-1)


def innermost(support: Constraint) -> Constraint:
    """`support` without the wrappers of `Independent` and `MixtureSameFamily`."""
    while inner := getattr(support, "base_constraint", None):
        support = inner
    return support


def is_simplex(support: Constraint) -> bool:
    return isinstance(innermost(support), type(constraints.simplex))


def is_real(support: Constraint) -> bool:
    return isinstance(innermost(support), type(constraints.real))


def contains(support: Constraint, value: torch.Tensor) -> torch.Tensor:
    """`support.check`, except where torch's refuses values that have been through float32, or waits for the device."""
    if support is constraints.lower_cholesky:
        return _is_lower_cholesky(value)
    if support is constraints.corr_cholesky:
        return _is_lower_cholesky(value) & unit_vector.check(value).all(-1)
    if support is constraints.positive_definite:
        return factorise(value)[1]
    if not is_simplex(support):
        return support.check(value)
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() <= rounding_allowance(value))


def bounds(support: Constraint) -> tuple[Bound, Bound]:
    """The range of each element."""
    if is_simplex(support):
        return 0.0, 1.0
    inner = innermost(support)
    if isinstance(inner, (UnitVector, CorrMatrix, type(constraints.corr_cholesky))):
        return -1.0, 1.0
    low, high = getattr(inner, "lower_bound", -math.inf), getattr(inner, "upper_bound", math.inf)
    if inner is not support and not isinstance(support, constraints.independent):
        # A mixture's components lie along the last axis, and it reaches as far as any of them.
        low = low.amin(-1) if isinstance(low, torch.Tensor) else low
        high = high.amax(-1) if isinstance(high, torch.Tensor) else high
    return low, high
