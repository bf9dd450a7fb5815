"""The writes that fill each buffer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cobnut._compiler.build.buffers import axes_to_unroll, points, renaming, stored
from cobnut._compiler.build.recurrences import Carried, Recurrence
from cobnut._compiler.ir.expr import Axis, Expr, Kind, scoped_dict, walk
from cobnut._compiler.ir.positions import Position, affine, axes_of, in_loop_order, variable, variables
from cobnut._compiler.ir.substitute import Piece, load, pieces_of, replace, substitute
from cobnut._compiler.schedule.steps import Write


def writes_to(target: Expr) -> list[Write]:
    match target.op:
        case "assembly":
            return [write for piece in pieces_of(target) for write in stores(target, _places(piece), piece.value)]
        case "stored" | "prefix_sum" | "routine":
            return list(stores(target, [variable(axis) for axis in axes_of(target.shape)], target.args[0]))
        case "reduction":
            (operation, kept), value = target.attr[1], target.args[0]
            domain = in_loop_order(value.axes)
            return [Write(target, tuple(map(variable, kept)), hoisted(value, domain), domain, operation)]
        case "scatter":
            (rows, rest), (value, key) = target.attr[1], target.args
            return [Write(target, tuple(map(variable, rest)), value, in_loop_order([rows, *rest]), "SUM", key)]
    return []


def _places(piece: Piece) -> list[Expr]:
    """Where each element of the piece lies in its assembly."""
    return [affine([(variable(axis), span.step)], span.start) for axis, span in zip(piece.axes, piece.box, strict=True)]


def parts_of(node: Expr) -> list[Expr | Write]:
    """What must be done before `node` has its value."""
    if node.kind is not Kind.BUFFER or node.op in ("outcome", "final", "external"):
        return list(node.args)
    if node.op == "recurrence":
        return list(invariants(node))
    return [*writes_to(node), *(node.args[1:] if node.op == "routine" else ())]


class Phases(NamedTuple):
    """The writes of a recurrence. Those to registers are assignments."""

    start: list[Write]  # Before the loop: the cells' first values.
    restore: list[Write]  # In each iteration of a reverse pass: the forward pass's cells.
    keep: list[Write]  # In each iteration: the items of the series.
    update: list[Write]  # At the end of each iteration: the cells' next values.
    finish: list[Write]  # After the loop: the cells' last values.


def phases_of(node: Expr) -> Phases:
    recurrence: Recurrence = node.attr[1]

    def fill(pairs: Iterable[tuple[Expr, Expr]]) -> list[Write]:
        return [write for target, value in pairs for write in stores(target, variables(target.shape), value)]

    def patch(cells: Iterable[Carried]) -> list[Write]:
        patches = ((each.cell, indices, value.element) for each in cells for indices, value in each.patches or ())
        return [write for each in patches for write in stores(*each)]

    member = [recurrence.member] if recurrence.member else []
    kept = [
        (*recurrence.kept(node, place, recurrence.iteration, [*variables(item.shape), *member]), item.element)
        for place, item in enumerate(recurrence.series)
    ]
    finals = [
        (final, [*variables(each.cell.shape), *member], load(each.cell, variables(each.cell.shape)))
        for final, each in zip(recurrence.finals(node), recurrence.carried, strict=True)
    ]

    def results(items: Iterable[tuple[Expr, Sequence[Expr], Expr]]) -> list[Write]:
        return [write for each in items if each[0] in scoped_dict("read results") for write in stores(*each)]

    return Phases(
        fill((each.cell, each.first) for each in (*recurrence.carried, *recurrence.undone)),
        fill(recurrence.restored) + patch(recurrence.undone),
        results(kept),
        fill((each.cell, each.next) for each in recurrence.carried if each.patches is None) + patch(recurrence.carried),
        results(finals),
    )


def note_read_results(roots: Iterable[Expr]) -> None:
    """Call it before scheduling a function. A loop then keeps only the results that the function reads."""
    for name in ("read results", "invariants"):
        scoped_dict(name).clear()
    nodes = walk(roots, lambda node: node.varies)
    scoped_dict("read results").update(dict.fromkeys(node for node in nodes if node.op in ("outcome", "final")))


def invariants(node: Expr, of_one_member: bool = False) -> list[Expr]:
    """The largest expressions in a recurrence that are the same at every iteration, of all members or of one."""
    known, recurrence = scoped_dict("invariants"), node.attr[1]
    own = recurrence.iteration.loops if of_one_member else recurrence.own_loops
    if (node, own) not in known:
        found, seen = [], set()
        stack: list[Expr | Write] = [write for phase in phases_of(node) for write in phase]
        while stack:
            item = stack.pop()
            if isinstance(item, Write):
                stack += item.reads
            elif item not in seen:
                seen.add(item)
                if own.isdisjoint(item.loops):
                    found.append(item)
                else:
                    stack += parts_of(item)
        known[node, own] = found
    return known[node, own]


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

    def is_part(node: Expr) -> bool:
        return bool(node.axes) and node.axes != everything and node.kind is Kind.REAL and node.cost >= 4

    nodes = walk([value], lambda node: bool(node.axes) and not is_part(node))
    parts = {node: stored(node) for node in nodes if is_part(node)}
    return replace(value, parts, everything) if parts else value
