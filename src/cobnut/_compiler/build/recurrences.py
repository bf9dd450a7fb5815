"""A sequential loop as one node, whose body is ordinary expressions in the loop's iteration and its state.

Whatever depends on neither is computed once, before the loop. The reverse pass of a loop is another recurrence over the
same iteration. It restores the first one's state from a history, so the same expressions compute the body again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble, dense, is_tiny, outcome, points
from cobnut._compiler.build.lookahead import look_ahead
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.expr import Expr, Kind, buffer, make
from cobnut._compiler.ir.finiteness import note_closed
from cobnut._compiler.ir.positions import axes_of, variables
from cobnut._compiler.ir.substitute import Piece, load, substitute


class Carried(NamedTuple):
    """A cell of the state: a register if it has no shape, and memory otherwise."""

    cell: Expr
    first: Expr
    next: Expr


class Recurrence(NamedTuple):
    iteration: Expr
    reverse: bool
    conditional: bool  # Whether it stops as soon as its first cell is zero.
    carried: tuple[Carried, ...]
    restored: tuple[tuple[Expr, Expr], ...]  # Cells of the forward loop, and their values at this iteration.
    series: tuple[Array, ...]  # Kept from every iteration.

    @property
    def length(self) -> int:
        return self.iteration.attr[1]

    @property
    def values(self) -> tuple[Expr, ...]:
        return (
            *(value for each in self.carried for value in (each.first, each.next)),
            *(value for _, value in self.restored),
            *(each.element for each in self.series),
        )

    def finals(self, node: Expr) -> list[Expr]:
        return [outcome(node, place, each.cell.shape, register=True) for place, each in enumerate(self.carried)]

    def kept(self, node: Expr, place: int, iteration: Expr, indices: Sequence[Expr]) -> tuple[Expr, tuple[Expr, ...]]:
        """Where an element of a series lies. A tiny item's elements each get a row, for lanes to read later."""
        shape, number = self.series[place].shape, len(self.carried) + place
        if is_tiny(shape):
            return outcome(node, number, (*shape, self.length)), (*indices, iteration)
        return outcome(node, number, (self.length, *shape)), (iteration, *indices)


def iteration_of(loop: int, count: int) -> Expr:
    return make("iteration", (), (loop, count), Kind.INDEX, varies=True, bounds=(0, count - 1), loops=frozenset([loop]))


def cells_of(loop: int, number: int, shape: tuple[int, ...]) -> list[Expr]:
    """A register for each element of a tiny tensor; else one block of memory."""
    shapes = [()] * math.prod(shape) if is_tiny(shape) else [shape]
    return [buffer("cell", (), (number, place), each, loops=frozenset([loop])) for place, each in enumerate(shapes)]


def from_cells(shape: tuple[int, ...], cells: Sequence[Expr]) -> Array:
    if not is_tiny(shape):
        return Array.of_buffer(cells[0])
    boxes = (tuple(range(at, at + 1) for at in point.values()) for point in points(axes_of(shape)))
    return Array.of_buffer(
        assemble(shape, [Piece(box, load(cell, [])) for box, cell in zip(boxes, cells, strict=True)])
    )


def for_cells(value: Array) -> list[Expr]:
    element = as_real(value.element)
    return [substitute(element, point) for point in points(value.axes)] if is_tiny(value.shape) else [element]


def carry(cell: Expr, first: Expr, following: Expr) -> Carried:
    """Memory is updated from a copy, since its next value may read any element of the present one."""
    return Carried(cell, first, Array.of_buffer(dense(cell.shape, following)).element if cell.shape else following)


def _looking_ahead(recurrence: Recurrence) -> Recurrence:
    if recurrence.conditional:
        return recurrence
    carried, series = recurrence.carried, recurrence.series
    values = [*(each.next for each in carried), *(each.element for each in series)]
    found = iter(look_ahead(values, recurrence.iteration, dict(recurrence.restored)))
    return recurrence._replace(
        carried=tuple(each._replace(next=next(found)) for each in carried),
        series=tuple(Array(each.shape, next(found)) for each in series),
    )


def close(recurrence: Recurrence) -> tuple[list[Expr], list[Array]]:
    """The cells' last values, and each series with the iterations along its first axis."""
    recurrence = _looking_ahead(recurrence)
    values = recurrence.values
    outer = frozenset().union(*(value.loops for value in values)) - recurrence.iteration.loops
    node, series = buffer("recurrence", values, recurrence, (), loops=outer), []
    note_closed(node, recurrence.iteration)
    for place, item in enumerate(recurrence.series):
        shape = (recurrence.length, *item.shape)
        iteration, *indices = variables(shape)
        series.append(Array(shape, load(*recurrence.kept(node, place, iteration, indices))))
    return recurrence.finals(node), series
