"""The metric that minimises the Fisher divergence from a standard normal, as nutpie estimates it (Seyboldt, Carlson and
Carpenter, arXiv:2603.18845).

Its inverse M solves M Cov(gradient) M = Cov(position). For a normal posterior that is the covariance itself, exactly,
from any draws that span the space.

Everything here takes either NumPy arrays, whose operations start far sooner, or tensors, which may be on a GPU.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any  # An ndarray or a tensor.

# A share of the largest variance, added to both covariances so that a direction that no draw spans keeps its scale.
_RIDGE = 1e-9
# Deviations are squared so many at a time. Fresh memory for a whole history would cost more than the arithmetic.
_BLOCK = 2**16
_SUBSPACE_ITERATIONS = 2


class Diagonal(NamedTuple):
    """The best diagonal metric, and what it was made from."""

    variances: Array
    spreads: Array  # The variances of the positions.
    history: Array  # (draw, chain, 2, stride)
    means: Array
    weights: Array  # Of each chain's draws, as a column.
    places: Array | slice

    @property
    def draws(self) -> int:
        return len(self.history) * len(self.weights)

    def scaled_draws(self) -> tuple[Array, Array]:
        """Weighted positions and gradients, (draw, dim), in the coordinates where this metric is the identity."""
        scales, roots = self.variances**0.5, self.weights**0.5
        history, means = self.history[..., self.places], self.means[..., self.places]
        positions, gradients = history[:, :, 0] - means[:, 0], history[:, :, 1] - means[:, 1]
        positions *= roots / scales
        gradients *= roots * scales
        return positions.reshape(self.draws, -1), gradients.reshape(self.draws, -1)


def diagonal(history: Array, places: Array | slice, agreement: float) -> Diagonal | None:
    """From positions and gradients, (draw, chain, 2, stride), whose coordinates are at `places` of the last axis.

    It leaves out each chain that has a scale far from the median chain's. If no chain remains, it returns None.
    """
    xp = _library(history)
    with np.errstate(all="ignore"):
        means = history.sum(0, dtype=xp.float64) / len(history)  # With the padding, since whole rows are quicker.
        sums = _sum_of_squares(history, means)[..., places]
        position_squares, gradient_squares = sums[:, 0], sums[:, 1]
        # A flat direction has no gradient, and only its positions tell its scale.
        ratios = (position_squares / gradient_squares) ** 0.5
        logs = xp.log(xp.where(gradient_squares > 0, ratios, position_squares / len(history)))
        agrees = (abs(logs - _lower_median(logs)) <= math.log(agreement)).all(1)
        if not agrees.all():
            if not agrees.any():
                return None
            history, means = history[:, agrees], means[agrees]
            position_squares, gradient_squares = position_squares[agrees], gradient_squares[agrees]
        # A chain that is not yet in the typical set has far larger gradients, and must not outweigh the rest.
        sizes = ((position_squares * gradient_squares) ** 0.5).sum(1)[:, None]
        shares = _lower_median(sizes) / sizes
        weights = xp.where(shares < 1, shares, 1) / (len(sizes) * len(history))
        of_positions, of_gradients = (weights * position_squares).sum(0), (weights * gradient_squares).sum(0)
        variances = xp.where(of_gradients > 0, (of_positions / of_gradients) ** 0.5, of_positions).clip(1e-30, 1e30)
    return Diagonal(variances, of_positions, history, means, weights, places)


def spectrum(positions: Array, gradients: Array, most: int) -> tuple[Array, Array]:
    """At `most` so many eigenvalues of M, and their eigenvectors as rows. Outside their span, M is the identity."""
    xp, basis = _library(positions), None
    if min(most, len(positions)) < positions.shape[1]:
        basis = _furthest_from_white(positions + gradients, most)
        positions, gradients = positions @ basis, gradients @ basis
    position_covariance, gradient_covariance = positions.T @ positions, gradients.T @ gradients
    ridge = _RIDGE * (position_covariance.diagonal().max() + gradient_covariance.diagonal().max())
    each = np.arange(len(gradient_covariance))
    position_covariance[each, each] += ridge
    gradient_covariance[each, each] += ridge
    # With Cov(position) = A Aᵀ, Cov(gradient) = B Bᵀ and Bᵀ A = U S Vᵀ, M is A V inv(S) Vᵀ Aᵀ.
    try:
        first, second = xp.linalg.cholesky(position_covariance), xp.linalg.cholesky(gradient_covariance)
        _, singular, right = xp.linalg.svd(second.T @ first)
        half = first @ right.T / singular**0.5
        values, vectors = xp.linalg.eigh(half @ half.T)
    except np.linalg.LinAlgError as error:  # It is a ValueError, which would blame the caller's arguments.
        raise torch.linalg.LinAlgError(str(error)) from error
    return values.clip(1e-12, None), (vectors if basis is None else basis @ vectors).T


def _furthest_from_white(residuals: Array, count: int) -> Array:
    """Orthonormal columns that span the largest variances of position + gradient, by subspace iteration.

    For a standard normal that sum is zero at every draw. So a few long or short directions stand out exactly, however
    many other dimensions there are, which they would not in the positions' own covariance.
    """
    qr = _library(residuals).linalg.qr
    if len(residuals) <= count:
        return qr(residuals.T)[0]
    basis = qr(residuals[:: len(residuals) // count][:count].T)[0]
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = qr(residuals.T @ (residuals @ basis))[0]
    return basis


def _library(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


def _sum_of_squares(history: Array, means: Array) -> Array:
    if isinstance(history, Tensor):
        return (history - means).square_().sum(0)
    some = max(1, _BLOCK // means.size)
    blocks = (history[first : first + some] - means for first in range(0, len(history), some))
    return sum(np.einsum("i...,i...->...", block, block) for block in blocks)


def _lower_median(rows: Array) -> Array:
    """Of each column. NaN counts as the largest."""
    return (rows.sort(0).values if isinstance(rows, Tensor) else np.sort(rows, 0))[(len(rows) - 1) // 2]
