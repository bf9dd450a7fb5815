"""Reading an expression or a buffer at other indices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cobnut._compiler.ir import algebra
from cobnut._compiler.ir.expr import Axis, Expr, Kind, literal, make, scoped_dict, walk
from cobnut._compiler.ir.finiteness import parameter_values
from cobnut._compiler.ir.positions import Position, affine, axes_of, position, quotient, terms_of, variable

Box = tuple[range, ...]
"""The positions that a piece takes along each dimension."""


class Piece(NamedTuple):
    box: Box
    value: Expr  # In the axes of the box's own shape.

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of([len(span) for span in self.box])


def pieces_of(assembly: Expr) -> list[Piece]:
    return [Piece(*pair) for pair in zip(assembly.attr[1], assembly.args, strict=True)]


def load(source: Expr, indices: Sequence[Position]) -> Expr:
    positions = tuple(map(position, indices))
    if source.op == "assembly" and (value := _read_piece(source, positions)):
        return value
    gathers = any(index.data_size for index in positions)
    return make("load", (source, *positions), None, Kind.REAL, 4 if gathers else 1)


def _read_piece(assembly: Expr, indices: tuple[Expr, ...]) -> Expr | None:
    """The element itself, if the indices can only reach one piece, or none."""
    reached = [
        Piece(box, value)
        for box, value in zip(assembly.attr[1], assembly.args, strict=True)
        if all(
            index.bounds[0] <= span[-1] and index.bounds[1] >= span[0] for index, span in zip(indices, box, strict=True)
        )
    ]
    if not reached:
        return literal(0)
    if len(reached) > 1 or any(index.data_size or index.varies for index in indices):
        return None
    inner = {}
    for index, span, axis in zip(indices, reached[0].box, reached[0].axes, strict=True):
        relative = affine([(index, 1)], -span.start)
        terms, offset = terms_of(relative)
        on_grid = offset % span.step == 0 and all(factor % span.step == 0 for _, factor in terms)
        if not on_grid or index.bounds[0] < span[0] or index.bounds[1] > span[-1]:
            return None
        inner[axis] = quotient(relative, span.step)
    return substitute(reached[0].value, inner)


def substitute(root: Expr, indices: Mapping[Axis, Position]) -> Expr:
    """`root` with each of these axes replaced by an index, all at once."""
    changes = {
        axis: position(index) for axis, index in indices.items() if axis in root.axes and index is not variable(axis)
    }
    if not changes:
        return root
    # Remembered, because an unrolled loop reads each of its ever deeper states at the same few indices.
    done = scoped_dict(frozenset(changes.items()))
    done.update({variable(axis): index for axis, index in changes.items()})
    return replace(root, done, frozenset(changes))


def replace(root: Expr, done: dict[Expr, Expr], axes: frozenset[Axis]) -> Expr:
    """`root` rebuilt with the replacements in `done`, each of which depends on some of `axes`."""

    parameters = parameter_values()

    def affected(node: Expr) -> bool:
        return node not in done and not axes.isdisjoint(node.axes)

    for node in walk([root], affected):
        if affected(node):
            args = [done.get(arg, arg) for arg in node.args]
            done[node] = node if tuple(args) == node.args else rebuild(node, args)
            if node in parameters:
                parameters[done[node]] = None
    return done.get(root, root)


def rebuild(node: Expr, args: list[Expr]) -> Expr:
    match node.op:
        case "load":
            return load(args[0], args[1:])
        case "affine":
            return affine(zip(args, node.attr[0], strict=True), node.attr[1])
        case "quotient":
            return quotient(args[0], node.attr)
        case "within":
            return algebra.within(args[0], *node.attr)
        case "from_index":
            return algebra.as_real(args[0])
        case "to_index":
            return algebra.as_index(args[0], node.attr)
        case "select":
            return algebra.select(*args)
        case "guard":
            return algebra.guard(*args)
    return algebra.apply(node.op, *args)
