"""The von Mises distribution on the circle."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous

_ROUNDS = 32  # Each accepts with probability above 0.65, so all fail for about 2 draws in 10^15.


def _log_scaled_bessel(x: Tensor) -> Tensor:
    """log(exp(-x) I_0(x)). For large x it uses the asymptotic series (DLMF 10.40.1), since torch's gradient cancels."""
    far = x > 500
    inverse = torch.where(far, x, 500.0).reciprocal()
    series = inverse * (1 / 8 + inverse * (1 / 16 + inverse * (25 / 384 + inverse * (13 / 128))))
    return torch.where(far, series + 0.5 * inverse.log() - LOG_ROOT_TWO_PI, torch.special.i0e(x).log())


class VonMises(Continuous, torch.distributions.VonMises):
    """The density on the circle in proportion to exp(concentration cos(x - loc)). Draws lie from -pi to pi."""

    has_rsample = False
    _needs_float64 = True

    def __init__(self, loc: Parameter, concentration: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"loc": loc, "concentration": concentration}, validate_args)

    @property
    def variance(self) -> Tensor:
        """The circular variance."""
        wide = self.concentration.to(widest_dtype(self._device))
        return (1 - torch.special.i1e(wide) / torch.special.i0e(wide)).to(self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        half_chord = (0.5 * (value - self.loc)).sin()
        return -2 * self.concentration * half_chord**2 - (_log_scaled_bessel(self.concentration) + 2 * LOG_ROOT_TWO_PI)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        raise NotImplementedError("VonMises has no rsample. Use sample.")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return super().rsample(sample_shape)

    def _draw(self, shape: torch.Size) -> Tensor:
        """Rejection from a wrapped Cauchy distribution (Best and Fisher, 1979), for a fixed number of rounds."""
        spread = 1 + 4 * self.concentration
        kept = torch.zeros(shape, dtype=self._dtype, device=self._device)
        for _ in range(_ROUNDS):
            proposal, trial = torch.rand((2, *shape), dtype=self._dtype, device=self._device).unbind()
            cauchy = (math.pi * (proposal - 0.5)).tan()
            square = cauchy * cauchy
            # With tan(angle / 2) = cauchy / sqrt(spread), the ratio of the densities is a multiple of w exp(-w).
            w = 0.5 * (1 + square) / (1 + square / spread)
            kept = torch.where(trial < w * (1 - w).exp(), cauchy, kept)
        angle = self.loc + 2 * (kept / spread.sqrt()).atan()
        return angle - 2 * math.pi * (angle / (2 * math.pi)).round()
