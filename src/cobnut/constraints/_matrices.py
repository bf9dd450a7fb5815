"""Transforms onto Cholesky factors, and onto the matrices that they factor.

The coordinates are a lower triangle, row by row. Each Jacobian is that of the value's free entries: its lower triangle,
without the diagonal if the rest determines it.
"""

import math

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import pad

from cobnut.constraints._interface import Shape, Transform
from cobnut.constraints._supports import contains


def known_log_diagonal(value: Tensor) -> Tensor | None:
    """The log of the diagonal of `value`'s Cholesky factor, if a transform onto correlations has just made `value`.

    It is exact where the value itself has underflowed or rounded to a singular matrix. Only a parameter's prior sees
    the transform's own tensor: the model gets a copy. No copy or view carries this, and a write in place voids it.
    """
    known = getattr(value, "_cobnut_log_diagonal", None)
    return known[1] if known is not None and known[0] == value._version else None


def _with_log_diagonal(value: Tensor, log_diagonal: Tensor) -> Tensor:
    value._cobnut_log_diagonal = value._version, log_diagonal  # type: ignore[attr-defined]
    return value


def _log_sech(u: Tensor) -> Tensor:
    """log(sech(u)), finite for any finite u. Its error shrinks with u, as a large LKJ concentration requires."""
    return u.tanh().abs().log1p() - u.abs()


def correlation_from(factor: Tensor) -> Tensor:
    """L Lᵀ, with a symmetry and a unit diagonal that do not depend on rounding."""
    below = (factor @ factor.mT).tril(-1)
    return below + below.mT + torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)


class _Triangle(Transform):
    offset = 0  # 0 if the diagonal has coordinates, and -1 if only the entries below it do.

    def free_shape(self, shape: Shape) -> Shape:
        side = shape[-1] + self.offset
        return (*shape[:-2], side * (side + 1) // 2)

    def _size(self, u: Tensor) -> int:
        return math.isqrt(2 * u.shape[-1]) - self.offset

    def _places(self, size: int) -> Tensor:
        """The row and the column of each coordinate."""
        return torch.tril_indices(size, size, self.offset)

    def _unpack(self, u: Tensor) -> Tensor:
        size = self._size(u)
        inside = torch.ones(size, size, dtype=torch.bool).tril(self.offset)
        return u.new_zeros((*u.shape[:-1], size, size)).masked_scatter(inside, u)

    def _pack(self, x: Tensor, valid: Tensor) -> Tensor:
        rows, columns = self._places(x.shape[-1])
        return torch.where(valid.unsqueeze(-1), x[..., rows, columns], math.nan)


class LowerCholesky(_Triangle):
    """The entries themselves, but logarithms on the diagonal."""

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = self._places(self._size(u))
        logs = torch.where(rows == columns, u, 0.0)
        return self._unpack(torch.where(rows == columns, logs.exp(), u)), logs

    def inverse(self, x: Tensor) -> Tensor:
        entries = torch.where(torch.eye(x.shape[-1], dtype=torch.bool), x.log(), x)
        return self._pack(entries, contains(constraints.lower_cholesky, x))


class PositiveDefinite(LowerCholesky):
    """L Lᵀ, whose Jacobian is the product of 2 L[i, i]^(size - i) (Muirhead 1982, theorem 2.1.9)."""

    factored = True

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        (factor, logs), size = super().forward(u), self._size(u)
        rows, columns = self._places(size)
        product = factor @ factor.mT
        log_jacobian = (size - rows + 1) * logs + torch.where(rows == columns, math.log(2), 0.0)
        return product.tril() + product.tril(-1).mT, log_jacobian


class CorrCholesky(_Triangle):
    """Each entry takes the share tanh(u) of the length that its row has left, as in torch and Stan.

    What is left is then a product of sech(u). It is kept as a sum of logarithms, since 1 minus the sum of the squares
    so far would soon cancel to zero.
    """

    offset = -1

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_diagonal = self._factor(u)
        rows, columns = self._places(self._size(u))
        # Twice for the slope of tanh, and once for each later entry of the row that it scales.
        return _with_log_diagonal(factor, log_diagonal), (rows - columns + 1) * _log_sech(u)

    def _factor(self, u: Tensor) -> tuple[Tensor, Tensor]:
        shrinkage = self._unpack(_log_sech(u))
        log_left = pad(shrinkage, (1, -1)).cumsum(-1)
        shares = self._unpack(u.tanh()) + torch.eye(self._size(u), dtype=u.dtype)
        return shares * log_left.exp(), shrinkage.sum(-1)

    def inverse(self, x: Tensor) -> Tensor:
        # An entry over the length of the rest of its row is sinh(u). Logarithms keep the squares from underflowing.
        log_rest = pad(2 * x.abs().log(), (-1, 1), value=-math.inf).flip(-1).logcumsumexp(-1).flip(-1) / 2
        return self._pack((x / log_rest.exp()).asinh(), contains(constraints.corr_cholesky, x))


class CorrMatrix(CorrCholesky):
    """L Lᵀ, whose Jacobian is the product of L[i, i]^(size - 1 - i)."""

    factored = True

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        (factor, log_diagonal), size = self._factor(u), self._size(u)
        value = correlation_from(factor)
        return _with_log_diagonal(value, log_diagonal), (size - self._places(size)[1]) * _log_sech(u)
