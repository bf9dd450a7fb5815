"""Pieces of densities and tails that several families share. Each value and gradient is accurate in both tails."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cobnut._special.logarithms import log1mexp, safe_log, safe_log1p

LOG_TWO = math.log(2)


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """`value`, with the derivatives of `source` added to its own."""
    return value + (source - source.detach())


def magnitude(x: Tensor) -> Tensor:
    """|x|, with the gradient at zero of the side x >= 0."""
    return torch.where(x < 0, -x, x)


def tail_or_complement(log_smaller: Tensor, wanted: Tensor) -> Tensor:
    """`log_smaller`, the log of the smaller tail, where `wanted`. Elsewhere, the log of one minus that tail."""
    return torch.where(wanted, log_smaller, safe_log1p(-log_smaller.exp()))


def symmetric_tail(z: Tensor, log_upper_tail: Callable[[Tensor], Tensor], upper: bool) -> Tensor:
    """A tail of a distribution that is symmetric about zero, from log P(Z > t) for t >= 0."""
    return tail_or_complement(log_upper_tail(magnitude(z)), z >= 0 if upper else z < 0)


def symmetric_quantile(log_cdf: Tensor, log_survival: Tensor, upper_quantile: Callable[[Tensor], Tensor]) -> Tensor:
    """The inverse of `symmetric_tail`, from the inverse of its `log_upper_tail`."""
    upper = log_survival < log_cdf
    distance = upper_quantile(torch.where(upper, log_survival, log_cdf))
    return torch.where(upper, distance, -distance)


def hazard_tail(log_hazard: Tensor, upper: bool) -> Tensor:
    """A tail from the logarithm of the cumulative hazard, which is -log P(X > x)."""
    if upper:
        return -log_hazard.exp()
    hazard = log_hazard.clamp(max=7.0).exp()  # Above the clamp, exp(-hazard) underflows anyway.
    small = log_hazard < -20
    return torch.where(small, log_hazard - 0.5 * hazard, log1mexp(-torch.where(small, 1.0, hazard)))


def log_hazard_of(log_cdf: Tensor, log_survival: Tensor) -> Tensor:
    """The inverse of `hazard_tail`."""
    small = log_cdf < -20
    return torch.where(small, log_cdf + 0.5 * log_cdf.exp(), safe_log(-torch.where(small, -1.0, log_survival)))


def log1p_square(x: Tensor) -> Tensor:
    """log(1 + x^2), even where the square overflows."""
    huge = x.abs() > 1e16
    return torch.where(huge, 2.0, 1.0) * (x * torch.where(huge, x.detach().sign(), x)).log1p()


def log1p_over(x: Tensor) -> Tensor:
    """log(1 + x) / x for x >= -1."""
    near = x.abs() < 0.01
    small, other = torch.where(near, x, 0.0), torch.where(near, 1.0, x)
    series = 1 / 7 - small / 8
    for power in range(6, 0, -1):
        series = 1 / power - small * series
    edge = other <= -1
    other = torch.where(edge, 1.0, other)
    return torch.where(near, series, torch.where(edge, math.inf, other.log1p() / other))


def log_mean_decay(x: Tensor) -> Tensor:
    """log((1 - exp(-x)) / x), the mean of exp(-t) from 0 to x, for x >= 0."""
    near = x < 0.05
    small, other = torch.where(near, x, 0.0), torch.where(near, 1.0, x)
    square = small * small
    series = square * (1 / 24 - square * (1 / 2880 - square / 181440)) - 0.5 * small
    return torch.where(near, series, log1mexp(-other) - other.log())


def finite_exp(x: Tensor) -> Tensor:
    """exp(x), held just below overflow, so that a draw from a very heavy tail is finite, and its gradient too."""
    return x.clamp(max=math.log(torch.finfo(x.dtype).max) - 1e-4).exp()
