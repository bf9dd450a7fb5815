"""The supports that torch lacks, and what any support says about the range of its elements."""

import math

import torch
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

Bound = float | torch.Tensor


def rounding_allowance(value: torch.Tensor) -> float:
    """How far from exact a sum may be. Generous, since values often come through text or float32."""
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


ordered, positive_ordered, sum_to_zero = Ordered(), PositiveOrdered(), SumToZero()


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
    """`support.check`, but for a simplex, where torch's tolerance is too tight for float32."""
    if not is_simplex(support):
        return support.check(value)
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() <= rounding_allowance(value))


def bounds(support: Constraint) -> tuple[Bound, Bound]:
    """The range of each element."""
    if is_simplex(support):
        return 0.0, 1.0
    inner = innermost(support)
    low, high = getattr(inner, "lower_bound", -math.inf), getattr(inner, "upper_bound", math.inf)
    if inner is not support and not isinstance(support, constraints.independent):
        # A mixture's components lie along the last axis, and it reaches as far as any of them.
        low = low.amin(-1) if isinstance(low, torch.Tensor) else low
        high = high.amax(-1) if isinstance(high, torch.Tensor) else high
    return low, high
