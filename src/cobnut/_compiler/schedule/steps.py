"""A program as a list of steps, in the order that a team runs them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cobnut._compiler.ir.expr import Axis, Expr, buffer, in_register, literal, size
from cobnut._compiler.ir.positions import axes_of, in_loop_order, variables

WARP, _ROWS_TOGETHER = 32, 4
SLOT_ROWS = 1024
_CACHED = 2**15  # Numbers that fit in any CPU's own cache.
_TABLE_BLOCK = 32


class Write(NamedTuple):
    """At every point of `domain`, store `value` in `target[indices]`, or fold it in with `operation`."""

    target: Expr
    indices: tuple[Expr, ...]
    value: Expr
    domain: tuple[Axis, ...]  # Shortest axis first.
    operation: str | None = None
    key: Expr | None = None  # For a scatter: the group of each row, which completes `indices`.

    @property
    def reads(self) -> list[Expr]:
        """Its value, and the indices that are known only in the kernel."""
        return [self.value, *(index for index in self.indices if index.varies)]

    @property
    def places(self) -> tuple[Expr, ...]:
        """An index for each dimension of the target."""
        return (*self.indices, self.key) if self.key else self.indices

    @property
    def kept(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))


class Tile(NamedTuple):
    """How a loop takes its rows, if it scatters them itself; see scatters.py."""

    rows: int
    # On a GPU, for each key, what each lane does in each turn: the row of the tile that it adds, plus SLOT_ROWS times
    # the piece of the tile that this ends. That is negative if it ends none.
    slots: dict[Expr, Expr]


@dataclass
class Loop:
    """Nested loops, outermost first. Lanes divide `lane_axis`, and each runs the other loops in full."""

    order: tuple[Axis, ...]
    lane_axis: Axis | None
    writes: list[Write]
    reloads: dict[Expr, Expr] = field(default_factory=dict)  # What an earlier loop stored, and how to read it.
    split: tuple[Axis, int] | None = None  # If several teams share the loop: an axis, and how much each takes of it.
    simd: bool = False
    tile: Tile | None = None

    @property
    def is_flat(self) -> bool:
        """Whether a GPU's lanes divide the first two axes as one, since their own is too short to occupy a warp."""
        first = frozenset(self.order[:2])
        if self.simd or self.split or len(first) < 2 or self.order[0] != self.lane_axis:
            return False
        return self.order[0].extent < WARP and all(first <= write.kept or not write.kept for write in self.writes)

    @property
    def batch(self) -> int:
        """How many rows a GPU's lanes take together, where each row ends in a sum across them."""
        if self.simd or self.order[1:] != (self.lane_axis,) or (self.split and self.split[0] != self.lane_axis):
            return 1
        return _ROWS_TOGETHER if any(write.operation and self.depth_of(write) == 1 for write in self.writes) else 1

    @property
    def descends(self) -> bool:
        """Whether a CPU takes the outermost axis backwards.

        A product with a large matrix and its gradient are two passes over it, of which one sums over the outer axis.
        Each then starts with the rows that the other has left in the cache.
        """
        if not self.simd or self.split or size(self.order) < _CACHED or self.order[0] == self.lane_axis:
            return False
        return any(map(self.adds_to_memory, self.writes))

    @property
    def table_block(self) -> int:
        """How many rows of a table lie together on a CPU, if not all.

        Each turn of a short inner loop would otherwise be a stream of its own, and there would be far more of those
        than the processor can fetch ahead.
        """
        has_inner_loops = self.order[1:] and self.order[0] == self.lane_axis and not (self.split or self.tile)
        return _TABLE_BLOCK if self.simd and has_inner_loops and size(self.order) >= _CACHED else 0

    def depth_of(self, write: Write) -> int:
        """How many loops enclose the accumulator of a reduction: it lives across all those inside."""
        return max((depth + 1 for depth, axis in enumerate(self.order) if axis in write.kept), default=0)

    def adds_to_memory(self, write: Write) -> bool:
        """Whether a reduction comes back to an element of its target, which must then be filled first."""
        if write.key:
            return self.simd
        return write.operation is not None and not write.kept.issuperset(self.order[: self.depth_of(write)])


class Multiply(Loop):
    """A loop whose one write is a matrix product. `order` is the result's rows, the inner axis and its columns."""

    @property
    def factors(self) -> list[Expr]:
        """The left and the right. Each is data, or a strided read of a buffer."""
        return sorted(self.writes[0].value.args, key=lambda each: self.order[2] in each.axes)

    def adds_to_memory(self, write: Write) -> bool:
        return False


class Place(NamedTuple):
    """Where in a tile a buffer lies, and which of its dimensions the rows index."""

    lines: range
    dim: int


class Tiles(NamedTuple):
    """Loops over `rows` that all run on `size` of them before any goes on. They need no fills."""

    body: list[Loop]
    rows: Axis
    size: int
    stride: int  # Between a tile's lines.
    places: dict[Expr, Place]  # Of the buffers that exist only in the tile.
    lanes: int  # If not 0, the team must have this size, and the tile lies in shared memory.
    capacity: int  # Of that memory, in numbers.
    parts: int = 1  # If several teams divide the tiles, each leaves its share of a sum in `partial`.

    @property
    def sums(self) -> list[Expr]:
        return [write.target for loop in self.body for write in loop.writes if self.rows not in write.kept]

    def partial(self, target: Expr) -> Expr:
        return buffer("parts", (target,), None, (self.parts, *target.shape))


class AddParts(NamedTuple):
    """Finishes the sums of tiles that teams divided. `parts` teams divide this work in turn."""

    tiles: Tiles
    parts: int


class Fill(NamedTuple):
    target: Expr
    value: float


class PrefixSum(NamedTuple):
    """A running sum, product or logsumexp along one dimension, in place."""

    target: Expr
    operation: str
    dim: int


class SumSegments(NamedTuple):
    """target[..., g] = the sum of partial[..., starts[g] : starts[g + 1]], or at those of `places`."""

    target: Expr
    partial: Expr
    starts: Expr
    long_groups: Expr
    places: Expr | None = None


class Routine(NamedTuple):
    """A C function that changes `target` in place."""

    name: str
    target: Expr
    operands: tuple[Expr, ...]
    sizes: tuple[int, ...]


class Assign(NamedTuple):
    """Sets registers, all at once."""

    writes: list[Write]
    declares: bool


class Barrier(NamedTuple):
    """Waits until every lane has read what the next step overwrites."""


class Repeat(NamedTuple):
    """A sequential loop, which every lane runs; or, side by side, members that each run on a lane of their own."""

    iteration: Expr
    reverse: bool
    condition: Expr | None  # A register. The loop ends when it is zero.
    scalars: list[Expr]  # What the body reads that never changes.
    body: list["Step"]
    side_by_side: bool = False


class CallTorch(NamedTuple):
    """An operation that torch runs."""

    node: Expr


Step = Loop | Fill | PrefixSum | SumSegments | Routine | Assign | Barrier | Repeat | CallTorch | Tiles | AddParts

SHORT_LOOP = 16
"""The most iterations that a lane may make inside a SIMD loop. The host's compiler unrolls them."""

IDENTITY = {"SUM": 0.0, "PRODUCT": 1.0, "MAXIMUM": float("-inf")}


def loop_over(writes: list[Write], simd: bool) -> Loop:
    """Chooses the order of the loops.

    The lanes' axis goes outermost where it can, since each lane then keeps its sums in registers. It cannot if a write
    sums over that axis and keeps another, or if on a CPU the loops inside it would be too long to unroll.
    """
    domain = writes[0].domain
    if not domain:
        return Loop((), None, writes)
    short = not simd or size(domain[:-1]) <= SHORT_LOOP
    outermost = short and all(domain[-1] in write.kept or not write.kept for write in writes)
    if not outermost:
        return Loop(domain, domain[-1], writes, simd=simd)
    # An axis that is summed goes inside those that are kept, so that no sum has to come back to memory.
    others = sorted(domain[:-1], key=lambda axis: any(write.kept and axis not in write.kept for write in writes))
    return Loop((domain[-1], *others), domain[-1], writes, simd=simd)


def fill_as_loop(fill: Fill, simd: bool) -> Loop:
    domain = in_loop_order(axis for axis in axes_of(fill.target.shape) if axis.extent > 1)
    return loop_over([Write(fill.target, tuple(variables(fill.target.shape)), literal(fill.value), domain)], simd)


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """With those inside sequential loops and tiles."""
    for step in steps:
        yield step
        if isinstance(step, Repeat | Tiles):
            yield from flattened(step.body)


def private_buffers(members: Repeat) -> list[Expr]:
    """The memory that a member fills for itself, as against its part of the loop's results."""
    loops = (step for step in flattened(members.body) if isinstance(step, Loop))
    writes = [write for loop in loops for write in loop.writes if members.iteration not in write.indices]
    fills = [step.target for step in flattened(members.body) if isinstance(step, Fill)]
    return list(dict.fromkeys(each for each in (*(write.target for write in writes), *fills) if not in_register(each)))


def with_fills(loop: Loop) -> list[Step]:
    fills = [Fill(write.target, IDENTITY[str(write.operation)]) for write in loop.writes if loop.adds_to_memory(write)]
    return [*fills, loop]
