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
from benchmarks.overheads import empty_cache, in_new_process
from cobnut import distributions as D

FITS, PEER_FITS = {"cuda": 5000, "cpu": 500}, 100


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
    return fits.timings | {"all": time.perf_counter() - started}, len(fits.problems), summary.ess_bulk.min()


def peer_seconds(peer, options):
    count = FITS[options.device]
    first = [own for label, own in shops(count).groupby("shop") if label < PEER_FITS]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shops.json")
        path.write_text(json.dumps([{"N": len(own), "x": own.x.tolist(), "y": own.y.tolist()} for own in first]))
        core, script = str(max(os.sched_getaffinity(0))), Path(__file__).parent / "peers" / "loop.py"
        printed = subprocess.check_output(["taskset", "-c", core, options.peer_python, script, peer, path], text=True)
    return {phase: seconds * count / PEER_FITS for phase, seconds in json.loads(printed.splitlines()[-1]).items()}


def rows(options):
    """The whole call is set beside the peer's whole loop, and sampling beside sampling."""
    runs = {}
    with empty_cache():
        for case in ("empty cache", "kernel cached"):
            runs[case], warned, ess = in_new_process(fit_all, options.device)
            phases = ", ".join(f"{phase} {runs[case][phase]:.2f}" for phase in ("compile", "diagnose"))
            yield row(f"cobnut, {case}", runs[case], None, f"{phases}; {warned} fits warn; smallest ESS {ess:,.0f}")
    for peer in ("stanli", "nutpie") if options.peers is None else options.peers:
        notes = f"extrapolated from {PEER_FITS} fits on one core"
        yield row(peer, peer_seconds(peer, options), runs["empty cache"], notes)


def row(sampler, seconds, ours, notes):
    cells = {"sampler": sampler}
    for phase, title in (("all", "in all"), ("sample", "sampling")):
        cells[f"{title}, s"] = f"{seconds[phase]:.3g}"
        cells[f"lead, {title}"] = f"{seconds[phase] / ours[phase]:.3g}" if ours else ""
    return cells | {"notes": notes}
