"""The calls by which the tracer marks a sequential loop; see `_loops/traced_loop.py`."""

import itertools

from cobnut._compiler.build import recurrences
from cobnut._compiler.build.array import Array
from cobnut._compiler.build.lookahead import looking_ahead
from cobnut._compiler.build.members import as_members
from cobnut._compiler.build.parallel_scans import as_parallel_scan
from cobnut._compiler.build.patches import in_place
from cobnut._compiler.build.recurrences import (
    Recurrence,
    Results,
    cells_of,
    for_cells,
    from_cells,
    from_parts,
    iteration_of,
    node_of,
    results_of,
)
from cobnut._compiler.build.stateless import without_loop
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.finiteness import note_closed
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import variables
from cobnut._compiler.lowering.lowerings.registry import lowers


@lowers("loop_state")
def _state(result: Value, loop: int, number: int) -> Array:
    return from_cells(result.shape, cells_of(loop, number, result.shape))


@lowers("loop_item")
def _item(result: Value, loop: int, series: Array, of_member: bool) -> Array:
    """Lanes compute the whole series before the loop, which is quicker than one item at a time inside it."""
    return Array(result.shape, series.in_memory().at([iteration_of(loop, series.shape[0]), *variables(result.shape)]))


@lowers("loop_end")
def _end(
    result: Value,
    loop: int,
    count: int,
    states: list[tuple[int, Array, Array]],
    series: list[Array],
    restored: list[tuple[int, Array]],
    reverse: bool,
    conditional: bool,
    side_by_side: bool,
) -> list[Array]:
    cells = [cells_of(loop, number, first.shape) for number, first, _ in states]
    carried = [
        recurrences.carry(*each)
        for own, (_, first, following) in zip(cells, states, strict=True)
        for each in zip(own, for_cells(first), for_cells(following), strict=True)
    ]
    earlier = [
        pair
        for number, value in restored
        for pair in zip(cells_of(loop, number, value.shape), for_cells(value), strict=True)
    ]
    wanted = [Array(each.shape, as_real(each.element)) for each in series]
    items = tuple(dict.fromkeys(wanted))  # A y is often the carry, whose history is kept anyway.
    recurrence = Recurrence(iteration_of(loop, count), reverse, conditional, tuple(carried), tuple(earlier), items)
    last, kept = (side_by_side and without_loop(recurrence)) or _close(recurrence)
    rest = iter(last)
    finals = [
        from_parts(first.shape, list(itertools.islice(rest, len(own))))
        for own, (_, first, _) in zip(cells, states, strict=True)
    ]
    return [*finals, *(kept[items.index(each)] for each in wanted)]


def _close(recurrence: Recurrence) -> Results:
    """The first that applies: a lane for each member, a parallel scan, or a loop that every lane runs."""
    note_closed(node_of(recurrence), recurrence.iteration)
    return as_members(recurrence) or as_parallel_scan(recurrence) or results_of(in_place(looking_ahead(recurrence)))
