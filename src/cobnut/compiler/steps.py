"""A program as a list of steps, in the order that a team runs them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cobnut.compiler.expr import Axis, Expr


class Write(NamedTuple):
    """At every point of `domain`, store `value` in `target[indices]`, or fold it in with `operation`."""

    target: Expr
    indices: tuple[Expr, ...]
    value: Expr
    domain: tuple[Axis, ...]  # Shortest axis first.
    operation: str | None = None
    key: Expr | None = None  # For a scatter: the group of each row, which completes `indices`.

    @property
    def kept(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))


@dataclass
class Loop:
    """Nested loops, outermost first. Lanes divide `lane_axis`, and each runs the other loops in full."""

    order: tuple[Axis, ...]
    lane_axis: Axis | None
    writes: list[Write]
    reloads: dict[Expr, Expr] = field(default_factory=dict)  # What an earlier loop stored, and how to read it.

    def depth_of(self, write: Write) -> int:
        """How many loops enclose the accumulator of a reduction: it lives across all those inside."""
        return max((depth + 1 for depth, axis in enumerate(self.order) if axis in write.kept), default=0)

    def adds_to_memory(self, write: Write) -> bool:
        """Whether a reduction comes back to an element of its target, which must then be filled first."""
        return write.operation is not None and not write.kept.issuperset(self.order[: self.depth_of(write)])


class Fill(NamedTuple):
    target: Expr
    value: float


class Scan(NamedTuple):
    """A running operation along one dimension, in place."""

    target: Expr
    operation: str
    dim: int


class SumSegments(NamedTuple):
    """target[..., g] = the sum of partial[..., starts[g] : starts[g + 1]]."""

    target: Expr
    partial: Expr
    starts: Expr
    long_groups: Expr


Step = Loop | Fill | Scan | SumSegments

SHORT_LOOP = 16
"""The most iterations that a lane may make inside a SIMD loop. The host's compiler unrolls them."""

IDENTITY = {"SUM": 0.0, "PRODUCT": 1.0, "MAXIMUM": float("-inf")}
