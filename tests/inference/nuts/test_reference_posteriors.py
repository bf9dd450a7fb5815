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

# The least draws of each of four chains. An ESS of 1,000 alone leaves a skewed element's sd off by 10% for some seeds.
DRAWS = {"diamonds": 1000, "lotka_volterra": 1000, "radon_all": 2000, "irt_2pl": 10_000}
# These have a tail index under 3, so their sd has no Monte Carlo error: even 100,000 independent draws miss the
# reference's by 10% in a fifth of tries or more. The width of their 90% interval stands in for it.
WITHOUT_A_FOURTH_MOMENT = {"irt_2pl": ("a[9]", "a[12]")}


def assert_matches_reference(fit, name):
    reference = json.loads(Path(FOLDER, name, "reference.json").read_text())["parameters"]
    summary = fit.summary()
    for label, expected in reference.items():
        row = summary.loc[re.sub(r"(?<=\[)\d+", lambda number: str(int(number[0]) - 1), label)]
        error = (row["mcse_mean"] ** 2 + expected["mcse_mean"] ** 2) ** 0.5
        assert row["ess_bulk"] >= 1000, f"{label}: too few draws"
        assert abs(row["mean"] - expected["mean"]) <= 5 * error, f"{label}: wrong mean"
        if label in WITHOUT_A_FOURTH_MOMENT.get(name, ()):
            spread = (row["q95"] - row["q5"]) / (expected["q95"] - expected["q05"])
        else:
            spread = row["sd"] / expected["sd"]
        assert abs(spread - 1) <= 0.1, f"{label}: wrong spread"


def fit_reference(name, device, model=None, engine="fused", **options):
    factor = 1 if device == "cpu" else 16  # A GPU prefers more chains to longer ones.
    lengths = {"chains": 4 * factor, "draws": max(1000, DRAWS.get(name, 5000) // factor), "ess": 1000}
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


@pytest.mark.slow
def test_the_comparison_rejects_a_spread_that_is_a_fifth_too_wide():
    fit = fit_reference("sblrc", "cpu")
    fit["beta"].add_(0.2 * (fit["beta"] - fit["beta"].mean((0, 1))))
    with pytest.raises(AssertionError, match="wrong spread"):
        assert_matches_reference(fit, "sblrc")
