"""The base classes of the continuous families, which add draws and quantiles to `Family`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._special.logarithms import safe_log, safe_log1p
from cobnut.constraints._supports import bounds
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.family import Family, on_demand


class Continuous(Family):
    """A family draws by inverting its tails with `_quantile`, unless it overrides `_draw`."""

    has_rsample = True

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._rounded(self._for_sampling()._draw(self._extended_shape(torch.Size(sample_shape))))

    def _draw(self, shape: torch.Size) -> Tensor:
        level = self._uniform(shape)
        return self._quantile(level.log(), (-level).log1p())

    def _uniform(self, shape: torch.Size) -> Tensor:
        """Draws from (0, 1). Neither end occurs."""
        return torch.rand(shape, dtype=self._dtype, device=self._device).clamp(min=torch.finfo(self._dtype).eps / 8)

    def _normal(self, shape: torch.Size) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _rounded(self, draws: Tensor) -> Tensor:
        """`draws` in the arguments' dtype, kept finite and away from 0 and 1, where a density may be infinite."""
        limits, (low, high) = torch.finfo(self._dtype), bounds(self.support)
        least = limits.tiny * limits.eps if self._dtype == torch.float16 else limits.tiny
        lowest = least if not isinstance(low, Tensor) and low == 0 else -limits.max
        highest = 1 - limits.eps / 2 if not isinstance(high, Tensor) and high == 1 else limits.max
        if lowest > 0 and not isinstance(high, Tensor) and high == math.inf and not self._validate_args:
            # A negative draw comes from a negative scale, an error that the clamp below would hide.
            draws = torch.where(draws < 0, math.nan, draws)
        return draws.clamp(lowest, highest).to(self._dtype)

    def icdf(self, value: Parameter) -> Tensor:
        if self.event_shape:
            raise NotImplementedError(f"{type(self).__name__} is not univariate, so it has no icdf.")
        promoted, level, dtype = self._promoted_with(value)
        (low, high), inside = promoted._support_bounds(), (level > 0) & (level < 1)
        safe = torch.where(inside, level, 0.5) + torch.zeros(self.batch_shape, dtype=level.dtype, device=level.device)
        ends = torch.where(level == 0, low, torch.where(level == 1, high, torch.full_like(level, math.nan)))
        return torch.where(inside, promoted._quantile(safe_log(safe), safe_log1p(-safe)), ends).to(dtype)


class TransformedInTorch(Continuous):
    """A family that torch defines as a `TransformedDistribution`, and cobnut by its own formulas.

    torch's `base_dist` and `transforms` are made on demand, since `kl_divergence` reads them.
    """

    def _as_in_torch(self) -> Any:
        kind = next(each for each in type(self).__mro__ if each.__module__.startswith("torch."))
        return kind(**{name: getattr(self, name) for name in self._argument_names}, validate_args=False)

    @on_demand
    def base_dist(self) -> Any:
        return self._as_in_torch().base_dist

    @on_demand
    def transforms(self) -> list[torch.distributions.Transform]:
        return self._as_in_torch().transforms


class LocationScale(Continuous):
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"loc": loc, "scale": scale}, validate_args)

    def _standardised(self, value: Tensor) -> Tensor:
        return (value - self.loc) / self.scale
