"""Our posteriors in the class that BoTorch's samplers, transforms and acquisition functions expect."""

from functools import cached_property
from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import operators
from torch import Tensor

from cobnut.gp._posterior import Posterior, jittered_root


def _normal(mean: Tensor, covariance: Any) -> MultivariateNormal:
    """`mean` has shape (..., q, outputs). BoTorch wants no output axis on a single output."""
    covariance = operators.to_linear_operator(covariance)
    if mean.shape[-1] == 1:
        return MultivariateNormal(mean.squeeze(-1), covariance)
    return MultitaskMultivariateNormal(mean, covariance)


def _normals(base_samples: Tensor, sample_shape: torch.Size, has_outputs: bool) -> Tensor:
    if base_samples.shape[: len(sample_shape)] != sample_shape:
        raise RuntimeError(f"base_samples has shape {tuple(base_samples.shape)}. Start it with {sample_shape}.")
    return base_samples.double() if has_outputs else base_samples.double().unsqueeze(-1)


def _draws(mean: Tensor, root: Tensor, normals: Tensor) -> Tensor:
    return mean + torch.einsum("...ij,...j->...i", root, normals.flatten(-2)).unflatten(-1, mean.shape[-2:])


class DensePosterior(GPyTorchPosterior):
    """A posterior from a mean and a dense covariance.

    GPyTorch's own floors the variances and jitters the draws by fixed amounts, which swamp data of a small scale.
    """

    def __init__(self, mean: Tensor, covariance: Tensor, prior_variances: Tensor, dtype: torch.dtype) -> None:
        super().__init__(_normal(mean.to(dtype), covariance.to(dtype).expand(*mean.shape[:-2], -1, -1)))
        self._mean, self._covariance, self._prior_variances = mean, covariance, prior_variances

    @property
    def variance(self) -> Tensor:
        variances = self._covariance.diagonal(0, -2, -1).clamp(min=0).unflatten(-1, self._mean.shape[-2:])
        return variances.expand_as(self._mean).to(self.dtype)

    @cached_property
    def _root(self) -> Tensor:
        return jittered_root(self._covariance, self._prior_variances.repeat(self._mean.shape[-2]))

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        return _draws(self._mean, self._root, _normals(base_samples, sample_shape, self._is_mt)).to(self.dtype)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        normals = self._mean.new_empty(*((1,) if sample_shape is None else sample_shape), *self._mean.shape).normal_()
        return _draws(self._mean, self._root, normals).to(self.dtype)


class KroneckerPosterior(GPyTorchPosterior):
    """Computes only what is asked for. `noise`, if any, holds further variances and has the shape of the mean."""

    def __init__(self, joint: Posterior, noise: Tensor | None) -> None:
        self._joint, self._noise, self._dtype, self._device = joint, noise, joint._dtype, joint._points.device
        self._shape = joint._points.shape[:-1] + joint._mixing.shape[:1]
        self._is_mt = self._shape[-1] > 1
        # BoTorch supplies one normal for each output. Drawing the latent processes separately needs one for each of
        # those, so it works only if every task is asked for.
        fitted = joint._predictor
        self._is_structured = noise is None and fitted.missing_entries is None and self._shape[-1] == len(fitted.scales)

    @property
    def mean(self) -> Tensor:
        return self._joint.mean

    @property
    def variance(self) -> Tensor:
        return self._joint.variance if self._noise is None else self._joint.variance + self._noise.to(self._dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return self._shape[:-2]

    @property
    def base_sample_shape(self) -> torch.Size:
        return self._shape if self._is_mt else self._shape[:-1]

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        return sample_shape + self._shape

    def _covariance(self) -> Tensor:
        covariance = self._joint._covariance
        return covariance if self._noise is None else covariance + self._noise.flatten(-2).diag_embed()

    @cached_property
    def distribution(self) -> MultivariateNormal:
        if not (self._is_structured and self._is_mt):
            return _normal(self.mean, self._covariance().to(self._dtype))
        # BoTorch asks for the distribution just to choose a sampler, so its covariance stays a product.
        mixing = self._joint._mixing.to(self._dtype).expand(*self._shape[:-1], -1, -1)
        mixing = operators.BlockDiagLinearOperator(operators.DenseLinearOperator(mixing.contiguous()))
        latent = operators.DenseLinearOperator(self._joint._latent_covariances.to(self._dtype))
        return _normal(self.mean, mixing @ (operators.BlockInterleavedLinearOperator(latent) @ mixing.mT))

    @cached_property
    def _root(self) -> Tensor:
        covariance = self._covariance()
        prior_variances = self._joint._mixing.square() @ self._joint._predictor.scales
        return jittered_root(covariance, prior_variances.repeat(self._shape[-2]))

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        normals = _normals(base_samples, sample_shape, self._is_mt)
        if self._is_structured:
            return self._joint._from_normals(normals).to(self._dtype)
        return _draws(self._joint._mean, self._root, normals).to(self._dtype)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        draws = self._joint.rsample((1,) if sample_shape is None else sample_shape)
        return draws if self._noise is None else draws + self._noise.sqrt().to(draws) * torch.randn_like(draws)
