"""Matrix products: written out, as sums over two factors in memory or, in the batched engine, as calls to BLAS."""

import functools
import math

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import blocked_products, dense, is_tiny, looped, reduce, unrolled
from cobnut._compiler.build.externals import PRODUCT, can_be_external, external, is_strided, window
from cobnut._compiler.build.matrices import transposed
from cobnut._compiler.costs import LARGE_PRODUCT, joins_tiles, pays_for_blas, suits_tiles
from cobnut._compiler.ir.algebra import add, apply, argument, as_real, mul, select, split_scale
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Axis, Expr, constant, is_literal, literal, walk
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import axes_of, in_loop_order, variable
from cobnut._compiler.ir.substitute import load
from cobnut._compiler.lowering.lowerings.registry import lowers

_WRITTEN_OUT = 4  # In a tile, a product with an inner side up to this stays an expression.


@lowers("mm", "bmm", "mv", "dot", "vdot")
def product(result: Value, a: Array, b: Array) -> Array:
    varies = a.element.varies or b.element.varies
    if varies and can_be_external(a, b) and pays_for_blas(a.shape, b.shape) and not _joins_tiles(a, b):
        return _by_blas(result, a, b)
    # Among axes of one length, lanes divide the last. That should not be the one that is summed.
    inner, *outer = axes_of([a.shape[-1], *result.shape])
    if len(b.shape) == 1:
        terms = mul(a.along([*outer, inner]), b.along([inner]))
    else:
        left, right = a.along([*outer[:-1], inner]), b.along([*outer[:-2], inner, outer[-1]])
        if _is_blocked(a, b):
            (left, left_scale), (right, right_scale) = _factor(left), _factor(right)
            total = looped("SUM", mul(left, right), frozenset([inner]))
            blocked_products()[total.args[0]] = None
            return Array.over(outer, mul(total, mul(left_scale or 1, right_scale or 1)))
        terms = mul(left, right)
    return Array.over(outer, reduce("SUM", terms, [inner]))


def _joins_tiles(a: Array, b: Array) -> bool:
    return joins_tiles(a.shape, b.shape, [not each.element.varies for each in (a, b)])


def _is_blocked(a: Array, b: Array) -> bool:
    """Whether the product repays storing both factors, so that schedule/products.py finds it."""
    if len(a.shape) != 2 or any(len(each.element.axes) != 2 or each.element.loops for each in (a, b)):
        return False  # In a sequential loop, the rows may be members that each run on one lane.
    sides = sorted([*a.shape, b.shape[1]])
    if suits_tiles(sides):
        is_large = a.shape[1] > _WRITTEN_OUT and sides[1] >= 8 and math.prod(sides) >= LARGE_PRODUCT
    else:
        is_large = pays_for_blas(a.shape, b.shape)
    return is_large and (a.element.varies or b.element.varies)


def _factor(element: Expr) -> tuple[Expr, Expr | None]:
    """A matrix as a strided read of memory, and a scale. It shares that memory with its transpose."""
    core, scale = split_scale(as_real(element))
    if is_strided(core):
        return core, scale
    axes = in_loop_order(core.axes)
    if axes[0].extent == axes[1].extent:  # A square one lies as the first matrix that it reads does.
        nodes = walk([core], lambda node: bool(node.axes))
        first = next((node for node in nodes if node.op == "load" and node.axes == core.axes), core)
        axes = tuple(node.attr for node in walk([first], lambda node: bool(node.axes)) if node.op == "axis")
    shape, turned = Array.over(axes, core)
    memory = dense(shape, turned) if core.varies else constant(evaluate(core, axes).contiguous())
    return load(memory, list(map(variable, axes))), scale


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
