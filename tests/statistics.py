"""Statistical checks. Each has a test in which it must reject a planted bug."""

import torch
from scipy import stats

THRESHOLD = 1e-6  # The chance that one check raises a false alarm.


def assert_distributed(samples, cdf):
    """Kolmogorov-Smirnov, for independent samples."""
    result = stats.kstest(samples.flatten().double().cpu().numpy(), cdf)
    assert result.pvalue > THRESHOLD, f"wrong distribution: {result}"


def assert_mean(draws, expected, largest_error):
    """The mean of draws (chain, draw, ...) in standard errors across chains, which must themselves be small."""
    means = draws.double().mean(1).cpu()
    error = means.std(0) / len(means) ** 0.5
    assert (error <= largest_error).all(), f"too noisy to tell: {error}"
    z = (means.mean(0) - torch.as_tensor(expected, dtype=torch.float64)) / error
    assert (z.abs() < stats.t.isf(THRESHOLD / 2, len(means) - 1)).all(), f"wrong mean: z = {z}"
