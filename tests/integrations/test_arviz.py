"""Real ArviZ, of whichever version is installed."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats
from typer.testing import CliRunner

import cobnut as cn
from cobnut import distributions as D
from cobnut._cli import app

pytestmark = pytest.mark.filterwarnings("ignore")
pytest.importorskip("matplotlib").use("agg")
az = pytest.importorskip("arviz")
IS_OLD = az.__version__.startswith("0.")

X = np.linspace(-1, 1, 14)
DATA = {"shop": ["$a_^$", "é"] * 7, "x": X, "y": np.where(np.arange(14) == 3, np.nan, 2 * X + np.sin(9 * X) / 2)}


def sloped(m, shop, x, y):
    level, slope = m.param("level", D.Normal(0, 1), dims="shop"), m.param("slope", D.Normal(0, 2))
    m.observe("y", D.Normal(level[shop] + slope * x, m.param("sigma", D.HalfNormal(1))), y, mask=~y.isnan())


def level_only(m, y):
    m.observe("y", D.Normal(m.param("level", D.Normal(0, 1)), m.param("sigma", D.HalfNormal(1))), y, mask=~y.isnan())


def as_arviz(fit):
    return az.from_datatree(fit.to_xarray()) if IS_OLD else fit.to_xarray()


def checked(model):
    fit = cn.sample(model, DATA, draws=4000, seed=1, device="cpu")
    cn.log_likelihood(model, fit)
    cn.predict(model, fit, seed=1)
    return fit


@pytest.fixture(scope="module")
def fit():
    return checked(sloped)


def log_evidence(rows):
    """Of `sloped`, up to a constant. Given sigma the outcomes are jointly normal, which leaves one integral."""
    design = np.column_stack([rows % 2 == 0, rows % 2 == 1, 2 * X[rows]])
    sigmas = np.linspace(0.02, 3, 150)
    normals = (stats.multivariate_normal(cov=design @ design.T + sigma**2 * np.eye(len(rows))) for sigma in sigmas)
    return special.logsumexp([each.logpdf(DATA["y"][rows]) for each in normals] + stats.norm.logpdf(sigmas))


@pytest.mark.slow
def test_loo_and_a_refit_match_the_exact_held_out_densities():
    options = {"chains": 64, "draws": 4000, "seed": 1, "device": "cpu"}
    fit = cn.sample(sloped, DATA, **options)
    cn.log_likelihood(sloped, fit)
    loo = az.loo(as_arviz(fit), pointwise=True)
    found = loo.loo_i if IS_OLD else loo.elpd_i
    rows = found["y_dim_0"].values
    exact = log_evidence(rows) - np.array([log_evidence(rows[rows != row]) for row in rows])
    allowed = np.where(rows == 10, 0.2, 0.02)  # That row is an outlier, whose importance weights have a heavy tail.
    assert len(rows) == 13 and (abs(found - exact) < allowed).all()
    in_sample = torch.from_numpy(fit.to_xarray()["log_likelihood"]["y"].values).exp().mean((0, 1)).log()
    assert (abs(in_sample.numpy() - exact) > allowed).all()

    rest = cn.sample(sloped, DATA | {"y": np.where(np.arange(14) == 0, np.nan, DATA["y"])}, **options)
    first = cn.log_likelihood(sloped, rest, {name: column[:1] for name, column in DATA.items()})["y"]
    assert math.log(first.exp().mean()) == pytest.approx(exact[0], abs=0.02)


@pytest.mark.slow
def test_compare_prefers_the_true_model(fit):
    assert az.compare({"level": as_arviz(checked(level_only)), "sloped": as_arviz(fit)}).index[0] == "sloped"


def test_summary_has_the_labels_and_a_saved_file_opens(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    opened = az.from_netcdf(tmp_path / "fit.nc") if IS_OLD else az.convert_to_datatree(str(tmp_path / "fit.nc"))
    assert az.summary(opened).index.tolist() == fit.summary().index.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trace", "pair", "predictive"])
@pytest.mark.parametrize("is_prior", [False, True])
def test_the_command_draws_each_plot(kind, is_prior, fit, tmp_path):
    (cn.sample_prior(sloped, DATA, seed=1) if is_prior else fit).save(tmp_path / "fit.nc")
    chosen = ["--var", "level", "--var", "sigma"] * (kind == "pair")
    result = CliRunner().invoke(app, ["plot", f"{tmp_path}/fit.nc", "-o", f"{tmp_path}/a.svg", "--kind", kind, *chosen])
    assert result.exit_code == 0, result.output
    assert {"trace": "$a_^$", "pair": "$a_^$", "predictive": "<!-- y"}[kind] in (tmp_path / "a.svg").read_text()


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    pytest.importorskip("statsmodels")
    text, names = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    assert names["fit"].warnings == [] and names["ranking"].index[0] == "varying slopes"
    assert len(list(tmp_path.glob("*.png"))) == 4
    known, unknown = names["forecast"]["log_invest"].std((0, 1))
    assert unknown > 1.5 * known
