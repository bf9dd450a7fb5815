"""Writes a run of steps as one loop over tiles of rows, with the macros of `tiles.h`.

A tile begins at the row `first`, and `own` counts from there; `start` is where it would begin if it did not overlap.
Each lane keeps its share of every sum over the rows until the last tile has passed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from cobnut._compiler.emit.emit_loops import FOLD, braced
from cobnut._compiler.emit.emit_values import Memory, Values
from cobnut._compiler.emit.template import hole
from cobnut._compiler.emit.tiles import products
from cobnut._compiler.emit.tiles.products import Matrix
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, constant, in_register, size
from cobnut._compiler.ir.positions import flatten, row_major
from cobnut._compiler.schedule.steps import IDENTITY, WARP, AddParts, Loop, Multiply, Tiles, Write
from cobnut._compiler.schedule.tile_memory import loads_of, padded_length


class TileWriter:
    """`lines` is the C, and `registers` names the totals that it leaves in every lane."""

    def __init__(self, step: Tiles, values: Values, memory: Memory, simd: bool) -> None:
        self._step, self._values, self._memory, self._simd = step, values, memory, simd
        self.work = 0
        self.registers: dict[Expr, str] = {}
        self.numbers = step.stride * max((place.lines.stop for place in step.places.values()), default=0)
        self._scalars: list[str] = []  # These outlive the step.
        self._starts: list[str] = []
        self._endings: list[str] = []
        self._tables: dict[Expr, tuple[str, int]] = {}
        self._copies: dict[tuple[object, ...], int] = {}
        with values.placing(dict.fromkeys(step.places, self._element)):
            body = self._body()
        rows = f"{hole(step.rows.extent)}, {step.size}, {'part' if step.parts > 1 else 0}, {step.parts}"
        ready = ["TEAM_BARRIER();"] if self._copies else []
        loop = [*self._tile(), *self._starts, *ready, *braced(f"FOR_ROW_TILES({rows})", body), *self._endings]
        self.lines = [*self._scalars, "{", *("    " + line for line in loop), "}", *self._totals()]

    def _tile(self) -> list[str]:
        if not self.numbers:
            return []
        if self._simd:
            return [f"SHARED_ARRAY(real, tile, {self.numbers});"]
        if self._step.lanes:
            return ["LAUNCH_SHARED_ARRAY(real, tile);"]
        start, parts = hole(self._memory.reserve(self._step.parts * self.numbers)), self._step.parts
        return [f"WORK real *tile = scratch + {start}{f' + part * {self.numbers}' if parts > 1 else ''};"]

    def _body(self) -> list[str]:
        """The steps, with a barrier wherever one uses memory that another has written, or overwrites what one read."""
        lines, read, written = [], set[object](), set[object]()
        for loop in self._step.body:
            reads = self._memory_of([load.args[0] for load in loads_of(loop)])
            writes = self._memory_of([write.target for write in loop.writes])
            if (reads | writes) & written or writes & read:
                lines.append("TEAM_BARRIER();")
                read, written = set(), set()
            lines += self._product(loop) if isinstance(loop, Multiply) else self._loop(loop)
            read, written = read | reads, written | writes
        return [*lines, "TEAM_BARRIER();"]

    def _memory_of(self, buffers: Sequence[Expr]) -> set[object]:
        places = self._step.places
        return {part for each in buffers for part in (places[each].lines if each in places else [each])}

    def _line(self, source: Expr, indices: Sequence[Expr]) -> Expr:
        """Where in the tile the line with this element begins."""
        (lines, dim), stride = self._step.places[source], self._step.stride
        strides = [stride * each for each in row_major(source.shape[:dim] + source.shape[dim + 1 :])]
        return flatten([*indices[:dim], *indices[dim + 1 :]], strides, lines.start * stride)

    def _element(self, source: Expr, indices: Sequence[Expr]) -> str:
        return f"tile[{self._values.operand(self._line(source, indices), False)} + own]"

    def _destination(self, target: Expr) -> str:
        """The address of a sum over the rows, or of this team's part of it."""
        if self._step.parts == 1:
            return self._memory.pointer(target)
        return f"{self._memory.pointer(self._step.partial(target))} + part * {math.prod(target.shape)}"

    def _product(self, step: Multiply) -> list[str]:
        (row, inner, column), (write,), rows = step.order, step.writes, self._step.rows
        left, right = map(self._factor, step.factors)
        arguments = products.arguments(step, left, right, {rows: self._step.size})
        self.work += size(step.order)
        if inner != rows:
            result = self._in_tile(write.target, write.indices)
            result = result or self._from_first(products.in_buffer(self._memory, write.target, write.indices))
            return [f"MULTIPLY({result.along(row)}, {arguments});"]
        sums = self._values.new_name("sums")
        self._starts.append(f"PRODUCT_SUMS({sums}, {row.extent}, {column.extent});")
        self._endings.append(f"STORE_SUMS({self._destination(write.target)}, {sums}, {row.extent}, {column.extent});")
        return [f"ADD_PRODUCT({sums}, {arguments}, repeated);"]

    def _factor(self, factor: Expr) -> Matrix:
        if factor.varies and (found := self._in_tile(factor.args[0], factor.args[1:])):
            return found
        if not factor.varies and self._step.rows in factor.axes:
            return self._data(factor)
        whole = products.in_memory(self._memory, factor, sorted(factor.axes))
        return self._from_first(whole) if self._step.rows in factor.axes else self._nearby(whole)

    def _data(self, factor: Expr) -> Matrix:
        """Laid out tile after tile, so that each is one stretch of memory."""
        (columns, rows), tile = sorted(factor.axes), self._step.size
        if factor not in self._tables:
            firsts = torch.arange(0, rows.extent, tile).clamp(max=rows.extent - tile)
            tiles = evaluate(factor, [columns, rows])[:, firsts[:, None] + torch.arange(tile)].transpose(0, 1)
            self._tables[factor] = self._memory.tables.of_buffer(constant(tiles), "reals")
        array, offset = self._tables[factor]
        return Matrix(array, f"{hole(offset)} + start * {columns.extent}", {columns: tile, rows: 1})

    def _in_tile(self, source: Expr, indices: Sequence[Expr]) -> Matrix | None:
        if source not in self._step.places:
            return None
        lines = products.strided("tile", self._line(source, indices))
        return lines._replace(strides={**lines.strides, self._step.rows: 1})

    def _from_first(self, matrix: Matrix) -> Matrix:
        return matrix._replace(offset=f"{matrix.offset} + first * {hole(matrix.strides[self._step.rows])}")

    def _nearby(self, matrix: Matrix) -> Matrix:
        """A small matrix, from a copy in shared memory if there is room. One copy serves for its transpose too."""
        along, down = sorted(matrix.strides, key=matrix.strides.__getitem__)
        length, stride = along.extent, padded_length(along.extent)
        key = (matrix.array, matrix.offset, length, down.extent, matrix.strides[along], matrix.strides[down])
        if key not in self._copies:
            if not self._step.lanes or self.numbers + down.extent * stride > self._step.capacity:
                return matrix
            start = self._copies[key] = self.numbers
            self.numbers += down.extent * stride
            place = f"{matrix.offset} + i / {length} * {matrix.strides[down]} + i % {length} * {matrix.strides[along]}"
            copy = f"tile[{start} + i / {length} * {stride} + i % {length}] = {matrix.array}[{place}];"
            self._starts.append(f"FOR_LANES_UNROLLED(i, {down.extent * length}) {copy}")
        return Matrix("tile", str(self._copies[key]), {along: 1, down: stride})

    def _loop(self, loop: Loop) -> list[str]:
        rows, values = self._step.rows, self._values
        columns = [axis for axis in loop.order if axis != rows]
        of_rows = [write for write in loop.writes if write.operation and rows in write.kept]
        owns_rows = not columns or (bool(of_rows) and not self._simd)
        order = (rows, *columns) if owns_rows else (*columns, rows)
        values.begin(replace(loop, order=order, lane_axis=rows))
        if not columns:
            lines = self._over_rows(loop.writes)
        else:
            lines = (self._owning_rows if owns_rows else self._owning_columns)(loop.writes, columns[0])
        self._scalars += values.lines[0]
        self.work += sum(cost * size(order[:depth]) for depth, cost in enumerate(values.costs))
        return lines

    def _statements(self, writes: Sequence[Write], sums: dict[Write, str]) -> list[str]:
        """What each point does. A reduction that `sums` does not name is folded into its target."""
        lines = []
        for write in writes:
            value = self._values.operand(write.value, narrow=False)
            place = sums.get(write) or self._values.element(write.target, write.indices)
            if self._step.rows not in write.kept:
                lines.append(f"{place} += own >= repeated ? {value} : 0;")
            else:
                lines.append(FOLD[write.operation].format(place, value) if write.operation else f"{place} = {value};")
        return list(dict.fromkeys(lines))

    def _register_sums(self, writes: Sequence[Write]) -> dict[Write, str]:
        names = {write: self._values.new_name("sum") for write in writes if in_register(write.target)}
        self._scalars += [f"wide {name};" for name in names.values()]
        self._starts += [f"wide {name}_slots[SUM_SLOTS] = {{0}};" for name in names.values()]
        self._endings += [f"{name} = sum_of_slots({name}_slots);" for name in names.values()]
        self.registers |= {write.target: name for write, name in names.items()}
        return {write: f"{name}_slots[SUM_SLOT]" for write, name in names.items()}

    def _column_sum(self, target: Expr) -> str:
        name, (count,) = self._values.new_name("sum"), target.shape
        self._starts.append(f"wide {name}[GROUP_TURNS({count})][SUM_SLOTS] = {{{{0}}}};")
        ending = [
            f"wide total = sum_of_slots({name}[turn]);",
            f"GROUP_REDUCE(SUM, total, {count});",
            f"if (i0 < {count} && LEADS_GROUP({count})) ({self._destination(target)})[i0] = total;",
        ]
        self._endings += braced(f"FOR_TURNS(i0, {count})", ending)
        return f"{name}[turn][SUM_SLOT]"

    def _row(self) -> str:
        return f"const int {self._values.index_name(self._step.rows)} = first + own;"

    def _over_rows(self, writes: Sequence[Write]) -> list[str]:
        statements = self._statements(writes, self._register_sums(writes))
        return braced(f"FOR_TILE_ROWS(own, {self._step.size})", [self._row(), *self._values.lines[1], *statements])

    def _owning_columns(self, writes: Sequence[Write], columns: Axis) -> list[str]:
        values, count, tile = self._values, columns.extent, self._step.size
        own = {write: self._column_sum(write.target) for write in writes if write.kept == {columns}}
        statements = self._statements(writes, self._register_sums(writes) | own)
        of_rows = [write for write in writes if write.operation and self._step.rows in write.kept]
        starts = [f"{values.element(write.target, write.indices)} = {_identity(write)};" for write in of_rows]
        fills = braced(f"FOR_TILE_ROWS(own, {tile})", [self._row(), *starts]) if starts else []
        down = braced(f"FOR_GROUP(own, {tile}, {count})", [self._row(), *values.lines[2], *statements])
        return [*fills, *braced(f"FOR_TURNS(i0, {count}) if (i0 < {count})", values.lines[1] + down)]

    def _owning_rows(self, writes: Sequence[Write], columns: Axis) -> list[str]:
        values, tile = self._values, self._step.size
        own = {write: values.new_name("sum") for write in writes if write.operation and write.kept}
        statements = self._statements(writes, self._register_sums(writes) | own)
        stores = [f"{values.element(write.target, write.indices)} = {name};" for write, name in own.items()]
        across = braced(f"FOR_GROUP(i1, {columns.extent}, {tile})", values.lines[2] + statements)
        row = [
            self._row(),
            *(f"wide {name} = {_identity(write)};" for write, name in own.items()),
            *braced(f"if (own < {tile})", values.lines[1] + across),
            *(f"GROUP_REDUCE({write.operation}, {name}, {tile});" for write, name in own.items()),
            *braced(f"if (own < {tile} && LEADS_GROUP({tile}))", stores),
        ]
        return braced(f"FOR_TURNS(own, {tile})", row)

    def _totals(self) -> list[str]:
        lines, pairs = [], list(self.registers.items())
        for batch in (pairs[start : start + WARP] for start in range(0, len(pairs), WARP)):
            totals = self._values.new_name("totals")
            lines.append(f"wide {totals}[] = {{{', '.join(name for _, name in batch)}}};")
            lines.append(f"TEAM_REDUCE(SUM, {totals}, {len(batch)}, exchange);")
            for place, (target, name) in enumerate(batch):
                shared = self._step.parts > 1
                lines.append(
                    f"{f'if (LANE == 0) *({self._destination(target)})' if shared else name} = {totals}[{place}];"
                )
        if self._step.parts > 1:
            self.registers = {}
        return lines


def adding_parts(step: AddParts, memory: Memory) -> list[str]:
    """A lane owns one element of one of the sums, which each begin a warp of their own."""
    targets, tiles = step.tiles.sums, step.tiles
    counts = [math.prod(target.shape) for target in targets]
    *starts, end = itertools.accumulate((count + -count % WARP for count in counts), initial=0)
    cases = [
        f"if (i >= {start} && i < {start + count}) ({memory.pointer(target)})[i - {start}] = "
        f"sum_of_parts({memory.pointer(tiles.partial(target))} + i - {start}, {count}, {tiles.parts});"
        for target, start, count in zip(targets, starts, counts, strict=True)
    ]
    first = "part * LANES + LANE" if step.parts > 1 else "LANE"
    return braced(f"for (int i = {first}; i < {end}; i += {step.parts} * LANES)", cases)


def _identity(write: Write) -> str:
    return hole(IDENTITY[str(write.operation)])
