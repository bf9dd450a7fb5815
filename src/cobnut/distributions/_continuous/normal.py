"""The normal distribution, folded and exponentiated too."""

import math

import torch
from torch import Tensor
from torch import distributions as stock

from cobnut._special.logarithms import safe_log
from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import LocationScale, Untransformed
from cobnut.distributions._base.family import STORED, on_demand
from cobnut.distributions._base.tail_forms import LOG_TWO, symmetric_quantile, symmetric_tail, tail_or_rest

ROOT_HALF = math.sqrt(0.5)


def log_normal_beyond(t: Tensor) -> Tensor:
    """log P(Z > t) for t >= 0. The gradient of torch's `log_ndtr` cancels far out."""
    return (0.5 * torch.special.erfcx(t * ROOT_HALF)).log() - 0.5 * t * t


def normal_tail(z: Tensor, upper: bool) -> Tensor:
    return symmetric_tail(z, log_normal_beyond, upper)


def _normal_beyond(log_tail: Tensor) -> Tensor:
    """The inverse of `log_normal_beyond`. Where the tail itself might underflow, by Newton's method."""
    far = log_tail < -60
    target = torch.where(far, log_tail, -60.0)
    t = (-2 * target - (-4 * math.pi * target).log()).sqrt()
    for _ in range(2):
        t = t + (log_normal_beyond(t) - target) * torch.special.erfcx(t * ROOT_HALF) * math.sqrt(math.pi / 2)
    return torch.where(far, t, -torch.special.ndtri(torch.where(far, -1.0, log_tail).exp()))


class Normal(LocationScale, stock.Normal):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardised(value) ** 2 - (self.scale.log() + LOG_ROOT_TWO_PI)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return normal_tail(self._standardised(value), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * symmetric_quantile(log_cdf, log_survival, _normal_beyond)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.loc + self.scale * self._normal(shape)

    def _rounded(self, draws: Tensor) -> Tensor:
        return draws.to(self._dtype)


class HalfNormal(Untransformed, stock.HalfNormal):
    """The distribution of |X| for X from Normal(0, scale)."""

    scale = STORED

    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale}, validate_args)

    @on_demand
    def base_dist(self) -> Normal:
        return Normal(0.0, self.scale, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        terms = -0.5 * (value / self.scale) ** 2 - (self.scale.log() + (LOG_ROOT_TWO_PI - LOG_TWO))
        return torch.where(value < 0, -math.inf, terms)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        z = value / self.scale
        near = z < 0.7
        smaller = torch.where(near, safe_log((z * ROOT_HALF).erf()), log_normal_beyond(z) + LOG_TWO)
        return tail_or_rest(smaller, near != upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        near = log_cdf < log_survival
        inner = torch.where(near, log_cdf, -1.0).exp().erfinv() / ROOT_HALF
        return self.scale * torch.where(near, inner, _normal_beyond(log_survival - LOG_TWO))

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.scale * self._normal(shape).abs()


class LogNormal(LocationScale, Untransformed, stock.LogNormal):
    """The distribution of exp(X) for X from Normal(loc, scale)."""

    loc = scale = STORED
    _cancels = True

    @on_demand
    def base_dist(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist._log_prob(value.log()) - value.log()

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return normal_tail(self._standardised(value.log()), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.base_dist._quantile(log_cdf, log_survival).exp()

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.base_dist._draw(shape).exp()
