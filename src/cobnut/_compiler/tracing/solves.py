"""Determinants and general solves, decomposed into a factorisation and what follows from it.

torch's own operations also return LU factors, for the backward pass. Those may be the factors of the transpose, by a
rule that depends on the strides and on torch's version. Here the orientation becomes part of the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cobnut._support.torch_internals import Operator, untraced


def _factorised(operator: Operator, matrix: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """The factors, pivots and failures that `operator` would give; and whether they are those of the transpose."""
    with untraced():
        upper = torch.tensor([[2.0, 1.0], [0.0, 3.0]], dtype=matrix.dtype)
        probe = upper if matrix.is_contiguous() else upper.T.contiguous().T
        factors = operator(probe, *(upper for _ in others))[1 if others else -2]
        transposed = not torch.equal(factors, upper)
    return *torch.ops.aten.linalg_lu_factor_ex(matrix.mT if transposed else matrix), transposed  # type: ignore[return-value]


def _divisors(operator: Operator, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, and the factorisation."""
    factors, pivots, _, _ = _factorised(operator, matrix)
    diagonal = factors.diagonal(dim1=-2, dim2=-1)
    return torch.where(pivots == torch.arange(1, matrix.shape[-1] + 1), diagonal, -diagonal), factors, pivots


def _determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    divisors, factors, pivots = _divisors(torch.ops.aten._linalg_det, matrix)
    return divisors.prod(-1), factors, pivots


def _log_determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    divisors, factors, pivots = _divisors(torch.ops.aten._linalg_slogdet, matrix)
    return divisors.sgn().prod(-1), divisors.abs().log().sum(-1), factors, pivots


def _solve(matrix: Tensor, sides: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info, transposed = _factorised(torch.ops.aten._linalg_solve_ex, matrix, sides)
    vectors = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    sides = sides.unsqueeze(-1) if vectors else sides
    solved = torch.ops.aten.linalg_lu_solve(factors, pivots, sides, left=left, adjoint=transposed)
    return solved.squeeze(-1).clone() if vectors else solved, factors, pivots, info


def _inverse(matrix: Tensor, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = torch.ops.aten.linalg_lu_factor_ex(matrix)
    return torch.ops.aten.linalg_lu_solve(factors, pivots, torch.eye(matrix.shape[-1], dtype=matrix.dtype)), info


def _least_squares(matrix: Tensor, sides: Tensor, rcond: float | None = None, driver: str | None = None) -> Any:
    if driver not in (None, "gelsy"):  # The shapes of the other drivers' results depend on the matrix's rank.
        return NotImplemented
    vectors = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    solved = torch.linalg.pinv(matrix, rtol=rcond) @ (sides.unsqueeze(-1) if vectors else sides)
    matrix_rank = torch.linalg.matrix_rank(matrix, rtol=rcond)
    return solved.squeeze(-1).clone() if vectors else solved, matrix.new_empty(0), matrix_rank, matrix.new_empty(0)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "linalg_lstsq": _least_squares,
}
