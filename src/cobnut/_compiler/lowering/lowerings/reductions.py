"""Reductions, softmax and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import prefix_sum, reduce
from cobnut._compiler.build.outer_sums import log_sum_exp_of_outer_sum
from cobnut._compiler.ir.algebra import add, apply, as_bool, div, finite_or_zero, mul, neg, select, sub
from cobnut._compiler.ir.expr import Axis, Expr, size
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import flatten, row_major, variable
from cobnut._compiler.lowering.lowerings.pointwise import exp, is_exact_integer, is_nan, less, log_add_exp, power
from cobnut._compiler.lowering.lowerings.registry import lowers

Dims = int | Sequence[int] | None
Formula = Callable[[Expr, list[Axis]], Expr]


def _axes(x: Array, dim: Dims) -> list[Axis]:
    """torch reduces over everything when it is given no dimensions."""
    dims = [dim] if isinstance(dim, int) else dim
    return [x.axes[each] for each in dims] if dims and x.shape else list(x.axes)


def _reduced(result: Value, x: Array, dim: Dims, formula: Formula) -> Array:
    axes = _axes(x, dim)
    kept = Array.over([axis for axis in x.axes if axis not in axes], formula(x.element, axes))
    return Array(result.shape, kept.element)  # Dimensions of extent one do not change an axis's name.


def _reduction(name: str, formula: Formula) -> None:
    def lowering(result: Value, x: Array, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return _reduced(result, x, dim, formula)

    lowers(name)(lowering)


_sum = functools.partial(reduce, "SUM")


def _mean(x: Expr, axes: list[Axis]) -> Expr:
    return div(_sum(x, axes), size(axes))


def _largest(x: Expr, axes: list[Axis]) -> Expr:
    return add(reduce("MAXIMUM", x, axes), _sum(select(is_nan(x), x, 0), axes))


def _smallest(x: Expr, axes: list[Axis]) -> Expr:
    return neg(_largest(neg(x), axes))


def _place_of(extreme: Formula, x: Expr, axes: list[Axis]) -> Expr:
    """The first place where `x` takes its extreme, or is NaN."""
    place = flatten([variable(axis) for axis in axes], row_major([axis.extent for axis in axes]))
    found = apply("or", apply("eq", x, extreme(x, axes)), is_nan(x))
    return neg(reduce("MAXIMUM", neg(select(found, place, size(axes) - 1)), axes))


def _shift_and_total(x: Expr, axes: list[Axis]) -> tuple[Expr, Expr]:
    shift = finite_or_zero(reduce("MAXIMUM", x, axes))
    return shift, _sum(exp(sub(x, shift)), axes)


def _log_sum_exp(x: Expr, axes: list[Axis]) -> Expr:
    if cheaper := log_sum_exp_of_outer_sum(x, axes):
        return cheaper
    shift, total = _shift_and_total(x, axes)
    return apply("shifted_log", total, shift)


_reduction("sum", _sum)
_reduction("mean", _mean)
_reduction("prod", functools.partial(reduce, "PRODUCT"))
_reduction("amax", _largest)
_reduction("amin", _smallest)
_reduction("argmax", functools.partial(_place_of, _largest))
_reduction("argmin", functools.partial(_place_of, _smallest))
_reduction("logsumexp", _log_sum_exp)
_reduction("any", lambda x, axes: less(0, _sum(as_bool(x), axes)))
_reduction("all", lambda x, axes: apply("eq", _sum(apply("not", x), axes), 0))
_reduction(
    "integer_overflow", lambda x, axes: less(0, _sum(apply("not", is_exact_integer(x)), axes))
)  # See integers.py.


def _extreme_and_place(extreme: Formula, result: Value, x: Array, dim: Dims = None, keepdim: bool = False) -> Any:
    values = _reduced(result, x, dim, extreme)
    return values if dim is None else (values, _reduced(result, x, dim, functools.partial(_place_of, extreme)))


lowers("max")(functools.partial(_extreme_and_place, _largest))
lowers("min")(functools.partial(_extreme_and_place, _smallest))


@lowers("var")
def _variance(
    result: Value, x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    def formula(value: Expr, axes: list[Axis]) -> Expr:
        squares = _sum(power(sub(value, _mean(value, axes)), 2), axes)
        return div(squares, max(0, size(axes) - (1 if correction is None else correction)))

    return _reduced(result, x, dim, formula)


@lowers("std")
def _deviation(result: Value, *args: Any, **kwargs: Any) -> Array:
    return Array(result.shape, apply("sqrt", _variance(result, *args, **kwargs).element))


@lowers("linalg_vector_norm")
def _norm(
    result: Value, x: Array, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    def formula(value: Expr, axes: list[Axis]) -> Expr:
        magnitude = apply("abs", value)
        if math.isinf(order):
            return (_largest if order > 0 else _smallest)(magnitude, axes)
        return power(_sum(power(magnitude, order), axes), 1 / order) if order else _sum(as_bool(value), axes)

    return _reduced(result, x, dim, formula)


@lowers("_softmax")
def _softmax(result: Value, x: Array, dim: int, half_to_float: bool) -> Array:
    return Array(x.shape, exp(sub(x.element, _log_sum_exp(x.element, _axes(x, dim)))))


@lowers("_log_softmax")
def _log_softmax(result: Value, x: Array, dim: int, half_to_float: bool) -> Array:
    shift, total = _shift_and_total(x.element, _axes(x, dim))
    return Array(x.shape, sub(sub(x.element, shift), apply("shifted_log", total, 0)))


@lowers("_softmax_backward_data")
def _softmax_backward(result: Value, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return Array(y.shape, mul(y.element, sub(grad.element, _sum(mul(grad.element, y.element), _axes(y, dim)))))


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(result: Value, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return Array(y.shape, sub(grad.element, mul(exp(y.element), _sum(grad.element, _axes(y, dim)))))


def _cumulative(operation: str, combine: Any, result: Value, x: Array, dim: int, dtype: Any = None) -> Array:
    return Array(x.shape, prefix_sum(operation, x.element, x.axes[dim], combine)) if x.shape else x


lowers("cumsum")(functools.partial(_cumulative, "SUM", add))
lowers("cumprod")(functools.partial(_cumulative, "PRODUCT", mul))
lowers("logcumsumexp", "_logcumsumexp")(functools.partial(_cumulative, "LOG_SUM_EXP", log_add_exp))
