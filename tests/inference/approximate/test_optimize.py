import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from tests.inference.approximate.approximate_cases import CENTRE, COVARIANCE, DATA, mixture, regression
from tests.statistics import assert_distributed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_mode_of_a_badly_scaled_regression(device):
    found = cn.optimize(regression, DATA, device=device)["b"].cpu().numpy()
    np.testing.assert_allclose((found - CENTRE) / COVARIANCE.diagonal() ** 0.5, 0, atol=1e-6)


@pytest.mark.parametrize(("jacobian", "p", "rate"), [(False, 2 / 6, 1.0), (True, 3 / 8, 1.5)])
def test_constrained_modes(jacobian, p, rate):
    def model(m):
        m.record("twice", 2 * m.param("p", D.Beta(3, 5)))
        m.param("rate", D.Gamma(3, 2))

    mode = {name: value.item() for name, value in cn.optimize(model, jacobian=jacobian).items()}
    assert mode == pytest.approx({"p": p, "twice": 2 * p, "rate": rate}, rel=1e-7)


def test_a_mode_at_a_bound_or_beside_a_region_of_nan():
    def model(m):
        m.param("scale", D.HalfNormal(1))
        x = m.param("x")
        m.add((x - 1.5).log() - 100 * x)

    mode = cn.optimize(model)
    assert mode["scale"] < 1e-5 and mode["x"].item() == pytest.approx(1.51)


@pytest.mark.slow
def test_several_modes_and_none():
    def two(m):
        x = m.param("x")
        m.add(torch.logaddexp(-5 * (x - 1) ** 2, -5 * (x + 1) ** 2 - 0.1))

    for seed in range(5):
        with pytest.warns(UserWarning, match="several modes"):
            assert cn.optimize(two, seed=seed)["x"].item() == pytest.approx(1, abs=1e-6)
    assert cn.optimize(two, init={"x": -2})["x"].item() == pytest.approx(-1, abs=1e-6)
    with pytest.warns(UserWarning, match="did not settle.*'x' moved furthest"):
        cn.optimize(lambda m: m.add(m.param("x") + 0 * m.param("y", D.Normal(0, 1))))
    with pytest.raises(ValueError, match="no starting point"):
        cn.optimize(lambda m: m.add((m.param("x") - 9).log()))


def test_a_mode_that_is_not_the_only_one():
    def mirrored(m):
        m.observe("y", D.Normal(m.param("a") ** 2, 0.1), 4.0)

    for init in (None, {"a": 0.0}):
        with pytest.warns(UserWarning, match="several modes, which differ in 'a'"):
            assert abs(cn.optimize(mirrored, init=init)["a"].item()) == pytest.approx(2)
    with pytest.warns(UserWarning, match="no single mode"):
        cn.optimize(lambda m: m.observe("y", D.Normal(m.param("a") + m.param("b"), 1), 1.0))
    with pytest.warns(UserWarning, match="no single mode|did not settle"):
        cn.optimize(lambda m: m.observe("y", D.Bernoulli(logits=m.param("b") * torch.tensor([-1, 2])), [0, 1]))


@pytest.mark.slow_except("far")
@pytest.mark.parametrize(
    ("model", "mode"),
    [(mixture([0.1, 0.9], (0, 1), (20, 1)), 20), (mixture([0.98, 0.02], (0, 1), (-30, 0.001)), -30)],
    ids=["far", "narrow"],
)
def test_a_higher_mode_outside_the_box(model, mode, device):
    for seed in range(3):
        with pytest.warns(UserWarning, match="several modes"):
            assert cn.optimize(model, seed=seed, device=device)["x"].item() == pytest.approx(mode)


@pytest.mark.slow
def test_the_one_frequency_among_many_that_fits():
    def model(m, t, y):
        m.observe("y", D.Normal(torch.sin(m.param("w", D.LogNormal(1, 1)) * t), 0.3), y)

    t = np.random.default_rng(1).uniform(0, 10, 100)
    for seed in range(10):
        fit = cn.laplace(model, {"t": t, "y": np.sin(5 * t)}, seed=seed)  # No other mode has mass, so none warns.
        assert fit["w"].mean().item() == pytest.approx(5, abs=0.002)


def test_a_start_outside_the_box():
    def model(m):
        m.add((m.param("x", D.Normal(100, 10)) - 50).log())

    assert cn.optimize(model)["x"].item() == pytest.approx(75 + 725**0.5)


def test_a_plateau_that_the_prior_reaches_is_no_second_mode():
    def model(m):
        m.observe("y", D.Normal(0, 1 + m.param("s", D.LogNormal(0, 1)) + m.param("t", D.Gamma(1.0, 0.01))), 9.0)

    assert cn.optimize(model)["t"].item() > 5


def test_laplace_takes_the_mode_of_most_mass_and_optimize_the_highest(device):
    def spiked(m):  # The spike at 1 is higher by 3, and has 1 / 50,000 of the mass.
        x = m.param("x", shape=6)
        m.add(torch.logaddexp(-(x + 12).square().sum() / 2, 3 - 50 * (x - 1).square().sum()))

    with pytest.warns(UserWarning, match="several modes"):
        assert cn.optimize(spiked, device=device)["x"].mean().item() == pytest.approx(1)
    fit = cn.laplace(spiked, seed=1, device=device)
    assert fit["x"].mean().item() == pytest.approx(-12, abs=0.05)
    assert "1 of the 2 found" in fit.choices["method"]


def test_laplace_mixes_the_modes_that_matter(device):
    with pytest.warns(UserWarning, match="several modes, which differ in 'x'.*2 of them"):
        fit = cn.laplace(mixture([0.3, 0.7], (0, 0.01), (20, 1)), seed=1, device=device)
    assert_distributed(fit["x"], lambda x: 0.3 * stats.norm.cdf(x, 0, 0.01) + 0.7 * stats.norm.cdf(x, 20))


def test_laplace_is_exact_for_a_normal_posterior(device):
    fit = cn.laplace(regression, DATA, draws=40_000, seed=1, device=device)
    white = np.linalg.solve(np.linalg.cholesky(COVARIANCE), (fit["b"][0].cpu().numpy() - CENTRE).T)
    assert_distributed(torch.from_numpy((white**2).sum(0)), stats.chi2(4).cdf)
    with pytest.raises(AssertionError):
        assert_distributed(torch.from_numpy((1.05**2 * white**2).sum(0)), stats.chi2(4).cdf)
    assert fit.warnings == [] and len(fit.summary()) == 4
    assert cn.predict(regression, fit)["y"].shape == (1, 40_000, 60)


def test_laplace_works_in_unconstrained_coordinates():
    fit = cn.laplace(lambda m: m.param("x", D.LogNormal(1, 2)), draws=40_000, seed=1)
    assert_distributed(fit["x"], stats.lognorm(2, scale=np.e).cdf)


def test_laplace_says_when_it_is_poor_or_impossible():
    def funnel(m):
        m.param("x", D.Normal(0, m.param("v", D.Normal(0, 1)).exp()), shape=3)

    with pytest.warns(UserWarning, match="not close to normal"):
        cn.laplace(funnel, seed=1)
    with pytest.raises(ValueError, match=r"does not curve down.*'sum'"):
        cn.laplace(lambda m: m.add(-(m.param("sum", shape=2).sum() ** 2) - m.param("other") ** 2), seed=1)
    with pytest.raises(ValueError, match="at most 8,192"):
        cn.laplace(lambda m: m.param("x", D.Normal(0, 1), shape=8193))
