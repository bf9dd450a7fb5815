"""Chooses a tile's size, and places in it the buffers that no step outside reads.

A tile is a stack of *lines*, each with one number for each of its rows. A buffer takes a line for each of its columns,
from its first write to its last read.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cobnut._compiler.ir.expr import Axis, Expr, Kind, walk
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.schedule.steps import Loop, Multiply, Place, Tiles, Write


class Capacity(NamedTuple):
    """What one team can hold."""

    sizes: tuple[int, ...]  # The rows that a tile may have, best first.
    padding: int  # Added to a line, so that neighbouring lines start in different banks or cache sets.
    numbers: int  # In a tile.
    sums: int  # Over the rows.
    lanes: int = 0  # If not 0, the team has this size and the tile lies in its shared memory.
    with_matrices: bool = False  # Whether the small matrices must fit beside the tile.


_MOST_SHARED = 208 * 2**10  # Bytes. The rest stays a cache.
_OTHER_SHARED = 8 * 2**10  # For sums across lanes, and for the driver.
_SUMS_A_LANE = 32  # They take half of its registers.


def capacities(simd: bool, itemsize: int, shared_bytes: int = 0) -> list[Capacity]:
    """`shared_bytes` is the most that a thread block may have, if the tiles can have a kernel of their own."""
    if simd:  # A tile that is no larger than the first cache, or failing that, than the second.
        sizes = [((256, 128, 64), 48 * 2**10), ((64, 32), 384 * 2**10)]
        return [Capacity(rows, 64 // itemsize, size // itemsize, 2**16) for rows, size in sizes]
    if not shared_bytes:
        return [Capacity((128, 64), 4, 2**17, 2**16)]
    numbers = min(_MOST_SHARED, shared_bytes - _OTHER_SHARED) // itemsize
    return [
        Capacity((256, 128, 64, 32), 4, numbers // 2, 256 * _SUMS_A_LANE, 256, with_matrices=True),
        Capacity((256, 128, 64, 32), 4, numbers, 512 * _SUMS_A_LANE, 512, with_matrices=True),
        Capacity((256, 128, 64, 32, 16), 4, numbers, 2**16, 512),
    ]


def padded_length(length: int) -> int:
    """The stride for rows of a matrix in shared memory, at which a warp's reads never fall in one bank."""
    return length + (4 - length) % 8


def row_dimension(write: Write, rows: Axis) -> int | None:
    """The dimension of the target that the rows index, if there is just one and they fill it."""
    found = [dim for dim, index in enumerate(write.indices) if rows in index.axes]
    is_plain = len(found) == 1 and write.indices[found[0]] is variable(rows)
    return found[0] if is_plain and write.target.shape[found[0]] == rows.extent else None


def loads_of(loop: Loop) -> list[Expr]:
    def is_computed(node: Expr) -> bool:
        return node.varies and node.kind is not Kind.BUFFER and node not in loop.reloads

    nodes = (loop.reloads.get(node, node) for node in walk((write.value for write in loop.writes), is_computed))
    return [node for node in nodes if node.op == "load" and node.varies]


def laid_out(body: list[Loop], rows: Axis, outside: set[Expr], capacity: Capacity, must_fit: bool) -> Tiles | None:
    """`outside` has the buffers that other steps use. With `must_fit`, all buffers count as such."""
    writes = [write for loop in body for write in loop.writes]
    dimensions = {(write.target, row_dimension(write, rows)) for write in writes}
    ways = Counter(target for target, _ in dimensions)
    private = {each: dim for each, dim in dimensions if dim is not None and ways[each] == 1 and each not in outside}
    places = _places(body, {} if must_fit else private)
    lines = max((place.lines.stop for place in places.values()), default=0)
    sums = sum(math.prod(write.target.shape) for write in writes if rows not in write.kept)
    beside = _matrices_size(body, rows) if capacity.with_matrices else 0
    for size in capacity.sizes:
        needed = lines * (size + capacity.padding) + beside
        if needed <= capacity.numbers and (must_fit or sums <= capacity.sums) and 2 * size <= rows.extent:
            return Tiles(body, rows, size, size + capacity.padding, places, capacity.lanes, capacity.numbers)
    return None


def _matrices_size(body: Sequence[Loop], rows: Axis) -> int:
    """At most, with each one's transpose counted as itself."""
    factors = [each for step in body if isinstance(step, Multiply) for each in step.factors if rows not in each.axes]
    matrices = {
        (each.args[0] if each.varies else each, min(each.axes).extent, max(each.axes).extent) for each in factors
    }
    return sum(max(a * padded_length(b), b * padded_length(a)) for _, a, b in matrices)


def _places(body: Sequence[Loop], private: dict[Expr, int]) -> dict[Expr, Place]:
    twin = _twins(body, private)
    loads = [[(twin.get(load.args[0]), load.args[1:]) for load in loads_of(loop)] for loop in body]
    last_use = {}
    for number, loop in enumerate(body):
        used = [*(twin.get(write.target) for write in loop.writes), *(source for source, _ in loads[number])]
        last_use.update(dict.fromkeys(used, number))
    places: dict[Expr, Place] = {}
    live: list[Expr] = []
    for number, loop in enumerate(body):
        for write in loop.writes:
            target = write.target
            if twin.get(target) is not target or target in places:
                continue
            dying = (each for each in live if last_use[each] == number and private[each] == private[target])
            if replaced := next((each for each in dying if _can_overwrite(write, each, loads[number])), None):
                places[target] = places[replaced]
                live.remove(replaced)
            else:
                count = math.prod(target.shape) // target.shape[private[target]]
                places[target] = Place(_first_gap([places[each].lines for each in live], count), private[target])
            live.append(target)
        live = [each for each in live if last_use[each] > number]
    return {each: places[first] for each, first in twin.items()}


def _twins(body: Sequence[Loop], private: dict[Expr, int]) -> dict[Expr, Expr]:
    """For each private buffer, the first with the same contents. A loop may store a value that it also keeps."""
    counts = Counter(write.target for loop in body for write in loop.writes)
    twin = {}
    for loop in body:
        firsts: dict[tuple[object, ...], Expr] = {}
        for target, indices, value, _, operation, _ in (each for each in loop.writes if each.target in private):
            is_whole = counts[target] == 1 and not operation
            twin[target] = firsts.setdefault((target.shape, indices, value), target) if is_whole else target
    return twin


def _can_overwrite(write: Write, old: Expr, loads: Sequence[tuple[Expr | None, tuple[Expr, ...]]]) -> bool:
    """Whether each point of the loop reads only the element of `old` that it then stores."""
    read_at = {indices for source, indices in loads if source is old}
    is_whole = all(index.op == "axis" for index in write.indices) and not write.operation
    return is_whole and old.shape == write.target.shape and read_at == {write.indices}


def _first_gap(taken: Sequence[range], count: int) -> range:
    gaps = (range(start, start + count) for start in sorted(itertools.chain([0], (each.stop for each in taken))))
    return next(gap for gap in gaps if all(gap.stop <= each.start or each.stop <= gap.start for each in taken))
