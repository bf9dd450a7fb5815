"""Detects multimodality: a few chains that stay far from the rest, as they do in another mode.

R-hat averages over chains, so a few among a thousand cannot move it. Here each chain is judged alone, by the normal
scores of its ranks. A chain that lingers in a heavy tail must not be reported, and two things tell it apart. It mixes
slowly, whereas a chain in a mode crosses that mode again and again. And other chains, the *visitors*, go most of the
way to it and come back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._results.diagnostics.measures import Chunk

# Fewer chains cannot show how much chains differ by chance, and R-hat then notices a single one.
MIN_CHAINS = 16
# The least distance from the centre, in normal scores. For a normal posterior, those are standard deviations.
MIN_OFFSET = 0.75
# The same, in standard deviations of the chains' means.
MIN_DEVIATIONS = 7
# Another chain that covers this share of the distance is a visitor.
MOST_OF_THE_WAY = 2 / 3
# A chain that escapes from a mode looks like a visitor, and should not hide those that stay.
CHAINS_PER_VISITOR = 512
MAX_VISITORS = 2
# Draws times one less the autocorrelation at lag 1. For a random walk of any length that is about 5.
MIN_MIXING = 20
_SD_PER_MEDIAN_DEVIATION = 1.4826


class MultimodalityCheck:
    """A statistic for `measure`: the distance of each element's furthest outlying chain, or 0. `chains` lists them."""

    def __init__(self, chains: int, ignored: Sequence[int]) -> None:
        self._counted = torch.ones(chains, dtype=torch.bool, device="cpu")
        self._counted[list(ignored)] = False
        self._found = torch.zeros_like(self._counted)

    @property
    def chains(self) -> list[int]:
        return self._found.nonzero().flatten().tolist()

    def __call__(self, chunk: Chunk) -> Tensor:
        scores = chunk.scores
        if scores.shape[1] < MIN_CHAINS:
            return scores.new_zeros(len(scores))
        length = scores.shape[2] // 4
        quarters = scores[..., : 4 * length].unflatten(2, (4, length)).mean(3)
        offsets = _offsets(quarters, self._counted.to(scores.device))
        if offsets.amax().item() > 0:
            # Mixing is judged on the draws, since the scores leap whenever two wandering chains pass each other.
            mixes = chunk.draws.diff().square().sum(2) / 2 > MIN_MIXING * chunk.draws.var(2)
            offsets = offsets.where(mixes, 0)
            self._found |= offsets.amax(0).cpu() > 0
        return offsets.amax(1)


def _offsets(quarters: Tensor, counted: Tensor) -> Tensor:
    """From means (element, chain, quarter): the least distance from the centre of each chain that stays far, else 0."""
    chains, means = quarters.shape[1], quarters.mean(2)
    centre = _median(means)
    deviations = (means - centre).abs()
    spread = _SD_PER_MEDIAN_DEVIATION * _median(deviations)
    # The second factor allows for the error of a spread that is estimated from few chains.
    limit = MIN_DEVIATIONS * (1 + 32 / chains) * spread
    lowest, highest = quarters.amin(2) - centre, quarters.amax(2) - centre
    nearest, furthest = torch.maximum(lowest, -highest), torch.maximum(highest, -lowest)
    # With no spread, most chains hold one value, and nothing tells how long a rare one should last.
    outlying = counted & (nearest > MIN_OFFSET) & (deviations > limit) & (spread > 0)
    visitors = min(chains // CHAINS_PER_VISITOR, MAX_VISITORS)
    visited = furthest.where(counted & ~outlying, 0).sort(1).values[:, -1 - visitors, None]
    return nearest.where(outlying & (MOST_OF_THE_WAY * nearest > visited), 0)


def _median(rows: Tensor) -> Tensor:
    # By sorting, as the ranks are found: a GPU must load each new kind of kernel on its first use.
    return rows.sort(1).values[:, rows.shape[1] // 2, None]
