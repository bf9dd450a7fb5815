"""The base classes of the discrete families. They add draws, values outside the support, and a number of trials."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import known_false
from cobnut._special.logarithms import safe_log, safe_log1p
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.family import Family


class Discrete(Family):
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            promoted = self._for_sampling()._copy(
                lambda _, value: value.detach() if isinstance(value, Tensor) else value
            )
            draws = promoted._draw(self._extended_shape(torch.Size(sample_shape)))
        return draws.to(self._dtype) if draws.is_floating_point() else draws

    def _draw(self, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class Counts(Discrete):
    """Whole numbers from zero up, one for each element or class. Below zero and above the trials the mass is zero."""

    _needs_float64 = True

    def _log_prob(self, value: Tensor) -> Tensor:
        outside = self._is_outside(value)
        if known_false(outside):
            return self._log_mass(value)
        terms = self._log_mass(torch.where(outside, 0.0, value))
        return terms + torch.where(outside.any(-1) if self.event_shape else outside, -math.inf, 0.0)

    def _is_outside(self, value: Tensor) -> Tensor:
        return (value < 0) | (value == math.inf)

    def _log_mass(self, count: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_hazard_of_zero(self) -> Tensor:
        """log(-log P(X = 0)). Both P(X = 0) and P(X > 0) follow from it at full precision, however small either is."""
        return safe_log(-self._log_mass(torch.zeros((), dtype=self._dtype, device=self._device)).clamp(max=0))

    def _draw_nonzero(self, shape: torch.Size) -> Tensor | None:
        """Draws conditional on X > 0. None if the family has no quicker way to them than bisection on its tails."""
        return None


class Trials(Counts):
    """Counts out of `total_count` trials. An integer `total_count` keeps every digit, whatever the other dtypes."""

    total_count: Any
    _unbroadcasted_trials: Any = None  # `total_count` as the user gave it, if it was an integer or an integer tensor.

    def _keep_trials(self, total_count: Parameter) -> None:
        whole = not total_count.is_floating_point() if isinstance(total_count, Tensor) else total_count % 1 == 0
        if whole:
            self._unbroadcasted_trials = total_count

    def _to(self, dtype: torch.dtype, device: torch.device) -> Self:
        new = super()._to(dtype, device)
        if new is not self and new._unbroadcasted_trials is not None and isinstance(new.total_count, Tensor):
            exact = torch.zeros((), dtype=dtype, device=device) + new._unbroadcasted_trials
            object.__setattr__(new, "total_count", exact.expand(self.batch_shape))
        return new

    def _promoted_with(self, value: Parameter) -> tuple[Self, Tensor, torch.dtype]:
        promoted, wide, dtype = super()._promoted_with(value)
        if isinstance(value, Tensor) and value.is_floating_point() and dtype != wide.dtype and not self.event_shape:
            # The value has been rounded, so `total_count` must be too, or a draw of it might exceed it.
            object.__setattr__(promoted, "total_count", promoted.total_count.to(dtype).to(wide.dtype))
        return promoted, wide, dtype

    def _is_outside(self, value: Tensor) -> Tensor:
        return super()._is_outside(value) if self.event_shape else (value < 0) | (value > self.total_count)

    def _outcomes(self, batch_ndim: int) -> Tensor:
        """0, 1, ... up to the largest `total_count`, followed by `batch_ndim` axes of length one.

        If `total_count` is a tensor, finding the largest waits for its device.
        """
        trials = self._unbroadcasted_trials
        if trials is None or isinstance(trials, Tensor):
            trials = self.total_count.nan_to_num(0.0).max() if self.total_count.numel() else 0
        return torch.arange(int(trials) + 1, dtype=self._dtype, device=self._device).reshape(-1, *[1] * batch_ndim)


def uniform(shape: torch.Size, device: torch.device) -> Tensor:
    """Draws from [0, 1) in the widest dtype. With float32 draws, no event could be rarer than 6e-8."""
    return torch.rand(shape, dtype=widest_dtype(device), device=device)


def share_after_first_event(hazard: Tensor, shape: torch.Size) -> Tensor:
    """Draws the fraction of a period that remains after the first event of a Poisson process, given that there is one.

    `hazard` is the expected number of events in the whole period.
    """
    hazard = hazard.clamp(min=1e-30)
    return (1 + (uniform(shape, hazard.device) * (-hazard).expm1()).log1p() / hazard).clamp(min=0).to(hazard.dtype)


def mixed_tail(log_sum: Tensor, complement: Tensor) -> Tensor:
    """The log of a mixture's tail probability T, from two forms of it: `log_sum` is log T, and `complement` is 1 - T.

    Each is a weighted sum over the components. The second is the more accurate when T is near one.
    """
    near = complement < 0.5
    return torch.where(near, safe_log1p(-torch.where(near, complement, 0.0)), log_sum)


def entropy_terms(log_mass: Tensor) -> Tensor:
    """-p log p, from log p."""
    return -log_mass.exp() * torch.where(log_mass == -math.inf, 0.0, log_mass)
