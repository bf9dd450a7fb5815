"""Runs the steps around a product of many rows with a small matrix, such as a network's layers, a tile at a time.

Steps can share a tile if each row's work reads only that row of what the others wrote. A sum over the rows is whole
only after the last tile, so a step that reads one starts a new run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cobnut._compiler.costs import WIDEST_TILE, suits_tiles
from cobnut._compiler.ir.expr import Axis, Expr
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.schedule.accesses import buffers_used, predecessors
from cobnut._compiler.schedule.products import with_products
from cobnut._compiler.schedule.steps import (
    Assign,
    Barrier,
    Fill,
    Loop,
    Multiply,
    Repeat,
    Step,
    Tiles,
    Write,
    fill_as_loop,
    flattened,
)
from cobnut._compiler.schedule.tile_memory import Capacity, laid_out, loads_of, row_dimension


def with_tiles(steps: Sequence[Step], scalars: Sequence[Expr], capacities: Sequence[Capacity]) -> list[Step]:
    """With products and tiles as steps. Each run takes the first of `capacities` that holds it."""
    steps = with_products(steps)
    products = [step.order for step in steps if isinstance(step, Multiply)]
    long_axes = [max(order) for order in products if suits_tiles([axis.extent for axis in order])]
    for rows in dict.fromkeys(long_axes):
        runs = list(_runs(steps, rows))
        steps = []
        for number, (is_run, own) in enumerate(runs):
            if is_run:
                others = [step for _, each in runs[:number] + runs[number + 1 :] for step in each]
                loops = [step for step in own if isinstance(step, Loop)]
                steps += _tiled(loops, rows, others, scalars, capacities)
            else:
                steps += own
    made = [step for step in steps if isinstance(step, Tiles)]
    totals = {write.target for step in made for loop in step.body for write in loop.writes if write.operation}
    unfilled = totals.union(*(step.places for step in made))
    steps = [step for step in steps if not (isinstance(step, Fill) and step.target in unfilled)]
    if any(isinstance(step, Multiply) for step in flattened(steps)):
        after_pass("tiles", steps, scalars)
    return steps


def _runs(steps: Sequence[Step], rows: Axis) -> Iterator[tuple[bool, list[Step]]]:
    """The steps in a valid order, in lists of which each is either a run or not. Others move out of a run's way."""
    needs = predecessors([[step] for step in steps], [])
    before: list[int] = []
    run: list[int] = []
    after: list[int] = []

    def close() -> Iterator[tuple[bool, list[Step]]]:
        if any(isinstance(steps[number], Multiply) for number in run):
            yield from ((each is run, [steps[number] for number in each]) for each in (before, run, after))
        else:
            yield False, [steps[number] for number in sorted(before + run + after)]
        for each in (before, run, after):
            each.clear()

    for number, step in enumerate(steps):
        if isinstance(step, Loop) and _goes_along(step, rows):
            if not needs[number].isdisjoint(after) or not _reads_own_rows(step, [steps[each] for each in run], rows):
                yield from close()
            run.append(number)
        elif isinstance(step, Assign | Repeat | Barrier):  # These stay beside their neighbours.
            yield from close()
            before.append(number)
        else:
            (before if needs[number].isdisjoint(run + after) else after).append(number)
    yield from close()


def _goes_along(loop: Loop, rows: Axis) -> bool:
    others = [axis for axis in loop.order if axis != rows]
    if rows not in loop.order or any(axis.extent > min(WIDEST_TILE, rows.extent // 2) for axis in others):
        return False
    if isinstance(loop, Multiply):
        return suits_tiles([axis.extent for axis in loop.order])
    return len(others) <= 1 and all(_is_tileable(write, rows) for write in loop.writes)


def _is_tileable(write: Write, rows: Axis) -> bool:
    if any(index.varies for index in write.indices):
        return False
    if write.target.op not in (("reduction",) if write.operation else ("stored", "kept", "assembly")):
        return False
    return row_dimension(write, rows) is not None if rows in write.kept else write.operation == "SUM"


def _reads_own_rows(loop: Loop, run: Sequence[Step], rows: Axis) -> bool:
    writes = [write for step in run if isinstance(step, Loop) for write in step.writes]
    dimensions = {(write.target, row_dimension(write, rows)) for write in writes}
    return all(
        dim is not None and load.args[1 + dim] is variable(rows)
        for load in loads_of(loop)
        for target, dim in dimensions
        if target is load.args[0]
    )


def _tiled(
    loops: list[Loop], rows: Axis, others: list[Step], scalars: Sequence[Expr], capacities: Sequence[Capacity]
) -> list[Step]:
    """One step or, if the tile would be too large, one for each half."""
    targets = {write.target for loop in loops for write in loop.writes}
    fills = {each.target: each for each in others if isinstance(each, Fill) and each.target in targets}
    outside = buffers_used([each for each in others if not (isinstance(each, Fill) and each.target in fills)], scalars)
    body = []
    for loop in loops:
        # A concatenation with gaps can lie in the tile too, if each tile fills it anew.
        for fill in (fills.pop(each.target) for each in loop.writes if each.target in fills and not each.operation):
            filling = fill_as_loop(fill, loop.simd)
            if fill.target not in outside and _goes_along(filling, rows):
                body.append(filling)
            else:
                outside.add(fill.target)
        body += _apart(loop, rows)
    for capacity in capacities:
        if tiles := laid_out(body, rows, outside, capacity, must_fit=len(loops) == 1):
            return [tiles]
    first, second = loops[: len(loops) // 2], loops[len(loops) // 2 :]
    return [
        *_tiled(first, rows, [*others, *second], scalars, capacities),
        *_tiled(second, rows, [*others, *first], scalars, capacities),
    ]


def _apart(loop: Loop, rows: Axis) -> list[Loop]:
    """On a GPU, lanes own rows where each row has a total, and columns where each column has one."""
    of_columns = [write for write in loop.writes if write.kept and rows not in write.kept]
    if loop.simd or not of_columns or not any(write.operation and rows in write.kept for write in loop.writes):
        return [loop]
    others = [write for write in loop.writes if write not in of_columns]
    return [replace(loop, writes=of_columns), replace(loop, writes=others)]
