"""Factorisations and solves. Where torch would raise, the result is NaN or infinite."""

import math

import torch

from cobnut._compiler.build import matrices
from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import reduce
from cobnut._compiler.build.externals import can_be_external
from cobnut._compiler.build.matrices import transposed
from cobnut._compiler.ir.algebra import apply, select, sub
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Expr, constant
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.ir.positions import variable, variables
from cobnut._compiler.lowering.lowerings.pointwise import is_nan
from cobnut._compiler.lowering.lowerings.products import product
from cobnut._compiler.lowering.lowerings.registry import Unsupported, lowers

_LARGEST_BESIDE_TORCH = 32
_MOST_SIDES_BESIDE_TORCH = 2**15  # A routine runs on one team, however many right-hand sides it has.


def _leave_large_to_torch(matrix: Array, *others: Array) -> None:
    n, sides = matrix.shape[-1], max(math.prod(each.shape) for each in (matrix, *others))
    large = n > _LARGEST_BESIDE_TORCH or (n > matrices.WRITTEN_OUT and sides > _MOST_SIDES_BESIDE_TORCH)
    if large and can_be_external(matrix, *others):
        raise Unsupported("a large matrix")


def _transposed_if(condition: bool, x: Array) -> Array:
    return transposed(x) if condition else x


def _whole(result: Value, sides: Array) -> Array:
    return Array(result.shape, sides.broadcast(result.shape))


def _along_last(operation: str, vectors: Array, element: Expr) -> Array:
    return Array.over(vectors.axes[:-1], reduce(operation, element, vectors.axes[-1:]))


def _first_place(vectors: Array, found: Expr) -> Array:
    """LAPACK's `info`: the first place along the last axis, counting from 1, or 0 if there is none."""
    n = vectors.shape[-1]
    from_the_end = _along_last("MAXIMUM", vectors, select(found, sub(n, variable(vectors.axes[-1])), 0))
    return Array(from_the_end.shape, select(from_the_end.element, sub(n + 1, from_the_end.element), 0))


@lowers("linalg_cholesky_ex")
def _cholesky(result: Value, matrix: Array, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    _leave_large_to_torch(matrix)
    factor = matrices.cholesky(_transposed_if(upper, matrix))
    roots, last = matrices.diagonal(factor), matrix.shape[-1] - 1
    # A model that reads only the part before the failure must be rejected too.
    failed = is_nan(factor.at([*variables(factor.shape)[:-2], last, last]))
    poisoned = Array(factor.shape, select(failed, math.nan, factor.element))
    return _transposed_if(upper, poisoned), _first_place(roots, is_nan(roots.element))


@lowers("linalg_solve_triangular")
def _solve_triangular(
    result: Value, matrix: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if not matrix.element.varies:  # Such as a known covariance's factor, which the host inverts once.
        factor, identity = evaluate(matrix.element, matrix.axes), torch.eye(matrix.shape[-1], dtype=torch.float64)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=upper, unitriangular=unitriangular)
        fixed = Array.of_buffer(constant(inverse.contiguous()))
        return product(result, fixed, b) if left else product(result, b, fixed)
    _leave_large_to_torch(matrix, b)
    matrix, sides = _transposed_if(not left, matrix), _transposed_if(not left, _whole(result, b))
    return _transposed_if(not left, matrices.solve_triangular(matrix, sides, upper == left, unitriangular))


@lowers("cholesky_solve")
def _cholesky_solve(result: Value, b: Array, factor: Array, upper: bool = False) -> Array:
    _leave_large_to_torch(factor, b)
    lower = _transposed_if(upper, factor)
    return matrices.solve_triangular(
        transposed(lower), matrices.solve_triangular(lower, _whole(result, b), False), True
    )


@lowers("cholesky_inverse")
def _cholesky_inverse(result: Value, factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(result, matrices.identity(factor.shape), factor, upper)


@lowers("linalg_lu_factor_ex")
def _lu_factor(result: Value, matrix: Array, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    if not pivot or matrix.shape[-1] != matrix.shape[-2]:
        raise Unsupported("an LU factorisation without pivots, or of a matrix that is not square")
    _leave_large_to_torch(matrix)
    factors, pivots = matrices.lu_factor(matrix)
    divisors = matrices.diagonal(factors)
    return factors, pivots, _first_place(divisors, apply("eq", divisors.element, 0))


@lowers("linalg_lu_solve")
def _lu_solve(
    result: Value, factors: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False
) -> Array:
    _leave_large_to_torch(factors, b)
    solved = matrices.lu_solve(factors, pivots, _transposed_if(not left, _whole(result, b)), adjoint == left)
    return _transposed_if(not left, solved)
