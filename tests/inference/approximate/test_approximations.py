"""What `cn.laplace`, `cn.pathfinder` and `cn.variational` share, and what the last two add."""

import functools
import os
import warnings

import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from benchmarks.approximate import REGRESSIONS, evaluations, largest_error, sampler_gradients
from benchmarks.models import MODELS, read_data
from cobnut import distributions as D
from cobnut._inference.approximate import resampling
from cobnut._inference.approximate.ascent import fit_normal
from cobnut._inference.approximate.normal import Normal
from cobnut._inference.approximate.objective import Objective
from tests.devices import needs_opencl
from tests.inference.approximate.approximate_cases import CENTRE, COVARIANCE, DATA, mixture, regression
from tests.statistics import assert_distributed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

METHODS = {"laplace": cn.laplace, "pathfinder": cn.pathfinder, "variational": cn.variational}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
FOLDER = os.environ.get("COBNUT_POSTERIORS")
needs_posteriors = pytest.mark.skipif(not FOLDER, reason="COBNUT_POSTERIORS does not name the reference posteriors")


def apart(draws):
    """Copies are neighbours, so these are close to independent."""
    return draws[0, ::8].cpu()


def assert_is_the_regression(fit):
    white = np.linalg.solve(np.linalg.cholesky(COVARIANCE), (apart(fit["b"]).numpy() - CENTRE).T)
    assert_distributed(torch.from_numpy((white**2).sum(0)), stats.chi2(4).cdf)


@each_method
def test_a_badly_scaled_regression(method, device):
    fit = method(regression, DATA, draws=40_000, seed=1, device=device)
    assert fit["b"].shape == (1, 40_000, 4) and fit["b"].device.type == device
    assert_is_the_regression(fit)
    density = cn.compile(regression, DATA, device=device)
    torch.testing.assert_close(fit.stats["lp"], density.log_density_and_gradient(fit["b"])[0])


@needs_opencl
@pytest.mark.slow
@each_method
def test_on_opencl(method):
    assert_is_the_regression(method(regression, DATA, draws=20_000, seed=1, device="opencl"))


@pytest.mark.slow
@each_method
def test_a_model_that_does_not_fuse(method, device):
    def model(m):
        x = m.param("x", shape=4)
        m.add(-torch.fft.fft(x, norm="ortho").abs().square().sum() / 2)

    fit = method(model, seed=1, device=device)
    assert fit.engine == "batched"
    assert_distributed(apart(fit["x"]), stats.norm.cdf)


@each_method
def test_resampling_corrects_a_skew(method, device, monkeypatch):
    def run():
        return apart(method(lambda m: m.param("x", D.Gamma(2, 1)), draws=80_000, seed=1, device=device)["x"])

    assert_distributed(run(), stats.gamma(2).cdf)
    monkeypatch.setattr(resampling, "capped", torch.zeros_like)
    with pytest.raises(AssertionError):
        assert_distributed(run(), stats.gamma(2).cdf)


@each_method
def test_the_fit_is_an_ordinary_one(method, device, tmp_path):
    fit = method(regression, DATA, draws=50, seed=1, device=device)
    assert torch.equal(fit["b"], method(regression, DATA, draws=50, seed=1, device=device)["b"])
    assert not torch.equal(fit["b"], method(regression, DATA, draws=50, seed=2, device=device)["b"])
    fit.save(tmp_path / "fit.nc")
    loaded = cn.load(tmp_path / "fit.nc")
    assert torch.equal(loaded["b"], fit["b"].cpu()) and loaded.choices == fit.choices
    assert "Pareto k is" in fit.choices["resampling"] and len(loaded.summary()) == 4
    assert cn.predict(regression, loaded)["y"].shape == (1, 50, 60)
    assert fit.to_xarray()["posterior"]["b"].shape == (1, 50, 4)
    assert len(fit.to_csv(tmp_path / "csv")) == 1


@each_method
def test_the_counts_are_of_every_evaluation(method, monkeypatch):
    counts = [0, 0]

    def counting(function, place):
        def counted(self, points):
            counts[place] += points.shape[:-1].numel()
            return function(self, points)

        return counted

    monkeypatch.setattr(cn.Density, "log_density_and_gradient", counting(cn.Density.log_density_and_gradient, 0))
    monkeypatch.setattr(Objective, "__call__", counting(Objective.__call__, 1))
    assert evaluations(method(regression, DATA, seed=1)) == counts


@each_method
def test_a_cut_gradient_is_followed(method):
    fit = method(lambda m: m.observe("y", D.Normal(m.param("a", D.Normal(0, 1)).detach(), 0.01), 3.0), seed=1)
    assert_distributed(apart(fit["a"]), stats.norm(3 / 1.0001, 10_001**-0.5).cdf)


@pytest.mark.slow
@each_method
def test_poor_weights_warn_and_lower_the_effective_size(method, device):
    def shell(m):
        m.add(-((m.param("x", D.Normal(0.3, 1), shape=20).square().sum().sqrt() - 5) ** 2) / 1e-3)
        m.param("z", D.Cauchy(0, 1), shape=30)

    with pytest.warns(UserWarning) as caught:
        fit = method(shell, seed=1, device=device)
    assert any("Pareto k is" in str(each.message) and "cn.sample" in str(each.message) for each in caught)
    worth = 4000**2 / fit["z"][0, :, 0].unique(return_counts=True)[1].square().sum().item()
    assert fit.summary()["ess_bulk"].median() < 2 * worth < 2000


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize("method", [cn.pathfinder, cn.variational])
def test_an_improper_posterior_ends_with_a_warning(method, slope):
    for seed in range(3):
        with pytest.warns(UserWarning) as caught:
            method(lambda m: m.add(slope * m.param("x") + 0 * m.param("y", D.Normal(0, 1))), seed=seed)
        assert any("improper" in str(each.message) for each in caught)


@pytest.mark.slow
@pytest.mark.parametrize("method", [cn.pathfinder, cn.variational])
def test_a_posterior_that_ends_at_a_wall(method, device):
    fit = method(
        lambda m: m.observe("y", D.Uniform(0, m.param("top", D.Exponential(0.01))), 50.0), seed=1, device=device
    )
    assert fit["top"].min() >= 50 and fit["top"].mean().item() == pytest.approx(108.35, abs=12)


def test_pathfinder_weighs_modes_and_variational_says_that_it_cannot(device):
    model = mixture([0.3, 0.7], (0, 0.1), (20, 1))
    with pytest.warns(UserWarning, match="several modes, which differ in 'x'"):
        fit = cn.pathfinder(model, draws=16_000, seed=1, device=device)
    assert_distributed(apart(fit["x"]), lambda x: 0.3 * stats.norm.cdf(x, 0, 0.1) + 0.7 * stats.norm.cdf(x, 20))
    with pytest.warns(UserWarning, match="one normal cannot reach, at other values of 'x'"):
        cn.variational(model, seed=1, device=device)
    for method in (cn.pathfinder, cn.variational):
        assert method(model, init={"x": 0.1}, seed=1, device=device)["x"].max() < 5


def covariance_of(normal):
    root = normal.from_noise(torch.eye(len(normal.mean)).to(normal.mean)) - normal.mean
    return (root.T @ root).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["diagonal", "low_rank", "dense"])
def test_each_family_reaches_its_known_best_from_a_poor_start(family, device):
    """A normal of 50 dimensions whose scales span four orders. It is narrow in 3 directions, or in 40 for "dense"."""
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(40 if family == "dense" else 3, 50, dtype=torch.float64, generator=generator)
    scales = torch.logspace(-2, 2, 50, dtype=torch.float64)

    def model(m):
        z = m.param("x", shape=50) / scales - 3
        m.add(-(z.square().sum() + (rows @ z).square().sum()) / 2)

    objective = Objective(model, None, device, seed=1)
    ones = torch.ones(50, dtype=torch.float64, device=device)
    normal, _, has_settled = fit_normal(objective, Normal(0 * ones, ones, ones.new_zeros(50, 0), ones[:0]), family)
    precision = (torch.eye(50) + rows.T @ rows) / scales.outer(scales)
    best = precision.diagonal().diag() if family == "diagonal" else precision
    root, offset = torch.linalg.cholesky(best), normal.mean.cpu() - 3 * scales
    ratios = torch.linalg.eigvalsh(root.T @ covariance_of(normal) @ root)
    assert has_settled and offset @ precision @ offset < 0.1
    assert (ratios - 1 - ratios.log()).sum() / 2 < 0.25  # The divergence from the best, in nats.


@pytest.mark.slow
def test_the_elbo_is_highest_where_theory_says(device):
    """For the logarithm of a Gamma(a, 1), the variance is 1 / a and the mean is log(a) - 1 / (2 a)."""
    objective = Objective(lambda m: m.param("x", D.Gamma(2, 1), shape=40), None, device, seed=1)
    ones = torch.ones(40, dtype=torch.float64, device=device)
    normal = fit_normal(objective, Normal(0 * ones, ones, ones.new_zeros(40, 0), ones[:0]), "low_rank")[0]
    assert normal.mean.mean().item() == pytest.approx(np.log(2) - 0.25, abs=0.02)
    assert covariance_of(normal).diagonal().mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["diagonal", "low_rank"])
def test_more_dimensions_than_a_dense_normal_takes(family, device):
    scales = torch.linspace(0.3, 3, 1500)
    fit = cn.variational(lambda m: m.param("x", D.Normal(1, scales)), family=family, draws=400, seed=1, device=device)
    assert fit.metric == family
    assert_distributed((apart(fit["x"]) - 1) / scales, stats.norm.cdf)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (cn.pathfinder, {"paths": 0}, "paths=0 is not possible"),
        (cn.pathfinder, {"draws": 1.5}, "draws=1.5 is not possible"),
        (cn.pathfinder, {"init": {"y": 1}}, "init names 'y'"),
        (cn.pathfinder, {"device": "tpu"}, "tpu"),
        (cn.variational, {"seed": -1}, "seed=-1 is not possible"),
        (cn.variational, {"family": "meanfield"}, "family='meanfield' is not available.*'diagonal'"),
        (cn.variational, {"family": "dense"}, "at most 1,024 dimensions.*low_rank"),
        (cn.variational, {"draws": 2**30}, "more than is free"),
    ],
)
def test_bad_arguments(method, options, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        method(lambda m: m.param("x", D.Normal(0, 1), shape=1025), **options)


@needs_posteriors
@pytest.mark.slow
@pytest.mark.parametrize("name", REGRESSIONS)
def test_pathfinder_on_the_regressions_in_a_tenth_of_the_gradients(name, device):
    model, data = MODELS[name], read_data(FOLDER, name)
    with warnings.catch_warnings(action="ignore"):
        fits = [cn.pathfinder(model, data, seed=seed, device=device) for seed in range(1, 6)]
        nuts = sampler_gradients(model, data, seed=1, device=device)
    assert max(largest_error(fit, FOLDER, name) for fit in fits) < 0.2
    assert np.median([evaluations(fit)[0] for fit in fits]) < nuts / 10


@needs_posteriors
@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name"),
    [
        *((cn.variational, name) for name in ("earnings", "kidiq", "diamonds", "radon_all")),
        (functools.partial(cn.variational, family="dense"), "earnings"),
        (cn.pathfinder, "radon_all"),
    ],
)
def test_the_elbo_on_reference_posteriors(method, name, device):
    with warnings.catch_warnings(action="ignore"):  # radon_all's Pareto k lies on either side of 0.7.
        fit = method(MODELS[name], read_data(FOLDER, name), seed=1, device=device)
    assert largest_error(fit, FOLDER, name) < 0.25
