"""Tells which expressions are sure to be finite, so that a product with zero needs no test.

Parameters are taken to be ordinary numbers, and sums and products of finite values not to overflow.
"""

import math

from cobnut._compiler.ir.evaluate import evaluate, is_table
from cobnut._compiler.ir.expr import Expr, Kind, contents, is_literal, scoped_dict, walk

_FINITE_IF_THE_ARGUMENTS_ARE = {
    "add", "sub", "mul", "exact_mul", "abs", "floor", "ceil", "trunc", "round", "copysign", "select", "from_index",
    "sin", "cos", "atan", "tanh", "asinh", "erf", "erfc", "load",
    "input", "stored", "assembly", "reduction", "scatter", "prefix_sum", "recurrence", "outcome", "final", "product",
    "affine_scan",
}  # fmt: skip
_FINITE_IF_POSITIVE = {"reciprocal", "sqrt", "log", "log1p"}

Loops = frozenset[int]


def is_finite(x: Expr) -> bool:
    """Whether `x` is sure to be finite. A loop's state is judged by induction, once the whole loop has been lowered."""
    closed, loops = scoped_dict("closed loops"), _loops_relied_on(x)
    return loops is not None and all(loop in closed and is_finite(closed[loop]) for loop in loops)


def note_closed(recurrence: Expr, iteration: Expr) -> None:
    """Records the forward pass of a loop. A reverse pass only restores its states, so the first one noted is kept."""
    scoped_dict("closed loops").setdefault(iteration.attr[0], recurrence)


def parameter_values() -> dict[Expr, None]:
    """The set of expressions for the parameters themselves, which are taken to lie inside their supports."""
    return scoped_dict("parameter values")


def is_decay(x: Expr) -> bool:
    """Whether `x` is exp(-|y|), which lies between 0 and 1."""
    power = x.args[0] if x.op == "exp" else x
    return x.op == "exp" and power.op == "mul" and power.args[0].op == "abs" and is_literal(power.args[1], -1)


def _loops_relied_on(root: Expr) -> Loops | None:
    """The loops whose states must be finite for `root` to be. None if not even that would do."""
    known = scoped_dict("finite")

    def depends_on_arguments(node: Expr) -> bool:
        return node not in known and not _is_always_finite(node) and not _is_evaluated(node)

    for node in walk([root], depends_on_arguments):
        if node not in known:
            known[node] = _judge(node, known)
    return known[root]


def _is_always_finite(node: Expr) -> bool:
    is_finite_part = node.op == "guard" and node.args[0].op == "lt" and is_literal(node.args[0].args[1], math.inf)
    return node.kind in (Kind.BOOL, Kind.INDEX) or is_finite_part or node in parameter_values()


def _is_evaluated(node: Expr) -> bool:
    return is_table(node) and node.op != "load"


def _judge(node: Expr, known: dict[Expr, Loops | None]) -> Loops | None:
    if _is_always_finite(node) or node.op == "cell":
        return node.loops if node.op == "cell" else frozenset()
    if node.op == "literal":
        return frozenset() if math.isfinite(node.attr) else None
    if node.op == "constant" or _is_evaluated(node):
        values = contents(node) if node.op == "constant" else evaluate(node, sorted(node.axes))
        return frozenset() if values.sum().isfinite() else None
    of_arguments = [loops for arg in node.args if (loops := known[arg]) is not None]
    if len(of_arguments) < len(node.args) or not _keeps_finite(node):
        return None
    return frozenset().union(*of_arguments) & node.loops  # A recurrence is no longer inside its own loop.


def _keeps_finite(node: Expr) -> bool:
    if node.op == "exp":
        return is_decay(node)
    if node.op in _FINITE_IF_POSITIVE:
        return _is_positive(node.args[0]) or (node.op == "log1p" and is_decay(node.args[0]))
    return (node.attr[1][0] if node.op in ("external", "routine") else node.op) in _FINITE_IF_THE_ARGUMENTS_ARE


def _is_positive(x: Expr) -> bool:
    """Recognises two cases: a parameter that is constrained to be positive, and the denominator of a sigmoid."""
    if x.op == "load" and x.args[0].op == "stored":
        x = x.args[0].args[0]
    if x.op == "add":
        return is_decay(x.args[0]) and is_literal(x.args[1], 1)
    return x.op == "exp" and x in parameter_values()
