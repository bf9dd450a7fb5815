"""Several scatters by different keys, in one pass over the rows: no atomics, and the same bits on every run.

No order of the rows suits crossed factors all at once. So a team computes a tile of rows, holds the values that are to
be scattered, and then adds them up for each key. A CPU adds them to their groups one by one. On a GPU the host has
sorted each tile by each key, and a lane takes an equal stretch of that order, however unequal the groups. It sums each
*piece*, a run of one group within its stretch, and a second step sums each group's pieces.
"""

import math
from collections.abc import Sequence

import torch

from cobnut._compiler.ir.algebra import as_index
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, buffer, constant, walk
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.ir.substitute import load, replace
from cobnut._compiler.schedule.segments import segment_tables
from cobnut._compiler.schedule.steps import SLOT_ROWS, WARP, Loop, SumSegments, Tile, Write

_CPU_TILE, _FEWEST_ON_A_CPU, _FEWEST_ON_A_GPU = 256, 2**10, 2**14  # Rows.
_MOST_ON_A_GPU = 7  # Values to scatter from a row. With more, a tile is so short that nearly every row is a piece.
_SECTOR = 8  # Numbers.
_MOST_HELD = 23  # Numbers, by each lane. Eight warps then fit in the 48 KiB of shared memory that any block may have.


def tile_for(writes: Sequence[Write], simd: bool, room: int | None) -> int | None:
    """The rows of a tile, if these writes over one domain are best done in tiles."""
    keys, held = {write.key for write in writes if write.key}, {write.value for write in writes if write.key}
    if len(keys) < 2 or len(writes[0].domain) != 1 or len(held) > (_MOST_HELD if simd else _MOST_ON_A_GPU):
        return None
    rows = writes[0].domain[0].extent
    if simd:  # Adding one by one would lose too many of float32's digits.
        return _CPU_TILE if rows >= _FEWEST_ON_A_CPU and torch.get_default_dtype() == torch.float64 else None
    if not room or rows < _FEWEST_ON_A_GPU:
        return None
    # With an odd stretch, lanes that read neighbouring stretches use different banks of shared memory.
    return WARP * min(-(-rows // room) | 1, (_MOST_HELD // len(held) - 1) | 1)


def may_reorder(writes: Sequence[Write]) -> bool:
    """Whether no memory of the kernel's is written or read in the order of the rows."""
    nodes = walk((write.value for write in writes), lambda node: bool(node.axes) and node.varies)
    loads = (node for node in nodes if node.op == "load" and node.varies)
    in_order = any(index.axes and not index.data_size for node in loads for index in node.args[1:])
    return not in_order and not any(write.kept for write in writes)


def reordered(writes: Sequence[Write], tile: int) -> list[Write]:
    """With the rows in an order that gives each tile few groups of the two largest factors."""
    (rows,) = writes[0].domain
    sizes = {write.key: write.target.shape[-1] for write in writes if write.key}
    first, second = sorted(sizes, key=lambda key: -sizes[key])[:2]
    band = tile * max(1, int(math.sqrt(rows.extent / tile * sizes[second] / sizes[first])))
    order = evaluate(first, [rows]).argsort(stable=True)
    order = order[
        (torch.arange(rows.extent) // band * sizes[second] + evaluate(second, [rows])[order]).argsort(stable=True)
    ]
    changes, axes = {variable(rows): _column(order, rows, rows.extent)}, frozenset([rows])
    return [
        write._replace(value=replace(write.value, changes, axes), key=write.key and replace(write.key, changes, axes))
        for write in writes
    ]


def in_pieces(writes: Sequence[Write], tile: int) -> tuple[Loop, list[SumSegments]]:
    """A GPU's loop, whose scatters go to pieces, and the steps that finish them."""
    (rows,) = writes[0].domain
    loop = Loop((rows,), rows, [write for write in writes if not write.key], tile=(tiles := Tile(tile, {})))
    finishes = []
    for key, groups in dict.fromkeys((write.key, write.target.shape[-1]) for write in writes if write.key):
        room = min(tile, -(-(groups + WARP) // _SECTOR) * _SECTOR)  # For a tile's pieces, whatever the groups' sizes.
        most = -(-rows.extent // tile) * room
        piece_of_row, slots, places, counts = _pieces(evaluate(key, [rows]), groups, tile, room)
        piece = _column(piece_of_row, rows, most)
        tables = *segment_tables(counts, most), constant(torch.cat([places, places.new_zeros(most - len(places))]))
        tiles.slots[piece] = constant(slots)
        for write in (each for each in writes if each.key is key and each.target.shape[-1] == groups):
            partial = buffer("partial", (write.target,), None, (most,))
            loop.writes.append(write._replace(target=partial, key=piece))
            finishes.append(SumSegments(write.target, partial, *tables))
    return loop, finishes


def _column(values: torch.Tensor, rows: Axis, extent: int) -> Expr:
    return as_index(load(constant(values), [variable(rows)]), extent)


def _pieces(keys: torch.Tensor, groups: int, tile: int, room: int) -> tuple[torch.Tensor, ...]:
    """Each row's piece, the lanes' slots, the pieces in the order of their groups, and how many each group has.

    A tile's pieces lie in the order in which they end. Stores to scattered places would take several times as long.
    """
    count, stretch, places = len(keys), tile // WARP, torch.arange(len(keys))
    order = (places // tile * groups + keys).argsort(stable=True)
    ends = (keys[order] != keys[order].roll(-1)) | (places % stretch == stretch - 1) | (places == count - 1)

    def by_turn(values: torch.Tensor) -> torch.Tensor:
        return torch.cat([values, values.new_zeros(-count % tile)]).reshape(-1, WARP, stretch).mT.reshape(-1, tile)

    ending = by_turn(ends)
    numbers = ending.cumsum(1) - 1
    slots = by_turn(order % tile) + SLOT_ROWS * torch.where(ending, numbers, -1)
    pieces = (numbers.view(-1, stretch, WARP).mT.flatten()[:count] + places // tile * room)[ends]
    piece_of_row = torch.empty_like(order).index_put_((order,), pieces[ends.cumsum(0) - ends.long()])
    group_of_piece = keys[order[ends]]
    counts = torch.bincount(group_of_piece, minlength=groups)
    return piece_of_row, slots.flatten(), pieces[group_of_piece.argsort(stable=True)], counts
