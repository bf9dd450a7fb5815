"""The normal distributions that every approximation ends in."""

import math
from typing import NamedTuple

from torch import Tensor


class Normal(NamedTuple):
    """The law of `mean + scale * (z + basis @ ((stretch - 1) * basis.T @ z))`, for a standard normal z.

    The columns of `basis` are orthonormal. With none the covariance is diagonal, and with `dim` it is any at all.
    All four may have a leading axis, of several normals. Points are rows, shaped `(..., n, dim)`.
    """

    mean: Tensor
    scale: Tensor
    basis: Tensor
    stretch: Tensor

    def stretched(self, rows: Tensor, power: int = 1) -> Tensor:
        return rows + (rows @ self.basis * (self.stretch[..., None, :] ** power - 1)) @ self.basis.mT

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.mean[..., None, :] + self.scale[..., None, :] * self.stretched(noise)

    def to_noise(self, points: Tensor) -> Tensor:
        return self.stretched((points - self.mean[..., None, :]) / self.scale[..., None, :], -1)

    def log_volume(self) -> Tensor:
        """Minus the log density at the mean."""
        return self.scale.log().sum(-1) + self.stretch.log().sum(-1) + self.mean.shape[-1] * math.log(2 * math.pi) / 2

    def survives_rounding(self, noise: Tensor) -> Tensor:
        """Whether its draws keep their `noise`. One that has run off with an improper posterior may not."""
        return ((self.to_noise(self.from_noise(noise)) - noise).abs() < 0.01).all()

    def log_ratios(self, log_density: Tensor, noise: Tensor) -> Tensor:
        """The posterior's `log_density` at `from_noise(noise)`, less this one's."""
        return log_density + noise.square().sum(-1) / 2 + self.log_volume()[..., None]


def elbo(log_ratios: Tensor) -> Tensor:
    """The evidence lower bound, from draws along the last axis, of a normal cut to where the posterior has mass."""
    is_inside = log_ratios.isfinite()
    count = is_inside.sum(-1).to(log_ratios.dtype)
    bound = log_ratios.where(is_inside, 0).sum(-1) / count + (count / log_ratios.shape[-1]).log()
    return bound.nan_to_num(-math.inf, -math.inf, -math.inf)
