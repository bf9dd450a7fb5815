"""Schedules and stages as text that reads like Python."""

from collections.abc import Iterator, Sequence

from cobnut._compiler.build.externals import external_of
from cobnut._compiler.inspection.print_expressions import ExpressionPrinter
from cobnut._compiler.ir.expr import Expr, Kind, walk
from cobnut._compiler.schedule.stages import Stage, kernels_of
from cobnut._compiler.schedule.steps import (
    AddParts,
    Assign,
    Barrier,
    CallTorch,
    Fill,
    Loop,
    Multiply,
    PrefixSum,
    Repeat,
    Routine,
    Step,
    SumSegments,
    Tiles,
    Write,
)

_ASSIGNMENTS = {None: "=", "SUM": "+=", "PRODUCT": "*=", "MAXIMUM": "max="}


def schedule_text(steps: Sequence[Step], scalars: Sequence[Expr] = ()) -> str:
    printer = _SchedulePrinter(steps, scalars)
    printer.steps(steps)
    printer.end(scalars)
    return "\n".join(printer.lines)


def segments_text(writes: list[Write], finishes: Sequence[SumSegments]) -> str:
    """The order of the loops is not chosen yet, but lanes will divide the chunks."""
    return schedule_text([Loop(writes[0].domain, writes[0].domain[-1], writes), *finishes])


def stages_text(stages: Sequence[Stage | CallTorch], scalars: Sequence[Expr]) -> str:
    kernels = [stage for stage in stages if isinstance(stage, Stage)]
    printer = _SchedulePrinter([step for stage in kernels for step in stage.steps], scalars)
    for number, kernel in enumerate(kernels_of(stages)):
        if isinstance(kernel, CallTorch):
            printer.steps([kernel])
            continue
        for stage in kernel:
            head = f"{'also ' * stage.beside}kernel {number}"
            with printer.block(head + (f", in {stage.parts} parts:" if stage.parts > 1 else ":")):
                printer.steps(stage.steps)
                printer.end(scalars if stage is stages[-1] else ())
    return "\n".join(printer.lines)


def _values(steps: Sequence[Step]) -> Iterator[Expr]:
    for step in steps:
        if isinstance(step, Loop | Assign):
            yield from (write.value for write in step.writes)
        elif isinstance(step, Repeat):
            yield from (*step.scalars, *_values(step.body))
        elif isinstance(step, Tiles):
            yield from _values(step.body)


class _SchedulePrinter(ExpressionPrinter):
    def __init__(self, steps: Sequence[Step], scalars: Sequence[Expr]) -> None:
        super().__init__([*_values(steps), *scalars], defines_buffers=False)

    def end(self, scalars: Sequence[Expr]) -> None:
        if scalars:
            self.add(f"return {', '.join(map(self.text, scalars))}")

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Multiply():
                    left, right = map(self.text, step.factors)
                    self.add(f"{self.element(step.writes[0].target, step.writes[0].indices)} = {left} @ {right}")
                case Tiles():
                    with self.block(f"for each tile of {step.size} of {self.axis(step.rows)}:"):
                        self.steps(step.body)
                case AddParts():
                    self.add(f"add_parts({', '.join(map(self.text, step.tiles.sums))})")
                case Loop():
                    self._loop(step)
                case Fill():
                    self.add(f"{self.text(step.target)}[...] = {step.value:g}")
                case PrefixSum():
                    self.add(f"prefix_sum({self.text(step.target)}, operation={step.operation}, dim={step.dim})")
                case SumSegments():
                    target, partial, starts = map(self.text, (step.target, step.partial, step.starts))
                    self.add(f"{target}[...] = sum_segments({partial}, starts={starts})")
                case Routine():
                    arguments = [*map(self.text, (step.target, *step.operands)), *map(str, step.sizes)]
                    self.add(f"{step.name}({', '.join(arguments)})")
                case CallTorch():
                    call = external_of(step.node)
                    results, operands = (", ".join(map(self.text, each)) for each in (call.results, step.node.args))
                    self.add(f"{results} = torch's {call.name}({operands})")
                case Assign():
                    self._assign(step)
                case Repeat():
                    self._repeat(step)
                case Barrier():
                    self.add("barrier()")

    def _loop(self, loop: Loop) -> None:
        if not loop.order:
            self._writes(loop.writes)
            return
        # As in the C, buffers and scalars come before the loop, and outlive it.
        roots = [node for write in loop.writes for node in (write.value, write.target)]
        for node in walk(roots, lambda each: bool(each.axes) and each not in loop.reloads):
            if not node.axes:
                self.text(node)
        axes = ", ".join(self.axis(axis) + (" (lanes)" if axis == loop.lane_axis else "") for axis in loop.order)
        split = f", each part taking {loop.split[1]} of {self.axis(loop.split[0])}" if loop.split else ""
        tiles = f", in tiles of {loop.tile.rows}" if loop.tile else ""
        with self.block(f"for {axes}{split}{tiles}:"):
            for node, reload in loop.reloads.items():
                self.stand_for(node, reload)
            self._writes(loop.writes)

    def _writes(self, writes: Sequence[Write]) -> None:
        for write in writes:
            value, assignment = self.text(write.value), _ASSIGNMENTS.get(write.operation, f"{write.operation}=")
            self.add(f"{self.element(write.target, write.places)} {assignment} {value}")

    def _assign(self, step: Assign) -> None:
        if step.writes:
            values = ", ".join(self.text(write.value) for write in step.writes)
            self.add(f"{', '.join(self.text(write.target) for write in step.writes)} = {values}")

    def _repeat(self, step: Repeat) -> None:
        for scalar in step.scalars:
            self.text(scalar)
        # What an earlier pass over the same iterations computed is stale.
        own = step.iteration.loops
        self.forget([node for node in self._texts if node.kind is not Kind.BUFFER and own <= node.loops])
        head = self.loop_head(step.iteration, step.reverse, step.condition)
        with self.block(f"{head[:-1]} (lanes):" if step.side_by_side else head):
            self.steps(step.body)
