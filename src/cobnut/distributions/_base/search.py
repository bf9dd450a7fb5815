"""Quantiles without a formula, in a fixed number of steps, so that nothing waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from cobnut.distributions._base.tail_forms import attached


def search(family: Any, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
    """The least value at which the tails of `family` reach these. Differentiable if the family is continuous."""
    upper = log_survival < log_cdf  # The smaller tail holds the digits.
    target = torch.where(upper, log_survival, log_cdf)

    def tail(value: Tensor) -> Tensor:
        return torch.where(upper, family._log_tail_anywhere(value, True), family._log_tail_anywhere(value, False))

    sign = torch.where(upper, -1.0, 1.0)
    with torch.no_grad():
        value = _bisect(lambda value: sign * (tail(value) - target) >= 0, target).detach()
        value = torch.where(target.isnan(), math.nan, value)
    if family.support.is_discrete:
        return value
    # At the root a step of Newton's method moves nothing, and each doubles the number of right derivatives.
    low, high = family._ends()
    inside = (value > low) & (value < high) & (value.abs() >= torch.finfo(value.dtype).tiny) | (value == 0) & (low < 0)
    point = torch.where(inside, value, family._stand_in())
    for _ in range(2):
        level = tail(point)
        run = torch.where(inside, level - family._log_prob(point), 0.0).exp()
        point = attached(point, -sign * torch.where(inside, level - target, 0.0) * run)
    return torch.where(inside, point, value)


def _bisect(reached: Any, like: Tensor) -> Tensor:
    """The least float at which `reached` holds, a bit a step: the sign, the exponent, then the fraction."""
    exponent_bits, fraction_bits = (11, 52) if like.dtype == torch.float64 else (8, 23)
    negative = reached(torch.zeros_like(like))

    def further(size: Tensor, trial: Tensor) -> Tensor:
        return torch.where(reached(torch.where(negative, -trial, trial)) == negative, trial, size)

    tiny = torch.finfo(like.dtype).tiny
    size = further(torch.zeros_like(like), torch.full_like(like, tiny))
    top = exponent_bits - 2  # The factor for the highest bit would overflow, so it comes as two of the next.
    for bit in (top, top, *range(top, -1, -1)):
        size = further(size, size * 2.0**2**bit)
    step = size.clamp(min=tiny)
    for _ in range(fraction_bits):
        step = step / 2
        size = further(size, size + step)
    return torch.where(negative, 0 - size, size + step)
