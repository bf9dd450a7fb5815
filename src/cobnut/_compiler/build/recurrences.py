"""A sequential loop as one node, whose body is ordinary expressions in the loop's iteration and its state.

Whatever depends on neither is computed once, before the loop. The reverse pass of a loop is another recurrence over the
same iteration. It restores the first one's state from a history, so the same expressions compute the body again.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble, dense, is_tiny, outcome, points, unrolled
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.expr import EXPENSIVE, Axis, Expr, Kind, buffer, make, walk
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.positions import axes_of, variables
from cobnut._compiler.ir.substitute import Piece, load, substitute

Results = tuple[list[Array], list[Array]]
"""The cells' last values, and each series with the iterations along its first axis."""


class Patch(NamedTuple):
    """A write to part of a cell. Each index is one position, or an axis of the value."""

    indices: tuple[Expr, ...]
    value: Array


class Carried(NamedTuple):
    """A cell of the state: a register if it has no shape, and memory otherwise."""

    cell: Expr
    first: Expr
    next: Expr
    patches: tuple[Patch, ...] | None = None  # If given, writing these makes the next value.

    @property
    def values(self) -> tuple[Expr, ...]:
        if self.patches is None:
            return self.first, self.next
        places = (as_real(index) for patch in self.patches for index in patch.indices if not index.axes)
        return self.first, *(patch.value.element for patch in self.patches), *places


class Recurrence(NamedTuple):
    iteration: Expr
    reverse: bool
    conditional: bool  # Whether it stops as soon as its first cell is zero.
    carried: tuple[Carried, ...]
    restored: tuple[tuple[Expr, Expr], ...]  # Cells of the forward loop, and their values at this iteration.
    series: tuple[Array, ...]  # Kept from every iteration.
    member: Expr | None = None  # An iteration. If given, the whole loop runs once for each, and in any order.
    undone: tuple[Carried, ...] = ()  # Cells of the forward loop that are restored by patches.

    @property
    def own_loops(self) -> frozenset[int]:
        return self.iteration.loops | (self.member.loops if self.member else frozenset())

    @property
    def members(self) -> tuple[int, ...]:
        return (self.member.attr[1],) if self.member else ()

    @property
    def length(self) -> int:
        return self.iteration.attr[1]

    @property
    def values(self) -> tuple[Expr, ...]:
        return (
            *(value for each in (*self.carried, *self.undone) for value in each.values),
            *(value for _, value in self.restored),
            *(each.element for each in self.series),
        )

    def finals(self, node: Expr) -> list[Expr]:
        shapes = ((*each.cell.shape, *self.members) for each in self.carried)
        return [outcome(node, place, shape, register=not self.member) for place, shape in enumerate(shapes)]

    def result(self, node: Expr, number: int) -> Expr:
        """The finals are numbered first, and then the series."""
        if number < len(self.carried):
            return self.finals(node)[number]
        return self.kept(node, number - len(self.carried), self.iteration, ())[0]

    def kept(self, node: Expr, place: int, iteration: Expr, indices: Sequence[Expr]) -> tuple[Expr, tuple[Expr, ...]]:
        """Where an element of a series lies. A tiny item's elements each get a row, for lanes to read later.

        With members, `indices` end in the member's.
        """
        shape, number = self.series[place].shape, len(self.carried) + place
        if is_tiny(shape):
            places = (*indices[: len(shape)], iteration, *indices[len(shape) :])
            return outcome(node, number, (*shape, self.length, *self.members)), places
        return outcome(node, number, (self.length, *shape, *self.members)), (iteration, *indices)


def iteration_of(loop: int, count: int) -> Expr:
    return make("iteration", (), (loop, count), Kind.INDEX, varies=True, bounds=(0, count - 1), loops=frozenset([loop]))


def cells_of(loop: int, number: int, shape: tuple[int, ...]) -> list[Expr]:
    """A register for each element of a tiny tensor; else one block of memory."""
    shapes = [()] * math.prod(shape) if is_tiny(shape) else [shape]
    return [buffer("cell", (), (number, place), each, loops=frozenset([loop])) for place, each in enumerate(shapes)]


def copy_of(cell: Expr) -> Expr:
    """Another register of the same loop, which no state has."""
    number, place = cell.attr[1]
    return buffer("cell", (), (number, -1 - place), (), loops=cell.loops)


def from_cells(shape: tuple[int, ...], cells: Sequence[Expr]) -> Array:
    return from_parts(shape, list(map(Array.of_buffer, cells)))


def from_parts(shape: tuple[int, ...], parts: Sequence[Array]) -> Array:
    """A state, from the value of each of its cells. Any further dimensions of those follow its own."""
    if not is_tiny(shape):
        return parts[0]
    rest = parts[0].shape if parts else ()
    boxes = ((*(range(at, at + 1) for at in point.values()), *map(range, rest)) for point in points(axes_of(shape)))
    pieces = [Piece(box, part.element) for box, part in zip(boxes, parts, strict=True)]
    return Array.of_buffer(assemble((*shape, *rest), pieces))


def for_cells(value: Array) -> list[Expr]:
    element = as_real(value.element)
    return [substitute(element, point) for point in points(value.axes)] if is_tiny(value.shape) else [element]


def carry(cell: Expr, first: Expr, following: Expr) -> Carried:
    """Memory is updated from a copy, since its next value may read any element of the present one."""
    return Carried(cell, first, Array.of_buffer(dense(cell.shape, following)).element if cell.shape else following)


def node_of(recurrence: Recurrence) -> Expr:
    outer = frozenset().union(*(value.loops for value in recurrence.values)) - recurrence.own_loops
    return buffer("recurrence", recurrence.values, recurrence, (), loops=outer)


def results_of(recurrence: Recurrence) -> Results:
    """With members, each array has those along a last dimension."""
    node, series = node_of(recurrence), []
    for place, item in enumerate(recurrence.series):
        shape = (recurrence.length, *item.shape, *recurrence.members)
        iteration, *indices = variables(shape)
        series.append(Array(shape, load(*recurrence.kept(node, place, iteration, indices))))
    return list(map(Array.of_buffer, recurrence.finals(node))), series


def series_along(axis: Axis, item: Array, at_all: Callable[[Expr], Expr]) -> Array:
    """A series without its loop. `at_all` gives a value of the body at every iteration, along `axis`."""
    if is_tiny(item.shape):
        element = unrolled(item.axes, lambda point: at_all(substitute(item.element, point)), axis)
    else:
        element = at_all(item.element)
    return Array.over([axis, *item.axes], element)


def read_item(source: Expr, indices: Sequence[Expr]) -> Expr:
    """An element of a buffer from outside a loop. With all lanes at work, a cheap one is computed, not stored."""
    if source.op == "stored":
        value = source.args[0]
        nodes = walk([value], lambda node: bool(node.axes) and node.op != "load")
        if sum(FUNCTIONS[node.op].cost for node in nodes if node.op in FUNCTIONS and node.axes) < EXPENSIVE:
            return substitute(value, dict(zip(axes_of(source.shape), indices, strict=True)))
    return load(source, indices)
