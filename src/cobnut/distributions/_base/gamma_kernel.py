"""The gamma log density, rearranged so that its large terms cancel analytically and not in floating point.

The beta and Dirichlet log densities are sums of these.
"""

import torch
from torch import Tensor

from cobnut._special.logarithms import times_log
from cobnut._special.stirling import LOG_ROOT_TWO_PI, stirling_remainder


def log_peak(a: Tensor) -> Tensor:
    """a log(a) - a - lgamma(a)."""
    return 0.5 * a.log() - LOG_ROOT_TWO_PI - stirling_remainder(a)


def gamma_kernel(a: Tensor, rate: Tensor, x: Tensor, log_x: Tensor, gap: Tensor) -> Tensor:
    """log Gamma(x; a, rate) - log_peak(a), where `gap` is a - rate x, to as many digits as the caller knows it.

    With t = rate x / a this is a (log(t) + 1 - t) - log(x). It is `deviance` in another arrangement: one logarithm a
    row, and none of a product that may have underflowed.
    """
    ratio = rate * x / a
    # In these cases the textbook formula loses few digits, and it also allows x = 0.
    plain = (a < 8) | (ratio < 1e-3) | (ratio > 1e3)
    log_ratio = torch.where(plain, rate, ratio).log() - torch.where(plain, a.log(), 0.0)

    near = ~plain & (gap.abs() < a / 32)
    u = torch.where(near, gap, 0.0) / a
    series = u * u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6 + u * (1 / 7 + u / 8))))))
    return torch.where(near, -a * series, a * log_ratio + gap) + times_log(torch.where(plain, a, 0.0) - 1, log_x)


def beta_log_density(
    a: Tensor, b: Tensor, parts: tuple[Tensor, Tensor], logs: tuple[Tensor, Tensor], gap: Tensor
) -> Tensor:
    """`parts` are x and 1 - x, `logs` their logarithms, and `gap` is a (1 - x) - b x."""
    total = a + b
    kernels = gamma_kernel(a, total, parts[0], logs[0], gap) + gamma_kernel(b, total, parts[1], logs[1], -gap)
    return kernels + (log_peak(a) + log_peak(b) - log_peak(total))
