"""Quantiles that have no formula, by bisection. The number of steps is fixed, so nothing waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from cobnut.distributions._base.tail_forms import with_gradient_of


def quantile_by_bisection(family: Any, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
    """The quantile of `family` at p, given as log(p) and log(1 - p). Differentiable if the family is continuous."""
    upper = log_survival < log_cdf  # The smaller tail is the more accurate.
    target = torch.where(upper, log_survival, log_cdf)

    def tail(value: Tensor) -> Tensor:
        return torch.where(upper, family._log_tail_anywhere(value, True), family._log_tail_anywhere(value, False))

    sign = torch.where(upper, -1.0, 1.0)
    with torch.no_grad():
        value = _bisect(lambda value: sign * (tail(value) - target) >= 0, target).detach()
        value = torch.where(target.isnan(), math.nan, value)
    if family.support.is_discrete:
        return value
    # Bisection has no gradient. A Newton step from the root leaves the value as it is, and gives it the derivative of
    # the implicit function. A second step makes the second and third derivatives right too.
    low, high = family._support_bounds()
    inside = (value > low) & (value < high) & (value.abs() >= torch.finfo(value.dtype).tiny) | (value == 0) & (low < 0)
    point = torch.where(inside, value, family._feasible_value())
    for _ in range(2):
        level = tail(point)
        inverse_slope = torch.where(inside, level - family._log_prob(point), 0.0).exp()
        point = with_gradient_of(point, -sign * torch.where(inside, level - target, 0.0) * inverse_slope)
    return torch.where(inside, point, value)


def _bisect(reached: Any, like: Tensor) -> Tensor:
    """The least float at which `reached` holds. Each step fixes one bit: the sign, the exponent, then the fraction."""
    exponent_bits, fraction_bits = (11, 52) if like.dtype == torch.float64 else (8, 23)
    negative = reached(torch.zeros_like(like))

    def advance(size: Tensor, trial: Tensor) -> Tensor:
        return torch.where(reached(torch.where(negative, -trial, trial)) == negative, trial, size)

    tiny = torch.finfo(like.dtype).tiny
    size = advance(torch.zeros_like(like), torch.full_like(like, tiny))
    # The factor for the exponent's highest bit would overflow, so the next bit's factor is applied twice in its place.
    top = exponent_bits - 2
    for bit in (top, top, *range(top, -1, -1)):
        size = advance(size, size * 2.0**2**bit)
    step = size.clamp(min=tiny)
    for _ in range(fraction_bits):
        step = step / 2
        size = advance(size, size + step)
    return torch.where(negative, 0 - size, size + step)
