"""Special functions that torch lacks, in operations that a kernel has."""

import math

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from cobnut._special.stirling import log_rising_factorial

_ROOT_HALF = math.sqrt(0.5)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (-_ROOT_HALF * x).erfc()


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    small, large = torch.where(a < b, a, b), torch.where(a < b, b, a)
    return small.lgamma() - log_rising_factorial(large, small)


def log_choose(n: Tensor, k: Tensor) -> Tensor:
    fewer = torch.where(k < n - k, k, n - k)
    terms = log_rising_factorial(n - fewer + 1, fewer.clamp(min=0)) - (fewer + 1).lgamma()
    return torch.where(fewer < 0, (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma(), terms)


def rising_factorial(x: Tensor, n: Tensor) -> Tensor:
    """Whole numbers give a whole number, as far as rounding can tell it."""
    is_negative = x + n <= 1  # Every factor is then 0 or less, and they are taken from the other end.
    first = torch.where(is_negative, 1 - x - n, x)
    size = torch.where(n == 0, 1.0, ((first + n).lgamma() - first.lgamma()).exp())
    size = size + torch.where(x == x.round(), size.round() - size, 0.0).detach()
    return size * (1 - 2 * ((-x).ceil().clamp(min=0).minimum(n) % 2))


def lambert_w(x: Tensor, is_principal: bool) -> Tensor:
    """By Halley's method, from the series at the branch point or the asymptotic one (Corless and others, 1996)."""
    given = x.detach()
    root = (2 * (math.e * given + 1)).sqrt() * (1 if is_principal else -1)
    logarithm = given.log1p() if is_principal else (-given).log()
    far = logarithm * (1 - logarithm.log1p() / (2 + logarithm)) if is_principal else logarithm - (-logarithm).log()
    w = torch.where(given < -0.25, -1 + root - root**2 / 3 + 11 / 72 * root**3, far)
    for _ in range(4):
        error = w - given * (-w).exp()
        w = w - torch.where(error == 0, 0.0, error / (w + 1 - (w + 2) * error / (2 * w + 2)))
    return w + (x - given) * torch.where(w == -1, 0.0, (-w).exp() / (w + 1))


def owens_t(h: Tensor, a: Tensor) -> Tensor:
    """By Gauss-Legendre, after Owen's (1956) identity has brought |a| to 1 or less."""
    is_steep = a.abs() > 1
    slope = torch.where(is_steep, 1 / torch.where(is_steep, a, 1.0), a)
    height = torch.where(is_steep, a * h, h)
    reach = slope * (9 / (height * slope).abs().clamp(min=9)).detach()  # The integrand is negligible beyond this.
    nodes, weights = (torch.tensor(each, dtype=h.dtype, device=h.device) for each in leggauss(32))
    squares = 1 + (reach.unsqueeze(-1) * (nodes + 1) / 2) ** 2
    integral = reach * (weights * (-0.5 * height.unsqueeze(-1) ** 2 * squares).exp() / squares).sum(-1) / (4 * math.pi)
    near, far = normal_cdf(-h.abs()), normal_cdf(-height.abs())
    return torch.where(is_steep, a.sign() * ((near + far) / 2 - near * far) - integral, integral)


def log_bessel_i(order: Tensor, x: Tensor) -> Tensor:
    """The power series, about its largest term. A wide peak is summed at every few terms, as a trapezoid rule is."""
    peak = (((order**2 + x**2).sqrt() - order) / 2).detach().unsqueeze(-1)
    stride = (peak.sqrt() / 3).ceil().clamp(min=1)
    k = (peak - 32 * stride).floor().clamp(min=0) + stride * _steps(64, x)
    logs = torch.xlogy(2 * k + order.unsqueeze(-1), x.unsqueeze(-1) / 2) - (k + 1).lgamma()
    return (logs - (k + order.unsqueeze(-1) + 1).lgamma() + stride.log()).logsumexp(-1)


def bessel_i(order: Tensor, x: Tensor) -> Tensor:
    return log_bessel_i(order.abs(), x.abs()).exp() * torch.where((x < 0) & (order % 2 == 1), -1.0, 1.0)


def bessel_k(order: Tensor, x: Tensor) -> Tensor:
    """The trapezoid rule on the integral of exp(-x cosh t) cosh(order t), which converges geometrically."""
    step = ((1 + (45 + 8 * order.abs()) / x).acosh() / 160).detach().unsqueeze(-1)
    t, order = step * (_steps(160, x) + 0.5), order.unsqueeze(-1)
    decay = -x.unsqueeze(-1) * t.cosh()
    return (step * ((decay + order * t).exp() + (decay - order * t).exp())).sum(-1) / 2
