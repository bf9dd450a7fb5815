"""cobnut's side of the working models. Each function is a worker's `measure`, and yields results with their keys."""

import _thread
import contextlib
import re
import threading
import time
from pathlib import Path
from unittest import mock

import torch

import cobnut as cn
from benchmarks.sampling import describe
from benchmarks.working import datasets, in_cobnut, points
from benchmarks.working.worker import DEPTH, STEP_SIZE, TREE_STEPS, time_units
from benchmarks.workloads import GOAL_ESS, GOAL_RHAT
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.run.choices import start_engine
from cobnut._inference.run.job import Job
from cobnut._inference.run.options import starts_of
from cobnut._runtime import parse_device


def stepping(model, data, counts, device):
    """For each number of chains, the engine that `cn.sample` would choose, with steps too short to turn back."""
    traced = TracedModel(getattr(in_cobnut, model), data, torch.float64, may_centre=True)
    starts = starts_of(traced, max(counts), points.make(model, data, max(counts)))
    nuts, names = NutsSettings(max_depth=DEPTH, fixed_step=STEP_SIZE), [*traced.shapes][-1:]
    for chains in counts:
        settings = Settings(chains, 0, 2**20, seed=1, thin=2**20)
        yield start_engine(traced, settings, nuts, names, starts[:chains], parse_device(device), "auto", "diagonal")[0]


def time_steps(engine):
    def work(trees):
        engine.advance(trees * TREE_STEPS)
        if engine.device.type == "cuda":
            torch.cuda.synchronize()
        return trees * TREE_STEPS

    while not engine.progress().slowest:  # The chains take up their starts, and end a first tree.
        if engine.failed:
            raise RuntimeError("The density or its gradient is not finite at a starting point.")
        work(1)
    before, times, after = engine.chains.states, time_units(work), engine.progress().states
    taken, trees = (after[name] - before[name] for name in ("evaluations", "iteration"))
    if (taken != TREE_STEPS * trees).any() or not trees.all():
        raise RuntimeError(f"Some trees did not have {TREE_STEPS} steps.")
    return {"times": times, "engine": engine.name, "lanes": engine.lanes}


def steps(wait, model, scale, device, counts):
    engines = list(stepping(model, datasets.make(model, scale), counts, device))
    wait()
    for chains, engine in zip(counts, engines, strict=True):
        yield chains, time_steps(engine)


def gradients(wait, model, scale, device, count):
    data = datasets.make(model, scale)
    density = cn.compile(getattr(in_cobnut, model), data, device=device)
    q = density.unconstrain(points.make(model, data, count))

    def work(calls):
        for _ in range(calls):
            density.log_density_and_gradient(q)
        return calls * count

    wait()
    yield "gradient", {"times": time_units(work), "engine": density.engine}


def peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 2**10


def growth(wait, model, scale, device, chains):
    data, before = datasets.make(model, scale), peak_bytes(device)
    (engine,) = stepping(model, data, [chains], device)
    wait()
    yield "step", time_steps(engine) | {"bytes": peak_bytes(device) - before}


@contextlib.contextmanager
def sampling_in_turn(wait, limit):
    """`cn.sample` waits between compiling and sampling, and is interrupted after `limit` seconds of the latter."""
    alarm, sample = threading.Timer(limit, _thread.interrupt_main), Job._sample

    def later(*arguments):
        wait()
        alarm.start()
        try:
            return sample(*arguments)
        finally:
            alarm.cancel()

    with mock.patch.object(Job, "_sample", later):
        yield


def is_usable(fit):
    summary = fit.summary()
    return bool(summary[["ess_bulk", "ess_tail"]].min(axis=None) >= GOAL_ESS and summary["r_hat"].max() <= GOAL_RHAT)


def fits(wait, model, scale, device, work, seeds, limit):
    """The usable answer comes first, while the cache is empty. It always has the default lengths."""
    function, data, options = getattr(in_cobnut, model), datasets.make(model, scale), {"progress": False}
    with sampling_in_turn(wait, limit):
        started = time.perf_counter()
        fit = cn.sample(function, data, ess=GOAL_ESS, seed=seeds[0], device=device, **options)
        seconds = time.perf_counter() - started - wait()
    answer = {"seconds": seconds, "draws": fit.stats["lp"].shape[1], "is_usable": fit.complete and is_usable(fit)}
    side = {"answer": answer, "compile_seconds": fit.timings["compile"], "engine": fit.engine, "runs": []}
    for seed in seeds:
        fit = cn.sample(function, data, **work, seed=seed, device=device, **options)
        side["runs"].append(describe(model, fit))
    yield "side", side
