"""Effective sample size of series shaped (element, chain, draw)."""

import math

import torch
from torch import Tensor


def effective_size(series: Tensor) -> Tensor:
    """Draws divided by autocorrelation time. A constant series counts every draw."""
    total = series.shape[1] * series.shape[2]
    correlation = _autocorrelation(series)
    # Stan's floor, which keeps the estimate for antithetic chains stable.
    time = _autocorrelation_time(correlation).clamp(min=1 / math.log10(total))
    return torch.where(correlation[:, 1].isnan(), total, total / time)


def _autocorrelation(series: Tensor) -> Tensor:
    """Autocorrelation at every lag, pooled so that disagreement between chains raises it."""
    draws = series.shape[2]
    means = series.mean(2, keepdim=True)
    length = _fft_length(2 * draws - 1)
    spectrum = torch.view_as_real(torch.fft.rfft(series - means, n=length))
    # The transform is linear, so averaging over chains first leaves one inverse an element.
    power = spectrum.square_().mean(1).sum(-1)
    covariance = torch.fft.irfft(power, n=length)[:, :draws] / draws
    within = covariance[:, :1] * (draws / (draws - 1))
    pooled = covariance[:, :1] + means.var(1)
    correlation = 1 - (within - covariance) / pooled
    correlation[:, 0] = 1
    return correlation


def _autocorrelation_time(correlation: Tensor) -> Tensor:
    """Geyer's (1992) initial monotone sequence: sum pairs of lags until a pair is not positive."""
    count = max(1, (correlation.shape[1] - 1) // 2)
    even = correlation[:, 0 : 2 * count : 2]
    pairs = even + correlation[:, 1 : 2 * count : 2]
    envelope = pairs.cummin(1).values[:, :-1].clamp(min=0)
    stop = (envelope > 0).sum(1, keepdim=True)
    # As in Stan, the even lag of the pair that ends the sum counts once.
    last = even.gather(1, stop)
    last = torch.where(pairs.gather(1, stop) >= 0, last, last.clamp(min=0))
    return 2 * envelope.sum(1) - 1 + last.squeeze(1)


def _fft_length(least: int) -> int:
    """A length of at least `least` with only small factors; a large prime is many times slower."""
    return min(odd << (math.ceil(least / odd) - 1).bit_length() for odd in (1, 3, 5))
