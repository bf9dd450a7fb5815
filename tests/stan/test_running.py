"""A Stan program works wherever a model does."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import cobnut as cn
from cobnut._cli.commands import app
from cobnut.integrations.stan import from_stan
from tests.stan.oracle import needs_stanc

LINE = """
data { int<lower=0> N; vector[N] x; vector[N] y; }
parameters { vector[2] b; }
transformed parameters { matrix[2, 2] outer = b * [1, 10]; }
model { b ~ normal(0, 2); y ~ normal(b[1] + b[2] * x, 1); }
generated quantities {
  array[N] real y_rep = normal_rng(b[1] + b[2] * x, 1);
  int rises = b[2] > 0;
}
"""
WITH_LIKELIHOOD = LINE.replace(
    "int rises", "vector[N] log_lik; for (n in 1:N) log_lik[n] = normal_lpdf(y[n] | b[1] + b[2] * x[n], 1); int rises"
)
X = np.column_stack([np.ones(12), np.linspace(-1, 2, 12)])
DATA = {"N": 12, "x": X[:, 1].tolist(), "y": (X @ [1, 0.3] + np.cos(np.arange(12) * 2)).tolist()}
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(2) / 4)
MEAN = COVARIANCE @ X.T @ DATA["y"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("line")
    (folder / "line.stan").write_text(WITH_LIKELIHOOD)
    (folder / "data.json").write_text(json.dumps(DATA))
    return folder / "line.stan", folder / "data.json"


@pytest.fixture(scope="module")
def fit(files):
    return cn.sample(*files, seed=1, device="cpu")


def assert_is_the_posterior(fit):
    b, y_rep = fit["b"].flatten(0, 1).cpu().double().numpy(), fit["y_rep"].flatten(0, 1).cpu().numpy()
    np.testing.assert_allclose(b.mean(0), MEAN, atol=0.05)
    np.testing.assert_allclose(np.cov(b.T), COVARIANCE, atol=0.02)
    np.testing.assert_allclose((y_rep - b @ X.T).std(), 1, atol=0.03)
    assert torch.equal(fit["rises"], (fit["b"][..., 1] > 0).long())
    assert list(fit) == ["b", "outer", "y_rep", "log_lik", "rises"]


def test_each_engine_and_device_draws_the_posterior(files, runner):
    fit = cn.sample(*files, seed=1, **runner)
    assert_is_the_posterior(fit)
    assert not fit.warnings and fit["y_rep"].device == fit["b"].device


@pytest.mark.slow
def test_so_does_float32(files, device):
    assert_is_the_posterior(cn.sample(*files, seed=1, device=device, dtype=torch.float32))


@pytest.mark.parametrize("method", [cn.laplace, cn.pathfinder, cn.variational])
def test_each_approximation_draws_it(files, method, device):
    assert_is_the_posterior(method(*files, seed=1, device=device))


def test_the_mode_leaves_out_jacobians_unless_asked():
    model = from_stan("""parameters { real u; real<lower=0> s; }
        transformed parameters { real t = lower_bound_jacobian(u, 0); }
        model { s ~ gamma(3, 1); t ~ gamma(5, 1); } generated quantities { real total = s + t; }""")
    assert cn.optimize(model)["total"].item() == pytest.approx(6, abs=1e-5)
    assert cn.optimize(model, jacobian=True)["total"].item() == pytest.approx(8, abs=1e-5)


def test_the_seed_fixes_everything_and_keep_changes_nothing(files, fit):
    kept = cn.sample(*files, seed=1, device="cpu", keep=["y_rep"])
    assert list(kept) == ["y_rep"] and torch.equal(kept["y_rep"], fit["y_rep"])


def test_a_saved_fit_and_a_store_hold_the_generated_quantities(files, fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    stored = cn.sample(*files, seed=1, device="cpu", store=tmp_path / "store")
    resumed = cn.sample(*files, device="cpu", store=tmp_path / "store", resume=True)
    for other in (cn.load(tmp_path / "fit.nc"), stored, resumed, cn.load(tmp_path / "store")):
        assert list(other) == list(fit) and all(torch.equal(other[name], fit[name]) for name in fit)
        assert torch.equal(other.stats["lp"], fit.stats["lp"]) and "log_lik" in other.to_xarray()["log_likelihood"]
    damaged = bytearray((path := tmp_path / "store" / "generated-0.npy").read_bytes())
    damaged[-3] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"damaged \(generated-0\.npy"):
        cn.load(tmp_path / "store")


def test_predict_runs_the_block_on_new_data_without_their_outcomes(fit):
    predicted = cn.predict(from_stan(LINE), fit, {"N": 1, "x": [100.0]}, seed=2)
    errors = predicted["y_rep"][..., 0] - fit["b"] @ torch.tensor([1, 100.0]).double()
    assert abs(errors.mean()) < 0.1 and abs(errors.std() - 1) < 0.1
    with pytest.raises(ValueError, match="The data have no 'x'"):
        cn.predict(from_stan(LINE), fit, {"N": 12})
    with pytest.raises(ValueError, match=r"'b' has size \[3\] with these data, and \[2\] in the fit"):
        cn.predict(from_stan(LINE.replace("vector[2] b", "vector[3] b").replace("[2, 2]", "[3, 2]")), fit)


def test_log_lik_is_the_pointwise_likelihood(files, fit):
    expected = torch.distributions.Normal(fit["b"] @ torch.from_numpy(X.T), 1).log_prob(
        torch.tensor(DATA["y"], dtype=torch.float64)
    )
    torch.testing.assert_close(fit["log_lik"], expected)
    torch.testing.assert_close(cn.log_likelihood(files[0], fit)["log_lik"], expected)
    torch.testing.assert_close(
        cn.log_likelihood(files[0], fit, DATA | {"N": 2, "x": DATA["x"][:2], "y": DATA["y"][:2]})["log_lik"],
        expected[..., :2],
    )


@pytest.mark.slow
def test_log_lik_reaches_loo(fit):
    loo = (arviz := pytest.importorskip("arviz")).loo(arviz.from_datatree(fit.to_xarray()))
    assert 0.5 < loo.p_loo < 2.5 and loo.n_data_points == 12


def test_labels_count_from_one_and_keep_their_codes_in_new_rows():
    model = from_stan("""data { int N; array[N] int<lower=1, upper=3> g; vector[N] y; } parameters { vector[3] a; }
        model { y ~ normal(a[g], 0.01); } generated quantities { vector[N] mu = a[g]; }""")
    fit = cn.sample(model, {"N": 3, "g": ["b", "c", "a"], "y": [2.0, 3.0, 1.0]}, seed=1, device="cpu")
    assert fit["a"].mean((0, 1)).tolist() == pytest.approx([1, 2, 3], abs=0.01)
    assert cn.predict(model, fit, {"N": 1, "g": ["c"]})["mu"].mean().item() == pytest.approx(3, abs=0.01)


def test_the_command_line_takes_cmdstans_files_and_writes_them(files, tmp_path):
    for chain, start in enumerate([40, -40]):
        (tmp_path / f"{chain}.json").write_text(json.dumps({"b": [start, start], "rises": 1}))
    inits = [each for chain in range(2) for each in ("--init", tmp_path / f"{chain}.json")]
    options = ["--chains", 2, "--warmup", 0, "--draws", 1, "--max-depth", 1, "--device", "cpu", "--seed", 1, *inits]
    result = CliRunner().invoke(
        app,
        list(
            map(
                str, ["sample", files[0], "--data", files[1], *options, "--stan-csv", tmp_path, "-o", tmp_path / "a.nc"]
            )
        ),
    )
    assert result.exit_code == 0, result.output
    first, second = (pd.read_csv(tmp_path / f"chain-{chain}.csv", comment="#") for chain in (1, 2))
    assert list(first)[7:14] == ["b.1", "b.2", "outer.1.1", "outer.2.1", "outer.1.2", "outer.2.2", "y_rep.1"]
    assert first["outer.2.2"][0] == pytest.approx(10 * first["b.2"][0]) and first["b.1"][0] > 5 > -5 > second["b.1"][0]


@needs_stanc
def test_stansummary_reads_the_csv(fit, tmp_path):
    output = subprocess.check_output(
        [Path(os.environ["CMDSTAN"], "bin", "stansummary"), *fit.to_csv(tmp_path)], text=True
    )
    assert "outer[2,1]" in output and "y_rep[12]" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("effects", "words"),
    [
        ("for (j in 1:8) { e[j] ~ normal(mu, tau); y[j] ~ normal(e[j], s[j]); }", "'e', written centred"),
        (
            "real lprior = std_normal_lpdf(e); target += lprior; y ~ normal(mu + tau * e, s);",
            "'e', written non-centred",
        ),
    ],
)
def test_hierarchies_are_centred_however_their_priors_reach_the_target(effects, words):
    text = "data { vector[8] y; vector[8] s; } parameters { real mu; real<lower=0> tau; vector[8] e; }"
    data = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "s": [15, 10, 16, 11, 9, 11, 10, 18]}
    fit = cn.sample(
        from_stan(f"{text} model {{ mu ~ normal(0, 5); tau ~ cauchy(0, 5); {effects} }}"), data, seed=1, device="cpu"
    )
    assert words in fit.choices["reparameterize"] and not fit.warnings
    assert (fit["tau"] < 1).double().mean().item() == pytest.approx(0.2, abs=0.04)


def test_a_program_without_parameters_simulates_and_its_data_follow_the_seed():
    model = from_stan(
        "transformed data { real mu = normal_rng(0, 100); } generated quantities { real x = normal_rng(mu, 1); }"
    )
    first, again, other = (cn.sample(model, seed=seed)["x"] for seed in (1, 1, 2))
    assert first.shape == (4, 1000) and first.std().item() == pytest.approx(1, abs=0.1)
    assert torch.equal(first, again) and abs(first.mean() - other.mean()) > 1


def test_tuples_come_from_json_and_go_to_csv_with_stans_names(tmp_path):
    model = from_stan("""data { array[2] tuple(int, vector[2]) t; array[0, 3] real none; }
        generated quantities { tuple(int, vector[2]) last = t[2]; array[2] tuple(int, vector[2]) copy = t; }""")
    (tmp_path / "t.json").write_text('{"t": [{"1": 1, "2": [2, 3]}, {"1": 4, "2": [5, 6]}], "none": []}')
    fit = cn.sample(model, tmp_path / "t.json", seed=1, chains=1, draws=1)
    assert fit["last:2"].flatten().tolist() == [5, 6] and fit["copy[]:1"].flatten().tolist() == [1, 4]
    row = pd.read_csv(fit.to_csv(tmp_path)[0], comment="#").iloc[0, 2:]
    assert list(row.index) == [
        "last:1",
        "last:2.1",
        "last:2.2",
        "copy.1:1",
        "copy.1:2.1",
        "copy.1:2.2",
        "copy.2:1",
        "copy.2:2.1",
        "copy.2:2.2",
    ]
    assert row.tolist() == [4, 5, 6, 1, 2, 3, 4, 5, 6]
