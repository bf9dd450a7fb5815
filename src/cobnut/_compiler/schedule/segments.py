"""Turns a scatter by a data index into a segmented sum: no atomics, and the same bits on every run.

The host sorts the rows by group and cuts each group into chunks of equal length, padding its last. A lane
sums a chunk, and a second step sums each group's chunks. One huge group is just many chunks, and a value that
is gathered by the same index is read once a chunk. Sizes depend on shapes alone, so new data compile nothing.
"""

import math
from collections.abc import Sequence

import torch

from cobnut._compiler.ir.algebra import as_index, select
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, buffer, constant
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.ir.substitute import load, replace
from cobnut._compiler.schedule.steps import SumSegments, Write

_SHORT_CHUNK = 4
LONG_SEGMENT = 32
"""A group with more chunks than this is summed by the whole team."""


def segment_tables(counts: torch.Tensor, most: int) -> tuple[Expr, Expr]:
    """A `SumSegments`' starts and long groups, for groups with these `counts` among at `most` so many chunks."""
    long_groups = (counts > LONG_SEGMENT).nonzero().flatten()
    padding = torch.full([most // LONG_SEGMENT + 1 - len(long_groups)], -1)
    return constant(torch.cat([counts.new_zeros(1), counts.cumsum(0)])), constant(torch.cat([long_groups, padding]))


def has_few_rows_a_group(scatter: Write) -> bool:
    return scatter.target.attr[1][0].extent <= _SHORT_CHUNK * scatter.target.shape[-1]


def without_chunks(writes: Sequence[Write]) -> tuple[list[Write], list[SumSegments]]:
    """For groups of a few rows, such as a graph's edges: the values are stored, and each group gathers its own."""
    stores: dict[tuple[Expr, ...], Write] = {}
    finishes, tables = [], dict[tuple[Expr, int], tuple[Expr, ...]]()
    for write, key in ((each, each.key) for each in writes if each.key):
        rows, (*rest, groups) = write.target.attr[1][0], write.target.shape
        if (key, groups) not in tables:
            sorted_keys, order = evaluate(key, [rows]).sort(stable=True)
            counts = torch.bincount(sorted_keys, minlength=groups)
            tables[key, groups] = (*segment_tables(counts, rows.extent), constant(order))
        partial, indices = (
            buffer("partial", (write.target,), None, (*rest, rows.extent)),
            (*write.indices, variable(rows)),
        )
        store = stores.setdefault((write.value, *indices), Write(partial, indices, write.value, write.domain))
        finishes.append(SumSegments(write.target, store.target, *tables[key, groups]))
    return [*(write for write in writes if not write.key), *stores.values()], finishes


class Chunks:
    """The rows of one loop, in chunks that each belong to one group."""

    def __init__(self, key: Expr, rows: Axis, groups: int, room: int | None) -> None:
        occupied = min(groups, rows.extent)
        # Long chunks waste padding, short ones cost a gather and a partial sum each.
        length = max(1, int(math.sqrt(2 * rows.extent / occupied)))
        if room:  # With few chains, shorter chunks occupy more of a GPU.
            length = min(length, max(_SHORT_CHUNK, -(-rows.extent // room)))
        most_chunks = (rows.extent + occupied * (length - 1)) // length  # Whatever the sizes of the groups.
        count = -(-most_chunks // 8) * 8
        self._rows, self._step, self.lane_axis = rows, Axis(length, -1), Axis(count, -2)

        group_of_row, order = evaluate(key, [rows]).sort(stable=True)
        sizes = torch.bincount(group_of_row, minlength=groups)
        chunk_counts = -(-sizes // length)
        shift = (chunk_counts.cumsum(0) - chunk_counts) * length - (sizes.cumsum(0) - sizes)
        slots = torch.arange(rows.extent) + shift[group_of_row]
        row_of_slot = torch.full([count * length], -1).index_put_((slots,), order).reshape(count, length)
        group_of_chunk = sizes.new_zeros(count).index_put_((slots // length,), group_of_row)

        slot = [variable(self.lane_axis), variable(self._step)]
        self._occupied = load(constant(row_of_slot >= 0), slot)
        self._starts, self._long_groups = segment_tables(chunk_counts, count)
        self._replacements = {
            variable(rows): as_index(load(constant(row_of_slot.clamp(min=0)), slot), rows.extent),
            key: as_index(load(constant(group_of_chunk), slot[:1]), groups),
        }

    def reorder(self, value: Expr) -> Expr:
        return replace(value, self._replacements, frozenset([self._rows]))

    def rewrite(self, write: Write) -> tuple[Write, SumSegments | None]:
        """A sum over the rows as a sum over the chunks, and the step that then finishes a scatter."""
        others = tuple(axis for axis in write.domain if axis != self._rows)
        domain = (*others, *([self._step] if self._step.extent > 1 else []), self.lane_axis)
        value = select(self._occupied, self.reorder(write.value), 0)
        if write.key is None:
            return write._replace(value=value, domain=domain), None
        partial = buffer("partial", (write.target,), None, (*write.target.shape[:-1], self.lane_axis.extent))
        finish = SumSegments(write.target, partial, self._starts, self._long_groups)
        return Write(partial, (*write.indices, variable(self.lane_axis)), value, domain, "SUM"), finish
