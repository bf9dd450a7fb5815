"""Real data sets against long reference runs, from the folder that COBNUT_POSTERIORS names."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import cobnut as cn
from benchmarks.models import MODELS, read_data
from tests.devices import needs_cuda
from tests.devices import needs_opencl_gpu as on_gpu

FOLDER = os.environ.get("COBNUT_POSTERIORS")
pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="COBNUT_POSTERIORS does not name the reference posteriors"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

# For each of four chains: enough for an ESS of 1,000, in the tails too. Rounding gives a seed other draws on another
# processor, so each length leaves a margin of half or more.
DRAWS = {"diamonds": 1000, "lotka_volterra": 1000, "radon_all": 2000, "gp_pois_regr": 10_000}
# With four chains, one of gp_pois_regr's sticks in 5 to 10% of runs. With 32, thirty seeds all had an ESS over 4,000.
ON_A_CPU = {"irt_2pl": {"chains": 16, "draws": 20_000}, "gp_pois_regr": {"chains": 32, "draws": 2000}}
ON_A_GPU = {"irt_2pl": {"chains": 512, "draws": 2500, "thin": 10}}
# One stay far out in these tails can double the sd of a whole run. With 4 x 40,000 draws that sd misses by 10% for 6
# seeds in 20, and for 2 with target_accept=0.95. The median of 16 runs' sds misses less than once in 1,000 resamples.
HEAVY_TAILED = {"irt_2pl": {"a[9]": ("a", 8), "a[12]": ("a", 11)}}


def assert_heavy_tail_matches(draws, expected, label):
    runs = draws.cpu().double().reshape(16, -1)
    assert abs(runs.std(1).quantile(0.5) / expected["sd"] - 1) <= 0.1, f"{label}: wrong sd"
    assert runs.std() >= 0.9 * expected["sd"], f"{label}: wrong sd"  # A stay in the tail can only widen it.
    width = runs.quantile(0.95) - runs.quantile(0.05)
    assert abs(width / (expected["q95"] - expected["q05"]) - 1) <= 0.1, f"{label}: wrong interval"


def assert_matches_reference(fit, name):
    reference = json.loads(Path(FOLDER, name, "reference.json").read_text())["parameters"]
    summary = fit.summary()
    for label, expected in reference.items():
        row = summary.loc[re.sub(r"(?<=\[)\d+", lambda number: str(int(number[0]) - 1), label)]
        error = (row["mcse_mean"] ** 2 + expected["mcse_mean"] ** 2) ** 0.5
        assert row["ess_bulk"] >= 1000, f"{label}: too few draws"
        assert abs(row["mean"] - expected["mean"]) <= 5 * error, f"{label}: wrong mean"
        if label in HEAVY_TAILED.get(name, {}):
            variable, place = HEAVY_TAILED[name][label]
            assert_heavy_tail_matches(fit[variable][..., place], expected, label)
        else:
            assert abs(row["sd"] / expected["sd"] - 1) <= 0.1, f"{label}: wrong sd"


def fit_reference(name, device, model=None, engine="fused", **options):
    factor = 1 if device == "cpu" else 16  # A GPU prefers more chains to longer ones.
    draws = max(500, DRAWS.get(name, 5000) // factor)
    lengths = {"chains": 4 * factor, "draws": draws} | (ON_A_CPU if device == "cpu" else ON_A_GPU).get(name, {})
    return cn.sample(
        model or MODELS[name], read_data(FOLDER, name), seed=1, device=device, engine=engine, **lengths | options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_cuda), pytest.param("opencl", marks=on_gpu)]
)
@pytest.mark.parametrize("name", MODELS)
def test_fused(name, device):
    assert_matches_reference(fit_reference(name, device), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kidiq", "diamonds", "radon_mn", "garch11", "lotka_volterra", "gp_pois_regr"])
def test_batched(name, device):
    assert_matches_reference(fit_reference(name, device, engine="batched"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eight_schools", "earnings", "low_dim_gauss_mix", "radon_mn"])
def test_float32(name, device):
    assert_matches_reference(fit_reference(name, device, dtype=torch.float32), name)


@pytest.mark.slow
def test_the_comparison_rejects_a_scale_error_of_five_percent():
    def model(m, X, y):
        MODELS["sblrc"](m, X * 1.05, y)

    with pytest.raises(AssertionError, match="wrong mean"):
        assert_matches_reference(fit_reference("sblrc", "cpu", model), "sblrc")


@pytest.mark.parametrize(("chains", "scale", "fault"), [(16, 1.15, "sd"), (4, 0, "sd"), (2, 3, "interval")])
def test_the_comparison_of_heavy_tails_rejects_a_wrong_spread(chains, scale, fault):
    draws = torch.randn(16, 5000, generator=torch.Generator().manual_seed(1))
    expected = {"sd": 1, "q05": -1.645, "q95": 1.645}
    assert_heavy_tail_matches(draws, expected, "x")
    draws[:chains] *= scale
    with pytest.raises(AssertionError, match=f"wrong {fault}"):
        assert_heavy_tail_matches(draws, expected, "x")
