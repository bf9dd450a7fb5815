import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import cobnut as cn
from cobnut import distributions as D
from cobnut._results.io.stan_csv import stan_names

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:from_csv is deprecated")


def model(m):
    b = m.param("b", D.Normal(0, 1), shape=(2, 3))
    m.param("none", shape=0)
    m.record("=up.é", b[0, 0] > 0)


@pytest.fixture(scope="module")
def fit():
    return cn.sample(model, chains=3, warmup=50, draws=40, max_depth=1, seed=1, device="cpu")


@pytest.mark.slow
def test_cmdstanpy_reads_the_same_draws(fit, tmp_path):
    cmdstanpy = pytest.importorskip("cmdstanpy")
    for name, own in {
        "fit": fit,
        "prior": cn.sample_prior(lambda m: m.param("b", D.Normal(0, 1), shape=(2, 3))),
    }.items():
        own.to_csv(tmp_path / name)
        read = cmdstanpy.from_csv(tmp_path / name)
        np.testing.assert_array_equal(read.stan_variable("b"), own["b"].flatten(0, 1))
    read = cmdstanpy.from_csv(tmp_path / "fit")
    np.testing.assert_array_equal(read.stan_variable("v_up_e"), fit["=up.é"].flatten())
    np.testing.assert_array_equal(read.method_variables()["energy__"].T, fit.stats["energy"])
    assert read.max_treedepths.min() > 30


@pytest.mark.skipif(not (shutil.which("stansummary") or os.environ.get("CMDSTAN")), reason="CMDSTAN is not set")
def test_stansummary_agrees(fit, tmp_path):
    tool = shutil.which("stansummary") or f"{os.environ['CMDSTAN']}/bin/stansummary"
    subprocess.run([tool, "-s", "9", "-c", tmp_path / "out.csv", *fit.to_csv(tmp_path)], check=True)
    theirs = pd.read_csv(tmp_path / "out.csv", comment="#", index_col=0).loc["b[1,3]"]
    ours = fit.summary().loc["b[0, 2]"]
    assert [theirs["Mean"], theirs["R_hat"]] == pytest.approx([ours["mean"], ours["r_hat"]], rel=1e-3)


def test_names_become_distinct_identifiers():
    names = ["a.b", "a_b", "lp__", "@x,\ny", "1", "", "a b"]
    assert list(stan_names(names).values()) == ["a_b_2", "a_b", "lp_", "v_x__y", "v1", "v", "a_b_3"]


@pytest.mark.slow
def test_another_fits_chains_are_not_left_among_these(fit, tmp_path):
    (tmp_path / "chain-4.csv").write_text("theirs")
    with pytest.raises(FileExistsError, match=r"chain-4\.csv"):
        fit.to_csv(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["chain-4.csv"]
