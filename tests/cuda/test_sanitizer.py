"""Runs every kind of kernel under NVIDIA's compute-sanitizer, which reports races and accesses out of bounds."""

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
from cobnut._inference.engines import batched
from cobnut._runtime import open_target, prelude
from cobnut._runtime.cuda import Cuda
from cobnut._special.tails import log_beta_tail, log_gamma_tail
from cobnut.linalg._blocked_sweep import Record, bound_sweep
from tests.devices import needs_cuda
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
    needs_cuda,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer"),
]
OUR_KERNELS = "^(run|run_chains|run_stage[0-9]+|advance_chains|compute_rows|sweep_block|start_blocks|mirror)$"
SHORT = {"chains": 3, "draws": 3, "max_depth": 3, "seed": 1, "device": "cuda", "progress": False}


def teams_of(lanes):
    return mock.patch.object(Cuda, "lanes", lambda *_: lanes)


def fused(lanes):
    with teams_of(lanes):
        cn.sample(everything, DATA, warmup=0, engine="fused", **SHORT)
        for metric in ("dense", "low_rank"):
            assert cn.sample(correlated, warmup=30, engine="fused", metric=metric, **SHORT).metric == metric
        fit = cn.sample(two_modes_and_a_wall, warmup=100, engine="fused", **SHORT | {"draws": 30})
        assert "jumped" in fit.choices["modes"] and fit.stats["n_refinements"].any()


def densities(model):
    for engine in ("fused", "batched"):
        density = cn.compile(model, DATA, device="cuda", engine=engine)
        q = torch.full((3, density.dim), 0.1, dtype=torch.float64, device="cuda")
        assert density.log_density_and_gradient(q)[0].isfinite().all()


def stages():
    for chains in (3, 128):
        traced, compiled = as_on_a_gpu(crossed, CROSSED, "cuda", chains=chains)
        assert compiled(torch.full((3, traced.dim), 0.1, dtype=torch.float64, device="cuda"))[1].isfinite().all()


def rows(m, y):
    m.observe("y", D.Poisson(m.param("z", D.Normal(0, 1), shape=len(y)).exp()), y)


def few_chains(engine, size):
    with mock.patch.object(batched, "capture", lambda *_: None):
        cn.sample(rows, {"y": torch.arange(size) % 5}, warmup=1, engine=engine, init={"z": torch.zeros(size)}, **SHORT)


def in_batches():
    with mock.patch.object(batched, "capture", lambda *_: None):  # A graph needs torch's pool of memory.
        cn.sample(correlated, warmup=30, engine="batched", metric="low_rank", **SHORT)
        fit = cn.sample(rows, {"y": torch.arange(40_001) % 5}, warmup=1, engine="batched", **SHORT)
    assert int(fit.choices["team"].split()[0]) > 1024  # More than one block has.


def many():
    def model(m, y):
        m.observe("y", D.Normal(m.param("z", D.Normal(0, 1), shape=len(y)), 1), y)

    rows = {"shop": [0] * 40 + [1] * 50, "y": torch.linspace(0, 1, 90)}
    assert len(cn.sample_many(model, rows, by="shop", warmup=20, **SHORT)) == 2


def operations(dtype):
    x, R = torch.logspace(-1, 3, 3 * 701, dtype=dtype, device="cuda").view(3, -1).requires_grad_(), cn.random
    p = x.detach() / 1001
    results = [R.gamma(x), R.log_gamma(x.T), R.beta(x, x), R.dirichlet(x), R.dirichlet(x[:, :5])]
    results += [D.Gamma(x, x).rsample(), D.LKJCholesky(3, x).log_prob(R.lkj_cholesky(3, x))]
    results += [log_gamma_tail(x, x, True), log_beta_tail(x, x, p, True), D.Poisson(x).log_prob(R.poisson(x.detach()))]
    results += [cn.losses.gaussian_nll_loss(x, x[0], x, reduction=each) for each in ("mean", "none")]
    sum(each.sum() for each in results).backward()
    R.binomial(x.detach().round(), p), R.gamma_grad(x, x), R.beta_grad(x, x, p)
    cn.check()


def inverses():
    for size in (1, 7, 33, 130):
        matrices = torch.randn(3, size, size, dtype=torch.float64, device="cuda").tril(-1)
        for scale in (0.01, 100):  # The second loses digits, and is done again by substitution.
            cn.linalg.tri_inverse(scale * matrices, unit_diagonal=True)
    matrices = torch.eye(150, dtype=torch.float64, device="cuda").repeat(2, 2, 1, 1)
    bound_sweep(matrices, matrices.new_empty(2, 2, Record.in_blocks(150, torch.float64).size))()


def planted():
    body = """KERNEL(run, GLOBAL real *values) {
        SHARED_ARRAY(real, cells, LANES);
        cells[LANE] = LANE;
        values[LANE + 1] = ((volatile real *)cells)[LANES - 1 - LANE];
    }"""
    target = open_target(torch.device("cuda", 0))
    target.load(prelude(target.dialect, torch.float64, 64) + body, "run", 64)(1, target.allocate((64,), torch.float64))


CASES = {
    "fused, a warp": lambda: fused(32),
    "fused, a block": lambda: fused(128),
    "densities": lambda: densities(everything),
    "loops": lambda: densities(loops),
    "layers": lambda: densities(layers),
    "stages": stages,
    "covariances": lambda: densities(covariances),
    "batched": in_batches,
    "a cluster": lambda: few_chains("batched", 1101),
    "fused, much shared memory": lambda: few_chains("fused", 7001),
    "many": many,
    "operations, float32": lambda: operations(torch.float32),
    "operations, float64": lambda: operations(torch.float64),
    "inverses": inverses,
    "planted": planted,
}


def sanitized(tool, case):
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", f"regex={OUR_KERNELS}", "--error-exitcode", "99"]
    command += ["--print-limit", "5", "--report-api-errors", "no", sys.executable, "-m", "tests.cuda.test_sanitizer"]
    # In torch's pool, an access past a tensor's end would land in memory that is also allocated.
    settings = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run([*command, case], env=settings, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("case", [*CASES][:-1])
def test_nothing_is_found(tool, case):
    result = sanitized(tool, case)
    assert result.returncode == 0 and "Warning:" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("tool, finding", [("memcheck", "Invalid __global__ write"), ("racecheck", "Race reported")])
def test_a_planted_fault_is_found(tool, finding):
    assert finding in sanitized(tool, "planted").stdout


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    CASES[sys.argv[1]]()
    torch.cuda.synchronize()
