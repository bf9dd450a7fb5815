"""The writes that fill each buffer."""

import math
from collections.abc import Iterator, Sequence

from cobnut.compiler.buffers import axes_to_unroll, points, renaming, stored
from cobnut.compiler.expr import Axis, Expr, Kind, walk
from cobnut.compiler.positions import Position, affine, axes_of, in_loop_order, variable
from cobnut.compiler.steps import Write
from cobnut.compiler.substitute import pieces_of, replace, substitute


def writes_to(target: Expr) -> list[Write]:
    match target.op:
        case "assembly":
            return [
                write
                for piece in pieces_of(target)
                for write in stores(
                    target,
                    [
                        affine([(variable(axis), span.step)], span.start)
                        for axis, span in zip(piece.axes, piece.box, strict=True)
                    ],
                    piece.value,
                )
            ]
        case "stored" | "scan":
            return list(stores(target, [variable(axis) for axis in axes_of(target.shape)], target.args[0]))
        case "reduction":
            (operation, kept), value = target.attr[1], target.args[0]
            domain = in_loop_order(value.axes)
            return [Write(target, tuple(map(variable, kept)), hoisted(value, domain), domain, operation)]
        case "scatter":
            (rows, rest), (value, key) = target.attr[1], target.args
            return [Write(target, tuple(map(variable, rest)), value, in_loop_order([rows, *rest]), "SUM", key)]
    return []


def has_gaps(target: Expr) -> bool:
    if target.op != "assembly":
        return False
    return sum(math.prod(map(len, piece.box)) for piece in pieces_of(target)) < math.prod(target.shape)


def stores(target: Expr, indices: Sequence[Expr], value: Expr) -> Iterator[Write]:
    """target[indices] = value, with short axes unrolled as they are in reductions, so that the loops fuse."""
    axes: frozenset[Axis] = frozenset().union(*(index.axes for index in indices))
    short = axes_to_unroll(value, axes)
    names = renaming(axes - set(short))
    domain = tuple(names.values())
    for point in points(short):
        changes: dict[Axis, Position] = {**point, **{old: variable(new) for old, new in names.items()}}
        places = tuple(substitute(index, changes) for index in indices)
        yield Write(target, places, hoisted(substitute(value, changes), domain), domain)


def hoisted(value: Expr, domain: Sequence[Axis]) -> Expr:
    """`value`, reading from memory each costly part that does not need the whole domain."""
    everything = frozenset(domain)
    if len(everything) < 2:
        return value
    parts = {
        node: stored(node)
        for node in walk(
            [value], lambda node: node.axes == everything or (node.kind is not Kind.REAL and bool(node.axes))
        )
        if node.axes and node.axes != everything and node.kind is Kind.REAL and node.cost >= 4
    }
    return replace(value, parts, everything) if parts else value
