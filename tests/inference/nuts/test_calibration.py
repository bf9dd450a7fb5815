"""Simulation-based calibration (Talts et al., arXiv:1804.06788) of two hierarchies, one written centred.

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


def centred_levels(m, group, y, scale=1.0):
    mu, tau = m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(scale))
    level = m.param("level", D.Normal(mu, tau), shape=GROUPS)
    m.observe("y", D.Normal(level[group], 1), y)
    m.record("checked", torch.stack([mu, tau, level[0], (level[1] - mu) / tau]))


def simulate_levels(generator):
    mu, tau, z = generator.normal(), abs(generator.normal()), generator.normal(size=GROUPS)
    level = mu + tau * z
    return np.array([mu, tau, level[0], z[1]]), {"group": GROUP, "y": generator.normal(level[GROUP])}


def one_by_one(model, sets, **options):
    return (cn.sample(model, data, seed=seed, **options) for seed, data in enumerate(sets))


def all_at_once(model, sets, **options):
    """This traces the model once, which is most of a run's time."""
    rows = {name: np.concatenate([data[name] for data in sets]) for name in sets[0]}
    fits = cn.sample_many(model, rows | {"run": np.repeat(range(len(sets)), len(GROUP))}, by="run", seed=1, **options)
    return (fits[run] for run in range(len(sets)))


def check_calibration(model, device, simulate=simulate, sample=all_at_once):
    generator = np.random.default_rng(1)
    options = {"chains": 1, "warmup": 300, "draws": 10 * KEPT, "thin": 10, "keep": "checked", "engine": "fused"}
    truths, sets = zip(*(simulate(generator) for _ in range(RUNS)), strict=True)
    fits = sample(model, sets, device=device, **options)
    ranks = [(fit["checked"][0].cpu().numpy() < truth).sum(0) for fit, truth in zip(fits, truths, strict=True)]
    uniform = (np.array(ranks) + generator.random((RUNS, 1))) / (KEPT + 1)
    assert stats.kstest(uniform, "uniform").pvalue.min() > THRESHOLD, "not calibrated"


def test_correlated_intercepts_and_slopes(device):
    check_calibration(varying_slopes, device)


def test_a_centred_hierarchy(device):
    check_calibration(centred_levels, device, simulate=simulate_levels, sample=one_by_one)


def test_calibration_rejects_a_wrong_prior_of_the_scale():
    with pytest.raises(AssertionError, match="not calibrated"):
        check_calibration(lambda m, group, y: centred_levels(m, group, y, 0.3), "cpu", simulate=simulate_levels)


def test_calibration_rejects_a_wrong_concentration():
    with pytest.raises(AssertionError, match="not calibrated"):
        check_calibration(lambda m, group, x, y: varying_slopes(m, group, x, y, 12.0), "cpu")
