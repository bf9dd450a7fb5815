"""Factorisations and solves of the last two dimensions of an array.

A tiny matrix is written out as formulas, so a batch of them stays inside the expression for one row. Others are
copied to memory, for the routines in `matrices.h`.
"""

import functools
import math
from collections.abc import Sequence

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import dense, routine, unrolled
from cobnut._compiler.ir.algebra import apply, div, mul, same_position, select, sub, within
from cobnut._compiler.ir.expr import Expr, literal, scoped_dict
from cobnut._compiler.ir.positions import affine, axes_of, unflatten, variable, variables

WRITTEN_OUT = 4

ROUTINE_SOURCES: dict[str, str] = {}
"""The C of the routines that a program includes only if it calls them, by name."""


def note_host(is_host: bool) -> None:
    scoped_dict("options")["host"] = is_host


def is_for_host() -> bool:
    return bool(scoped_dict("options").get("host"))


def transposed(x: Array) -> Array:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    *batch, row, column = variables(shape)
    return Array(shape, x.at([*batch, column, row]))


def diagonal(x: Array) -> Array:
    shape = (*x.shape[:-2], x.shape[-1])
    *batch, place = variables(shape)
    return Array(shape, x.at([*batch, place, place]))


def identity(shape: tuple[int, ...]) -> Array:
    return Array(shape, select(same_position(*variables(shape)[-2:]), 1, 0))


def _flipped(x: Array, *dims: int) -> Array:
    indices = variables(x.shape)
    for dim in dims:
        indices[dim] = affine([(indices[dim], -1)], x.shape[dim] - 1)
    return Array(x.shape, x.at(indices))


def _minus_dot(start: Expr, firsts: Sequence[Expr], seconds: Sequence[Expr]) -> Expr:
    return functools.reduce(sub, map(mul, firsts, seconds), start)


def cholesky(matrix: Array) -> Array:
    """The lower factor. If there is none, its last element is NaN."""
    shape, n = matrix.shape, matrix.shape[-1]
    *batch, rows, columns = matrix.axes
    if n > WRITTEN_OUT:
        lower = select(within(affine([(variable(rows), 1), (variable(columns), -1)]), 0, n), matrix.element, 0)
        return Array.of_buffer(routine("cholesky", shape, lower, [], (math.prod(shape[:-2]), n)))
    entries: list[list[Expr]] = [[] for _ in range(n)]
    for i, row in enumerate(entries):
        for j in range(i + 1):
            rest = _minus_dot(matrix.at([*map(variable, batch), i, j]), row[:j], entries[j][:j])
            root = apply("sqrt", select(apply("lt", 0, rest), rest, math.nan))
            row.append(root if i == j else div(rest, entries[j][j]))
        row += [literal(0)] * (n - 1 - i)
    return Array(shape, unrolled([rows, columns], lambda point: entries[point[rows]][point[columns]], *batch))


def failure_of_factor(x: Expr) -> Expr | None:
    """If `x` is an element of a Cholesky factor in memory, the condition on which all of that is NaN."""
    if x.op != "select" or x.args[1].op != "literal" or not math.isnan(x.args[1].attr) or x.args[2].op != "load":
        return None
    source = x.args[2].args[0]
    return x.args[0] if source.op == "routine" and source.attr[1][0] == "cholesky" else None


def solve_triangular(matrix: Array, sides: Array, upper: bool, unit: bool = False) -> Array:
    """Solves matrix @ x = sides. The matrix may broadcast to the batch shape of `sides`, but not the reverse."""
    if upper:
        return _flipped(solve_triangular(_flipped(matrix, -2, -1), _flipped(sides, -2), False, unit), -2)
    if unit:
        matrix = Array(matrix.shape, select(identity(matrix.shape).element, 1, matrix.element))
    *outer, n, width = sides.shape
    if n > WRITTEN_OUT:
        lower = dense((*outer, n, n), matrix.broadcast((*outer, n, n)))
        return Array.of_buffer(routine("substitute", sides.shape, sides.element, [lower], (math.prod(outer), n, width)))
    *batch, rows, columns = axes_of(sides.shape)
    which = list(map(variable, batch))
    solved: list[Expr] = []
    for i in range(n):
        row = [matrix.at([*which, i, k]) for k in range(i + 1)]
        solved.append(div(_minus_dot(sides.at([*which, i, variable(columns)]), row[:i], solved), row[i]))
    return Array(sides.shape, unrolled([rows], lambda point: solved[point[rows]], *batch, columns))


def lu_factor(matrix: Array) -> tuple[Array, Array]:
    """The LU factorisation as LAPACK has it: both factors in one square, and the pivots."""
    *outer, n, _ = matrix.shape
    taller = (*outer, n + 1, n)
    *batch, row, column = variables(taller)
    padded = matrix.at([*batch, unflatten(row, [n], [1])[0], column])  # The last row will hold the pivots.
    packed = Array.of_buffer(routine("lower_upper", taller, padded, [], (math.prod(outer), n)))
    *batch, place = variables((*outer, n))
    return Array(matrix.shape, packed.at(variables(matrix.shape))), Array((*outer, n), packed.at([*batch, n, place]))


def lu_solve(factors: Array, pivots: Array, sides: Array, adjoint: bool) -> Array:
    """Solves with the matrix that `lu_factor` was given, or with its transpose."""
    *outer, n, width = sides.shape
    order = dense((*outer, n), pivots.broadcast((*outer, n)))

    def swapped(x: Array) -> Array:
        return Array.of_buffer(routine("swap_rows", x.shape, x.element, [order], (math.prod(outer), n, width, adjoint)))

    if adjoint:
        factors = transposed(factors)
        return swapped(solve_triangular(factors, solve_triangular(factors, sides, False), True, unit=True))
    return solve_triangular(factors, solve_triangular(factors, swapped(sides), False, unit=True), True)
