"""Writes a list of steps as the body of a C function that one team runs."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cobnut.compiler.emit_values import Memory, Values, number
from cobnut.compiler.expr import Expr, size
from cobnut.compiler.steps import IDENTITY, SHORT_LOOP, Fill, Loop, Scan, Step, SumSegments, Write

_SIMD_OPERATOR = {"SUM": "+", "PRODUCT": "*", "MAXIMUM": "max"}
_FOLD = {"SUM": "{0} += {1};", "PRODUCT": "{0} *= {1};", "MAXIMUM": "{0} = {1} > {0} ? {1} : {0};"}
_SMALL_BODY = 120  # Rough instructions.
_TEAM_BATCH = 32  # The most values that one TEAM_REDUCE takes.

Accumulators = list[tuple[str, Write]]


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


class Emitter:
    def __init__(self, memory: Memory) -> None:
        self.lines: list[str] = []
        self.work = 0  # Rough instructions, summed over lanes.
        self.width = 1  # Of the longest loop over lanes.
        self._memory = memory
        self._values = Values(memory)
        self.outlined = self._values.outlined
        self._written: set[Expr] = set()  # Since the last barrier.
        self._filled: set[Expr] = set()

    def emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                lines = self._loop(step)
                self._append(
                    lines,
                    self._values.reads,
                    {write.target for write in step.writes if not _in_register(write)},
                )
            elif isinstance(step, Fill):
                self._fill(step)
            elif isinstance(step, Scan):
                self._scan(step)
            else:
                self._sum_segments(step)

    def finish(self, returned: Expr) -> None:
        self._values.begin(Loop((), None, []))
        value = self._values.operand(returned, narrow=False)
        self._append([*self._values.lines[0], f"return {value};"], self._values.reads, set())

    def _append(self, lines: list[str], reads: set[Expr], writes: set[Expr]) -> None:
        if reads & self._written or writes & self._filled:
            self.lines.append("TEAM_BARRIER();")
            self._written, self._filled = set(), set()
        self.lines += lines
        self._written |= writes

    def _fill(self, step: Fill) -> None:
        count, (array, offset) = math.prod(step.target.shape), self._memory.start(step.target)
        self._append([f"FOR_LANES(i, {count}) {array}[{offset} + i] = {number(step.value)};"], set(), {step.target})
        self._filled.add(step.target)

    def _scan(self, step: Scan) -> None:
        shape, dim = step.target.shape, step.dim
        extents = f"{math.prod(shape[:dim])}, {shape[dim]}, {math.prod(shape[dim + 1 :])}"
        call = f"scan_in_place({step.operation}, {self._memory.pointer(step.target)}, {extents}, exchange);"
        self._append([call], {step.target}, {step.target})

    def _sum_segments(self, step: SumSegments) -> None:
        *rest, groups = step.target.shape
        tables = [self._memory.tables.of_buffer(each, "indices") for each in (step.starts, step.long_groups)]
        pointers = [
            *map(self._memory.pointer, (step.target, step.partial)),
            *(f"{name} + {at}" for name, at in tables),
        ]
        call = f"sum_segments({', '.join(pointers)}, {math.prod(rest)}, {groups}, {step.partial.shape[-1]}, exchange);"
        self._append([call], {step.partial}, {step.target})

    def _loop(self, loop: Loop) -> list[str]:
        values, innermost = self._values, len(loop.order)
        values.begin(loop)
        accumulators: list[Accumulators] = [[] for _ in range(innermost + 1)]  # By the depth that declares them.
        body = []
        for write in loop.writes:
            value = values.operand(write.value, narrow=False)
            if write.operation and loop.depth_of(write) < innermost:
                name = values.new_name("sum")
                accumulators[loop.depth_of(write)].append((name, write))
                body.append(_FOLD[write.operation].format(name, value))
            else:
                body.append(self._store(loop, write, value))
        endings = [self._ending(loop, depth, each) for depth, each in enumerate(accumulators)]
        lines = values.lines[innermost] + (body if loop.order else ["if (LANE == 0) {", *_indented(body), "}"])
        for depth in reversed(range(innermost)):
            starts = [f"wide {name} = {number(IDENTITY[str(write.operation)])};" for name, write in accumulators[depth]]
            head = self._head(loop, depth, [each for level in accumulators[: depth + 1] for each in level])
            lines = [*values.lines[depth], *starts, head + " {", *_indented(lines), "}", *endings[depth]]
        self.work += sum(cost * size(loop.order[:depth]) for depth, cost in enumerate(values.costs))
        self.width = max(self.width, loop.lane_axis.extent if loop.lane_axis else 1)
        return lines

    def _head(self, loop: Loop, depth: int, enclosing: Accumulators) -> str:
        axis = loop.order[depth]
        index = self._values.index_name(axis)
        if axis != loop.lane_axis:
            short = loop.order[0] == loop.lane_axis and size(loop.order[1:]) <= SHORT_LOOP
            return f"{'SHORT_LOOP ' if short else ''}for (int {index} = 0; {index} < {axis.extent}; {index}++)"
        clauses = [
            f", reduction({_SIMD_OPERATOR[operation]}: {', '.join(names)})"
            for operation, names in _by_operation(enclosing).items()
        ]
        small = depth + 1 == len(loop.order) and self._values.costs[-1] <= _SMALL_BODY
        return f"FOR_LANES{'_UNROLLED' if small else ''}({index}, {axis.extent}{''.join(clauses)})"

    def _store(self, loop: Loop, write: Write, value: str) -> str:
        element = self._values.element(write.target, write.indices)
        return (
            _FOLD[str(write.operation)].format(element, value)
            if loop.adds_to_memory(write)
            else f"{element} = {value};"
        )

    def _ending(self, loop: Loop, depth: int, accumulators: Accumulators) -> list[str]:
        """Combines accumulators across lanes if the lanes shared their loop, and puts them in their places."""
        shared = loop.lane_axis in loop.order[depth:]
        lines = []
        for operation, names in _by_operation(accumulators).items() if shared else ():
            for start in range(0, len(names), _TEAM_BATCH):
                batch, totals = names[start : start + _TEAM_BATCH], self._values.new_name("totals")
                lines.append(f"wide {totals}[] = {{{', '.join(batch)}}};")
                lines.append(f"TEAM_REDUCE({operation}, {totals}, {len(batch)}, exchange);")
                lines += [f"{name} = {totals}[{place}];" for place, name in enumerate(batch)]
        for name, write in accumulators:
            if _in_register(write):
                self._values.bind(write.target, name)
            else:
                lines.append(("if (LANE == 0) " if shared else "") + self._store(loop, write, name))
        return lines


def _in_register(write: Write) -> bool:
    return write.target.op == "reduction" and not write.target.shape


def _by_operation(accumulators: Accumulators) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, write in accumulators:
        names[str(write.operation)].append(name)
    return names
