"""What the discrete families add to `Family`: draws, values outside the support, and a number of trials."""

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
            ready = self._widened()._copy(lambda _, value: value.detach() if isinstance(value, Tensor) else value)
            draws = ready._draw(self._extended_shape(torch.Size(sample_shape)))
        return draws.to(self._dtype) if draws.is_floating_point() else draws

    def _draw(self, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class Counts(Discrete):
    """Whole numbers from zero up, one for each element or class. Below zero and above the trials the mass is zero."""

    _cancels = True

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
        """log(-log P(X = 0)), which holds the digits of that mass and of the rest, whichever is small."""
        return safe_log(-self._log_mass(torch.zeros((), dtype=self._dtype, device=self._device)).clamp(max=0))

    def _draw_nonzero(self, shape: torch.Size) -> Tensor | None:
        """Draws given that they are not zero, if the family has a quicker way than to search its tails."""
        return None


class Trials(Counts):
    """Counts out of `total_count` trials. An integer `total_count` keeps every digit, whatever the other dtypes."""

    total_count: Any
    _unbroadcasted_trials: Any = None  # As given, if that was as an integer or a tensor of them.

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

    def _beside(self, value: Parameter) -> tuple[Self, Tensor, torch.dtype]:
        ready, wide, dtype = super()._beside(value)
        if isinstance(value, Tensor) and value.is_floating_point() and dtype != wide.dtype and not self.event_shape:
            # The value has been rounded, so `total_count` must be too, or a draw of it might exceed it.
            object.__setattr__(ready, "total_count", ready.total_count.to(dtype).to(wide.dtype))
        return ready, wide, dtype

    def _is_outside(self, value: Tensor) -> Tensor:
        return super()._is_outside(value) if self.event_shape else (value < 0) | (value > self.total_count)

    def _outcomes(self, rank: int) -> Tensor:
        """0 to the most trials, before `rank` axes of length one. The most of a tensor is read from its device."""
        trials = self._unbroadcasted_trials
        if trials is None or isinstance(trials, Tensor):
            trials = self.total_count.nan_to_num(0.0).max() if self.total_count.numel() else 0
        return torch.arange(int(trials) + 1, dtype=self._dtype, device=self._device).reshape(-1, *[1] * rank)


def uniform(shape: torch.Size, device: torch.device) -> Tensor:
    """Draws from [0, 1), finer than float32's, under which no event can be rarer than 6e-8."""
    return torch.rand(shape, dtype=widest_dtype(device), device=device)


def share_after_first_event(hazard: Tensor, shape: torch.Size) -> Tensor:
    """How much of its time a Poisson process has left at its first event, given that there is one."""
    hazard = hazard.clamp(min=1e-30)
    return (1 + (uniform(shape, hazard.device) * (-hazard).expm1()).log1p() / hazard).clamp(min=0).to(hazard.dtype)


def mixed_tail(log_sum: Tensor, shortfall: Tensor) -> Tensor:
    """A mixture's log tail, from the log of its weighted tails and the weighted sum of what each lacks of one."""
    near = shortfall < 0.5
    return torch.where(near, safe_log1p(-torch.where(near, shortfall, 0.0)), log_sum)


def entropy_terms(log_mass: Tensor) -> Tensor:
    """-p log p, from log p."""
    return -log_mass.exp() * torch.where(log_mass == -math.inf, 0.0, log_mass)
