"""The LKJ density in plain torch, from the logarithm of the Cholesky factor's diagonal.

The density of a correlation matrix of size d is det^(eta - 1) over the product, for k from 1 to d - 1, of
pi^(k/2) Gamma(eta + (d - 1 - k) / 2) / Gamma(eta + (d - 1) / 2) (Lewandowski, Kurowicka and Joe, 2009). Those ratios
are products of *half steps*, Gamma(x + 1/2) / Gamma(x), and two consecutive half steps multiply to x. That leaves plain
logarithms and a power of one half step, so nothing cancels however large eta is.
"""

import math

import torch
from torch import Tensor

from cobnut._special.stirling import log_rising_factorial


def _rows(size: int, like: Tensor) -> Tensor:
    """The numbers of the rows, leaving out row 0, whose diagonal entry is always 1."""
    return torch.arange(1, size, dtype=like.dtype, device=like.device)


def log_constant(size: int, eta: Tensor) -> Tensor:
    rows, last = _rows(size, eta), eta + (size - 1) / 2
    whole_steps = (((rows + 1) / 2).floor() * (eta.unsqueeze(-1) + (rows - 1) / 2).log()).sum(-1)
    half_step = log_rising_factorial(last, last.new_full((), 0.5))
    return whole_steps - size // 2 * half_step - size * (size - 1) / 4 * math.log(math.pi)


def factor_exponents(size: int, eta: Tensor) -> Tensor:
    """The power of each diagonal entry after the first, with the Jacobian from the factor to the matrix."""
    return 2 * eta.unsqueeze(-1) + (size - 3 - _rows(size, eta))


def log_constant_slope(size: int, eta: Tensor) -> Tensor:
    """The derivative of `log_constant`."""
    rows, last = _rows(size, eta), eta.double() + (size - 1) / 2
    whole_steps = (((rows + 1) / 2).floor() / (eta.unsqueeze(-1) + (rows - 1) / 2)).sum(-1)
    # For a large eta the two digammas cancel, and three terms of the series for their difference are exact to rounding.
    inverse = 1 / last
    series = inverse / 2 + inverse**2 / 8 - inverse**4 / 64
    half_step = torch.where(last > 500, series, (last + 0.5).digamma() - last.digamma())
    return whole_steps - size // 2 * half_step.to(eta.dtype)
