"""Time to the first draw, and growth with the number of rows. Each figure comes from a new process."""

import contextlib
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import cobnut as cn
from benchmarks.models import radon_mn, read_data
from cobnut import distributions as D


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, COBNUT_CACHE_DIR=folder):
        yield Path(folder)


def prepare(environment):
    os.environ.update(environment)
    warnings.simplefilter("ignore")


def in_new_process(function, *arguments):
    # A spawned process would inherit this one's peak memory. The fork server is small, but keeps its first environment.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), prepare, (dict(os.environ),)) as pool:
        return pool.submit(function, *arguments).result()


def first_draw(folder, device, shuffled):
    """Seconds for tracing, compiling, starting the device and 1,000 warm-up iterations."""
    data = read_data(folder, "radon_mn")
    if shuffled:
        generator = torch.Generator().manual_seed(1)
        floor, log_radon = torch.randn(2, 919, generator=generator)
        data = {
            "J": 85,
            "county_idx": torch.randint(85, (919,), generator=generator),
            "floor_measure": floor,
            "log_radon": log_radon,
        }
    started = time.perf_counter()
    cn.sample(radon_mn, data, chains=4 if device == "cpu" else 1024, draws=1, seed=1, device=device, progress=False)
    return time.perf_counter() - started


def start_rows(folder, device):
    with empty_cache() as cache:
        for case, shuffled in (("empty cache", False), ("new values of the same shapes", True)):
            before = set(cache.iterdir())
            seconds = in_new_process(first_draw, folder, device, shuffled)
            yield {
                "case": case,
                "seconds": f"{seconds:.1f}",
                "kernels compiled": str(len(set(cache.iterdir()) - before)),
            }


def varying_intercepts(m, group, x, y):
    alpha = m.param("alpha", D.Normal(m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(1))), shape=1000)
    mean = alpha[group] + m.param("slope", D.Normal(0, 1)) * x
    m.observe("y", D.Normal(mean, m.param("sigma", D.HalfNormal(1))), y)


def peak_host_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def scaling(rows, device):
    generator = torch.Generator().manual_seed(1)
    x, noise = torch.randn(2, rows, generator=generator, dtype=torch.float64)
    group = torch.randint(1000, (rows,), generator=generator)
    data = {"group": group, "x": x, "y": group.double().sin() + x / 2 + noise}
    torch.zeros(1, device=device)
    before = peak_host_mib()
    # With one step a draw, every iteration does the same work, whatever the posterior.
    draws = 2 * 10**8 // (rows + 10**4)
    fit = cn.sample(
        varying_intercepts,
        data,
        warmup=0,
        draws=draws,
        max_depth=1,
        keep="mu",
        seed=1,
        device=device,
        progress=False,
    )
    return {
        "rows": f"{rows:,}",
        "compile, s": f"{fit.timings['compile']:.1f}",
        "µs for a step of all chains": f"{1e6 * fit.timings['sample'] / draws:,.0f}",
        "peak host memory added, MiB": f"{peak_host_mib() - before:,.0f}",
    } | ({"peak device memory, MiB": f"{torch.cuda.max_memory_allocated() / 2**20:,.1f}"} if device == "cuda" else {})


def scaling_rows(device):
    for rows in (10**4, 10**5, 10**6):
        with empty_cache():
            yield in_new_process(scaling, rows, device)
