"""Real ArviZ, of whichever version is installed."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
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
    fit = cn.sample(model, DATA, draws=4000, target_accept=0.9, seed=1, device="cpu")
    cn.log_likelihood(model, fit)
    cn.predict(model, fit, seed=1)
    return fit


@pytest.fixture(scope="module")
def fit():
    return checked(sloped)


def test_loo_matches_exact_refits(fit):
    def left_out(row):
        rest = cn.sample(sloped, DATA | {"y": np.where(np.arange(14) == row, np.nan, DATA["y"])}, draws=4000, seed=1)
        one = {name: column[row : row + 1] for name, column in DATA.items()}
        return cn.log_likelihood(sloped, rest, one)["y"].logsumexp((0, 1, 2)).item() - math.log(16_000)

    loo = az.loo(as_arviz(fit), pointwise=True)
    rows = loo.loo_i if IS_OLD else loo.elpd_i
    exact = [left_out(row) for row in rows["y_dim_0"].values]
    # Importance weights have infinite variance from k = 0.5. One outlying row is past that.
    allowed = np.where(loo.pareto_k < 0.5, 0.02, 0.2)
    assert len(exact) == 13 and (allowed > 0.02).sum() <= 2 and (abs(rows - exact) < allowed).all()
    in_sample = torch.from_numpy(fit.to_xarray()["log_likelihood"]["y"].values).exp().mean((0, 1)).log()
    assert (abs(in_sample.numpy() - exact) > allowed).sum() > 6


def test_compare_prefers_the_true_model(fit):
    assert az.compare({"level": as_arviz(checked(level_only)), "sloped": as_arviz(fit)}).index[0] == "sloped"


def test_summary_has_the_labels_and_a_saved_file_opens(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    opened = az.from_netcdf(tmp_path / "fit.nc") if IS_OLD else az.convert_to_datatree(str(tmp_path / "fit.nc"))
    assert az.summary(opened).index.tolist() == fit.summary().index.tolist()


@pytest.mark.parametrize("kind", ["trace", "pair", "predictive"])
@pytest.mark.parametrize("is_prior", [False, True])
def test_the_command_draws_each_plot(kind, is_prior, fit, tmp_path):
    (cn.sample_prior(sloped, DATA, seed=1) if is_prior else fit).save(tmp_path / "fit.nc")
    chosen = ["--var", "level", "--var", "sigma"] * (kind == "pair")
    result = CliRunner().invoke(app, ["plot", f"{tmp_path}/fit.nc", "-o", f"{tmp_path}/a.svg", "--kind", kind, *chosen])
    assert result.exit_code == 0, result.output
    assert {"trace": "$a_^$", "pair": "$a_^$", "predictive": "<!-- y"}[kind] in (tmp_path / "a.svg").read_text()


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
