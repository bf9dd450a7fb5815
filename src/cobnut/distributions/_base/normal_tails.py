"""The tails of the standard normal distribution, on the log scale."""

import math

import torch
from torch import Tensor

from cobnut.distributions._base.tail_forms import symmetric_tail

ROOT_HALF = math.sqrt(0.5)


def log_mills_ratio(t: Tensor) -> Tensor:
    """log P(Z > t) + t^2 / 2, for t >= 0."""
    return (0.5 * torch.special.erfcx(t * ROOT_HALF)).log()


def log_upper_tail(t: Tensor) -> Tensor:
    """log P(Z > t) for t >= 0. torch's `log_ndtr` is not used, since its gradient loses its digits for large t."""
    return log_mills_ratio(t) - 0.5 * t * t


def standard_tail(z: Tensor, upper: bool) -> Tensor:
    return symmetric_tail(z, log_upper_tail, upper)


def upper_quantile(log_tail: Tensor) -> Tensor:
    """The inverse of `log_upper_tail`. It uses Newton's method where the tail probability might underflow."""
    far = log_tail < -60
    target = torch.where(far, log_tail, -60.0)
    t = (-2 * target - (-4 * math.pi * target).log()).sqrt()
    for _ in range(2):
        t = t + (log_upper_tail(t) - target) * torch.special.erfcx(t * ROOT_HALF) * math.sqrt(math.pi / 2)
    return torch.where(far, t, -torch.special.ndtri(torch.where(far, -1.0, log_tail).exp()))
