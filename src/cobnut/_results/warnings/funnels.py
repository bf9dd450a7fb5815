"""Finds a funnel: a scale parameter at whose small values the sampler's trouble gathers."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from cobnut._results.contents import Contents
from cobnut._results.warnings.wording import printable

# The troubled draws' mean rank in the scale, between 0 and 1. By chance it would be a half.
MAX_RANK = 0.3
MIN_ERRORS = 4  # How many standard errors under a half that must be.
MOST_ELEMENTS, MOST_VALUES = 256, 2**22  # Bounds on the work. Smaller variables come first.


def find_funnel(fit: Contents, scales: Collection[str], trouble: Tensor) -> tuple[str, str] | None:
    """The variable among `scales` and its element, if any. `trouble` marks draws, and is shaped (chain, draw).

    A few divergences prove little, so refined steps that gather in the same place count as proof too.
    """
    budget, best = min(MOST_ELEMENTS, max(1, MOST_VALUES // trouble.numel())), None
    for name in sorted((name for name in fit.draws if name in scales), key=lambda name: fit.draws[name].numel()):
        if not 0 < (size := math.prod(fit.draws[name].shape[2:])) <= budget:
            continue
        budget -= size
        ranks = _ranks(fit.draws[name].reshape(trouble.numel(), size).T.cpu().double().contiguous())
        rank, is_proven = _mean_rank(ranks, trouble)
        if "n_refinements" in fit.stats:
            is_proven |= _mean_rank(ranks, fit.stats["n_refinements"])[1]
        lowest, element = rank.where(is_proven & (rank < MAX_RANK), math.inf).min(0)
        if lowest < (best[0] if best else math.inf):
            best = float(lowest), name, printable(fit.posterior.element_name(name, int(element)))
    return best[1:] if best else None


def _ranks(rows: Tensor) -> Tensor:
    """Between 0 and 1. Ties, as of a chain that is stuck, share their mean rank."""
    ordered = rows.sort(1).values
    twice = torch.searchsorted(ordered, rows) + torch.searchsorted(ordered, rows, right=True)
    return twice.double() / (2 * rows.shape[1])


def _mean_rank(ranks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's weighted mean, and whether that is low beyond chance."""
    shares = weights.flatten().cpu().double()
    shares = shares / shares.sum()
    mean, error = ranks @ shares, (shares.square().sum() / 12).sqrt()
    return mean, (mean < MAX_RANK) & (mean < 0.5 - MIN_ERRORS * error)
