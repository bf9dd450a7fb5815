"""Lowers the products of a backward pass so that a zero gradient stays zero, whatever it is multiplied by.

Autograd sends zero into the untaken branch of a `where`, a masked row, or the -inf that an exponential has flattened.
There the partial derivative is often NaN or infinite, and the plain product would be NaN. Each of two guards is exact:

- A factor that the forward pass saved is replaced where it is not finite. The function's value is finite, so such
  a factor has reached nothing, and its gradient is zero. This guard does not read the gradient, so it can leave a loop.
- Any other factor is replaced where the gradient is zero. A slope that really is infinite stays so.

A factor that is sure to be finite gets neither, and in most models that is nearly all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.matrices import failure_of_factor
from cobnut._compiler.ir.algebra import apply, as_real, finite_part, guard, mask_of, mul, select, split_scale
from cobnut._compiler.ir.expr import Expr, is_literal, literal
from cobnut._compiler.ir.finiteness import is_finite
from cobnut._compiler.ir.graph import Call
from cobnut._compiler.lowering.lowerings import LOWERINGS

_POINTWISE = {
    "mul", "div", "xlogy", "special_xlog1py", "sigmoid_backward", "tanh_backward", "softplus_backward",
    "log_sigmoid_backward",
}  # fmt: skip
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "convolution_backward"}
_SOLVES = {"linalg_solve_triangular", "cholesky_solve", "linalg_lu_solve"}


def pointwise_product(call: Call, args: Sequence[Any]) -> Array | None:
    """The result of `call`, if that multiplies each element of a gradient by a partial derivative."""
    if call.name not in _POINTWISE or len(call.cotangents) != 1 or (call.name != "mul" and call.cotangents != (0,)):
        return None
    result, (place,) = call.results[0], call.cotangents
    with_one = [Array(each.shape, literal(1)) if at == place else each for at, each in enumerate(args)]
    partial = as_real(LOWERINGS[call.name](result, *with_one, **call.kwargs).element)
    gradient = as_real(args[place].broadcast(result.shape))
    if not (mask := mask_of(gradient)):
        return Array(result.shape, _product(gradient, partial, call))
    # The mask stays outermost, where sums and least squares see it.
    gaps_are_masked = not partial.varies and (is_finite(partial) or is_finite(select(mask, partial, 0)))
    inside = mul(gradient.args[1], partial) if gaps_are_masked else _product(gradient.args[1], partial, call)
    return Array(result.shape, select(mask, inside, 0))


def _product(gradient: Expr, partial: Expr, call: Call) -> Expr:
    if is_literal(gradient, 0):
        return gradient
    if gradient.op == "literal" or is_finite(partial):
        return mul(gradient, partial)
    # The scale gets a guard of its own, so that it can still move out of a sum.
    core, scale = split_scale(partial)
    if is_finite(core):
        guarded = core
    elif not call.reads_saved:
        guarded = core if _is_never_zero(gradient) else guard(apply("ne", gradient, 0), core)
    elif call.name == "div" and core.op == "reciprocal":
        # The divisor is tested, since the reciprocal of a tiny one overflows though the forward value was finite.
        guarded = guard(apply("lt", 0, apply("abs", core.args[0])), core)
    else:
        guarded = finite_part(core)
    return mul(gradient, mul(guarded, finite_part(scale)) if scale else guarded)


def _is_never_zero(x: Expr) -> bool:
    if x.op == "select":
        return all(map(_is_never_zero, x.args[1:]))
    if x.op == "mul":
        return x.args[1].op == "literal" and all(map(_is_never_zero, x.args))
    return x.op == "literal" and x.attr != 0


def guarded_operand(call: Call, operand: Array) -> Array:
    """What a backward operation that mixes elements should read in place of `operand`, which is no gradient."""
    replacement: Callable[[Expr], Expr]
    if call.name in _PRODUCTS:
        replacement = finite_part
    elif call.name in _SOLVES:
        replacement = _one_unless_finite
    elif "backward" in call.name and call.name not in _POINTWISE:  # An infinity may have a meaning, as in a softmax.
        replacement = _zero_if_nan
    else:
        return operand
    if is_finite(operand.element):
        return operand
    if failed := failure_of_factor(operand.element):
        # A Cholesky factor is read where it lies. Unless it failed, only its diagonal can be infinite, and a solve
        # merely divides by that.
        factor = operand.element.args[2]
        return Array(operand.shape, select(failed, 1, factor) if call.name in _SOLVES else replacement(factor))
    guarded = Array(operand.shape, replacement(operand.element))
    sides = call.results[0].shape[-2:]
    is_read_often = call.name in _PRODUCTS and len(sides) == 2 and min(sides) > 1
    return guarded.in_memory() if is_read_often else guarded


def _one_unless_finite(x: Expr) -> Expr:
    return select(apply("lt", apply("abs", x), float("inf")), x, 1)


def _zero_if_nan(x: Expr) -> Expr:
    return guard(apply("eq", x, x), x)
