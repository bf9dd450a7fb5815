"""Solves a recurrence that is affine in its carry by a parallel scan (Blelloch, 1990), so that no lane runs it all.

The cells are solved in the order of their dependence, and each group needs to be affine only in its own. That covers
autoregressions, GARCH, and the reverse pass of any loop with a small carry.
"""

import functools
import graphlib
import math
from collections.abc import Callable, Container, Sequence

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble, dense, reduce, routine
from cobnut._compiler.build.recurrences import Carried, Recurrence, Results, read_item, series_along
from cobnut._compiler.ir.algebra import add, apply, guard, mul, select
from cobnut._compiler.ir.expr import Axis, Expr, Kind, is_literal, literal, scoped_dict, walk
from cobnut._compiler.ir.positions import axes_of, position, variable
from cobnut._compiler.ir.substitute import Piece, load, rebuild, substitute

MOST_COUPLED = 4  # Cells. Composing their maps costs the cube.
FEWEST_ITERATIONS = 128  # For each of the coupled cells.

Affine = dict[Expr | None, Expr]
"""The coefficient of each cell, and under None the rest."""


class _Sequential(Exception):
    pass


def allow_parallel_scans(allowed: bool) -> None:
    """A team of one thread gains nothing from them."""
    scoped_dict("options")["parallel scans"] = allowed


def as_parallel_scan(recurrence: Recurrence) -> Results | None:
    cells = [*(each.cell for each in recurrence.carried), *(cell for cell, _ in recurrence.restored)]
    is_long = recurrence.length >= FEWEST_ITERATIONS and not recurrence.conditional
    if not (scoped_dict("options").get("parallel scans") and is_long) or any(cell.shape for cell in cells):
        return None
    try:
        return _Solution(recurrence).results()
    except _Sequential:
        return None


class _Solution:
    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence, self._steps = recurrence, Axis(recurrence.length, -4)
        self._done = {recurrence.iteration: variable(self._steps)}  # Each value of the body, at all iterations.
        for cell, value in recurrence.restored:
            self._done[load(cell, [])] = self._at_all(value)

    def results(self) -> Results:
        carried = {each.cell: each for each in self._recurrence.carried}
        reads = {cell: self._cells_in([each.next]) & carried.keys() for cell, each in carried.items()}
        kept = self._cells_in([each.element for each in self._recurrence.series])
        finals = {}
        for group in _groups(reads):
            maps = [_affine(carried[cell].next, group) for cell in group]
            is_read = group[0] in kept or any(group[0] in own for cell, own in reads.items() if cell is not group[0])
            if len(group) == 1 and not is_read and is_literal(maps[0].get(group[0], literal(0)), 1):
                terms = self._at_all(maps[0].get(None, literal(0)))
                finals[group[0]] = add(carried[group[0]].first, reduce("SUM", terms, [self._steps]))
                continue
            self._scan([carried[cell] for cell in group], maps)
            last = position(0 if self._recurrence.reverse else self._steps.extent - 1)
            finals |= {cell: substitute(self._at_all(carried[cell].next), {self._steps: last}) for cell in group}
        series = [series_along(self._steps, item, self._at_all) for item in self._recurrence.series]
        return [Array((), finals[cell]) for cell in carried], series

    def _scan(self, group: Sequence[Carried], maps: Sequence[Affine]) -> None:
        """Finds the value of each of the cells before every iteration."""
        size, zero = len(group), literal(0)
        if size > MOST_COUPLED or self._steps.extent < size * FEWEST_ITERATIONS:
            raise _Sequential
        factors = [self._at_all(row.get(each.cell, zero)) for row in maps for each in group]
        length = self._steps.extent if any(each.axes for each in factors) else 1
        firsts = self._rows([each.first for each in group], 1)
        operands = [dense(*self._rows(factors, length)), dense(*firsts)]
        sizes = (size, self._steps.extent, length, self._recurrence.reverse)
        shifts = self._rows([self._at_all(row.get(None, zero)) for row in maps], self._steps.extent)
        states = routine("affine_scan", *shifts, operands, sizes)
        for place, each in enumerate(group):
            self._done[load(each.cell, [])] = load(states, [place, variable(self._steps)])

    def _rows(self, values: Sequence[Expr], length: int) -> Array:
        (axis,) = axes_of([length])
        pieces = [
            Piece((range(row, row + 1), range(length)), substitute(value, {self._steps: variable(axis)}))
            for row, value in enumerate(values)
        ]
        return Array.of_buffer(assemble((len(values), length), pieces))

    def _changes(self, node: Expr) -> bool:
        return not node.loops.isdisjoint(self._recurrence.iteration.loops)

    def _cells_in(self, roots: Sequence[Expr]) -> set[Expr]:
        return {node for node in walk(roots, self._changes) if node.op == "cell"}

    def _at_all(self, root: Expr) -> Expr:
        def is_new(node: Expr) -> bool:
            return node not in self._done and self._changes(node)

        for node in filter(is_new, walk([root], lambda node: is_new(node) and node.kind is not Kind.BUFFER)):
            if node.kind is Kind.BUFFER:
                raise _Sequential
            args = [self._done.get(arg, arg) for arg in node.args]
            self._done[node] = read_item(args[0], args[1:]) if node.op == "load" else rebuild(node, args)
        return self._done.get(root, root)


def _groups(reads: dict[Expr, set[Expr]]) -> list[tuple[Expr, ...]]:
    """The cells that depend on one another, with each group after those that it reads."""
    reach = {cell: {cell, *own} for cell, own in reads.items()}
    for middle in reads:
        for own in reach.values():
            if middle in own:
                own |= reach[middle]
    group_of = {
        cell: tuple(other for other in reads if other in reach[cell] and cell in reach[other]) for cell in reads
    }
    before = {
        group: [group_of[other] for other in reads if other in reach[cell] and other not in group]
        for cell, group in group_of.items()
    }
    return list(graphlib.TopologicalSorter(before).static_order())


def _affine(root: Expr, cells: Sequence[Expr]) -> Affine:
    forms: dict[Expr, Affine | None] = {load(cell, []): {cell: literal(1)} for cell in cells}
    for node in walk([root], lambda node: node not in forms and bool(node.loops)):
        if node not in forms and any(arg in forms for arg in node.args):
            forms[node] = _combined(node, forms)
    if (form := forms.get(root, {None: root})) is None:
        raise _Sequential
    return form


def _combined(node: Expr, forms: dict[Expr, Affine | None]) -> Affine | None:
    """None if it is not affine. What is not in `forms` does not depend on the cells."""
    if node.op == "mul":
        for term, factor in (node.args, node.args[::-1]):
            if (form := forms.get(term)) and (times := _multiplication(term, factor, forms)):
                return {key: times(each) for key, each in form.items()}
        return None
    if node.op in ("add", "sub"):
        terms, combine = node.args, functools.partial(apply, node.op)
    elif node.op == "select" and node.args[0] not in forms:
        terms, combine = node.args[1:], functools.partial(select, node.args[0])
    else:
        return None
    a, b = (forms.get(each, {None: each}) for each in terms)
    return a and b and {key: combine(a.get(key, 0), b.get(key, 0)) for key in {**a, **b}}


def _multiplication(term: Expr, factor: Expr, forms: Container[Expr]) -> Callable[[Expr], Expr] | None:
    """What multiplying `term` by `factor` does to each of its coefficients."""
    if factor not in forms:
        return functools.partial(mul, b=factor)
    if factor.op != "guard" or factor.args[0] is not apply("ne", term, 0) or factor.args[1] in forms:
        return None
    # A gradient of zero stays zero. The scan sees to that for an infinite factor.
    x = select(apply("eq", factor.args[1], factor.args[1]), factor.args[1], math.inf)
    return lambda each: mul(each, guard(apply("ne", each, 0), x))
