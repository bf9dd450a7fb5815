"""The Cauchy and half-Cauchy distributions."""

import math

import torch
from torch import Tensor

from cobnut._special.logarithms import safe_log
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import LocationScale, TransformedInTorch
from cobnut.distributions._base.family import STORED, on_demand
from cobnut.distributions._base.tail_forms import (
    LOG_TWO,
    log1p_square,
    symmetric_quantile,
    symmetric_tail,
    tail_or_complement,
)


def _log_angle_beyond(t: Tensor) -> Tensor:
    """log(atan(1 / t)) for t >= 0."""
    huge = t > 1e8
    return torch.where(huge, -torch.where(huge, t, 1.0).log(), torch.atan2(torch.ones_like(t), t).log())


def _cotangent(log_tail: Tensor) -> Tensor:
    """The t with P(Z > t) = exp(log_tail)."""
    far = log_tail < -20
    return torch.where(far, (-log_tail).exp() / math.pi, 1 / (math.pi * torch.where(far, -1.0, log_tail).exp()).tan())


class Cauchy(LocationScale, torch.distributions.Cauchy):
    """The density 1 / (pi scale (1 + z^2)), at z = (x - loc) / scale."""

    def _log_prob(self, value: Tensor) -> Tensor:
        return -log1p_square(self._standardised(value)) - (self.scale.log() + math.log(math.pi))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        return symmetric_tail(self._standardised(value), lambda t: _log_angle_beyond(t) - math.log(math.pi), upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        return self.loc + self.scale * symmetric_quantile(log_cdf, log_survival, _cotangent)


class HalfCauchy(TransformedInTorch, torch.distributions.HalfCauchy):
    """The distribution of |X| for X from Cauchy(0, scale)."""

    scale = STORED

    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        self._declare({"scale": scale}, validate_args)

    @on_demand
    def base_dist(self) -> Cauchy:
        return Cauchy(0.0, self.scale, validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        terms = -log1p_square(value / self.scale) - (self.scale.log() + math.log(math.pi / 2))
        return torch.where(value < 0, -math.inf, terms)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        near = value < self.scale
        inner, outer = torch.where(near, value / self.scale, 1.0), value / self.scale
        smaller = torch.where(near, safe_log(inner.atan()), _log_angle_beyond(outer)) - math.log(math.pi / 2)
        return tail_or_complement(smaller, near != upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        near = log_cdf < log_survival
        inner = (math.pi / 2 * torch.where(near, log_cdf, -1.0).exp()).tan()
        return self.scale * torch.where(near, inner, _cotangent(log_survival - LOG_TWO))
