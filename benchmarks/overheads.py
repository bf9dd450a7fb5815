"""Time to the first draw, and growth with the number of rows. Each figure comes from a new process."""

import itertools
import resource
import time

import torch

import cobnut as cn
from benchmarks.models import radon_mn, read_data
from benchmarks.results import attempt
from benchmarks.timing import EVERY_ROW, empty_cache, in_new_process, visiting
from cobnut import distributions as D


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


def start_rows(options):
    def measure(cache, shuffled):
        before = set(cache.iterdir())
        seconds = in_new_process(first_draw, options.posteriors, options.device, shuffled)
        return {"seeds": [1], "seconds": seconds, "kernels_compiled": len(set(cache.iterdir()) - before)}

    with empty_cache() as cache:
        yield attempt("empty cache", measure, cache, False)
        yield attempt("new values of the same shapes", measure, cache, True)


def varying_intercepts(m, group, x, y):
    alpha = m.param("alpha", D.Normal(m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(1))), shape=1000)
    mean = alpha[group] + m.param("slope", D.Normal(0, 1)) * x
    m.observe("y", D.Normal(mean, m.param("sigma", D.HalfNormal(1))), y)


def peak_host_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10


def scaling(rows, device, every_row):
    generator = torch.Generator().manual_seed(1)
    x, noise = torch.randn(2, rows, generator=generator, dtype=torch.float64)
    group = torch.randint(1000, (rows,), generator=generator)
    data = {"group": group, "x": x, "y": group.double().sin() + x / 2 + noise}
    torch.zeros(1, device=device)
    before = peak_host_bytes()
    # With one step a draw, every iteration does the same work, whatever the posterior.
    draws = 2 * 10**8 // (rows + 10**4)
    options = {"warmup": 0, "draws": draws, "max_depth": 1, "keep": "mu", "seed": 1, "progress": False}
    with visiting(every_row):
        fit = cn.sample(varying_intercepts, data, device=device, **options)
    return {
        "seeds": [1],
        "compile_seconds": fit.timings["compile"],
        "step_seconds": fit.timings["sample"] / draws,
        "host_bytes": peak_host_bytes() - before,
        "device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None,
    }


def scaling_rows(options):
    for every_row, rows in itertools.product((False, True), (10**4, 10**5, 10**6)):
        with empty_cache():
            name = f"{rows:,} rows{EVERY_ROW * every_row}"
            yield attempt(name, in_new_process, scaling, rows, options.device, every_row)
