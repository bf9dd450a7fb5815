"""Split R-hat and an effective sample size from the moments of batches of draws, for draws that were not kept."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._results.diagnostics.rhat import lasting_rhat_of, plain_rhat_of

BATCH_COLUMNS = ("lowest", "highest", "r_hat", "lasting_rhat", "ess_bulk")


class BatchMoments(NamedTuple):
    """Of sign(x) log(1 + |x|), in at least two batches a chain."""

    sums: Tensor  # (chain, batch, 2, element): the mean, and the sum of squares about it.
    length: int  # Of a batch.


def measure_batches(moments: BatchMoments) -> Tensor:
    """A row for each of `BATCH_COLUMNS`, on the CPU. The range is that of the batches' means."""
    means, squares = moments.sums.double().permute(2, 3, 0, 1)
    lowest, highest = means.amin((1, 2)), means.amax((1, 2))
    halves = _halves(means, squares, moments.length)
    diagnostics = plain_rhat_of(*halves, means.shape[2] // 2 * moments.length), lasting_rhat_of(*halves)
    varies = (lowest < highest) | (squares.amax((1, 2)) > 0)
    rows = [each.where(varies, math.nan) for each in (*diagnostics, _effective_size(means, squares, moments.length))]
    return torch.stack([*(each.sign() * each.abs().expm1() for each in (lowest, highest)), *rows]).cpu()


def _halves(means: Tensor, squares: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The mean and variance of each half of a chain, from those of (element, chain, batch)."""
    half = means.shape[2] // 2
    means, squares = (torch.stack([each[..., :half], each[..., -half:]], 2).flatten(1, 2) for each in (means, squares))
    centres = means.mean(2, keepdim=True)
    return centres.squeeze(2), (squares + length * (means - centres).square()).sum(2) / (half * length - 1)


def _effective_size(means: Tensor, squares: Tensor, length: int) -> Tensor:
    """By batch means about the mean of all chains, so that chains which disagree lower it.

    The share of the variance that lies between batches is the autocorrelation time, in batches, while that is short.
    It tends to 1 - 2 / (3 time) for a first-order autoregression. The formula here has both limits.
    """
    chains, batches = means.shape[1:]
    between = length * (means - means.mean((1, 2), keepdim=True)).square().sum((1, 2))
    share = between / (between + squares.sum((1, 2)))
    time = share * (1 - share / 3) / (1 - share)
    return chains * batches / time.clamp(max=batches)
