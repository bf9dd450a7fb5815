"""The probability of an interval, accurate even when the interval is very narrow or far out in a tail."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._special.logarithms import log_diff_exp
from cobnut.distributions._base.family import Family

# The outer nodes of the Gauss-Legendre rules of two and three points, in widths of the interval from its middle.
_GAUSS_TWO, _GAUSS_THREE = 0.5 * math.sqrt(1 / 3), 0.5 * math.sqrt(3 / 5)


class Mass(NamedTuple):
    log: Tensor
    flat: Tensor | None = None  # Where the density is practically constant over the interval.


def interval_mass(base: Family, after: Tensor | None, until: Tensor | None, rounding: float) -> Mass:
    """P(after < X <= until), for bounds within the support. `rounding` is the relative error of the tails."""
    tail = base._log_tail_anywhere
    if after is None:
        return Mass(torch.zeros((), dtype=base._dtype, device=base._device) if until is None else tail(until, False))
    if until is None:
        return Mass(tail(after, True))
    below, above = tail(until, False), tail(after, True)
    upper = above < below
    larger, smaller = torch.where(upper, above, below), torch.where(upper, tail(until, True), tail(after, False))
    if base.support.is_discrete:
        return Mass(log_diff_exp(larger, torch.minimum(smaller, larger)))

    # The difference of two close tails loses digits. There the density is integrated, if that has the smaller error.
    separation = (larger - smaller).detach().abs()
    close = (separation < 0.1) & (after < until) & (until - after < math.inf)
    integral, error, variation = _integral(base, after, until, close)
    narrow = close & (error * separation <= rounding * (1 + larger.abs()))
    difference = log_diff_exp(
        larger, torch.where(narrow | (smaller > larger), torch.where(narrow, -math.inf, larger), smaller)
    )
    return Mass(torch.where(narrow, integral, difference), narrow & (variation < 1e-6))


def _integral(base: Family, low: Tensor, high: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the density's integral, by Gauss-Legendre quadrature with three points.

    It also returns the relative error, estimated from the rule with two points, and how much the density varies.
    """
    width = torch.where(wanted, high - low, 0.0)
    middle = torch.where(wanted, low, base._feasible_value()) + 0.5 * width
    offsets = (0.0, -_GAUSS_THREE, _GAUSS_THREE, -_GAUSS_TWO, _GAUSS_TWO)
    centre, *others = base._log_prob(torch.stack([middle + offset * width for offset in offsets])).unbind()
    left, right, inner_left, inner_right = (torch.where(wanted, each - centre, 0.0).expm1() for each in others)
    three, two = 5 / 18 * (left + right), 0.5 * (inner_left + inner_right)
    integral = centre + torch.where(wanted, width, 1.0).log() + three.log1p()
    return integral, (three - two).abs(), left.abs() + right.abs()
