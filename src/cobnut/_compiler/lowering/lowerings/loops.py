"""The calls by which the tracer marks a sequential loop; see `_loops/traced_loop.py`."""

import itertools

from cobnut._compiler.build import recurrences
from cobnut._compiler.build.array import Array
from cobnut._compiler.build.recurrences import Recurrence, cells_of, for_cells, from_cells, iteration_of
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import variables
from cobnut._compiler.lowering.lowerings.registry import lowers


@lowers("loop_state")
def _state(result: Value, loop: int, number: int) -> Array:
    return from_cells(result.shape, cells_of(loop, number, result.shape))


@lowers("loop_item")
def _item(result: Value, loop: int, series: Array) -> Array:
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
    last, kept = recurrences.close(
        Recurrence(iteration_of(loop, count), reverse, conditional, tuple(carried), tuple(earlier), items)
    )
    rest = iter(last)
    finals = [
        from_cells(first.shape, list(itertools.islice(rest, len(own))))
        for own, (_, first, _) in zip(cells, states, strict=True)
    ]
    return [*finals, *(kept[items.index(each)] for each in wanted)]
