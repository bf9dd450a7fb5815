"""Ratios of variance between and within chains, for series shaped (element, chain, draw)."""

import torch
from torch import Tensor


def plain_rhat(series: Tensor) -> Tensor:
    """Gelman and Rubin's potential scale reduction."""
    return plain_rhat_of(*_moments(series), series.shape[2])


def plain_rhat_of(means: Tensor, variances: Tensor, draws: int) -> Tensor:
    """The same, from each chain's moments."""
    return torch.sqrt((draws - 1) / draws + means.var(1) / variances.mean(1))


def grouped_rhat(series: Tensor, superchains: int) -> Tensor:
    """Nested R-hat over equal groups of consecutive chains (Margossian et al. 2024)."""
    means, variances = _moments(series)
    centres, spreads = _moments(means.unflatten(1, (superchains, -1)))
    return torch.sqrt(1 + centres.var(1) / (spreads.mean(1) + variances.mean(1)))


def lasting_rhat(halves: Tensor) -> Tensor:
    """What remains of split R-hat without the noise of short chains. It needs many chains.

    Rows 2c and 2c + 1 are the halves of chain c. The mean of a short half is noisy, which inflates
    R-hat, but that noise is nearly independent between the halves. A chain in a region of its own
    shows as covariance between them, and unfinished warm-up as a shift common to all chains.
    Three standard errors of the covariance are forgiven. This only chooses a warning's wording.
    """
    return lasting_rhat_of(*_moments(halves))


def lasting_rhat_of(means: Tensor, variances: Tensor) -> Tensor:
    """The same, from each half's moments."""
    early, late = means[:, 0::2], means[:, 1::2]
    shift = (early - late).mean(1)
    covariance = ((early - early.mean(1, keepdim=True)) * (late - late.mean(1, keepdim=True))).mean(1)
    noise = means.var(1) / early.shape[1] ** 0.5
    excess = (covariance - 3 * noise).clamp(min=0) + shift.square()
    return torch.sqrt(1 + excess / variances.mean(1))


def _moments(series: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and sample variance along the last axis. One value has variance zero."""
    means = series.mean(-1, keepdim=True)
    return means.squeeze(-1), (series - means).square_().sum(-1) / max(1, series.shape[-1] - 1)
