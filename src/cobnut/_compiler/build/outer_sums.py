"""The logsumexp of an outer sum, such as a[i] + M[i, j] in a forward algorithm, with no exponential for each pair.

Each term is split into a fraction and a whole power of two. A pair then needs a product, and a power of two that is
made from its bits. The powers are shifted by their largest, so nothing underflows that would not have done anyway.
"""

import functools

from cobnut._compiler.build.buffers import is_tiny, reduce, stored
from cobnut._compiler.ir.algebra import add, apply, div, finite_or_zero, mul, sub
from cobnut._compiler.ir.expr import Axis, Expr, size

_LEAST_SAVING = 2.5  # In exponentials.
_ITERATIONS = 100  # Of a typical sequential loop.


def log_sum_exp_of_outer_sum(x: Expr, axes: list[Axis]) -> Expr | None:
    if size(axes) < 3 or not (split := _split(x)):
        return None
    shift = finite_or_zero(reduce("MAXIMUM", split[1], axes))
    return apply("log_of_scaled", reduce("SUM", _scaled(*split, shift), axes), shift)


def softmax_of_outer_sum(x: Expr) -> Expr | None:
    """exp(x), if x is an outer sum less a logsumexp from above, as in the gradient of that."""
    if x.op != "sub" or x.args[1].op != "log_of_scaled" or not (split := _split(x.args[0])):
        return None
    total, shift = x.args[1].args
    return div(_scaled(*split, shift), total)


def _scaled(fraction: Expr, exponent: Expr, shift: Expr) -> Expr:
    return mul(fraction, apply("power_of_two", sub(exponent, shift)))


def _is_tiny(node: Expr) -> bool:
    return is_tiny([axis.extent for axis in node.axes])


def _count(node: Expr) -> int:
    """How often it is computed."""
    return node.varies * size(node.axes) * _ITERATIONS ** len(node.loops)


def _split(x: Expr) -> tuple[Expr, Expr] | None:
    """exp(x) as a fraction and an exponent of two, if its terms are far fewer than its elements."""
    terms, stack = list[Expr](), [x]
    while stack:
        node = stack.pop()
        if node.op == "add" and (node.axes, node.loops) == (x.axes, x.loops) and len(terms) + len(stack) < 4:
            stack += node.args
        else:
            terms.append(node)
    if not x.varies or _LEAST_SAVING * sum(map(_count, terms)) > _count(x):
        return None
    fractions = [apply("exp_fraction", term) for term in terms]
    fractions = [stored(each) if each.loops != x.loops and not _is_tiny(each) else each for each in fractions]
    return functools.reduce(mul, fractions), functools.reduce(add, (apply("exp_exponent", term) for term in terms))
