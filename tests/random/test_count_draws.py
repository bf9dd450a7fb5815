"""Poisson and binomial draws: each method, the switch between them, and the extremes."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut.random._counts import HAT_HEIGHT, HAT_HEIGHT_TIMES_B
from tests.random.samplers import both_precisions, repeated
from tests.statistics import THRESHOLD, assert_distributed

COUNT = 500_000


def assert_counts(draws, reference):
    """Chi-square, in bins that are fine in the tails and hold 20 expected draws at least."""
    draws = draws.double().cpu().numpy()
    assert (draws == draws.round()).all()
    edges = np.unique(reference.ppf(stats.norm.cdf(np.linspace(-4, 4, 200))))
    edges = edges[np.minimum(reference.cdf(edges), reference.sf(edges)) * draws.size > 20]
    edges = edges[np.diff(reference.cdf(edges), prepend=0) * draws.size > 20]
    expected = np.diff([0, *reference.cdf(edges), 1]) * draws.size
    result = stats.chisquare(np.bincount(np.searchsorted(edges, draws), minlength=len(expected)), expected)
    assert result.pvalue > THRESHOLD, f"wrong counts: {result}"


@both_precisions
@pytest.mark.parametrize("rate", [2e-4, 0.003, 0.3, 3, 9.99, 10, 12.5, 63, 1000.3, 1e6])
def test_poisson(rate, dtype, device):
    assert_counts(cn.random.poisson(repeated(rate, COUNT, device, dtype), key=1), stats.poisson(rate))


@both_precisions
@pytest.mark.parametrize(
    "n, p",
    [
        *[(1, 0.5), (5, 0.9), (19, 0.5), (20, 0.5), (21, 0.52), (40, 0.3), (1000, 0.009), (1000, 0.985)],
        *[(1e7, 0.4), (1e12, 3e-12), (1e12, 3e-10), (1e6, 1e-9)],
    ],
)
def test_binomial(n, p, dtype, device):
    assert_counts(cn.random.binomial(n, repeated(p, COUNT, device, dtype), key=1), stats.binom(n, p))


def test_neighbours_with_different_parameters(device):
    rates = [0.5, 30, 8, 2000]
    for draws, rate in zip(
        cn.random.poisson(repeated(rates, COUNT, device, torch.float32), key=1).T, rates, strict=True
    ):
        assert_counts(draws, stats.poisson(rate))


def test_the_check_rejects_planted_bugs():
    rate = repeated(63, COUNT, "cpu", torch.float32)
    rounded_normal = torch.normal(rate, rate.sqrt(), generator=torch.Generator().manual_seed(1)).round()
    for draws in (rounded_normal, cn.random.poisson(rate * 1.003, key=1), cn.random.poisson(rate, key=1).clamp(max=88)):
        with pytest.raises(AssertionError, match="wrong counts"):
            assert_counts(draws, stats.poisson(63))


@pytest.mark.parametrize(
    "n, dtype", [(1e8, torch.float32), (1e9, torch.float32), *((n, torch.float64) for n in (1e10, 1e14, 1e16, 1e20))]
)
def test_huge_counts_keep_their_variance(n, dtype, device):
    n, p = (repeated(each, 200_000, device, dtype) for each in (n, 0.3))
    mean = n.double() * p.double()
    assert_distributed((cn.random.poisson(n, key=1) - n.double()) / n.double().sqrt(), stats.norm.cdf)
    assert_distributed((cn.random.binomial(n, p, key=1) - mean) / (0.7 * mean).sqrt(), stats.norm.cdf)


@pytest.mark.slow_except("f64")
@both_precisions
def test_the_ends(dtype, device):
    def tensor(*values):
        return repeated(values, 1000, device, dtype)

    assert (cn.random.poisson(tensor(0, 1e-30, math.inf), key=1) == tensor(0, 0, math.inf)).all()
    assert (cn.random.binomial(tensor(9, 9, 0, 1e30), tensor(0, 1, 0.5, 0), key=1) == tensor(0, 9, 0, 0)).all()
    coins = cn.random.binomial(1, repeated(0.5, 20_000_000, device, dtype), key=1)
    assert (coins.min(), coins.max()) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.int64, torch.int32, torch.uint8, torch.bool])
def test_counts_may_be_integers(kind, device):
    count = torch.tensor([7, 0], device=device).to(kind)
    assert torch.equal(cn.random.binomial(count, 1.0, key=1), count.float())


def least_cover(reference, mean, p):
    """The smallest ratio of counts.h's hat to the mass, over the far end of every count's share of the hat."""
    b = 1.15 + 2.53 * math.sqrt(mean * (1 - p))
    a = -0.0873 + 0.0248 * b + 0.01 * p
    k = np.unique(np.floor(mean + np.linspace(-9, 12, 3000) * math.sqrt(mean * (1 - p))))
    distance = np.abs(k - mean) + 0.5
    # Solves (2 a / (1/2 - u) + b) u = distance.
    middle = 2 * a + b / 2 + distance
    u = (middle - np.sqrt(middle**2 - 2 * b * distance)) / (2 * b)
    return 1 / (reference.pmf(k) * (a / (0.5 - u) ** 2 + b) / (HAT_HEIGHT + HAT_HEIGHT_TIMES_B / b)).max()


@pytest.mark.slow
def test_the_hat_covers_every_mass():
    means = np.concatenate([np.arange(10, 40, 0.05), np.geomspace(40, 1e9, 100)])
    covers = [least_cover(stats.poisson(mean), mean, 0) for mean in means]
    for n in [*range(20, 60), 100, 1000, 10**5, 10**8]:
        covers += [least_cover(stats.binom(n, p), n * p, p) for p in np.geomspace(10 / n, 0.5, 25)]
    assert 1 <= min(covers) < 1.02
