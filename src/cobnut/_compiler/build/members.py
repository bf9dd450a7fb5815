"""Finds that a batched loop is many independent ones, and rewrites it as the loop of one *member*.

A member is a series or a subject. Its state is then a few scalars, which one lane keeps for the whole loop.

A cell without the members' dimension is either *replicated*, if every member can compute it, or *summed*: it is linear
in sums over the members, as a shared parameter's gradient is, so each member carries its own share.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import assemble, is_tiny, reduce, stored
from cobnut._compiler.build.recurrences import (
    Carried,
    Recurrence,
    Results,
    carry,
    cells_of,
    for_cells,
    from_cells,
    from_parts,
    iteration_of,
    read_item,
    results_of,
)
from cobnut._compiler.ir.algebra import add, apply, select, within
from cobnut._compiler.ir.expr import Axis, Expr, Kind, is_literal, walk
from cobnut._compiler.ir.positions import affine, axes_of, variables
from cobnut._compiler.ir.substitute import Piece, load, pieces_of, rebuild, substitute

_FEWEST = 5  # Fewer are written out.
_FEWEST_IF_LARGE = 32  # Fewer members with a large state leave too many lanes idle.
_LARGEST_STATE = 256

Dims = dict[Expr, int]
"""The members' dimension in each cell that has one."""


def as_members(recurrence: Recurrence) -> Results | None:
    """The results of `recurrence`, if its cells have a dimension along which nothing is mixed."""
    cells = [*(each.cell for each in recurrence.carried), *(cell for cell, _ in recurrence.restored)]
    for count, dims in _candidates(cells) if not recurrence.conditional else ():
        shapes = [_without(cell.shape, dims.get(cell)) for cell in cells]
        is_worthwhile = count >= _FEWEST_IF_LARGE or all(map(is_tiny, shapes))
        if is_worthwhile and sum(map(math.prod, shapes)) <= _LARGEST_STATE:
            summed: set[Expr] = set()
            while more := (member := _Member(recurrence, count, dims, summed)).cells_to_sum():
                summed |= more
            if results := member.results():
                return results
    return None


def _candidates(cells: Sequence[Expr]) -> Iterator[tuple[int, Dims]]:
    for count in sorted({extent for cell in cells for extent in cell.shape if extent >= _FEWEST}, reverse=True):
        places = {cell: [dim for dim, extent in enumerate(cell.shape) if extent == count] for cell in cells}
        for end in (0, -1) if any(len(each) > 1 for each in places.values()) else (0,):
            yield count, {cell: each[end] for cell, each in places.items() if each}


def _without(items: Sequence[int], dim: int | None) -> tuple[int, ...]:
    return tuple(each for place, each in enumerate(items) if place != dim)


class _Member:
    """Rebuilds the body for one member. A method gives None for what would need another member's state."""

    def __init__(self, recurrence: Recurrence, count: int, dims: Dims, summed: set[Expr]) -> None:
        self._recurrence, self._count, self._dims, self._summed = recurrence, count, dims, summed
        self._loop = recurrence.iteration.attr[0]
        self._index = iteration_of(-1 - self._loop, count)
        self._values: dict[Expr, Expr | None] = {}
        self._shares: dict[Expr, Expr | None] = {}

    def cells_to_sum(self) -> set[Expr]:
        shared = [each for each in self._recurrence.carried if each.cell not in {*self._dims, *self._summed}]
        return {each.cell for each in shared if not self._array(Array(each.cell.shape, each.next), None)}

    def results(self) -> Results | None:
        old, carried, restored = self._recurrence, [], list[tuple[Expr, Expr]]()
        for each in old.carried:
            dim, of = self._dims.get(each.cell), self._share if each.cell in self._summed else self._value
            first, following = (self._array(Array(each.cell.shape, x), dim, of) for x in (each.first, each.next))
            if not (first and following):
                return None
            carried.append(list(map(carry, self._cells(each.cell), for_cells(first), for_cells(following))))
        for cell, value in old.restored:
            if not (own := self._array(Array(cell.shape, value), self._dims.get(cell))):
                return None
            restored += zip(self._cells(cell), for_cells(own), strict=True)
        items = [found for each in old.series if (found := self._item(each))]
        if len(items) < len(old.series):
            return None
        flat: tuple[Carried, ...] = tuple(each for own in carried for each in own)
        series = tuple(item for item, _, _ in items)
        last, kept = results_of(old._replace(carried=flat, restored=tuple(restored), series=series, member=self._index))
        rest, finals = iter(last), []
        for each, cells in zip(old.carried, carried, strict=True):
            dim = self._dims.get(each.cell)
            final = from_parts(_without(each.cell.shape, dim), [next(rest) for _ in cells])
            finals.append(self._joined(final, dim, each.cell in self._summed))
        return finals, [
            self._joined(each, None if dim is None else dim + 1, is_summed)
            for each, (_, dim, is_summed) in zip(kept, items, strict=True)
        ]

    def _cells(self, cell: Expr) -> list[Expr]:
        if cell not in self._dims:
            return [cell]
        return cells_of(self._loop, -1 - cell.attr[1][0], _without(cell.shape, self._dims[cell]))

    def _joined(self, array: Array, dim: int | None, is_summed: bool) -> Array:
        """What the batched loop would have given, from an array with the members along its last dimension."""
        *axes, members = array.axes
        if dim is not None:
            return Array.over([*axes[:dim], members, *axes[dim:]], array.element)
        element = reduce("SUM", array.element, [members]) if is_summed else substitute(array.element, {members: 0})
        return Array.over(axes, element)

    def _item(self, item: Array) -> tuple[Array, int | None, bool] | None:
        """A member's part of an item of a series; the members' dimension in the item; and whether it is summed."""
        for dim in [*(dim for dim, extent in enumerate(item.shape) if extent == self._count), None]:
            if own := self._array(item, dim):
                return own, dim, False
        share = self._array(item, None, self._share)
        return share and (share, None, True)

    def _array(self, array: Array, dim: int | None, of: Callable[[Expr], Expr | None] | None = None) -> Array | None:
        shape = _without(array.shape, dim)
        indices = variables(shape)
        if dim is not None:
            indices.insert(dim, self._index)
        element = (of or self._value)(array.at(indices))
        return Array(shape, element) if element else None

    def _is_inside(self, node: Expr) -> bool:
        return self._loop in node.loops or not self._index.loops.isdisjoint(node.loops)

    def _value(self, root: Expr) -> Expr | None:
        """`root` already has the member's index in the place of its axis."""
        done = self._values

        def is_new(node: Expr) -> bool:
            return node not in done and node.kind is not Kind.BUFFER and self._is_inside(node)

        for node in filter(is_new, walk([root], is_new)):
            args = [done.get(arg, arg) for arg in node.args]
            if node.op == "guard" and args[0] is None:
                args[0] = self._guard_of_share(node.args[0])
            known = [arg for arg in args if arg]
            if len(known) < len(args) or not args:
                done[node] = None if args else node
            else:
                done[node] = self._read(known[0], known[1:]) if node.op == "load" else rebuild(node, known)
        return done.get(root, root)

    def _guard_of_share(self, keep: Expr) -> Expr | None:
        """A guard that asks whether a summed gradient is zero asks that of the share that it multiplies."""
        share = self._share(keep.args[0]) if keep.op == "ne" and is_literal(keep.args[1], 0) else None
        return share and apply("ne", share, 0)

    def _read(self, source: Expr, indices: list[Expr]) -> Expr | None:
        if self._loop not in source.loops:
            return read_item(source, indices)
        if source.op != "cell":
            return self._read_inner(source, indices, self._value)
        if source not in self._dims:
            return None if source in self._summed else load(source, indices)
        dim = self._dims[source]
        if indices[dim] is not self._index:
            return None
        return from_cells(_without(source.shape, dim), self._cells(source)).at([*indices[:dim], *indices[dim + 1 :]])

    def _read_inner(self, source: Expr, indices: list[Expr], of: Callable[[Expr], Expr | None]) -> Expr | None:
        """An element of a buffer that each iteration fills. Only the member's part of it is built."""
        own = [dim for dim, index in enumerate(indices) if not self._index.loops.isdisjoint(index.loops)]
        own = [dim for dim in own if not indices[dim].loops - self._index.loops or source.op == "stored"]
        if source.op == "assembly":
            return self._read_assembly(source, indices, own, of)
        if source.op not in ("stored", "reduction"):
            return None
        axes = source.attr[1][1] if source.op == "reduction" else axes_of(source.shape)
        if source.op == "stored" and any(indices[dim].axes for dim in own):
            return of(substitute(source.args[0], dict(zip(axes, indices, strict=True))))
        fixed = {axes[dim]: indices[dim] for dim in own if not indices[dim].axes}
        value = substitute(source.args[0], fixed)
        if source.op == "reduction":
            found = self._reduction(source.attr[1][0], value, source.args[0].axes - set(axes), of)
        else:
            found = of(value)
            found = found if not found or is_tiny([axis.extent for axis in found.axes]) else stored(found)
        return found and substitute(found, dict(zip(axes, indices, strict=True)))

    def _reduction(
        self, operation: str, value: Expr, over: frozenset[Axis], of: Callable[[Expr], Expr | None]
    ) -> Expr | None:
        if of == self._share:
            if operation != "SUM":
                return None
            for axis in sorted(axis for axis in over if axis.extent % self._count == 0):
                if own := self._own_terms(value, axis):
                    return reduce("SUM", own, over - {axis})
        found = of(value)
        return found and reduce(operation, found, over)

    def _own_terms(self, value: Expr, axis: Axis) -> Expr | None:
        """The member's part of a sum along `axis`. A matrix product folds each member's few rows into one such axis."""
        rows = axis.extent // self._count
        if not is_tiny([rows]):
            return None
        places = (affine([(self._index, rows)], row) for row in range(rows))
        terms = [term for place in places if (term := self._value(substitute(value, {axis: place})))]
        return functools.reduce(add, terms) if len(terms) == rows else None

    def _read_assembly(
        self, source: Expr, indices: list[Expr], own: list[int], of: Callable[[Expr], Expr | None]
    ) -> Expr | None:
        dim = own[0] if own and indices[own[0]] is self._index and source.shape[own[0]] == self._count else None
        pieces = []
        for box, value in pieces_of(source):
            if dim is not None and len(box[dim]) < self._count:
                return None
            if not (piece := self._array(Array(tuple(map(len, box)), value), dim, of)):
                return None
            pieces.append(Piece(tuple(span for place, span in enumerate(box) if place != dim), piece.element))
        rest = [index for place, index in enumerate(indices) if place != dim]
        return load(assemble(_without(source.shape, dim), pieces), rest)

    def _share(self, root: Expr) -> Expr | None:
        """What gives `root` when it is summed over the members."""
        done = self._shares

        def is_new(node: Expr) -> bool:
            return node not in done and node.kind is Kind.REAL

        for node in walk([root], lambda node: is_new(node) and node.op != "load" and not self._value(node)):
            if is_new(node):
                done[node] = None  # A guard may ask for it meanwhile.
                value = self._value(node)
                done[node] = select(within(self._index, 0, 0), value, 0) if value else self._linear(node)
        return done.get(root)

    def _linear(self, node: Expr) -> Expr | None:
        values, shares = list(map(self._value, node.args)), list(map(self._shares.get, node.args))
        if node.op == "load":
            source, indices = node.args[0], [each for each in values[1:] if each]
            if len(indices) < len(source.shape) or (source.op == "cell" and source not in self._summed):
                return None
            return load(source, indices) if source.op == "cell" else self._read_inner(source, indices, self._share)
        args: list[Expr | None] = [None]
        if node.op in ("add", "sub"):
            args = shares
        elif node.op == "mul":
            args = [values[0], shares[1]] if values[0] else [shares[0], values[1]]
        elif node.op in ("select", "guard"):
            args = [values[0], *shares[1:]]
        known = [arg for arg in args if arg]
        return rebuild(node, known) if len(known) == len(args) else None
