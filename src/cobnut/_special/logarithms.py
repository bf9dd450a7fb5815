"""Logarithms of products, sums and differences, at the edges where torch's give NaN.

Where a result is infinite its gradient is zero, so that a term which `where` or a mixture discards leaves no NaN.
Autograd runs through both sides of a `where`, so the side that is not taken gets a harmless argument.
"""

import math

import torch
from torch import Tensor


def safe_log(x: Tensor) -> Tensor:
    """log(x), with a gradient of zero at x = 0."""
    zero = x == 0
    return torch.where(zero, -math.inf, torch.where(zero, 1.0, x).log())


def safe_log1p(x: Tensor) -> Tensor:
    """log(1 + x), with a gradient of zero at x = -1."""
    zero = x == -1
    return torch.where(zero, -math.inf, torch.where(zero, 0.0, x).log1p())


def times_log(x: Tensor, log_y: Tensor) -> Tensor:
    """x * log_y, where zero times an infinity is zero."""
    infinite = log_y.abs() == math.inf
    return torch.where(infinite & (x != 0), (x * log_y).detach(), x * torch.where(infinite, 0.0, log_y))


def log1p_ratio(x: Tensor, y: Tensor) -> Tensor:
    """log(1 + x / y) for y > 0, even where the ratio or its gradient would overflow."""
    huge = x > 64 * y
    unit = y.detach()  # Autograd's x / y^2 would underflow long before the gradient does.
    ratio = (torch.where(huge, 0.0, x) / unit) / (y / unit)
    return torch.where(huge, (x + y).log() - y.log(), ratio.log1p())


def log1mexp(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x <= 0, by Maechler's "Accurately computing log(1 - exp(-|a|))" (2012)."""
    near = x > -math.log(2)
    return torch.where(near, safe_log(-torch.where(near, x, -1.0).expm1()), (-torch.where(near, -1.0, x).exp()).log1p())


def log_diff_exp(a: Tensor, b: Tensor) -> Tensor:
    """log(exp(a) - exp(b)) for a >= b. Both may be minus infinity."""
    return a + log1mexp(torch.where(b == -math.inf, -math.inf, b - a))


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """log(exp(a) + exp(b)). Both may be minus infinity."""
    first = a > b
    larger, smaller = torch.where(first, a, b), torch.where(first, b, a)
    return larger + torch.where(larger.abs() == math.inf, -math.inf, smaller - larger).exp().log1p()


def log_sum_exp(x: Tensor) -> Tensor:
    """log(sum(exp(x))) over the last axis. Every term may be minus infinity."""
    empty = (x == -math.inf).all(-1)
    return torch.where(empty, -math.inf, torch.where(empty.unsqueeze(-1), 0.0, x).logsumexp(-1))


def log_weighted_sum_exp(weights: Tensor, x: Tensor) -> Tensor:
    """log(sum(weights * exp(x))) over the last axis, for weights >= 0. A weight of zero keeps its gradient."""
    largest = torch.where(weights == 0, -math.inf, x).detach().amax(-1)
    infinite = largest.abs() == math.inf
    shift = torch.where(infinite, 0.0, largest)
    # The clamp stops overflow in terms of weight zero, which alone can exceed the shift.
    terms = weights * (x - shift.unsqueeze(-1)).clamp(max=60.0).exp()
    return largest + torch.where(infinite, 1.0, terms.sum(-1)).log()
