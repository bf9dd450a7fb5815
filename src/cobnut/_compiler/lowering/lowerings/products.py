"""Matrix products, as sums of pointwise products or, in the batched engine, as calls to BLAS."""

import functools

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import is_tiny, reduce, unrolled
from cobnut._compiler.build.externals import PRODUCT, can_be_external, external, window
from cobnut._compiler.build.matrices import transposed
from cobnut._compiler.costs import pays_for_blas
from cobnut._compiler.ir.algebra import add, apply, argument, mul, select
from cobnut._compiler.ir.expr import Axis, Expr, is_literal, literal
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import axes_of, variable
from cobnut._compiler.lowering.lowerings.registry import lowers


@lowers("mm", "bmm", "mv", "dot", "vdot")
def product(result: Value, a: Array, b: Array) -> Array:
    if can_be_external(a, b) and pays_for_blas(a.shape, b.shape):
        return _by_blas(result, a, b)
    # Among axes of one length, lanes divide the last. That should not be the one that is summed.
    inner, *outer = axes_of([a.shape[-1], *result.shape])
    if len(b.shape) == 1:
        terms = mul(a.along([*outer, inner]), b.along([inner]))
    else:
        terms = mul(a.along([*outer[:-1], inner]), b.along([*outer[:-2], inner, outer[-1]]))
    return Array.over(outer, reduce("SUM", terms, [inner]))


@lowers("sparse_product")
def _sparse_product(result: Value, a: Array, b: Array) -> Array:
    """Of two matrices. A zero of `a` skips its row of `b`, whatever that holds."""
    inner, row, column = axes_of([a.shape[1], *result.shape])
    factor = a.along([row, inner])
    if is_tiny(a.shape):  # Only the zeros that are known now are skipped, since a test would cost more than it saves.

        def own_sum(point: dict[Axis, int]) -> Expr:
            pairs = ((a.at([point[row], k]), b.at([k, variable(column)])) for k in range(inner.extent))
            return functools.reduce(add, (mul(x, y) for x, y in pairs if not is_literal(x, 0)), literal(0))

        return Array.over([row, column], unrolled([row], own_sum, column))
    terms = select(apply("ne", factor, 0), mul(factor, b.along([inner, column])), 0)
    return Array.over([row, column], reduce("SUM", terms, [inner]))


def _by_blas(result: Value, a: Array, b: Array) -> Array:
    b = Array((*b.shape, 1), b.element) if len(b.shape) == 1 else b
    flipped = a.shape[-2] > b.shape[-1]  # Lanes will read the result along its longer side.
    if flipped:
        a, b = transposed(b), transposed(a)
    operands = window(a, result.dtype), window(b, result.dtype)
    batch = result.shape[:-2]
    (found,) = external(PRODUCT, operands, {}, [(*batch, a.shape[-2], b.shape[-1])])
    return Array(result.shape, (transposed(found) if flipped else found).element)


@lowers("addmm", "addmv", "baddbmm")
def _product_plus(result: Value, base: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    scaled = mul(product(result, a, b).element, argument(alpha))
    return Array(result.shape, add(scaled, mul(base.broadcast(result.shape), argument(beta))) if beta else scaled)
