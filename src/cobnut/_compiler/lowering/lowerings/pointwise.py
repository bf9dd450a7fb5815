"""Operations that work element by element, with broadcasting."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.outer_sums import softmax_of_outer_sum
from cobnut._compiler.ir.algebra import (
    Operand,
    add,
    apply,
    argument,
    as_bool,
    as_real,
    div,
    is_infinite,
    mul,
    neg,
    select,
    sub,
)
from cobnut._compiler.ir.expr import Expr, largest_integer, literal
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.lowering.lowerings.movement import merge_assemblies
from cobnut._compiler.lowering.lowerings.registry import LOWERINGS, Unsupported, lowers

POINTWISE = {"add", "pow", "_to_copy"}
"""Operations that are known to work element by element."""


def element(result: Value, item: Any) -> Any:
    if isinstance(item, Array):
        return item.broadcast(result.shape)
    return argument(item) if isinstance(item, int | float) else item


def pointwise(names: str, formula: Callable[..., Operand], options: int = 0) -> None:
    """Registers `formula`. It gets an expression for each tensor or number, but the last `options` as they are."""

    def lowering(result: Value, *args: Any, **kwargs: Any) -> Array:
        keywords = {key: element(result, item) for key, item in kwargs.items()}
        operands = [element(result, item) for item in args[: len(args) - options]]
        value = formula(*operands, *args[len(operands) :], **keywords)
        return Array(result.shape, value if isinstance(value, Expr) else literal(value))

    lowers(*names.split())(lowering)
    POINTWISE.update(names.split())


def exp(x: Operand) -> Expr:
    return softmax_of_outer_sum(as_real(x)) or apply("exp", x)


def less(a: Operand, b: Operand) -> Expr:
    return apply("lt", a, b)


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def is_exact_integer(x: Expr) -> Expr:
    return less(apply("abs", x), largest_integer())


def maximum(a: Operand, b: Operand) -> Expr:
    return select(apply("or", less(b, a), is_nan(as_real(a))), a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return select(apply("or", less(a, b), is_nan(as_real(a))), a, b)


def _decay(x: Expr) -> Expr:
    """exp(-|x|): the one exponential that the sigmoid, its logarithm and their gradients share."""
    return exp(neg(apply("abs", x)))


def _sigmoid(x: Expr) -> Expr:
    return div(select(less(x, 0), _decay(x), 1), add(_decay(x), 1))


def _log_sigmoid(x: Expr) -> Expr:
    return sub(select(less(x, 0), x, 0), apply("log1p", _decay(x)))


def log_add_exp(a: Expr, b: Expr) -> Expr:
    tied = apply("and", is_infinite(a), apply("eq", a, b))
    return select(tied, a, add(select(less(a, b), b, a), apply("log1p", _decay(sub(a, b)))))


def _times_log(name: str, x: Expr, y: Expr) -> Expr:
    return select(apply("eq", x, 0), select(is_nan(y), y, 0), mul(x, apply(name, y)))


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    wrong_side = apply("and", apply("ne", rest, 0), apply("ne", less(rest, 0), less(b, 0)))
    return select(wrong_side, add(rest, b), rest)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return apply("round", apply("exact_div", sub(a, _remainder(a, b)), b))
    return apply("trunc", apply("exact_div", a, b)) if rounding_mode else div(a, b)


def _softplus(x: Expr, beta: Operand = 1, threshold: Operand = 20) -> Expr:
    scaled = mul(x, beta)
    return select(less(threshold, scaled), x, div(neg(_log_sigmoid(neg(scaled))), beta))


def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return mul(grad, select(less(threshold, mul(x, beta)), 1, _sigmoid(mul(x, beta))))


def _logit(x: Expr, eps: Expr | None = None) -> Expr:
    x = x if eps is None else _clamp(x, eps, sub(1, eps))
    return apply("log", div(x, sub(1, x)))


def _elu(x: Expr, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Expr:
    return mul(select(less(0, x), x, mul(apply("expm1", mul(x, input_scale)), alpha)), scale)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        inner = mul(add(x, mul(power(x, 3), 0.044715)), math.sqrt(2 / math.pi))
        return mul(mul(x, add(apply("tanh", inner), 1)), 0.5)
    return mul(mul(x, apply("erfc", mul(x, -math.sqrt(0.5)))), 0.5)


def _bessel(name: str, x: Expr) -> Expr:
    return mul(apply(name, x), exp(apply("abs", x)))


def power(x: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return literal(1)
    if abs(exponent) not in (0.5, 1, 2, 3, 4):
        return apply("pow", x, argument(exponent))
    if exponent < 0:
        return apply("reciprocal", power(x, -exponent))
    return apply("sqrt", x) if exponent == 0.5 else functools.reduce(mul, [x] * int(exponent))


_NOT_ATENS = {
    "exact_mul",
    "exact_div",
    "guard",
    "shifted_log",
    "bounded_log1p",
    "exp_exponent",
    "exp_fraction",
    "power_of_two",
    "log_of_scaled",
    "and",
    "or",
    "not",
}
for _name in FUNCTIONS.keys() - _NOT_ATENS - {"round", "exp"}:
    pointwise(f"{_name} special_{_name}", functools.partial(apply, _name))

pointwise("exp", exp)
pointwise("sub", lambda a, b, alpha=1: sub(a, mul(b, alpha)))
pointwise("rsub", lambda a, b, alpha=1: sub(b, mul(a, alpha)))
pointwise("div", _divide)
pointwise("floor_divide", lambda a, b: _divide(a, b, "floor"))
pointwise("remainder", _remainder)
pointwise("neg", neg)
pointwise("rsqrt", lambda x: power(x, -0.5))
pointwise("sign sgn", lambda x: sub(less(0, x), less(x, 0)))
pointwise("signbit", lambda x: less(apply("copysign", 1, x), 0))
pointwise("gt", lambda a, b: less(b, a))
pointwise("ge", lambda a, b: apply("le", b, a))
pointwise("isnan", is_nan)
pointwise("isinf", is_infinite)
pointwise("logical_and", functools.partial(apply, "and"))
pointwise("logical_or", functools.partial(apply, "or"))
pointwise("logical_not", functools.partial(apply, "not"))
pointwise("logical_xor", lambda a, b: apply("ne", as_bool(a), as_bool(b)))
pointwise("where", select)
pointwise("masked_fill", lambda x, mask, value: select(mask, value, x))
pointwise("maximum", maximum)
pointwise("minimum", minimum)
pointwise("fmax", lambda a, b: select(apply("or", less(a, b), is_nan(a)), b, a))
pointwise("fmin", lambda a, b: select(apply("or", less(b, a), is_nan(a)), b, a))
pointwise("clamp", _clamp)
pointwise("clamp_min", maximum)
pointwise("clamp_max", minimum)
pointwise("hardtanh", lambda x, low=-1, high=1: _clamp(x, low, high))
pointwise("relu", lambda x: maximum(x, 0))
pointwise("threshold_backward", lambda grad, x, threshold: select(apply("le", x, threshold), 0, grad))
pointwise("leaky_relu", lambda x, slope=0.01: select(less(0, x), x, mul(x, slope)))
pointwise("elu", _elu)
pointwise("gelu", _gelu)
pointwise("sigmoid", _sigmoid)
pointwise("sigmoid_backward", lambda grad, y: mul(grad, mul(y, sub(1, y))))
pointwise("tanh_backward", lambda grad, y: mul(grad, sub(1, mul(y, y))))
pointwise("softplus", _softplus)
pointwise("softplus_backward", _softplus_backward)
pointwise("logit", _logit)
pointwise("logaddexp", log_add_exp)
pointwise("xlogy", functools.partial(_times_log, "log"))
pointwise("special_xlog1py", functools.partial(_times_log, "log1p"))
pointwise("i0", functools.partial(_bessel, "i0e"))
pointwise("special_i1", functools.partial(_bessel, "i1e"))
pointwise("clone", lambda x, memory_format=None: x)
pointwise("fill", lambda x, value: value)
pointwise("zero", lambda x: 0)
pointwise("one", lambda: 1)


@lowers("add")
def _add(result: Value, a: Any, b: Any, alpha: float = 1) -> Array:
    merged = merge_assemblies(a, b) if alpha == 1 and isinstance(a, Array) and isinstance(b, Array) else None
    return merged or Array(result.shape, add(element(result, a), mul(element(result, b), argument(alpha))))


@lowers("pow")
def _pow(result: Value, base: Any, exponent: Any) -> Array:
    x, y = element(result, base), element(result, exponent)
    fixed = exponent if not isinstance(exponent, Array) else y.attr if y.op == "literal" else None
    return Array(result.shape, apply("pow", x, y) if fixed is None else power(as_real(x), fixed))


@lowers("round")
def _round(result: Value, x: Array, decimals: int = 0) -> Array:
    scale = 10.0**decimals
    return Array(result.shape, apply("exact_div", apply("round", mul(x.element, scale)), scale))


@lowers("polygamma")
def _polygamma(result: Value, order: Any, x: Any) -> Array:
    if isinstance(order, Array):  # The in-place form puts the tensor first.
        order, x = x, order
    if order < 2:
        return Array(result.shape, apply(("digamma", "trigamma")[order], x.element))
    return Array(result.shape, mul(apply("zeta", order + 1, x.element), (-1) ** (order + 1) * math.factorial(order)))


@lowers("_to_copy")
def _cast(result: Value, x: Any, **options: Any) -> Array:
    """Between floating-point types nothing is rounded: a kernel has one precision."""
    whole = not result.dtype.is_floating_point and result.dtype != torch.bool
    return Array(result.shape, apply("trunc", element(result, x)) if whole else element(result, x))


@lowers("copy")
def _copy(result: Value, target: Array, source: Any, non_blocking: bool = False) -> Array:
    return _cast(result, source)


@lowers("log_sigmoid_forward")
def _log_sigmoid_forward(result: Value, x: Array) -> tuple[Array, Array]:
    return Array(x.shape, _log_sigmoid(x.element)), Array(x.shape, _decay(x.element))


@lowers("log_sigmoid_backward")
def _log_sigmoid_backward(result: Value, grad: Array, x: Array, workspace: Array) -> Array:
    return Array(result.shape, mul(grad.element, _sigmoid(neg(x.element))))


@lowers("binary_cross_entropy_with_logits")
def _logistic_loss(
    result: Value, x: Array, y: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Array:
    log_sigmoid, target = _log_sigmoid(x.element), y.broadcast(x.shape)
    if pos_weight:
        log_sigmoid = mul(log_sigmoid, add(mul(sub(pos_weight.broadcast(x.shape), 1), target), 1))
    loss = sub(mul(sub(1, target), x.element), log_sigmoid)
    losses = Array(x.shape, mul(loss, weight.broadcast(x.shape)) if weight else loss)
    return LOWERINGS[("mean", "sum")[reduction - 1]](result, losses) if reduction else losses


def _bitwise(logical: str, result: Value, *operands: Any) -> Array:
    if result.dtype != torch.bool:
        raise Unsupported("bitwise operations on integers")
    return LOWERINGS[logical](result, *operands)


for _name in ("and", "or", "not", "xor"):
    lowers(f"bitwise_{_name}")(functools.partial(_bitwise, f"logical_{_name}"))
