"""Finds the logarithms in a long sum that can be taken of a product instead, once for hundreds of rows.

Logistic terms hold log1p(x) with x in [0, 1], and a mixture of K parts one with x in [0, K - 1]. The emitter keeps
Π(1 + x) - 1, which has the relative accuracy of the sum however small the x are, and it knows when that could overflow.
"""

import math
from typing import NamedTuple

from cobnut._compiler.ir.algebra import apply, mask_of, mul, neg, select, sub
from cobnut._compiler.ir.expr import Expr, is_literal, literal
from cobnut._compiler.ir.finiteness import is_decay

FEWEST_TERMS = 64
_MOST_PARTS, _DEEPEST = 8, 8


class Logarithm(NamedTuple):
    """factor · log1p(x), where 0 ≤ x ≤ 2^bits - 1, or x is NaN."""

    factor: Expr
    x: Expr
    bits: int

    @property
    def term(self) -> Expr:
        return apply("bounded_log1p", self.x, self.bits)


def split_logarithms(value: Expr, depth: int = 0) -> tuple[Expr, list[Logarithm]]:
    """`value` as a rest and logarithms, whose factors are the same in every row."""
    if not (value.varies and value.axes) or depth > _DEEPEST:
        return value, []
    if value.op == "log1p" and is_decay(value.args[0]):
        return literal(0), [Logarithm(literal(1), value.args[0], 1)]
    if value.op == "shifted_log" and 1 < (parts := _count_parts(value.args[0])) <= _MOST_PARTS:
        total, shift = value.args
        finite = apply("lt", total, math.inf)
        rest = select(apply("eq", total, 0), -math.inf, select(finite, shift, total))
        # A fused multiply-add may leave the total under 1, by no more than the shift's own rounding.
        regular = apply("and", apply("le", 1, total), finite)
        return rest, [Logarithm(literal(1), select(regular, sub(total, 1), 0), math.ceil(math.log2(parts)))]
    rest = value
    found: list[Logarithm] = []
    if value.op in ("add", "sub"):
        (first, found), (second, others) = (split_logarithms(arg, depth + 1) for arg in value.args)
        found += [each._replace(factor=neg(each.factor)) if value.op == "sub" else each for each in others]
        rest = apply(value.op, first, second)
    elif value.op == "select":
        test = value.args[0]
        (first, found), (second, others) = (split_logarithms(arg, depth + 1) for arg in value.args[1:])
        found = [each._replace(x=select(test, each.x, 0)) for each in found]
        found += [each._replace(x=select(test, 0, each.x)) for each in others]
        if any(each.factor.op != "literal" for each in found):  # It may be NaN where no row takes its side.
            return value, []
        rest = select(test, first, second)
    elif value.op == "mul" and not (scale := value.args[1]).axes:
        rest, found = split_logarithms(value.args[0], depth + 1)
        found = [each._replace(factor=mul(each.factor, scale)) for each in found]
        rest = rest if is_literal(rest, 0) else mul(rest, scale)
    return (rest, found) if found else (value, [])


def bounded_argument(value: Expr) -> tuple[Expr, int] | None:
    """x and its bits, if `value` is a `Logarithm`'s term, perhaps under a mask."""
    mask = mask_of(value)
    term = value.args[1] if mask else value
    if term.op != "bounded_log1p":
        return None
    return select(mask, term.args[0], 0) if mask else term.args[0], int(term.args[1].attr)


def _count_parts(total: Expr) -> float:
    """How many exponentials a logsumexp adds, if they are written out."""
    count = 1
    while total.op == "add" and total.args[1].op in ("exp", "select"):
        total, count = total.args[0], count + 1
    return count if total.op in ("exp", "select") else math.inf
