"""The model, and the same model given further observations."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from torch import Tensor

from cobnut import gp
from cobnut._operators.checks import require
from cobnut.gp import _data
from cobnut.gp._model import outside_inference_mode
from cobnut.gp._posterior import jittered_root
from cobnut.integrations.botorch._posterior import DensePosterior, KroneckerPosterior


class _Multitask(Model, FantasizeMixin):
    likelihood = None  # `fantasize` looks here for fixed noise.

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> GPyTorchPosterior:
        """The joint posterior at `X`, of shape (..., q, d). A tensor of noise holds variances in the units of Y."""
        outputs = list(range(self.num_outputs)) if output_indices is None else self._checked_outputs(output_indices)
        if isinstance(observation_noise, Tensor):
            if observation_noise.shape[-1:] == (self.num_outputs,):
                observation_noise = observation_noise[..., outputs]
            shape = (*torch.broadcast_shapes(self.batch_shape, X.shape[:-2]), X.shape[-2], len(outputs))
            observation_noise = _variances("observation_noise", observation_noise, shape)
        else:
            _data.check_observation_noise(observation_noise)
        posterior = self._untransformed(X, outputs, observation_noise)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def _untransformed(self, X: Tensor, outputs: list[int], noise: bool | Tensor) -> GPyTorchPosterior:
        raise NotImplementedError

    def _checked_outputs(self, indices: Sequence[int]) -> list[int]:
        outputs, count = [operator.index(each) for each in indices], self.num_outputs
        if not outputs or not -count <= min(outputs) <= max(outputs) < count:
            raise ValueError(f"output_indices is {outputs}. Give one or more numbers from 0 to {count - 1}.")
        return [each % count for each in outputs]


def _variances(name: str, noise: Tensor, shape: Sequence[int]) -> Tensor:
    ends = zip(reversed(noise.shape), reversed(shape), strict=False)
    if noise.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in ends):
        raise ValueError(f"{name} has shape {tuple(noise.shape)}. Give one that broadcasts to {tuple(shape)}.")
    require(noise >= 0, noise, f"KroneckerMultiTaskGP: {name} holds {{}}. Give variances, which are not negative.")
    return noise.double().expand(shape)


class KroneckerMultiTaskGP(gp.KroneckerMultiTaskGP, _Multitask):
    """`cobnut.gp.KroneckerMultiTaskGP` for BoTorch. Train it with `.fit()`."""

    def __init__(
        self, train_X: Any, train_Y: Any, *, kernel: str | None = None, rank: int | None = None, noise: Any = None
    ) -> None:
        super().__init__(train_X, train_Y, kernel=kernel, rank=rank, noise=noise)

    @property
    def num_outputs(self) -> int:
        return self._y.shape[1]

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The points, (n, d), in their own units. BoTorch reads this and `train_targets`."""
        return (self._x,)

    @property
    def train_targets(self) -> Tensor:
        """The outputs, (n, tasks), in their own units."""
        return self._y

    def _untransformed(self, X: Tensor, outputs: list[int], noise: bool | Tensor) -> GPyTorchPosterior:
        if isinstance(noise, Tensor):
            return KroneckerPosterior(self._posterior(X, False, outputs), noise)
        return KroneckerPosterior(self._posterior(X, noise, outputs), None)

    @outside_inference_mode()
    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Model:
        """A new model with these hyperparameters and scales, that has also seen `Y`, (..., m, tasks), at `X`.

        One plain table gives a model of this class. Batches, gradients or `noise` give one that only predicts.
        """
        X, Y, variances = self._checked_observations(X, Y, noise)
        if max(X.dim(), Y.dim()) > 2 or X.requires_grad or Y.requires_grad or noise is not None:
            return _Conditioned(self._copy(), X, Y, variances)
        new, (x, y) = self._copy(), _data.observations(X, Y)
        new._x, new._y = torch.cat([self._x, x.to(self._x)]), torch.cat([self._y, y.to(self._y)])
        _data.check_outputs(new._y)
        return new

    def _copy(self) -> "KroneckerMultiTaskGP":
        """A copy, so that a later fit of either leaves the other alone. It shares the cached factorisation."""
        new = copy.deepcopy(self)
        new._cache = self._cache
        return new

    def _checked_observations(self, X: Any, Y: Any, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        X, Y = _data.in_order("X", X, self._x_columns), _data.in_order("Y", Y, self._y_columns)
        X, Y = _data.as_tensor("X", X, self._x.device), _data.as_tensor("Y", Y, self._x.device)
        inputs, tasks = self._x.shape[1], self.num_outputs
        if X.dim() < 2 or X.shape[-1] != inputs or Y.shape[-2:] != (X.shape[-2], tasks):
            shapes = f"X has shape {tuple(X.shape)} and Y has shape {tuple(Y.shape)}"
            raise ValueError(f"{shapes}. Give (..., m, {inputs}) and (..., m, {tasks}).")
        require(X.isfinite(), X, "KroneckerMultiTaskGP: X holds {}. Give finite inputs.")
        require(~Y.isinf(), Y, "KroneckerMultiTaskGP: Y holds {}. Give finite outputs, with NaN for missing ones.")
        if noise is None:
            return X, Y, self.noise.detach().expand(Y.shape[-2:])
        return X, Y, _variances("noise", noise, Y.shape[-max(2, noise.dim()) :])


class _Conditioned(_Multitask):
    """Conditions the joint posterior of `model` on a few more points, by the formula for any normal vector."""

    def __init__(self, model: KroneckerMultiTaskGP, X: Tensor, Y: Tensor, noise: Tensor) -> None:
        super().__init__()
        self._model = model
        for name, value in (("_X", X), ("_Y", Y), ("_noise", noise)):
            self.register_buffer(name, value.to(torch.float64, copy=True), persistent=False)

    @property
    def num_outputs(self) -> int:
        return self._model.num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self._X.shape[:-2], self._Y.shape[:-2])

    @outside_inference_mode()
    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Model:
        pairs = zip((self._X, self._Y, self._noise), self._model._checked_observations(X, Y, noise), strict=True)
        return _Conditioned(self._model, *(_stacked(old, new) for old, new in pairs))

    def _untransformed(self, X: Tensor, outputs: list[int], noise: bool | Tensor) -> GPyTorchPosterior:
        model, (seen, tasks), points = self._model, self._Y.shape[-2:], X.shape[-2]
        joint, known = model._posterior(_stacked(self._X, model._points(X)), False), seen * tasks
        wanted = torch.arange(known, known + points * tasks, device=X.device).view(points, tasks)[:, outputs].flatten()
        rows = joint._covariance[..., wanted, :]
        among = joint._covariance[..., :known, :known] + self._noise.flatten(-2).diag_embed()
        between, missing = rows[..., :known], self._Y.isnan().flatten(-2)
        residuals = torch.where(missing, 0.0, (self._Y - joint._mean[..., :seen, :]).flatten(-2))
        if missing.any():
            identity = torch.eye(known, dtype=among.dtype, device=among.device)
            among = torch.where(missing.unsqueeze(-1) | missing.unsqueeze(-2), identity, among)
            between = torch.where(missing.unsqueeze(-2), 0.0, between)
        prior_variances = model.task_covariance.detach().diagonal()
        root = jittered_root(among, prior_variances.repeat(seen))
        half = torch.linalg.solve_triangular(root, between.mT, upper=False)
        shifts = half.mT @ torch.linalg.solve_triangular(root, residuals.unsqueeze(-1), upper=False)
        mean = joint._mean[..., seen:, outputs] + shifts.squeeze(-1).unflatten(-1, (points, len(outputs)))
        variances = noise if isinstance(noise, Tensor) else (noise * model.noise.detach()[outputs]).expand(points, -1)
        covariance = rows[..., wanted] - half.mT @ half + variances.flatten(-2).diag_embed()
        return DensePosterior(mean, covariance, prior_variances[outputs], model._y.dtype)


def _stacked(first: Tensor, second: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([each.double().expand(*batch, -1, -1) for each in (first, second)], -2)
