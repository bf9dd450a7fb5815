"""Matrix products, as sums of pointwise products."""

from typing import Any

import torch

from cobnut.compiler.algebra import add, argument, mul
from cobnut.compiler.array import Array
from cobnut.compiler.buffers import reduce
from cobnut.compiler.evaluate import evaluate
from cobnut.compiler.expr import constant
from cobnut.compiler.graph import Value
from cobnut.compiler.lowerings.registry import Unsupported, lowers
from cobnut.compiler.positions import axes_of


@lowers("mm", "bmm", "mv", "dot", "vdot")
def _product(result: Value, a: Array, b: Array) -> Array:
    *outer, inner = axes_of([*result.shape, a.shape[-1]])
    if len(b.shape) == 1:
        terms = mul(a.along([*outer, inner]), b.along([inner]))
    else:
        terms = mul(a.along([*outer[:-1], inner]), b.along([*outer[:-2], inner, outer[-1]]))
    return Array.over(outer, reduce("SUM", terms, [inner]))


@lowers("addmm", "addmv", "baddbmm")
def _product_plus(result: Value, base: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = mul(_product(result, a, b).element, argument(alpha))
    return Array(result.shape, add(product, mul(base.broadcast(result.shape), argument(beta))) if beta else product)


@lowers("linalg_solve_triangular")
def _solve_triangular(result: Value, matrix: Array, b: Array, left: bool = True, **options: Any) -> Array:
    """A fixed matrix, such as a known covariance's factor, is inverted once on the host."""
    if matrix.element.varies:
        raise Unsupported("a triangular solve whose matrix depends on parameters")
    factor = evaluate(matrix.element, matrix.axes)
    identity = torch.eye(matrix.shape[-1], dtype=factor.dtype)
    inverse = Array.of_buffer(constant(torch.linalg.solve_triangular(factor, identity, **options)))
    return _product(result, inverse, b) if left else _product(result, b, inverse)
