"""A fit's lookups, table and tree."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import diagnostics
from cobnut import distributions as D
from cobnut._results.fit import Fit, contents_of
from cobnut._results.inputs import sum_of_first_draws
from tests.results.builders import assert_same_fit, autoregressive, make_fit


@pytest.fixture
def fit(device):
    buffer = autoregressive(3, 41, 9, phi=0.3).to(device)
    return make_fit(
        {"mu": buffer[..., 0], "alpha": buffer[..., 1:3], "b": buffer[..., 3:].unflatten(2, (2, 3))},
        dims={"alpha": ("county",), "b": (None, "k")},
        coords={"county": ["Aitkin", "Anoka"]},
    )


def test_lookup(fit):
    assert list(fit) == list(fit.keys()) == ["mu", "alpha", "b"]
    assert "mu" in fit and "lp" not in fit
    with pytest.raises(KeyError, match="'nu'; it has 'mu', 'alpha', 'b'"):
        fit["nu"]
    with pytest.raises(KeyError, match=r"fit.stats\['lp'\]"):
        fit["lp"]
    assert repr(fit) == "<Fit of 'mu', 'alpha', 'b'; chains=3, draws=41>"


def test_public_names(fit):
    facts = {"stats", "coords", "seed", "engine", "device", "metric", "choices", "complete", "warnings", "timings"}
    assert {name for name in dir(fit) if name[0] != "_"} == facts | {
        "warmup",
        "keys",
        "summary",
        "to_xarray",
        "save",
        "to_csv",
    }


def test_summary(fit):
    table = fit.summary()
    assert list(table.index[:5]) == ["mu", "alpha[Aitkin]", "alpha[Anoka]", "b[0, 0]", "b[0, 1]"]
    x = fit["b"][:, :, 1, 0]
    pooled = x.cpu().numpy()
    expected = {
        "mean": pooled.mean(),
        "sd": pooled.std(ddof=1),
        **{f"q{percent}": np.percentile(pooled, percent) for percent in (5, 50, 95)},
        **{n: getattr(diagnostics, n)(x).item() for n in ("mcse_mean", "mcse_sd", "ess_bulk", "ess_tail")},
        "r_hat": diagnostics.rhat(x).item(),
    }
    assert list(table.columns) == list(expected)
    assert table.loc["b[1, 0]"].to_dict() == pytest.approx(expected, rel=1e-10)


def test_summary_of_awkward_values(device):
    x = autoregressive(2, 20, 3).to(device)
    x[..., 0], x[0, 0, 1], x[0, :, 2] = 0.1, math.nan, math.inf
    table = make_fit({"x": x, "none": x[..., :0], "yes": x[..., 2] > 100}).summary()
    assert table.loc["x[0]", :"q95"].tolist() == [0.1, 0, 0.1, 0.1, 0.1]
    assert table.loc["x[1]"].isna().all()
    assert table.loc["x[2]", ["mean", "q50", "q95"]].tolist() == [math.inf] * 3
    assert list(table.index[3:]) == ["yes"]
    assert table.loc["yes", "mean"] == 0.5


@pytest.mark.parametrize("draws", [0, 1, 3])
def test_summary_of_very_few_draws(draws, device):
    table = make_fit({"x": torch.arange(2.0 * draws, device=device).view(1, draws, 2)}).summary()
    assert table["r_hat"].isna().tolist() == [True, True]
    np.testing.assert_equal(table.loc["x[0]", "mean"], draws - 1 if draws else math.nan)


def test_tree_follows_arviz(fit):
    tree = fit.to_xarray()
    assert list(tree.children) == ["posterior", "sample_stats"]
    assert tree["posterior"]["b"].dims == ("chain", "draw", "b_dim_0", "k")
    assert tree["posterior"]["draw"].values.tolist() == list(range(41))
    assert tree["sample_stats"]["diverging"].dtype == bool
    np.testing.assert_array_equal(tree["posterior"]["alpha"].sel(county="Anoka"), fit["alpha"][..., 1].cpu())


def test_tree_renames_only_what_it_must():
    x = autoregressive(2, 5, 2, 2)
    fit = make_fit(
        {"a/b": x[..., 0, 0], "a_b": x[..., 0, 1], "chain": x[..., 1, 0], "g": x[..., 0], "cov": x},
        dims={"g": ("g",), "cov": ("k", "k")},
        coords={"k": ["u", "v"]},
    )
    posterior = fit.to_xarray()["posterior"]
    assert list(posterior.data_vars) == ["a_b_2", "a_b", "chain_2", "g", "cov"]
    assert posterior["g"].dims[2:] == ("g_2",)
    np.testing.assert_array_equal(posterior["cov"].sel(k="v", k_2="u"), x[..., 1, 0])


def test_pickle_round_trip(fit):
    assert_same_fit(pickle.loads(pickle.dumps(fit)), fit)


def test_pickle_writes_a_shared_buffer_once():
    buffer = autoregressive(4, 500, 20)
    fit = make_fit({str(i): buffer[..., i] for i in range(20)})
    assert len(pickle.dumps(fit)) < 2 * buffer.nbytes


def shops(m, shop, x, y, scale=0.5):
    level = m.param("level", D.Normal(0, 1), dims="shop")
    slope = m.param("slope", D.Normal(0, 1))
    m.observe("y", D.Normal(level[shop] + slope * (x - x.mean()), scale), y)


def test_a_pickle_of_the_first_release(tmp_path):
    """It holds a fit of `shops` to four rows, whose x has the mean 1.5, and its predictions."""
    saved = pickle.loads((Path(__file__).parent / "release-0.1.0.pickle").read_bytes())
    fit, predictions = saved["fit"], saved["predictions"]
    assert repr(fit).startswith("<Fit of 'level', 'slope'; chains=2, draws=5")
    assert list(fit.summary().index) == ["level[a]", "level[b]", "slope"]
    assert predictions.to_xarray()["posterior_predictive"]["y"].shape == (2, 5, 4)
    for each in (fit, predictions):
        each.save(tmp_path / "fit.nc")
        assert_same_fit(cn.load(tmp_path / "fit.nc"), each)
        assert cn.load(tmp_path / "fit.nc").to_xarray().equals(each.to_xarray())
    found = cn.log_likelihood(shops, fit, {"shop": ["b"], "x": [4.0], "y": [2.0]})["y"][..., 0]
    mean = fit["level"][..., 1] + fit["slope"] * (4 - 1.5)
    torch.testing.assert_close(found, torch.distributions.Normal(mean, 0.5).log_prob(torch.tensor(2.0)))
    with pytest.raises(ValueError, match="its observation 'y' has another density"):
        cn.predict(lambda m, shop, x, y: shops(m, shop, x, y, scale=0.6), fit)


def test_what_users_assign_is_saved(fit, tmp_path):
    fit.coords["county"], fit.seed, fit.warnings = ["x", "y"], 7, ["Mine."]
    fit.stats["mine"] = fit["mu"] > 0
    fit.save(tmp_path / "fit.nc")
    assert_same_fit(cn.load(tmp_path / "fit.nc"), fit)
    assert "alpha[y]" in cn.load(tmp_path / "fit.nc").summary().index


def test_fits_made_from_the_same_contents_are_edited_apart(fit):
    other = Fit(contents_of(fit))
    other.coords["county"][0], other.timings["mine"], other.choices["mine"] = "x", 1.0, "why"
    other.warnings.append("Mine.")
    other.stats.clear()
    assert (fit.coords["county"][0], fit.timings, fit.choices, fit.warnings) == ("Aitkin", {}, {}, [])
    assert "lp" in fit.stats and other["mu"] is fit["mu"]


def test_new_labels_reach_the_observed_data():
    def model(m, y):
        m.observe("y", D.Normal(m.param("mu", D.Normal(0, 1), dims="town"), 1), y, dims="town")

    fit = cn.sample_prior(model, cn.Data({"y": [0.5, 1.5]}, coords={"town": ["a", "b"]}), draws=2, seed=1)
    fit.coords["town"] = ["c", "d"]
    assert fit.to_xarray()["observed_data"]["town"].values.tolist() == ["c", "d"]


def test_the_sum_of_first_draws_is_the_one_that_files_hold(device):
    draws = {"x": torch.tensor([[1, math.inf, 2, 100], [5, 5, 5, 5]], device=device), "z": torch.tensor([[3 + 4j]])}
    assert sum_of_first_draws(draws) == pytest.approx(1 + 2 * 1.236068 + 3 + 4 * 1.618034, rel=1e-12)


def test_inconsistent_parts_are_refused():
    x = torch.zeros(2, 5)
    with pytest.raises(ValueError, match=r"draws\['y'\] has shape \(5, 2\)"):
        make_fit({"x": x, "y": x.T})
    with pytest.raises(ValueError, match=r"dims\['x'\]"):
        make_fit({"x": x}, dims={"x": ("k",)})
    with pytest.raises(ValueError, match=r"stats\['lp'\]"):
        make_fit({"x": x}, stats={"lp": x[0]})


@pytest.mark.slow
def test_importing_results_does_not_import_xarray():
    code = "import sys, cobnut._results; assert 'xarray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
