import math

import numpy as np
import pytest
import torch
from scipy import stats

from cobnut import diagnostics
from cobnut._inference.approximate.psis import smoothed
from cobnut._inference.approximate.resampling import capped, systematic


def log_ratios(spread, count):
    """Of a normal of that sd to the standard one, whose Pareto k is 1 - 1 / spread ** 2."""
    z = np.random.default_rng(count).standard_normal(count)
    return stats.norm.logpdf(z, 0, spread) - stats.norm.logpdf(z)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [100, 4000])
@pytest.mark.parametrize("spread", [0.7, 1.2, 2, 30])
def test_smoothing_is_that_of_arviz(spread, count, device):
    arviz = pytest.importorskip("arviz")
    if not hasattr(arviz, "psislw"):
        pytest.skip("this ArviZ has no psislw")
    ratios = log_ratios(spread, count)
    ratios[:3] = -np.inf
    expected, expected_k = arviz.psislw(ratios.copy())
    weights, k = smoothed(torch.from_numpy(ratios).to(device))
    assert k == pytest.approx(float(expected_k), abs=1e-8)
    np.testing.assert_allclose(weights.cpu(), expected, atol=1e-8)


@pytest.mark.parametrize("shape", [0.2, 0.5, 1.0])
def test_k_is_the_shape_of_a_pareto_tail(shape):
    ratios = stats.genpareto(shape).ppf((np.arange(100_000) + 0.5) / 100_000)
    assert smoothed(torch.from_numpy(ratios).log())[1] == pytest.approx(shape, abs=0.02)


def test_ratios_with_no_tail_are_left_alone():
    weights, k = smoothed(torch.tensor([0.0] * 2 + [-math.inf] * 998, dtype=torch.float64))
    assert k == math.inf and weights.exp().tolist() == [0.5] * 2 + [0] * 998


@pytest.mark.parametrize("offset", [0, 0.3, 1 - 1e-16])
def test_each_row_is_drawn_its_expected_number_of_times(offset, device):
    weights = torch.from_numpy(log_ratios(2, 500)).softmax(0)
    weights[[0, 7, -1]] = 0
    rows = systematic(weights.to(device), 1000, torch.tensor(offset, dtype=torch.float64, device=device)).cpu()
    counts = rows.bincount(minlength=500)
    assert ((counts - 1000 * weights / weights.sum()).abs() < 1).all() and (rows.diff() >= 0).all()


@pytest.mark.parametrize("spread", [1, 2, 100])
def test_the_effective_size_allows_for_copies(spread):
    generator = torch.Generator().manual_seed(1)
    values, logs = torch.randn(2, 4000, dtype=torch.float64, generator=generator)
    rows = systematic(capped(spread * logs).exp(), 4000, torch.tensor(0.5))
    worth = 4000**2 / rows.bincount().square().sum()
    assert diagnostics.ess_bulk(values[rows][None]) < 2 * worth
    assert diagnostics.ess_bulk(values[rows][torch.randperm(4000, generator=generator)][None]) > 2 * worth


def test_no_weight_is_left_over_a_twentieth():
    ordinary = torch.from_numpy(log_ratios(1.2, 1000)).log_softmax(0)
    torch.testing.assert_close(capped(ordinary), ordinary)
    lopsided = torch.cat([ordinary, torch.tensor([900.0, 50.0])])
    torch.testing.assert_close(capped(lopsided).exp(), torch.cat([0.9 * ordinary.exp(), torch.full((2,), 0.05)]))
    assert capped(torch.tensor([5.0, 0.0] + [-math.inf] * 30, dtype=torch.float64)).exp()[:3].tolist() == [0.5, 0.5, 0]
