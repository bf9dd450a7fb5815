"""Takes out of a sequential loop the costly work that need not wait for its carry.

Lanes do that work for all iterations at once, before the loop. It is nearly all of a reverse pass, whose exponentials
depend on the forward pass's history alone.
"""

from collections.abc import Mapping, Sequence

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import stored
from cobnut._compiler.build.recurrences import Recurrence
from cobnut._compiler.ir.expr import EXPENSIVE, Axis, Expr, Kind, walk
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import variable
from cobnut._compiler.ir.substitute import rebuild, substitute

_FEWEST_ITERATIONS = 16


def looking_ahead(recurrence: Recurrence) -> Recurrence:
    if recurrence.conditional:
        return recurrence
    carried, series = recurrence.carried, recurrence.series
    values = [*(each.next for each in carried), *(each.element for each in series)]
    found = iter(_look_ahead(values, recurrence.iteration, dict(recurrence.restored)))
    return recurrence._replace(
        carried=tuple(each._replace(next=next(found)) for each in carried),
        series=tuple(Array(each.shape, next(found)) for each in series),
    )


def _look_ahead(values: Sequence[Expr], iteration: Expr, restored: Mapping[Expr, Expr]) -> list[Expr]:
    """The same `values` of a loop's body. `restored` has the cells that are set from a history."""
    if iteration.attr[1] < _FEWEST_ITERATIONS:
        return list(values)
    steps = Axis(iteration.attr[1], -4)

    def changes(node: Expr) -> bool:
        return node.kind is not Kind.BUFFER and not node.loops.isdisjoint(iteration.loops)

    ahead = {iteration: variable(steps)}  # Each scalar that the carry does not reach, for all iterations.
    costly: set[Expr] = set()

    def is_ready(node: Expr) -> bool:
        return node in ahead or node.loops.isdisjoint(iteration.loops)

    for node in filter(changes, walk([*restored.values(), *values], changes)):
        if node.op == "load" and restored.get(node.args[0]) in ahead:
            ahead[node] = ahead[restored[node.args[0]]]
        elif node.args and not node.axes and all(map(is_ready, node.args)):
            ahead[node] = rebuild(node, [ahead.get(arg, arg) for arg in node.args])
            if costly.intersection(node.args) or (node.op in FUNCTIONS and FUNCTIONS[node.op].cost >= EXPENSIVE):
                costly.add(node)

    def is_looked_up(node: Expr) -> bool:
        return node in costly and node.kind is Kind.REAL

    done: dict[Expr, Expr] = {}
    for node in walk(values, lambda node: changes(node) and not is_looked_up(node)):
        if is_looked_up(node):
            done[node] = substitute(stored(ahead[node]), {steps: iteration})
        elif changes(node) and any(arg in done for arg in node.args):
            done[node] = rebuild(node, [done.get(arg, arg) for arg in node.args])
    rewritten = [done.get(value, value) for value in values]
    if done:
        after_pass("lookahead", values, rewritten)
    return rewritten
