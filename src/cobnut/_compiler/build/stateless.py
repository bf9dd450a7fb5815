"""Removes a loop that carries nothing: its iterations become an axis, and the loops inside it get them as members."""

from cobnut._compiler.build.recurrences import Recurrence, Results, node_of, series_along
from cobnut._compiler.ir.expr import Axis, Expr, Kind, walk
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.ir.substitute import load, rebuild


class _NeedsLoop(Exception):
    pass


def without_loop(recurrence: Recurrence) -> Results | None:
    """None if the body fills a buffer outside its inner loops."""
    iteration, axis = recurrence.iteration, Axis(recurrence.length, -5)
    done = {iteration: variable(axis)}

    def is_new(node: Expr) -> bool:
        return node not in done and node.kind is not Kind.BUFFER and not node.loops.isdisjoint(iteration.loops)

    def for_all(root: Expr) -> Expr:
        for node in filter(is_new, walk([root], is_new)):
            args = [done.get(arg, arg) for arg in node.args]
            is_inner = node.op == "load" and not args[0].loops.isdisjoint(iteration.loops)
            done[node] = _of_member(args[0], args[1:], iteration, axis) if is_inner else rebuild(node, args)
        return done.get(root, root)

    try:
        return [], [series_along(axis, item, for_all) for item in recurrence.series]
    except _NeedsLoop:
        return None


def _of_member(result: Expr, indices: list[Expr], member: Expr, axis: Axis) -> Expr:
    """An element of an inner loop's result, for all members."""
    if result.op not in ("outcome", "final") or result.args[0].attr[1].member:
        raise _NeedsLoop
    inner = result.args[0].attr[1]._replace(member=member)
    return load(inner.result(node_of(inner), result.attr[1]), [*indices, variable(axis)])
