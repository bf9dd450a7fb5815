"""Runs the kernels in Oclgrind, a simulator that reports data races and accesses out of bounds."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._runtime import kernel_source, opencl, target
from tests.devices import REQUIRES_OPENCL
from tests.everything import (
    CROSSED,
    DATA,
    correlated,
    covariances,
    crossed,
    everything,
    layers,
    loops,
    two_modes_and_a_wall,
)
from tests.staged import as_on_a_gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("oclgrind") and not REQUIRES_OPENCL, reason="no oclgrind"),
]


def density(model):
    compiled = cn.compile(model, DATA, device="opencl")
    assert (
        compiled.log_density_and_gradient(torch.full((2, compiled.dim), 0.1, dtype=torch.float64))[0].isfinite().all()
    )


def stages():
    traced, compiled = as_on_a_gpu(crossed, CROSSED, "opencl")
    assert compiled(torch.full((1, traced.dim), 0.1, dtype=torch.float64))[1].isfinite().all()


def sampler(metric):
    fit = cn.sample(correlated, chains=2, warmup=30, draws=3, max_depth=4, seed=1, device="opencl", metric=metric)
    assert fit.metric == metric


@mock.patch("cobnut._inference.starts.search._USUAL_WARMUP", 0)  # A whole search takes minutes in the simulator.
def modes():
    fit = cn.sample(
        two_modes_and_a_wall, chains=2, warmup=100, draws=30, max_depth=2, seed=1, device="opencl", metric="diagonal"
    )
    assert "jumped" in fit.choices["modes"] and fit.stats["n_refinements"].any()


def many():
    def model(m, y):
        m.observe("y", D.Normal(m.param("z", D.Normal(0, 1), shape=len(y)), 1), y)

    rows = {"shop": [0] * 40 + [1] * 50, "y": torch.linspace(0, 1, 90)}
    assert len(cn.sample_many(model, rows, by="shop", chains=2, warmup=0, draws=3, max_depth=2, device="opencl")) == 2


def without_barriers():
    def planted(*names):
        return kernel_source(*names) + "\n#undef TEAM_BARRIER\n#define TEAM_BARRIER()\n"

    with mock.patch.object(target, "kernel_source", planted):
        density(loops)


CASES = {
    "density": lambda: density(everything),
    "loops": lambda: density(loops),
    "layers": lambda: density(layers),
    "stages": stages,
    "covariances": lambda: density(covariances),
    "dense": lambda: sampler("dense"),
    "low_rank": lambda: sampler("low_rank"),
    "modes": modes,
    "many": many,
    "without_barriers": without_barriers,
}


def findings(case, folder):
    """In a process whose only OpenCL device is the simulator."""
    driver = Path(shutil.which("oclgrind")).resolve().parents[1] / "lib/oclgrind/liboclgrind-rt-icd.so"
    (folder / "oclgrind.icd").write_text(f"{driver}\n")
    settings = {"OCL_ICD_VENDORS": folder, "OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": folder / "log"}
    settings |= {"OCLGRIND_MAX_ERRORS": "5", "OCLGRIND_NUM_THREADS": "1", "COBNUT_CACHE_DIR": folder}
    command = [sys.executable, "-m", "tests.opencl.test_races", case]
    subprocess.run(command, env=os.environ | settings, cwd=Path(__file__).parents[2], check=True, timeout=600)
    return (folder / "log").read_text()


@pytest.mark.parametrize(
    "case", ["density", "loops", "layers", "stages", "covariances", "dense", "low_rank", "modes", "many"]
)
def test_no_race(case, tmp_path):
    assert findings(case, tmp_path) == ""


def test_a_missing_barrier_is_found(tmp_path):
    assert "data race" in findings("without_barriers", tmp_path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    assert "Oclgrind" in opencl.describe()["opencl:0"]
    CASES[sys.argv[1]]()
