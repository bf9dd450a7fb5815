"""Order statistics of rows: quantiles, and normal scores of ranks."""

import math

import torch
from torch import Tensor


def quantile(ordered: Tensor, probability: float) -> Tensor:
    """Interpolate linearly within sorted rows, as numpy.quantile does."""
    place = (ordered.shape[1] - 1) * probability
    low, high = ordered[:, math.floor(place)], ordered[:, math.ceil(place)]
    between = torch.lerp(low, high, place % 1)
    # Next to an infinity the interpolation is inf - inf, and the answer is that infinity.
    return torch.where(between.isnan(), low + high, between)


def score_table(size: int, device: torch.device) -> Tensor:
    """Blom's normal scores for the ranks 1, 1.5, 2, ..., size: all that an average rank can be."""
    ranks = torch.arange(2, 2 * size + 1, dtype=torch.float64, device="cpu") / 2
    # On the host, because CUDA compiles its ndtri kernel on first use.
    return torch.special.ndtri((ranks - 0.375) / (size + 0.25)).to(device)


def scores(ordered: Tensor, table: Tensor) -> Tensor:
    """Normal scores of sorted rows. Tied values share the score of their average rank."""
    rows, size = ordered.shape
    opens_run = torch.ones((rows, size), dtype=torch.bool, device=ordered.device)
    opens_run[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    # One scan over all rows end to end: a GPU scans a few long rows almost serially.
    opens_run = opens_run.view(-1)
    first = opens_run.nonzero().squeeze(1)
    last = torch.cat([first[1:], first.new_full((1,), rows * size)]) - 1
    twice_rank = (first + last).index_select(0, opens_run.cumsum(0) - 1).view(rows, size)
    twice_rank -= 2 * size * torch.arange(rows, device=ordered.device)[:, None]
    return table.index_select(0, twice_rank.view(-1)).view(rows, size)


def folded_scores(ordered: Tensor, table: Tensor) -> Tensor:
    """Normal scores of each sorted value's distance from its row's median.

    The distances below and above the median are each in order already, so a merge replaces a sort.
    """
    size = ordered.shape[1]
    half = size // 2
    median = (ordered[:, (size - 1) // 2] / 2 + ordered[:, half] / 2)[:, None]
    below, above = (median - ordered[:, :half]).flip(1), ordered[:, half:] - median
    steps = torch.arange(size - half, device=ordered.device)
    below_at = torch.searchsorted(above, below) + steps[:half]
    above_at = torch.searchsorted(below, above, right=True) + steps
    merged = torch.empty_like(ordered).scatter_(1, below_at, below).scatter_(1, above_at, above)
    return scores(merged, table).gather(1, torch.cat([below_at.flip(1), above_at], 1))
