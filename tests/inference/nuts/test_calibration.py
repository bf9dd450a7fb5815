"""Simulation-based calibration (Talts et al., arXiv:1804.06788) of varying intercepts and slopes under an LKJ prior.

NumPy draws the truth from the prior. Its rank among the posterior's draws must then be uniform.
"""

import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from tests.statistics import THRESHOLD

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

GROUPS, RUNS, KEPT = 6, 200, 39
GROUP, X = np.repeat(np.arange(GROUPS), 3), np.tile([-1.0, 0.3, 1.2], GROUPS)


def varying_slopes(m, group, x, y, concentration=2.0):
    factor = m.param("factor", D.LKJCholesky(2, concentration))
    scale, mean = m.param("scale", D.HalfNormal(1), shape=2), m.param("mean", D.Normal(0, 1), shape=2)
    effects = mean + scale * (m.param("z", D.Normal(0, 1), shape=(GROUPS, 2)) @ factor.T)
    m.observe("y", D.Normal(effects[group, 0] + effects[group, 1] * x, 0.5), y)
    m.record("checked", torch.cat([factor[1, :1], factor[1, :1].abs(), scale, mean, effects[0]]))


def simulate(generator):
    correlation, scale = 2 * generator.beta(2, 2) - 1, np.abs(generator.normal(size=2))
    mean, covariance = generator.normal(size=2), np.outer(scale, scale) * [[1, correlation], [correlation, 1]]
    effects = generator.multivariate_normal(mean, covariance, GROUPS)
    y = generator.normal(effects[GROUP, 0] + effects[GROUP, 1] * X, 0.5)
    return np.array([correlation, abs(correlation), *scale, *mean, *effects[0]]), {"group": GROUP, "x": X, "y": y}


def check_calibration(model, device, runs=RUNS):
    generator, ranks = np.random.default_rng(1), []
    options = {"chains": 1, "warmup": 300, "draws": 10 * KEPT, "thin": 10, "keep": "checked", "engine": "fused"}
    for seed in range(runs):
        truth, data = simulate(generator)
        draws = cn.sample(model, data, seed=seed, device=device, **options)["checked"][0].cpu().numpy()
        ranks.append((draws < truth).sum(0))
    uniform = (np.array(ranks) + generator.random((runs, 1))) / (KEPT + 1)
    assert stats.kstest(uniform, "uniform").pvalue.min() > THRESHOLD, "not calibrated"


def test_correlated_intercepts_and_slopes(device):
    check_calibration(varying_slopes, device)


def test_calibration_rejects_a_wrong_concentration():
    with pytest.raises(AssertionError, match="not calibrated"):
        check_calibration(lambda m, group, x, y: varying_slopes(m, group, x, y, 12.0), "cpu", runs=80)
