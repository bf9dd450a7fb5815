"""Thousands of small regressions in one launch, beside a loop over a CPU peer."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import cobnut as cn
from benchmarks.results import attempt
from benchmarks.timing import empty_cache, in_new_process
from benchmarks.workloads import chosen
from cobnut import distributions as D

FITS, PEER_FITS = {"cuda": 5000, "cpu": 500}, 100
PRINT_VERSION = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"


def shop(m, x, y):
    a, b = m.param("a", D.Normal(0, 10)), m.param("b", D.Normal(0, 10))
    m.observe("y", D.Normal(a + b * (x - x.mean()), m.param("sigma", D.HalfNormal(5))), y)


def shops(count):
    random = np.random.default_rng(1)
    label = np.repeat(np.arange(count), random.integers(20, 201, count))
    a, b, centre, log_sigma = random.normal(size=(4, count))[:, label]
    x = random.normal(centre)
    return pd.DataFrame({"shop": label, "x": x, "y": random.normal(a + b * x, np.exp(log_sigma / 2))})


def fit_all(device):
    """From a data frame to the summary of every fit, in a process that has not yet touched the device."""
    rows, started = shops(FITS[device]), time.perf_counter()
    fits = cn.sample_many(shop, rows, by="shop", seed=1, device=device, progress=False)
    summary = fits.summary()
    return {
        "seeds": [1],
        "fits": FITS[device],
        "times": {"cobnut": [time.perf_counter() - started]},
        **{f"{phase}_seconds": fits.timings[phase] for phase in ("compile", "sample", "diagnose")},
        "warned": len(fits.problems),
        "ess": float(summary.ess_bulk.min()),
    }


def peer_row(peer, ours, options):
    """The whole call is set beside the peer's whole loop, and sampling beside sampling."""
    count = FITS[options.device]
    first = [own for label, own in shops(count).groupby("shop") if label < PEER_FITS]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shops.json")
        path.write_text(json.dumps([{"N": len(own), "x": own.x.tolist(), "y": own.y.tolist()} for own in first]))
        core, script = str(max(os.sched_getaffinity(0))), Path(__file__).parent / "peers" / "loop.py"
        printed = subprocess.check_output(["taskset", "-c", core, options.peer_python, script, peer, path], text=True)
    version = subprocess.check_output([options.peer_python, "-c", PRINT_VERSION, peer], text=True)
    seconds, scale = json.loads(printed.splitlines()[-1]), count / PEER_FITS
    return {
        "seeds": [1],
        "fits": count,
        "timed_fits": PEER_FITS,
        "peer_version": f"{peer} {version.strip()}",
        "times": ours["times"] | {peer: [seconds["all"] * scale]},
        "sample_seconds": seconds["sample"] * scale,
        "our_sample_seconds": ours["sample_seconds"],
    }


def rows(options):
    with empty_cache():
        yield (ours := attempt("cobnut, empty cache", in_new_process, fit_all, options.device))
        if "error" in ours:
            return
        yield attempt("cobnut, kernel cached", in_new_process, fit_all, options.device)
    for peer in chosen(("stanli", "nutpie"), options.peers):
        yield attempt(f"a loop over {peer}", peer_row, peer, ours, options)
