"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, arXiv:1507.02646)."""

import math

import torch
from torch import Tensor

_FEWEST_IN_TAIL = 5
_LOG_TINY = math.log(torch.finfo(torch.float64).tiny)


def smoothed(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Normalised log weights, whose largest are quantiles of a generalised Pareto distribution, and its shape k.

    The ratios are of independent draws, and at least one is finite. k is infinite if too few are there to fit.
    """
    logs = log_ratios - log_ratios.max()
    longest = math.ceil(min(len(logs) / 5, 3 * math.sqrt(len(logs))))
    largest, rows = logs.topk(longest + 1)
    cutoff = max(largest[-1].item(), _LOG_TINY)
    rows = rows[largest > cutoff].flip(0)
    if len(rows) < _FEWEST_IN_TAIL:
        return logs.log_softmax(0), math.inf
    k, scale = _fit_pareto(logs[rows].exp() - math.exp(cutoff))
    if not math.isfinite(k):
        return logs.log_softmax(0), math.inf
    log_survival = (-(torch.arange(len(rows)).to(logs) + 0.5) / len(rows)).log1p()
    quantiles = scale * (torch.expm1(-k * log_survival) / k if k else -log_survival)
    logs[rows] = (quantiles + math.exp(cutoff)).log().clamp(max=0)
    return logs.log_softmax(0), k


def _fit_pareto(excesses: Tensor) -> tuple[float, float]:
    """Shape and scale for sorted values, by Zhang and Stephens' (2009) posterior mean over a grid of -shape / scale."""
    count = len(excesses)
    points = 30 + math.isqrt(count)
    spacing = 1 - (points / (torch.arange(points).to(excesses) + 0.5)).sqrt()
    grid = 1 / excesses[-1] + spacing / (3 * excesses[int(count / 4 + 0.5) - 1])
    shapes = (-grid[:, None] * excesses).log1p().mean(1)
    profile = count * ((-grid / shapes).log() - shapes - 1)
    ratio = profile.softmax(0) @ grid
    shape = (-ratio * excesses).log1p().mean()
    # The paper's weak prior: ten more observations, of a shape of one half.
    return (count * shape.item() + 5) / (count + 10), (-shape / ratio).item()
