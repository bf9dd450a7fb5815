"""Pointwise expressions, simplified as they are built.

Autograd's formulas scale every row by the same few scalars. These rules gather such factors at the top of a
product, from where a sum moves them out of its loop. Additions are never reordered, so a difference that a
model takes for accuracy stays as written.
"""

import math
from collections.abc import Callable

import torch

from cobnut._compiler.ir.expr import Expr, Kind, constant, is_literal, literal, make, truth
from cobnut._compiler.ir.finiteness import is_finite
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.positions import affine, fixed_value, position

Operand = Expr | float

# Any other number may have come from the data, and becomes an argument so that new data compile nothing.
_STRUCTURAL = {0.0, 0.5, 1.0, 2.0, math.inf}


def argument(value: float) -> Expr:
    """A number that the model supplied. Unless it is 0, 1 or the like, the kernel gets it at run time."""
    if abs(value) in _STRUCTURAL or math.isnan(value):
        return literal(value)
    pooled = constant(torch.tensor(float(value), dtype=torch.float64), identity=("number", float(value)))
    return make("load", (pooled,), None, Kind.REAL)


def as_real(x: Operand) -> Expr:
    if not isinstance(x, Expr):
        return literal(x)
    if x.kind is Kind.BOOL:
        return select(x, 1, 0)
    if x.kind is Kind.INDEX:
        value = fixed_value(x)
        return make("from_index", (x,), None, Kind.REAL) if value is None else literal(value)
    return x


def as_bool(x: Operand) -> Expr:
    if isinstance(x, Expr) and x.kind is Kind.BOOL:
        return x
    x = as_real(x)
    if x.op == "select" and is_literal(x.args[1], 1) and is_literal(x.args[2], 0):
        return x.args[0]
    return apply("ne", x, 0)


def as_index(x: Expr, extent: int) -> Expr:
    """A position in [0, extent). Negative values count from the end; the rest are clamped, to stay in bounds."""
    if x.kind is Kind.INDEX:
        return x
    if extent == 1 or (x.op == "literal" and -extent <= x.attr < extent):
        return position(0 if extent == 1 else int(x.attr) % extent)
    return make("to_index", (as_real(x),), extent, Kind.INDEX, bounds=(0, extent - 1))


def within(index: Expr, low: int, high: int) -> Expr:
    """Whether low <= index <= high."""
    first, last = index.bounds
    if (first >= low and last <= high) or last < low or first > high:
        return truth(first >= low and last <= high)
    return make("within", (index,), (low, high), Kind.BOOL)


def same_position(first: Expr, second: Expr) -> Expr:
    return within(affine([(first, 1), (second, -1)]), 0, 0)


def apply(name: str, *operands: Operand) -> Expr:
    """The elementary function `name` of the operands."""
    function = FUNCTIONS[name]
    args = tuple(map(as_bool if function.takes is Kind.BOOL else as_real, operands))
    if all(arg.op == "literal" for arg in args):
        value = function.in_torch(*(torch.tensor(arg.attr, dtype=torch.float64) for arg in args)).item()
        return truth(bool(value)) if function.gives is Kind.BOOL else literal(value)
    rule = _RULES.get(name)
    return (rule and rule(*args)) or _plain(name, *args)


def _plain(name: str, *args: Expr) -> Expr:
    return make(name, args, None, FUNCTIONS[name].gives, FUNCTIONS[name].cost)


def add(a: Operand, b: Operand) -> Expr:
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return apply("mul", a, b)


def neg(a: Operand) -> Expr:
    return mul(a, -1)


def div(a: Operand, b: Operand) -> Expr:
    """One reciprocal serves a density and its gradient, and leaves the loop when `b` is the same in all rows."""
    return mul(a, apply("reciprocal", b))


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    test, a, b = as_bool(condition), as_real(if_true), as_real(if_false)
    if test.op == "literal" or a is b:
        return a if a is b or test.attr else b
    if is_literal(a, 0):
        return select(apply("not", test), b, a)
    if is_literal(b, 0) and a.op == "select" and is_literal(a.args[2], 0) and test.varies == a.args[0].varies:
        return select(apply("and", test, a.args[0]), a.args[1], b)
    if is_literal(b, 0) and test.varies and (mask := mask_of(a)):  # A mask stays outermost, where products see it.
        return select(mask, select(test, a.args[1], 0), 0)
    return make("select", (test, a, b), None, Kind.REAL, 1)


def guard(keep: Expr, x: Expr) -> Expr:
    """`x`, or zero where it would spoil a product with zero; see chain_rule.py. Least squares looks through it."""
    if keep.op == "literal":
        return x if keep.attr else literal(0)
    return x if is_finite(x) else make("guard", (keep, x), None, Kind.REAL, 1)


def finite_part(x: Expr) -> Expr:
    return guard(apply("lt", apply("abs", x), math.inf), x)


def mask_of(x: Expr) -> Expr | None:
    """The condition, if `x` is zero wherever a condition on the data is false."""
    if x.op == "select" and is_literal(x.args[2], 0) and x.args[0].data_size and not x.args[0].varies:
        return x.args[0]
    return None


def _variability(x: Expr) -> int:
    """How often `x` changes: 0 for never, 1 for with the parameters, and 2 for from element to element."""
    return 2 if x.axes else int(x.varies)


def split_scale(x: Expr) -> tuple[Expr, Expr | None]:
    """`x` as a core and a factor that changes less often."""
    if x.op == "mul" and _variability(x.args[1]) < _variability(x):
        return x.args[0], x.args[1]
    return x, None


def _mul(a: Expr, b: Expr) -> Expr:
    if _variability(a) < _variability(b) or a.op == "literal":
        a, b = b, a
    if is_literal(b, 1):
        return a
    if is_literal(b, 0) and is_finite(a):
        return b
    # A mask moves outside a product only if the other factor cannot turn its zeros into NaN.
    if (mask := mask_of(a)) and mask is mask_of(b):
        return select(mask, mul(a.args[1], b.args[1]), 0)
    for masked, other in ((a, b), (b, a)):
        if (mask := mask_of(masked)) and is_finite(other):
            return select(mask, mul(masked.args[1], other), 0)
    core, scale = split_scale(a)
    if _variability(b) < _variability(a):
        return mul(core, mul(scale, b)) if scale else _plain("mul", a, b)
    other_core, other_scale = split_scale(b)
    if scale or other_scale:
        return mul(mul(core, other_core), mul(scale or 1, other_scale or 1))
    return _plain("mul", a, b)


def _add(a: Expr, b: Expr) -> Expr | None:
    if is_literal(a, 0) or is_literal(b, 0):
        return b if is_literal(a, 0) else a
    first, second = mask_of(a), mask_of(b)
    if first and first is second:
        return select(first, add(a.args[1], b.args[1]), 0)
    if first and second:
        return select(apply("or", first, second), _plain("add", a, b), 0)
    return None


def _sub(a: Expr, b: Expr) -> Expr | None:
    if is_literal(b, 0):
        return a
    return add(a, neg(b)) if is_literal(a, 0) or (mask_of(a) and mask_of(b)) else None


def _abs(x: Expr) -> Expr | None:
    core, scale = split_scale(x)
    return apply("abs", core) if scale and is_literal(scale, -1) else None


def _exp(x: Expr) -> Expr | None:
    if x.op != "sub":
        return None
    if x.args[1].op != "shifted_log":
        return _exp_in_pair(*x.args)
    total, shift = x.args[1].args
    return div(apply("exp", sub(x.args[0], shift)), total)


def larger(a: Expr, b: Expr) -> Expr:
    """The maximum, without torch's test for NaN: if either is NaN, it is `a`."""
    return select(apply("lt", a, b), b, a)


def is_infinite(x: Expr) -> Expr:
    return apply("eq", apply("abs", x), math.inf)


def finite_or_zero(x: Expr) -> Expr:
    """The shift of a logsumexp whose largest term is `x`. NaN stays."""
    return select(is_infinite(x), 0, x)


def _exp_in_pair(term: Expr, shift: Expr) -> Expr | None:
    """exp(term - shift) in a logsumexp of two terms, of which only the smaller needs an exponential."""
    largest = shift.args[1] if shift.op == "select" else shift
    if largest.op != "select" or term not in largest.args[1:]:
        return None
    is_second, second, first = largest.args
    if first is second or largest is not larger(first, second) or shift is not finite_or_zero(largest):
        return None
    small = _plain("exp", sub(select(is_second, first, second), shift))
    large = select(apply("lt", apply("abs", largest), math.inf), 1, select(apply("lt", largest, 0), 0, largest))
    return select(is_second, small, large) if term is first else select(is_second, large, small)


def _log(x: Expr) -> Expr | None:
    """log(exp(y)) is y, also behind a guard that hands the logarithm a harmless number."""
    if x.op == "select" and {x.args[1].op, x.args[2].op} == {"exp", "literal"}:
        return select(x.args[0], apply("log", x.args[1]), apply("log", x.args[2]))
    return x.args[0] if x.op == "exp" else None


def _less(a: Expr, b: Expr) -> Expr | None:
    """An exponential is never negative, so a positive parameter needs no test of its sign."""
    return truth(False) if a.op == "exp" and is_literal(b, 0) else None


def _connective(absorbing: bool, a: Expr, b: Expr) -> Expr | None:
    for fixed, other in ((a, b), (b, a)):
        if fixed.op == "literal":
            return fixed if fixed.attr == absorbing else other
    return a if a is b else None


_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "abs": _abs,
    "exp": _exp,
    "log": _log,
    "lt": _less,
    "not": lambda x: x.args[0] if x.op == "not" else None,
    "and": lambda a, b: _connective(False, a, b),
    "or": lambda a, b: _connective(True, a, b),
}
