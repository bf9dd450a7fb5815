"""The terms of a Gaussian density in a compiled model, with their derivatives in closed form.

For a covariance K and a = inv(K) r, the gradient of log det K is inv(K), and that of rᵀ inv(K) r is -a aᵀ. Autograd
would go back through the Cholesky factor, with a product and two solves of K's size. In a kernel all these operations
read one sweep of K. Like the factorisation, they read its lower triangle, and give NaN unless it is positive definite.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import reduce
from cobnut._compiler.ir.algebra import mul
from cobnut._compiler.ir.graph import Value
from cobnut._compiler.lowering.lowerings.registry import lowers
from cobnut._compiler.lowering.symmetry import SYMMETRIC_RESULTS
from cobnut._operators.define import Derivatives, define
from cobnut._support.torch_internals import transforms_are_active
from cobnut.linalg._sweep import swept


def by_covariance(function: Callable[[Tensor], Tensor], batch: torch.Size, vectors: Tensor) -> Tensor:
    """Gives `function` the vectors that share each covariance of a `batch` as the rows of one matrix.

    It takes (*batch, rows, n), and returns a number for each row. `vectors` has the whole batch shape.
    """
    padded = (1,) * (vectors.dim() - 1 - len(batch)) + tuple(batch)
    own = [axis for axis, size in enumerate(padded) if size != 1]
    front = list(range(len(own)))
    vectors = vectors.movedim(own, front)
    rows = vectors.reshape(*batch, vectors.shape[len(own) : -1].numel(), vectors.shape[-1])
    return function(rows).view(vectors.shape[:-1]).movedim(front, own)


def square_distances(covariance: Tensor, centred: Tensor) -> Tensor:
    """rᵀ inv(K) r for each vector r of `centred`, which has the whole batch shape."""

    def of_rows(rows: Tensor) -> Tensor:
        given, inverse = rows.detach(), _inverse(covariance.detach())
        # Sums along rows need no partial sums, however many teams share them.
        solutions = (inverse * given).sum(-1).unsqueeze(-2) if rows.shape[-2] == 1 else given @ inverse
        return _distances(covariance, rows, solutions)

    return by_covariance(of_rows, covariance.shape[:-2], centred)


def _factor(matrix: Tensor) -> Tensor:
    factor, failed_at = torch.linalg.cholesky_ex(matrix)
    return torch.where((failed_at == 0)[..., None, None], factor, math.nan)


def _number_each(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape[:-2])


def _asymmetry(matrix: Tensor) -> Tensor:
    gaps, diagonal = matrix - matrix.mT, matrix.diagonal(dim1=-2, dim2=-1)
    squares = (gaps / diagonal.unsqueeze(-1)) * (gaps / diagonal.unsqueeze(-2))
    return squares.nan_to_num(math.inf, math.inf).amax((-2, -1)).contiguous()


def _inverse_change(change: Tensor, inverse: Tensor) -> Tensor:
    return inverse @ (change + change.mT) @ inverse / -2


def _solutions(matrices: Tensor, rows: Tensor, solutions: Tensor) -> Tensor:
    """If a higher derivative may follow, they are found again under autograd."""
    return rows @ _inverse(matrices) if torch.is_grad_enabled() or transforms_are_active() else solutions


def _distances_backward(grad: Tensor, _: Sequence[bool], *arguments: Tensor) -> list[Tensor]:
    solutions = _solutions(*arguments)
    weighted = solutions * grad.unsqueeze(-1)
    if solutions.shape[-2] == 1:  # The compiler sees that this form is symmetric.
        return [solutions.mT * solutions * -grad.unsqueeze(-1), 2 * weighted]
    return [-weighted.mT @ solutions, 2 * weighted]


def _distances_jvp(tangents: Sequence[Any], *arguments: Tensor) -> Tensor:
    solutions, (of_matrices, of_rows, _) = _solutions(*arguments), tangents
    change = torch.zeros_like(solutions) if of_rows is None else 2 * of_rows
    return ((change if of_matrices is None else change - solutions @ of_matrices) * solutions).sum(-1)


_inverse = define(
    "covariance_inverse(Tensor matrix) -> Tensor",
    lambda matrix: torch.cholesky_inverse(_factor(matrix)).contiguous(),
    lambda matrix: matrix.new_empty(matrix.shape),
    Derivatives(
        lambda grad, _, inverse, __: [_inverse_change(grad, inverse)],
        lambda tangents, inverse, _: _inverse_change(tangents[0], inverse),
        keeps_result=True,
    ),
)
log_determinant = define(
    "covariance_log_determinant(Tensor matrix) -> Tensor",
    lambda matrix: 2 * _factor(matrix).diagonal(dim1=-2, dim2=-1).log().sum(-1).contiguous(),
    _number_each,
    Derivatives(
        lambda grad, _, matrix: [grad[..., None, None] * _inverse(matrix)],
        lambda tangents, matrix: (tangents[0] * _inverse(matrix)).sum((-2, -1)),
    ),
)
asymmetry = define("covariance_asymmetry(Tensor matrix) -> Tensor", _asymmetry, _number_each)
"""The largest (K[i, j] - K[j, i])² / (K[i, i] K[j, j]), or infinity if one is NaN."""
_distances = define(
    "covariance_distances(Tensor matrices, Tensor rows, Tensor solutions) -> Tensor",
    lambda matrices, rows, _: (
        torch.linalg.solve_triangular(_factor(matrices), rows.mT, upper=False).square().sum(-2).contiguous()
    ),
    lambda _, rows, __: rows.new_empty(rows.shape[:-1]),
    Derivatives(_distances_backward, _distances_jvp),
)

SYMMETRIC_RESULTS.add("cobnut::covariance_inverse")
lowers("cobnut::covariance_inverse")(lambda _, matrix: swept(matrix).inverse)
lowers("cobnut::covariance_log_determinant")(lambda _, matrix: swept(matrix).log_determinant)
lowers("cobnut::covariance_asymmetry")(lambda _, matrix: swept(matrix).asymmetry)


@lowers("cobnut::covariance_distances")
def _lower_distances(result: Value, matrices: Array, rows: Array, solutions: Array) -> Array:
    return Array.over(rows.axes[:-1], reduce("SUM", mul(rows.element, solutions.element), rows.axes[-1:]))
