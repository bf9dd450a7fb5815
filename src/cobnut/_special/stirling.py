"""Differences of log gamma functions, with the large terms cancelled analytically.

The method is Loader's, "Fast and accurate computation of binomial probabilities" (2000). Nothing here calls lgamma:
logarithms and polynomials vectorise in a compiled model, and a call to the C library does not.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._special.logarithms import log1p_ratio

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def stirling_remainder(x: Tensor) -> Tensor:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2 for x > 0, which is near 1 / (12 x).

    It is also log(x!) less Stirling's formula for it. The absolute error is that of rounding a number near ten.
    """
    shift, terms = (8, 8) if x.dtype == torch.float64 else (4, 4)
    small = x < shift
    inverse = torch.where(small, x + shift, x).reciprocal()
    series = inverse * _polynomial(_STIRLING_SERIES[:terms], inverse * inverse)
    # The series is inaccurate for small x, so it is taken at x + shift and brought down by Gamma(x + 1) = x Gamma(x).
    low, inverse = torch.where(small, x, 1.0), torch.where(small, inverse, 1.0)
    share = low * inverse
    product = share + inverse
    for step in range(2, shift):
        product = product * (share + step * inverse)
    return series - torch.where(small, (low + 0.5) * share.log() + shift + product.log(), 0.0)


def deviance(x: Tensor, mean: Tensor, gap: Tensor | None = None, log_mean: Tensor | None = None) -> Tensor:
    """x log(x / mean) + mean - x, for x, mean >= 0: half the Poisson deviance, and Loader's bd0.

    Give `gap` if x - mean is known to more digits than subtraction would leave, and `log_mean` if the mean may have
    underflowed. At x = 0 the result is `mean`, with gradient 1. Where it is infinite its gradient is finite.
    """
    gap = x - mean if gap is None else gap
    infinite = ((mean == 0 if log_mean is None else log_mean == -math.inf) & (x > 0)) | (mean == math.inf)
    regular = (x != 0) & ~infinite
    top, bottom = torch.where(x == 0, 1.0, x), torch.where(regular, mean, 1.0)

    # log(x / mean) = 2 atanh(v), and the first term of that series all but cancels the gap.
    total = top + bottom
    near = regular & (gap.abs() < 0.2 * total)
    close = torch.where(near, gap, 0.0)
    v = close / torch.where(near, total, 1.0)
    square, terms = v * v, 10 if v.dtype == torch.float64 else 4
    series = v * (close + top * square * _polynomial([2 / (2 * j + 3) for j in range(terms)], square))

    # The logarithm of a ratio is the more accurate, but a difference of logarithms cannot overflow.
    alike = (bottom < 1e6 * top) & (top < 1e6 * bottom)
    unit = torch.where(alike, top, 1.0).detach()
    if log_mean is None:
        log_bottom = (bottom / unit).log()
    else:
        log_bottom = torch.where(regular & ~alike, log_mean, (torch.where(alike, bottom, 1.0) / unit).log())
    direct = x * ((top / unit).log() - log_bottom) - gap
    return torch.where(infinite, math.inf, torch.where(near, series, direct))


def log_rising_factorial(a: Tensor, b: Tensor) -> Tensor:
    """lgamma(a + b) - lgamma(a), for a > 0 and b > -a / 2."""
    total = a + b
    leading = (a - 0.5) * log1p_ratio(b, a) + b * (total.log() - 1)
    return leading + (stirling_remainder(total) - stirling_remainder(a))
