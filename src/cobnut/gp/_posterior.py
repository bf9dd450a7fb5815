"""Predictions.

The tasks are a fixed mixture G of independent processes, one for each eigenvalue λ of _system.py, with the prior λ k
and unit noise. They stay independent given complete data. Missing outputs add a term of low rank to the covariance.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut.gp._chunks import chunks
from cobnut.gp._covariance import stationary
from cobnut.gp._system import System
from cobnut.linalg import tri_inverse

_JITTERS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4)


class Predictor:
    """What every prediction shares. `points` are in units of their length scales; the results are in the data's."""

    def __init__(self, system: System, points: Tensor, kernel: str, mixing: Tensor, mean: Tensor) -> None:
        self.points, self.kernel, self.mixing, self.mean = points, kernel, mixing, mean
        self.vectors, self.scales, self.missing_entries = (
            system.points.vectors,
            system.tasks.values,
            system.missing_entries,
        )
        self.gains = system.precisions * self.scales
        self.weights = self.vectors @ (system.solution * self.scales) @ mixing.mT
        if self.missing_entries is not None:
            self.whitener = tri_inverse(self.missing_entries.factor)

    def between(self, points: Tensor) -> Tensor:
        """The kernel from `points`, of shape (..., d), to the training points."""
        flat = stationary(points.reshape(-1, points.shape[-1]), self.points, self.kernel)
        return flat.view(*points.shape[:-1], len(self.points))

    def missing_loadings(self, features: Tensor, mixing: Tensor) -> Tensor:
        """(..., outputs, missing): how each output moves with each independent unknown that missing data add."""
        assert self.missing_entries is not None
        latent = (
            (features.unsqueeze(-2) * self.gains.mT)
            @ self.missing_entries.point_vectors.mT
            * self.missing_entries.task_vectors.mT
        )
        return mixing @ latent @ self.whitener.mT


def _lazy(compute: Callable[["Posterior"], Tensor]) -> Any:
    """A property that is computed on first use, with a gradient if gradients were enabled in the call to `predict`."""

    @functools.wraps(compute)
    def first_use(self: "Posterior") -> Tensor:
        with torch.set_grad_enabled(self._grad_enabled):
            return compute(self)

    return functools.cached_property(first_use)


class Posterior:
    """The joint normal distribution of every task at q points, with a batch shape of (...)."""

    def __init__(
        self, predictor: Predictor, points: Tensor, noisy: bool, dtype: torch.dtype, tasks: Sequence[int] | None = None
    ) -> None:
        self._predictor, self._points, self._noise, self._dtype = predictor, points, float(noisy), dtype
        self._grad_enabled, self._tasks = torch.is_grad_enabled(), slice(None) if tasks is None else list(tasks)
        self._mixing = predictor.mixing[self._tasks]

    def _point_by_point(self, compute: Callable[[Tensor], Tensor], elements_each: int) -> Tensor:
        flat = self._points.flatten(0, -2)
        parts = [compute(self._predictor.between(flat[some])) for some in chunks(len(flat), elements_each)]
        return torch.cat(parts).view(*self._points.shape[:-1], len(self._mixing))

    @_lazy
    def _mean(self) -> Tensor:
        weights, mean = self._predictor.weights[:, self._tasks], self._predictor.mean[self._tasks]
        return self._point_by_point(lambda between: between @ weights + mean, len(weights))

    @property
    def mean(self) -> Tensor:
        """(..., q, tasks)."""
        return self._mean.to(self._dtype, copy=True)  # A copy, since later draws are made from the original.

    @_lazy
    def variance(self) -> Tensor:
        """(..., q, tasks)."""
        fitted = self._predictor

        def compute(between: Tensor) -> Tensor:
            features = between @ fitted.vectors
            latent = fitted.scales * (1 - features.square() @ fitted.gains).clamp(min=0) + self._noise
            variance = latent @ self._mixing.square().mT
            if fitted.missing_entries is None:
                return variance
            return variance + fitted.missing_loadings(features, self._mixing).square().sum(-1)

        width = len(fitted.points)
        width = width if fitted.missing_entries is None else len(fitted.scales) * max(width, len(fitted.whitener))
        return self._point_by_point(compute, width).to(self._dtype)

    @_lazy
    def _features(self) -> Tensor:
        return self._predictor.between(self._points) @ self._predictor.vectors

    @_lazy
    def _missing_loadings(self) -> Tensor:
        """(..., q * tasks, missing)."""
        return self._predictor.missing_loadings(self._features, self._mixing).flatten(-3, -2)

    @_lazy
    def _latent_covariances(self) -> Tensor:
        """(..., tasks, q, q)."""
        fitted, features = self._predictor, self._features.unsqueeze(-3)
        gains = fitted.gains.mT.unsqueeze(-2)
        explained = [features * gains[some] @ features.mT for some in chunks(len(gains), features.numel())]
        prior = stationary(self._points, self._points, fitted.kernel).unsqueeze(-3)
        return fitted.scales[:, None, None] * (prior - torch.cat(explained, -3)) + self._noise * _identity_like(prior)

    @_lazy
    def _covariance(self) -> Tensor:
        pairs = self._mixing.unsqueeze(1) * self._mixing
        joint = torch.einsum("...jpq,abj->...paqb", self._latent_covariances, pairs).flatten(-4, -3).flatten(-2)
        if self._predictor.missing_entries is not None:
            joint = joint + self._missing_loadings @ self._missing_loadings.mT
        return (joint + joint.mT) / 2

    @property
    def covariance_matrix(self) -> Tensor:
        """(..., q * tasks, q * tasks), in the order of `mean.flatten(-2)`. Nothing else needs a matrix this large."""
        return self._covariance.to(self._dtype)

    @_lazy
    def _latent_roots(self) -> Tensor:
        return jittered_root(self._latent_covariances, self._predictor.scales.unsqueeze(-1))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws, (*sample_shape, ..., q, tasks), which are differentiable in the points."""
        fitted, batch = self._predictor, (*sample_shape, *self._points.shape[:-2])
        draws = self._from_normals(self._points.new_empty(*batch, self._points.shape[-2], len(fitted.scales)).normal_())
        if fitted.missing_entries is not None:
            unknowns = self._points.new_empty(*batch, len(fitted.whitener)).normal_()
            draws = draws + torch.einsum("...im,...m->...i", self._missing_loadings, unknowns).reshape(draws.shape)
        return draws.to(self._dtype)

    def _from_normals(self, normals: Tensor) -> Tensor:
        """Draws without the missing entries' term. A point's draw depends only on the normals of points up to it."""
        return self._mean + torch.einsum("...jpq,...qj->...pj", self._latent_roots, normals) @ self._mixing.mT


def _identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def jittered_root(covariances: Tensor, scales: Tensor) -> Tensor:
    """Cholesky factors, each with the least jitter that lets it factorise. Points that coincide make one necessary.

    The jitter is a fraction of `scales`, the prior variances along the diagonal.
    """
    unit = _identity_like(covariances) * (scales.unsqueeze(-1) + 1e-30)
    jitter = covariances.new_zeros(*covariances.shape[:-2], 1, 1)
    failed = torch.ones_like(jitter, dtype=torch.bool)
    for share in _JITTERS:
        jitter = torch.where(failed, share, jitter)
        root, failed_at = torch.linalg.cholesky_ex(covariances + jitter * unit)
        if not (failed := (failed_at != 0)[..., None, None]).any():
            return root
    return torch.where(failed, torch.nan, root)
