"""The Kronecker multi-task GP as a module."""

import contextlib
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from cobnut._operators.checks import require
from cobnut._support.torch_internals import transforms_are_active
from cobnut.gp import _data
from cobnut.gp._covariance import PROFILES, kernel_name
from cobnut.gp._hyperparameters import Raw, initial_values
from cobnut.gp._mode import find_mode
from cobnut.gp._posterior import Posterior, Predictor
from cobnut.gp._problem import MOST_ROUNDING, Problem
from cobnut.gp._system import System, task_spectrum

FORMAT_VERSION = 1
# Each scale of the data, and the raw parameters that are measured in it.
_PARAMETERS_BY_SCALE: dict[str, set[str]] = {
    "_x_low": set(),
    "_x_range": {"log_lengthscale"},
    "_y_centre": {"mean"},
    "_y_scale": {"mean", "log_task_sd", "log_noise"},
}


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For making tensors that a model keeps. Autograd cannot use one that was made under `torch.inference_mode`."""
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


class KroneckerMultiTaskGP(nn.Module):
    """Cov(y[i, a], y[j, b]) = k(x[i], x[j]) B[a, b], plus a noise variance for each task, about a constant mean.

    `x` has shape (n, d) and `y` has shape (n, tasks), with NaN where a task was not observed. `kernel` is "rbf", the
    default, "matern12", "matern32" or "matern52". With `rank`, B is of that rank plus a diagonal. `noise` fixes the
    variances, in the units of `y`. It computes in float64, and predicts in float32 for float32 tensors.
    """

    _x: Tensor
    _y: Tensor
    _x_low: Tensor
    _x_range: Tensor
    _y_centre: Tensor
    _y_scale: Tensor
    _given_noise: Tensor | None

    @outside_inference_mode()
    def __init__(
        self, x: Any, y: Any, *, kernel: str | None = None, rank: int | None = None, noise: Any = None
    ) -> None:
        super().__init__()
        self._x_columns, self._y_columns = _data.column_names(x), _data.column_names(y)
        x, y = _data.observations(x, y)
        _data.check_outputs(y)
        self._kernel, tasks = kernel_name(kernel), y.shape[1]
        if rank is not None and not (hasattr(rank, "__index__") and 0 <= rank <= tasks):
            raise ValueError(f"rank is {rank!r:.60}. Give a whole number from 0 to the {tasks} tasks, or None.")
        # As in GPyTorch the data are no part of the state, so a model with more rows can start from this one's.
        self.register_buffer("_x", x, persistent=False)
        self.register_buffer("_y", y, persistent=False)
        self._update_scales()
        self.register_buffer("_given_noise", None if noise is None else _data.noise_variances(noise, y))
        raw = initial_values(
            x.shape[1], self._problem().y, tasks if rank is None else operator.index(rank), noise is None
        )
        for name, value in raw._asdict().items():
            self.register_parameter(f"_raw_{name}", nn.Parameter(value))
        self._cache: tuple[Tensor, Predictor] | None = None

    @property
    def lengthscale(self) -> Tensor:
        """(d,), in the units of `x`."""
        return self._raw().lengthscale() * self._x_range

    @property
    def task_covariance(self) -> Tensor:
        """B, (tasks, tasks), in the units of `y`."""
        return self._raw().task_covariance() * self._y_scale.outer(self._y_scale)

    @property
    def noise(self) -> Tensor:
        """The noise variance of each task, in the units of `y`."""
        return self._problem().noise(self._raw()) * self._y_scale.square()

    @property
    def mean(self) -> Tensor:
        """The prior mean of each task, in the units of `y`."""
        return self._raw().mean * self._y_scale + self._y_centre

    def log_marginal_likelihood(self) -> Tensor:
        """The log density of the observed `y`, in its own units."""
        jacobian = ((~self._y.isnan()).sum(0) * self._y_scale.double().log()).sum()
        return (self._problem().log_likelihood(self._raw()) - jacobian).to(self._y.dtype)

    def log_prior(self) -> Tensor:
        """Up to a constant. `fit` maximises this plus `log_marginal_likelihood`."""
        return self._raw().log_prior().to(self._y.dtype)

    @outside_inference_mode()
    def fit(self, *, max_steps: int = 1000) -> Self:
        """Finds a posterior mode by L-BFGS from the present values, and restarts if it has missed a signal.

        A parameter that requires no gradient keeps its value, in the data's units too.
        """
        if not (hasattr(max_steps, "__index__") and max_steps > 0):
            raise ValueError(f"max_steps is {max_steps!r:.60}. Give a positive whole number.")
        points, (tasks, rank) = len(self._y), self._raw().loadings.shape
        frozen = frozenset(name for name in Raw._fields if not self.get_parameter(f"_raw_{name}").requires_grad)
        estimates_noise = self._given_noise is None and "log_noise" not in frozen
        if estimates_noise and tasks > 1 and points <= min(tasks, rank + 1):
            warnings.warn(
                f"A task covariance of rank {rank} can pass through {points} points with no noise, so the fit will be "
                "overconfident. Give a rank well below the number of points, or give the noise.",
                stacklevel=3,
            )
        self._cache = None
        self._update_scales(frozen)  # The old scales may come from fewer rows, after conditioning or loading a state.
        found, converged = find_mode(self._problem()._replace(frozen=frozen), self._raw(), max_steps)
        with torch.no_grad():
            for name, value in zip(Raw._fields, found, strict=True):
                self.get_parameter(f"_raw_{name}").copy_(value)
        if not converged:
            warnings.warn(
                f"The fit was still improving after {max_steps} steps. Call fit again to go on.", stacklevel=3
            )
        return self

    def predict(self, x: Any, *, observation_noise: bool = False) -> Posterior:
        """The joint posterior at `x`, of shape (..., q, d). It is differentiable in `x`, but not in the parameters."""
        _data.check_observation_noise(observation_noise)
        return self._posterior(x, observation_noise)

    def forward(self, x: Any, *, observation_noise: bool = False) -> Posterior:
        """The same as `predict`."""
        return self.predict(x, observation_noise=observation_noise)

    def _update_scales(self, frozen: frozenset[str] = frozenset()) -> None:
        """A scale stays as it is if a frozen parameter is measured in it."""
        scales = *_data.input_scales(self._x), *_data.output_scales(self._y)
        for (name, measured), value in zip(_PARAMETERS_BY_SCALE.items(), scales, strict=True):
            if not any(self.get_parameter(f"_raw_{each}").numel() for each in frozen & measured):
                self.register_buffer(name, value)

    def _points(self, x: Any) -> Tensor:
        x, inputs = _data.as_tensor("x", _data.in_order("x", x, self._x_columns), self._x.device), self._x.shape[1]
        x = x.unsqueeze(-1) if x.dim() == 1 and inputs == 1 else x
        if x.dim() < 2 or x.shape[-1] != inputs:
            raise ValueError(f"x has shape {tuple(x.shape)}. Give (..., q, {inputs}): a row for each point.")
        require(x.isfinite(), x, "KroneckerMultiTaskGP: x holds {}. Give finite inputs.")
        return x

    def _posterior(self, x: Any, noisy: bool, tasks: Sequence[int] | None = None) -> Posterior:
        x, predictor, lengthscale = self._points(x), self._predictor(), self._raw().lengthscale().detach()
        return Posterior(predictor, self._inputs(x) / lengthscale, noisy, self._y.dtype, tasks)

    def _raw(self) -> Raw:
        return Raw(*(getattr(self, f"_raw_{name}").double() for name in Raw._fields))

    def _inputs(self, x: Tensor) -> Tensor:
        return (x.double() - self._x_low) / self._x_range

    def _problem(self) -> Problem:
        y = (self._y.double() - self._y_centre) / self._y_scale
        noise = None if self._given_noise is None else self._given_noise / self._y_scale.double().square()
        missing = y.isnan()
        return Problem(self._inputs(self._x), y, missing if missing.any() else missing[:0], self._kernel, noise)

    def _predictor(self) -> Predictor:
        # Values are compared, since a write through `.data` leaves no other trace.
        tensors = *self.parameters(), *self.buffers()
        state = torch.cat([each.detach().double().flatten() for each in tensors]).nan_to_num()
        if self._cache is not None and self._cache[0].device == state.device and self._cache[0].equal(state):
            return self._cache[1]
        self._cache = None
        with outside_inference_mode(), torch.no_grad():
            predictor = self._factorise()
        if not transforms_are_active():  # A tensor made inside a `torch.func` transform is not valid outside it.
            self._cache = state, predictor
        return predictor

    def _factorise(self) -> Predictor:
        problem, raw = self._problem(), Raw(*(each.detach() for each in self._raw()))
        if problem.rounding(raw) > MOST_ROUNDING:
            warnings.warn(
                "The noise is as small beside the signal as float64 can resolve, so the predictions may be poor "
                'and overconfident. Give a larger noise, or a rougher kernel such as "matern52".',
                stacklevel=5,
            )
        noise = problem.noise(raw)
        tasks = task_spectrum(raw.task_covariance(), noise)
        system = System(problem.data_covariance(raw)[0], tasks, *problem.residuals(raw))
        points, mixing = problem.x / raw.lengthscale(), (self._y_scale * noise)[:, None] * tasks.vectors
        return Predictor(system, points, self._kernel, mixing, self.mean)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}

    def get_extra_state(self) -> Tensor:
        """What `state_dict` holds beside the tensors: the format version and the kernel's number."""
        return torch.tensor([FORMAT_VERSION, list(PROFILES).index(self._kernel)])

    def set_extra_state(self, state: Tensor) -> None:
        version, kernel = map(int, state.tolist()[:2])
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The state has format version {version}, and this cobnut reads {FORMAT_VERSION}. Upgrade."
            )
        self._kernel, self._cache = list(PROFILES)[kernel], None
