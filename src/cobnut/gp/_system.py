"""Solves with K ⊗ B + I ⊗ D, where D is diagonal, without forming it (Rakitsch et al., 2013).

Let K = U S Uᵀ, and let W make Wᵀ D W = I and Wᵀ B W = Λ. Then the entries of Uᵀ Y W are independent, with variances
s λ + 1. We call such a matrix *rotated*. Everything here takes leading batch axes.

Missing entries m are marginalised through the precision P of all entries. The precision of the observed ones is
P - P[:, m] inv(P[m, m]) P[m, :], and the determinant of their covariance is det P[m, m] / det P.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.distributions._multivariate.covariance import cholesky
from cobnut.gp._chunks import chunks
from cobnut.linalg import tri_inverse

MOST_MISSING = 16_384  # A square of this size takes 2 GiB.


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Tensor


def spectrum(matrix: Tensor) -> Spectrum:
    """Of a symmetric matrix, with no gradient. One that is not finite gets NaN values, where `eigh` would raise."""
    matrix = matrix.detach()
    finite = matrix.sum((-2, -1)).isfinite().unsqueeze(-1)
    values, vectors = torch.linalg.eigh(torch.where(finite.unsqueeze(-1), matrix, 0.0))
    rounding = matrix.shape[-1] * torch.finfo(matrix.dtype).eps * values[..., -1:]
    values = torch.where(values < -rounding, values, values.clamp(min=0))
    return Spectrum(torch.where(finite, values, math.nan), vectors)


def task_spectrum(task_covariance: Tensor, noise: Tensor) -> Spectrum:
    """Λ and W."""
    whiten = noise.detach().rsqrt().unsqueeze(-1)
    values, vectors = spectrum(whiten * task_covariance.detach() * whiten.mT)
    return Spectrum(values, whiten * vectors)


def check_missing(count: int) -> None:
    if count > MOST_MISSING:
        raise ValueError(
            f"y has {count:,} missing values, and at most {MOST_MISSING:,} can be marginalised. "
            "Leave out the rows or the tasks that have the most."
        )


class MissingEntries:
    """The missing entries, task by task, and the Cholesky factor of their block of the precision."""

    def __init__(self, places: Tensor, points: Spectrum, tasks: Spectrum, precisions: Tensor) -> None:
        check_missing(len(places))
        self.tasks, self.rows = places.unbind(1)
        self.point_vectors = points.vectors[..., self.rows, :]
        self.task_vectors = tasks.vectors[..., self.tasks, :]
        block, start = precisions.new_zeros(*precisions.shape[:-2], len(places), len(places)), 0
        for task, count in enumerate(self.tasks.bincount().tolist()):
            if count:  # The factorisation reads the lower triangle alone.
                own, stop = slice(start, start + count), start + count
                weights = (self.task_vectors[..., :stop, :] * tasks.vectors[..., task, None, :]) @ precisions.mT
                weights *= self.point_vectors[..., :stop, :]
                block[..., own, :stop] = self.point_vectors[..., own, :] @ weights.mT
                start = stop
        self.factor = cholesky(block)


class System:
    """The covariance, factorised, and its solution for `residuals`. `missing` is the batch's one mask, or empty."""

    def __init__(self, points: Spectrum, tasks: Spectrum, residuals: Tensor, missing: Tensor) -> None:
        self.points, self.tasks = points, tasks
        self.precisions = 1 / (points.values.unsqueeze(-1) * tasks.values.unsqueeze(-2) + 1)
        self.rotated = points.vectors.mT @ residuals @ tasks.vectors
        # An empty mask skips `nonzero`, which would wait for the device.
        places = missing.mT.nonzero() if missing.numel() else missing
        self.missing_entries = missing_entries = (
            MissingEntries(places, points, tasks, self.precisions) if len(places) else None
        )
        # Filling the missing residuals with their conditional means makes the solution equal that of the observed ones
        # alone.
        if missing_entries is not None:
            weighted = (
                missing_entries.point_vectors @ (self.precisions * self.rotated) * missing_entries.task_vectors
            ).sum(-1, keepdim=True)
            fills = -torch.cholesky_solve(weighted, missing_entries.factor)
            self.rotated = self.rotated + missing_entries.point_vectors.mT @ (fills * missing_entries.task_vectors)
        self.solution = self.precisions * self.rotated

    def log_density(self, noise: Tensor) -> Tensor:
        points, tasks = self.precisions.shape[-2:]
        twice = (self.precisions.log() - self.solution * self.rotated).sum((-2, -1)) - points * noise.log().sum(-1)
        total = twice / 2 - points * tasks * math.log(2 * math.pi) / 2
        if self.missing_entries is None:
            return total
        return total - (self.missing_entries.factor.diagonal(dim1=-2, dim2=-1) / math.sqrt(2 * math.pi)).log().sum(-1)

    def corrections(self) -> Iterator[Tensor]:
        """Stacks of rotated z, along axis -3. The observed entries' precision is P minus the sum of every z zᵀ."""
        if self.missing_entries is None:
            return
        whitener, tasks = tri_inverse(self.missing_entries.factor), self.precisions.shape[-1]
        rows, places = self.missing_entries.rows.unique(return_inverse=True)
        vectors = self.points.vectors[..., rows, :]
        for some in chunks(whitener.shape[-1], self.precisions.numel()):
            weights = whitener[..., some, :]
            spread = weights.new_zeros(*weights.shape[:-1], len(rows), tasks)
            spread[..., places, self.missing_entries.tasks] = weights
            rotated = torch.einsum("...rn,...crt->...cnt", vectors, spread @ self.tasks.vectors.unsqueeze(-3))
            yield rotated * self.precisions.unsqueeze(-3)
