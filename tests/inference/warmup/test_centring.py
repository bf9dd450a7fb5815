"""Hierarchies under the default settings, against quadrature."""

import functools
import re

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density import traced
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCHOOLS = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "se": [15.0, 10, 16, 11, 9, 11, 10, 18]}
MIXED = {"y": np.random.default_rng(1).normal(3, 2, 24), "se": np.tile([0.02, 2, 50], 8)}


def centred(m, y, se):
    mu, tau = m.param("mu", D.Normal(0, 5)), m.param("tau", D.HalfCauchy(5))
    m.observe("y", D.Normal(m.param("theta", D.Normal(mu, tau), shape=len(y)), se), y)


def non_centred(m, y, se):
    z = m.param("z", D.Normal(0, 1), shape=len(y))
    m.observe("y", D.Normal(m.param("mu", D.Normal(0, 5)) + m.param("tau", D.HalfCauchy(5)) * z, se), y)


def funnel(m):
    m.param("x", D.Normal(0, (m.param("v", D.Normal(0, 3)) / 2).exp()), shape=9)


def mean_log_tau(y, se):
    """With the effects and their mean integrated out."""
    log_tau = np.linspace(-20, 8, 20_001)
    variances = np.square(se) + np.exp(2 * log_tau)[:, None]
    precision, weighted = (1 / variances).sum(1) + 1 / 25, (y / variances).sum(1)
    deviance = (np.log(variances) + np.square(y) / variances).sum(1) + np.log(precision) - weighted**2 / precision
    log_density = log_tau - np.log1p(np.exp(2 * log_tau) / 25) - deviance / 2
    return np.average(log_tau, weights=np.exp(log_density - log_density.max()))


def ess_for_1000_gradients(fit):
    return 1000 * fit.summary()["ess_bulk"].min() / fit.stats["n_steps"].sum().item()


def check_schools(model, **options):
    fit = cn.sample(model, SCHOOLS, chains=16, seed=1, **options)
    assert_mean(fit["tau"].log(), mean_log_tau(**SCHOOLS), largest_error=0.04)
    return fit


@pytest.mark.slow_except("fused-cpu-dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_centred_schools_are_right_and_quick(runner, dtype):
    fit = check_schools(centred, dtype=dtype, **runner)
    assert not fit.stats["diverging"].any() and ess_for_1000_gradients(fit) > 50
    assert re.fullmatch(r"'theta', written centred, is \d% to 1?\d% centred.", fit.choices["reparameterize"])
    model = cn.compile(centred, SCHOOLS, device="cpu")
    own = model.log_density_and_gradient(model.unconstrain({name: fit[name].cpu() for name in fit}))[0]
    assert (own - fit.stats["lp"].cpu()).abs().quantile(0.99) < (1e-8 if dtype == torch.float64 else 1e-2)


@pytest.mark.slow
def test_that_check_rejects_a_prior_that_counts_twice(monkeypatch):
    monkeypatch.setattr(traced, "is_replaced", lambda term, sites: False)
    with pytest.raises(AssertionError, match=r"wrong mean|too noisy"):
        check_schools(centred)


@pytest.mark.slow
def test_refined_steps_alone_remove_the_bias():
    fit = cn.sample(funnel, chains=128, draws=4000, seed=1, reparameterize=False)
    assert_mean((fit["v"] < -3).double(), 0.1587, largest_error=0.012)  # Without them it is 0.02.
    assert fit.choices["reparameterize"].startswith("Off")


@pytest.mark.slow
def test_a_scale_below_the_rounding_of_its_location_is_no_peak(device):
    def model(m):
        m.param("x", D.Normal(m.param("mu", D.Normal(1000, 1)), m.param("tau", D.LogNormal(-12, 2))), shape=30)

    fit = cn.sample(model, chains=16, draws=300, seed=1, dtype=torch.float32, device=device)
    assert_mean(fit["tau"].log(), -12, largest_error=0.1)


@pytest.mark.slow
def test_a_scale_still_moves_when_the_search_has_given_it_the_width_of_a_tiny_location():
    def model(m, y, se):
        mu, tau = m.param("mu", D.Normal(0, 5e-9)), m.param("tau", D.HalfCauchy(5e-9))
        m.observe("y", D.Normal(m.param("theta", D.Normal(mu, tau), shape=8), 1e-9 * se), 1e-9 * y)

    for seed in range(4):
        fit = cn.sample(model, SCHOOLS, chains=8, seed=seed, dtype=torch.float32)
        assert_mean((1e9 * fit["tau"].double()).log(), mean_log_tau(**SCHOOLS), largest_error=0.06)


@pytest.mark.slow
def test_a_funnel_becomes_a_normal(device):
    fit = cn.sample(funnel, chains=16, seed=1, device=device)
    assert_mean((fit["v"] < -3).double(), 0.1587, largest_error=0.01)
    assert ess_for_1000_gradients(fit) > 100 and "is 0% centred" in fit.choices["reparameterize"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [centred, non_centred])
def test_groups_of_mixed_sizes_are_centred_one_by_one(model, device):
    sample = functools.partial(cn.sample, model, MIXED, chains=16, seed=1, device=device, metric="diagonal")
    fit = sample()
    assert_mean(fit["tau"].log(), mean_log_tau(**MIXED), largest_error=0.01)
    assert "is 0% to 100% centred" in fit.choices["reparameterize"]
    assert ess_for_1000_gradients(fit) > 2 * ess_for_1000_gradients(sample(reparameterize=False))


@pytest.mark.slow
def test_scales_that_range_from_weak_to_strong_leave_no_funnel():
    def horseshoe(m, X, y):
        scale = m.param("tau", D.HalfCauchy(0.1)) * m.param("local", D.HalfCauchy(1), shape=20)
        m.observe("y", D.Normal(X @ m.param("b", D.Normal(0, scale)), m.param("sigma", D.HalfNormal(2))), y)

    random = np.random.default_rng(5)
    X = random.normal(size=(60, 20))
    fit = cn.sample(horseshoe, {"X": X, "y": X[:, :3] @ [2, -1, 0.5] + random.normal(size=60)}, chains=32, seed=1)
    assert ess_for_1000_gradients(fit) > 20  # A power of the scale, with a floor, gives about 12.


@pytest.mark.slow
def test_correlated_effects_are_centred_as_a_whole(device):
    def model(m, y):
        factor, spread = m.param("factor", D.LKJCholesky(2, 2)), m.param("spread", D.HalfNormal(2), shape=2)
        m.observe("y", D.Normal(spread * (m.param("z", D.Normal(0, 1), shape=y.shape) @ factor.mT), 0.05), y)

    y = np.random.default_rng(2).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 60)
    fits = [
        cn.sample(model, {"y": y}, seed=1, device=device, metric="diagonal", reparameterize=on) for on in (True, False)
    ]
    assert fits[0]["factor"][..., 1, 0].mean().item() == pytest.approx(np.corrcoef(y.T)[0, 1], abs=0.06)
    quick, slow = (cn.diagnostics.ess_bulk(fit["factor"][..., 1, 0]) / fit.stats["n_steps"].sum() for fit in fits)
    assert quick > 10 * slow


@pytest.mark.slow
@pytest.mark.not_on_pocl
def test_init_is_in_the_model_s_own_terms(runner):
    init = {"mu": 2.0, "tau": 0.001, "theta": 2 + 0.001 * torch.linspace(-1, 1, 8)}
    fit = cn.sample(centred, SCHOOLS, init=init, warmup=0, draws=1, max_depth=1, seed=1, **runner)
    assert (fit["theta"] - 2).abs().max() < 0.1
    assert not check_schools(centred, init=init | {"tau": 1.0}, **runner).stats["diverging"].any()


@pytest.mark.slow
def test_effects_may_all_start_at_zero():
    check_schools(centred, init={"theta": torch.zeros(8)})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_ridge_of_a_well_informed_hierarchy_is_not_taken_for_modes(dtype):
    data = {"y": np.random.default_rng(3).normal(5, 10, 40), "se": np.full(40, 0.005)}
    for seed in range(12):
        fit = cn.sample(centred, data, seed=seed, dtype=dtype)
        assert fit["tau"].log().mean().item() == pytest.approx(mean_log_tau(**data), abs=0.02)
        assert not any("mode" in warning for warning in fit.warnings if "R-hat" not in warning)


@pytest.mark.slow
def test_strong_data_overcome_a_prior_that_has_a_peak_at_a_tiny_scale():
    def model(m, y):
        level = m.param("level", D.Normal(0, m.param("tau", D.LogNormal(-7, 0.7))), shape=len(y))
        m.observe("y", D.Normal(level, 0.5), y)

    y = np.random.default_rng(4).normal(0, 2, 60)  # The peak at the prior's own scale has a weight of e^-300.
    assert all(cn.sample(model, {"y": y}, draws=100, seed=seed)["tau"].min() > 0.5 for seed in range(6))


@pytest.mark.slow
def test_modes_beside_a_hierarchy_get_their_weights(device):
    def model(m, y, se):
        centred(m, y, se)
        m.param("x", D.Mixture(D.Categorical(torch.tensor([0.2, 0.8])), [D.Normal(-4, 0.2), D.Normal(4, 0.2)]))

    fit = cn.sample(model, SCHOOLS, chains=16, seed=1, device=device)
    assert_mean((fit["x"] > 0).double(), 0.8, largest_error=0.01)
    assert_mean(fit["tau"].log(), mean_log_tau(**SCHOOLS), largest_error=0.04)


@pytest.mark.slow
def test_each_of_many_fits_is_centred_for_its_own_data(device):
    sets = {"weak": SCHOOLS, "strong": SCHOOLS | {"se": [0.1] * 8}}
    rows = {name: [value for each in sets.values() for value in each[name]] for name in SCHOOLS}
    fits = cn.sample_many(centred, rows | {"set": np.repeat(list(sets), 8)}, by="set", chains=16, seed=1, device=device)
    for label, data in sets.items():
        assert_mean(fits[label]["tau"].log(), mean_log_tau(**data), largest_error=0.04)
        assert ess_for_1000_gradients(fits[label]) > 40
