"""Writes a list of steps as the body of a C function that one team runs."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

from cobnut._compiler.build.matrices import ROUTINE_SOURCES
from cobnut._compiler.emit.emit_loops import LoopWriter, braced, sequential_head
from cobnut._compiler.emit.emit_members import MemberWriter
from cobnut._compiler.emit.emit_values import Memory, Values
from cobnut._compiler.emit.template import hole, holes
from cobnut._compiler.emit.tiles import products
from cobnut._compiler.emit.tiles.writer import TileWriter, adding_parts
from cobnut._compiler.ir.algebra import mask_of
from cobnut._compiler.ir.evaluate import is_table
from cobnut._compiler.ir.expr import Expr, in_register, size
from cobnut._compiler.schedule.accesses import buffers_used
from cobnut._compiler.schedule.steps import (
    AddParts,
    Assign,
    Barrier,
    Fill,
    Loop,
    Multiply,
    PrefixSum,
    Repeat,
    Routine,
    Step,
    SumSegments,
    Tiles,
)

_SHORT_BODY = 48  # Lines. Iterations of a longer body need not overlap, since each has work to do while it waits.
_BARRIER = "TEAM_BARRIER();"
_SCALAR = re.compile(r"( *)const wide (\w+) = ")


class Emitter:
    def __init__(self, memory: Memory, parts: int = 1, capacity: int | None = None, simd: bool = False) -> None:
        """If `parts` teams share the steps, each knows its own as `part`. `capacity` is that of a `Signature`."""
        self.lines: list[str] = []
        self.work = 0  # Rough instructions, summed over lanes.
        self.width = 1  # Of the longest loop over lanes.
        self.shared = 0  # The words of `exchange` that it needs for more than sums across lanes.
        self.shared_numbers = 0  # That tiles need, beyond the kernel's own arrays.
        self._memory = memory
        self._values = Values(memory, simd)
        self.outlined = self._values.outlined
        self._written: set[Expr] = set()  # Since the last barrier.
        self._filled: set[Expr] = set()
        self._registers: list[Expr] = []
        self._offered: dict[str, Expr] = {}
        self._parts, self._capacity, self._simd = parts, capacity, simd

    def emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Multiply():
                    self._multiply(step)
                case Tiles():
                    self._tiles(step)
                case AddParts():
                    self._append(adding_parts(step, self._memory), set(), set(step.tiles.sums))
                case Loop():
                    self._loop(step)
                case Fill():
                    self._fill(step)
                case PrefixSum():
                    self._prefix_sum(step)
                case SumSegments():
                    self._sum_segments(step)
                case Routine():
                    self._routine(step)
                case Assign():
                    self._assign(step)
                case Repeat(side_by_side=True):
                    self._members(step)
                case Repeat():
                    self._repeat(step)
                case Barrier():
                    self._barrier()

    def scalars(self, nodes: Sequence[Expr]) -> list[str]:
        """Computes them, and returns their names."""
        self._values.begin(Loop((), None, []))
        names = [self._values.operand(node, narrow=False) for node in nodes]
        self._append(self._values.lines[0], self._values.reads, set())
        return names

    @contextlib.contextmanager
    def on_one_lane(self) -> Iterator[None]:
        """For scalar work that ends the function. Every warp would otherwise take its turn to repeat it."""
        before, self.lines = self.lines, []
        yield
        work = [line for line in self.lines if line != _BARRIER]
        self.lines = (
            before + [_BARRIER] * (len(work) < len(self.lines)) + (braced("if (LANE == 0)", work) if work else [])
        )

    def offer_scalars(self) -> None:
        """To the kernels that follow this one."""
        self._offered = self._values.costly_scalars()
        self._memory.offered.update(self._offered.values())

    def lines_that_hand_over(self) -> Iterator[str]:
        """`lines`, with a store of each offered scalar that a later kernel took."""
        for line in self.lines:
            yield line
            if (declared := _SCALAR.match(line)) and (node := self._offered.get(declared[2])) in self._memory.handed:
                place = hole(self._memory.handed[node])
                yield f"{declared[1]}if (LANE == 0 && part == 0) totals[{place}] = {declared[2]};"

    def save_registers(self) -> None:
        """For the kernels that follow this one."""
        for register in self._registers:
            array, offset = self._memory.start(register)
            self.lines.append(f"if (LANE == 0) {array}[{hole(offset)}] = {self._values.name_of(register)};")

    def _barrier(self) -> None:
        self.lines.append(_BARRIER)
        self._written, self._filled = set(), set()

    def _bind(self, register: Expr, name: str) -> None:
        self._values.bind(register, name)
        self._registers.append(register)

    def _assign(self, step: Assign) -> None:
        for write, value in zip(step.writes, self.scalars([write.value for write in step.writes]), strict=True):
            if step.declares:
                self._bind(write.target, self._values.new_name("state"))
            assignment = f"{self._values.name_of(write.target)} = {value};"
            self.lines.append(f"wide {assignment}" if step.declares else assignment)

    def _repeat(self, step: Repeat) -> None:
        self.scalars(step.scalars)
        if self._written:
            self._barrier()
        outside, registers = self.lines, list(self._registers)
        self.lines, counter = [], self._values.new_name("t")
        with self._values.scope(step.iteration):
            self._values.bind(step.iteration, counter)
            self.emit(step.body)
        # The next iteration overwrites what this one read, unless each iteration writes only to places of its own.
        simple = all(
            isinstance(each, Assign) or (isinstance(each, Loop) and not each.order and _keeps_only(each, step))
            for each in step.body
        )
        if not simple:
            self._barrier()
        head = sequential_head(step, counter, self._values.name_of(step.condition) if step.condition else None)
        overlaps = simple and len(self.lines) <= _SHORT_BODY and not step.condition
        self.lines = [*outside, *braced(f"{'OVERLAPPED' if overlaps else 'ROLLED'} {head}", self.lines)]
        self._registers = registers

    def _members(self, step: Repeat) -> None:
        self.scalars(step.scalars)
        writer = MemberWriter(step, self._values, self._memory, self._simd, self._parts)
        self.work += writer.work * step.iteration.attr[1]
        self.width = max(self.width, 2 * step.iteration.attr[1] - 1)  # A second round would double the time.
        self._append(writer.lines, writer.reads, writer.written)

    def _multiply(self, step: Multiply) -> None:
        self.outlined["products"] = products.support(self._simd)
        self.work += size(step.order)
        self.width = max(self.width, size(step.writes[0].kept) // 4)
        self._append([products.whole_product(step, self._memory)], buffers_used([step], []), {step.writes[0].target})

    def _tiles(self, step: Tiles) -> None:
        self.outlined["products"] = products.support(self._simd)
        writer = TileWriter(step, self._values, self._memory, self._simd)
        for register, name in writer.registers.items():
            self._bind(register, name)
        self.work += writer.work
        self.width = max(self.width, step.rows.extent)
        self.shared_numbers = max(self.shared_numbers, writer.numbers if step.lanes else 0)
        written = {write.target for loop in step.body for write in loop.writes if not in_register(write.target)}
        self._append(writer.lines, buffers_used([step], []), written)

    def _routine(self, step: Routine) -> None:
        if source := ROUTINE_SOURCES.get(step.name):
            self.outlined[source] = source
        arguments = [*map(self._memory.pointer, (step.target, *step.operands)), *map(hole, step.sizes)]
        self._append([f"{step.name}({', '.join(arguments)});"], {step.target, *step.operands}, {step.target})
        self.work += math.prod(step.target.shape) * step.sizes[1]

    def _append(self, lines: list[str], reads: set[Expr], writes: set[Expr]) -> None:
        if reads & self._written or writes & self._filled:
            self._barrier()
        self.lines += lines
        self._written |= writes

    def _fill(self, step: Fill) -> None:
        count, (array, offset) = math.prod(step.target.shape), self._memory.start(step.target)
        loop = f"FOR_LANES(i, {hole(count)}) {array}[{hole(offset)} + i] = {hole(step.value)};"
        self._append([loop], set(), {step.target})
        self._filled.add(step.target)

    def _prefix_sum(self, step: PrefixSum) -> None:
        shape, dim = step.target.shape, step.dim
        extents = holes([math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])])
        call = f"scan_in_place({step.operation}, {self._memory.pointer(step.target)}, {extents}, exchange);"
        self._append([call], {step.target}, {step.target})

    def _sum_segments(self, step: SumSegments) -> None:
        *rest, groups = step.target.shape
        tables = [self._memory.tables.of_buffer(each, "indices") for each in step[2:] if each]
        pointers = [
            *map(self._memory.pointer, (step.target, step.partial)),
            *(f"{name} + {hole(at)}" for name, at in tables),
            *(["1"] if step.places else ["0", "0"]),
        ]
        sizes, part = holes([math.prod(rest), groups, step.partial.shape[-1]]), "part" if self._parts > 1 else "0"
        call = f"sum_segments({', '.join(pointers)}, {sizes}, {part}, {self._parts}, exchange);"
        self._append([call], {step.partial}, {step.target})

    def _row_count(self, loop: Loop) -> str | None:
        """C that reads where the lanes may stop, if the loop does nothing but add up masked rows of padded data."""
        rows = loop.lane_axis
        if not rows or rows.extent != self._capacity or loop.is_flat or loop.tile:
            return None
        masks = []
        for write in loop.writes:
            mask = mask_of(write.value)
            if write.operation != "SUM" or rows in write.kept or not (mask and is_table(mask) and mask.axes == {rows}):
                return None
            masks.append(mask)
        array, offset = self._memory.tables.of_row_count(masks, rows)
        return f"{array}[{hole(offset)}]"

    def _loop(self, loop: Loop) -> None:
        writer = LoopWriter(loop, self._values, self._row_count(loop))
        for register, name in writer.registers.items():
            self._bind(register, name)
        self.work += sum(cost * size(loop.order[:depth]) for depth, cost in enumerate(self._values.costs))
        self.width = max(self.width, loop.lane_axis.extent if loop.lane_axis else 1)
        self.shared = max(self.shared, writer.scatters.shared)
        written = {write.target for write in loop.writes if not in_register(write.target)}
        self._append(writer.lines, self._values.reads, written)


def _keeps_only(loop: Loop, repeat: Repeat) -> bool:
    return all(repeat.iteration in write.indices for write in loop.writes)
