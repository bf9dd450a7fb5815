"""The rules of schedules and stages, checked by following the steps and noting how much of each buffer is written.

Barriers between lanes are the emitter's, and are left to the race detectors.
"""

import math
from collections.abc import Iterable, Sequence

from cobnut._compiler.build.externals import external_of
from cobnut._compiler.inspection.print_schedule import schedule_text
from cobnut._compiler.inspection.rules import require, showing
from cobnut._compiler.inspection.verify_expressions import ExpressionVerifier, verify_indices
from cobnut._compiler.ir.expr import Expr, Kind, in_register, size, walk
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.schedule.accesses import buffers_used, predecessors
from cobnut._compiler.schedule.stages import Stage, kernels_of
from cobnut._compiler.schedule.steps import (
    IDENTITY,
    AddParts,
    Assign,
    CallTorch,
    Fill,
    Loop,
    PrefixSum,
    Repeat,
    Routine,
    Step,
    SumSegments,
    Tiles,
    Write,
    with_fills,
)
from cobnut._compiler.schedule.tile_memory import loads_of

_GIVEN = ("input", "constant")
_FINISHED_IN_PLACE = ("prefix_sum", "routine")


def verify_segments(expressions: ExpressionVerifier, writes: Sequence[Write], finishes: Sequence[SumSegments]) -> None:
    for write in writes:
        _verify_write(expressions, write)
    partials = {write.target for write in writes if write.target.op == "partial"}
    require(partials == {each.partial for each in finishes}, "Each sum over chunks must be finished by a later step.")
    for step in finishes:
        _verify_sum_segments(expressions, step)


def verify_schedule(expressions: ExpressionVerifier, steps: Sequence[Step], scalars: Sequence[Expr]) -> None:
    memory = _Memory(expressions)
    memory.run(steps)
    memory.finish(scalars)


def verify_stages(
    expressions: ExpressionVerifier, stages: Sequence[Stage | CallTorch], scalars: Sequence[Expr]
) -> None:
    require(isinstance(stages[-1], Stage) and stages[-1].parts == 1, "The last stage must be a kernel of one part.")
    memory = _Memory(expressions)
    for stage in stages:
        if isinstance(stage, Stage):
            _verify_stage(stage)
        memory.run(stage.steps if isinstance(stage, Stage) else [stage])
    memory.finish(scalars)
    for kernel in (each for each in kernels_of(stages) if isinstance(each, list)):
        *others, last = predecessors([stage.steps for stage in kernel], scalars if kernel[-1] is stages[-1] else ())
        is_apart = not any(others) and last <= {len(kernel) - 1}
        require(is_apart, "The stages of one kernel must not depend on each other.")


def _verify_stage(stage: Stage) -> None:
    # Teams cannot wait for each other within a kernel.
    require(stage.parts == 1 or len(stage.steps) == 1, "A stage of several parts must have one step.")
    for step in stage.steps:
        require(not isinstance(step, CallTorch), "Torch must be called between kernels.")
        if isinstance(step, Loop) and step.split:
            axis, share = step.split
            require(axis in step.order and stage.parts == -(-axis.extent // share), "The parts must cover their axis.")
            is_apart = all(
                axis in write.kept or _has_index(write, "part") or _is_pieces(step, write) for write in step.writes
            )
            require(is_apart, "Two parts must not write the same element.")
        else:
            is_divided = isinstance(step, SumSegments | Tiles | AddParts) or (
                isinstance(step, Repeat) and step.side_by_side
            )
            require(stage.parts == 1 or is_divided, "Several parts must divide their step.")


def _is_pieces(loop: Loop, write: Write) -> bool:
    """Whether it is a scatter to pieces, each of which lies within a tile and so within a part."""
    return bool(loop.tile and loop.split and write.key in loop.tile.slots and loop.split[1] % loop.tile.rows == 0)


def _has_index(write: Write, op: str) -> bool:
    return any(index.op == op for index in write.indices)


def _verify_write(expressions: ExpressionVerifier, write: Write, in_tiles: bool = False) -> None:
    expressions.verify([write.target, *write.places, write.value])
    require(write.target.kind is Kind.BUFFER and write.target.op not in _GIVEN, "A write must be to a kernel's buffer.")
    kinds = write.value.kind is Kind.REAL and all(index.kind is Kind.INDEX for index in write.indices)
    require(kinds, "A write must have a REAL value, and INDEX indices.")
    require(write.key is None or in_tiles, "A scatter must have become a segmented sum, or lie in a loop of tiles.")
    require(write.operation is None or write.operation in IDENTITY, "A write's operation must be one that C has.")
    require((write.value.axes | write.kept).issubset(write.domain), "Each axis of a write must be in its domain.")
    require(write.operation or write.kept == set(write.domain), "Each point of a store must have its own element.")
    verify_indices(write.places, write.target.shape)


def _verify_sum_segments(expressions: ExpressionVerifier, step: SumSegments) -> None:
    expressions.verify(filter(None, step))
    *kept, groups = step.target.shape
    fits = list(step.partial.shape[:-1]) == kept and step.starts.shape == (groups + 1,)
    require(fits, "A segmented sum's buffers must have shapes that agree.")


class _Memory:
    """What is known of each buffer as the steps run."""

    def __init__(self, expressions: ExpressionVerifier) -> None:
        self._expressions = expressions
        self._written: dict[Expr, int] = {}  # How many elements of each.
        self._finished: set[Expr] = set()  # By the step that works on them in place.
        self._read: set[Expr] = set()  # Buffers, and the expressions through which they were read.
        self._open: list[Expr] = []  # The iteration of each sequential loop around the present step.
        self._left_over: set[Expr] = set()  # The cells of the loops that have ended.

    def run(self, steps: Sequence[Step]) -> None:
        with showing(lambda: schedule_text([step._replace(body=[]) if isinstance(step, Repeat) else step])):
            for step in steps:
                self._step(step)

    def finish(self, scalars: Sequence[Expr]) -> None:
        self._read_scalars(scalars)
        outputs = [target for target in self._written if target.op == "output"]
        require(all(map(self._is_full, outputs)), "Every element of an output must be written.")

    def _step(self, step: Step) -> None:
        match step:
            case Loop():
                self._loop(step)
            case Fill():
                require(step.target not in self._written, "A fill must come before any other write to its buffer.")
                self._write_whole(step.target)
            case PrefixSum() | Routine():
                self._read_values(step.operands if isinstance(step, Routine) else ())
                require(self._is_full(step.target), "A buffer must be written before a step changes it in place.")
                require(step.target not in self._finished, "A buffer must be changed in place only once.")
                self._finished.add(step.target)
            case SumSegments():
                _verify_sum_segments(self._expressions, step)
                self._read_values([step.partial])
                self._write_whole(step.target)
            case CallTorch():
                require(not self._open, "Torch cannot be called from within a sequential loop.")
                self._read_values(step.node.args)
                for result in external_of(step.node).results:
                    self._write_whole(result)
            case Assign():
                self._assign(step)
            case Repeat():
                self._repeat(step)
            case Tiles():
                self._tiles(step)
            case AddParts():
                for target in step.tiles.sums:
                    self._read_values([step.tiles.partial(target)])
                    self._write_whole(target)

    def _loop(self, loop: Loop) -> None:
        require(loop.lane_axis in (loop.order or [None]), "Lanes must divide one of a loop's axes.")
        for write in loop.writes:
            _verify_write(self._expressions, write, bool(loop.tile))
            require(sorted(write.domain) == sorted(loop.order), "A write's domain must be its loop's axes.")
            require(loop.split or not _has_index(write, "part"), "Only a loop that teams share may have parts.")
        # No lane waits for another within a loop, so it may read only what earlier steps wrote.
        self._read.update(loop.reloads)  # What they were computed from may have been private to a tile.
        self._read_values(node for write in loop.writes for node in (write.value, *write.indices))
        self._read_values(loop.reloads.values())
        for write in loop.writes:
            is_ready = not loop.adds_to_memory(write) or self._is_full(write.target)
            require(is_ready, "A sum that comes back to memory must start from a fill.")
            counters = [index for index in write.indices if index.op in ("iteration", "part")]
            own = write.target.shape[-1] if write.key else size(write.kept)
            self._write(write.target, own * math.prod(index.bounds[1] + 1 for index in counters))

    def _tiles(self, step: Tiles) -> None:
        dimensions = {
            write.target: write.indices.index(variable(step.rows)) if step.rows in write.kept else None
            for loop in step.body
            for write in loop.writes
        }
        for source, *indices in (load.args for loop in step.body for load in loads_of(loop)):
            if source in dimensions:
                dim = dimensions[source]
                is_own = dim is not None and indices[dim] is variable(step.rows)
                require(is_own, "Within a tile, a row must read only that row of what the tile writes.")
        self.run([each for loop in step.body for each in with_fills(loop)])
        self._forget([*step.places, *(step.sums if step.parts > 1 else ())])
        for target in step.sums if step.parts > 1 else ():
            self._write_whole(step.partial(target))

    def _assign(self, step: Assign) -> None:
        self._read_scalars([write.value for write in step.writes])
        for write in step.writes:
            require(in_register(write.target), "An assignment must be to a register.")
            require(step.declares or write.target in self._written, "A register must be declared before it is set.")
            self._write_whole(write.target)

    def _repeat(self, step: Repeat) -> None:
        own = step.iteration.loops
        require(step.iteration not in self._open, "A sequential loop must not lie within itself.")
        # A reverse pass has the forward pass's cells, and must restore each before it reads it.
        self._forget([cell for cell in self._left_over if cell.loops == own])
        self._read_scalars(step.scalars)
        self._read_values([step.condition] if step.condition else [])
        before = set(self._written)
        self._open.append(step.iteration)
        self.run(step.body)
        self._open.pop()
        # Of what the body wrote first, only the series outlive the loop.
        self._forget([each for each in self._written.keys() - before if each.op != "outcome" or own <= each.loops])
        cells = buffers_used([step], []) & self._written.keys()
        self._left_over.update(each for each in cells if each.op == "cell" and each.loops == own)

    def _forget(self, buffers: Sequence[Expr]) -> None:
        for each in buffers:
            del self._written[each]
        self._finished.difference_update(buffers)
        self._left_over.difference_update(buffers)
        self._read = {each for each in self._read if each in self._written}

    def _is_full(self, target: Expr) -> bool:
        return self._written.get(target, 0) >= math.prod(target.shape)

    def _write(self, target: Expr, count: int) -> None:
        require(target.op == "cell" or target not in self._read, "Only a cell may be written after it has been read.")
        self._written[target] = self._written.get(target, 0) + count
        self._left_over.discard(target)

    def _write_whole(self, target: Expr) -> None:
        self._expressions.verify([target])
        self._write(target, math.prod(target.shape))

    def _read_scalars(self, scalars: Sequence[Expr]) -> None:
        require(not any(each.axes for each in scalars), "A scalar must have no free axes.")
        self._read_values(scalars)

    def _read_values(self, roots: Iterable[Expr]) -> None:
        def is_new(node: Expr) -> bool:
            return node.varies and node not in self._read

        roots = list(roots)
        self._expressions.verify(roots)
        for node in filter(is_new, walk(roots, lambda each: is_new(each) and each.kind is not Kind.BUFFER)):
            if node.op == "iteration":
                require(node in self._open, "An iteration must be read only within its loop.")
            elif node.kind is Kind.BUFFER and node.op not in _GIVEN:
                is_finished = node.op not in _FINISHED_IN_PLACE or node in self._finished
                require(self._is_full(node) and is_finished, "A buffer must be wholly written before it is read.")
            self._read.add(node)
