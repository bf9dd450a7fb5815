"""What "auto" chooses, beside each manual choice; and OpenCL beside CUDA."""

import _thread
import functools
import threading
from unittest import mock

import torch

import cobnut as cn
from benchmarks import large
from benchmarks.models import MODELS, read_data
from benchmarks.results import attempt
from benchmarks.sampling import parameters, smallest_ess
from benchmarks.timing import time_work
from benchmarks.workloads import METRIC_SEEDS, POSTERIORS, WORKLOADS, chosen
from cobnut._density.traced import TracedModel
from cobnut._inference.run.job import Job
from cobnut._inference.run.options import starts_of

METRICS = ("diagonal", "dense", "low_rank")
PATIENCE = 5  # A manual metric gets this many times the automatic one's sampling, and some seconds to start.


def run(name, data, work, seed=1, **options):
    return cn.sample(MODELS[name], data, **work._asdict(), seed=seed, progress=False, **options)


def rate(name, fit):
    return smallest_ess(parameters(name, fit)) / fit.timings["sample"]


def traced_and_start(name, options):
    """A reference posterior starts at a typical point, since the cost of a step may depend on where it is."""
    if name == "logistic":
        return TracedModel(large.logistic, large.logistic_data(), torch.float64), None
    if name == "hierarchy":
        return TracedModel(large.hierarchy, large.hierarchy_data(10**6), torch.float64), None
    if name == "robust":
        return TracedModel(large.robust, large.hierarchy_data(50_000, large.FEW_GROUPS), torch.float64), None
    data = read_data(options.posteriors, name)
    traced, fit = TracedModel(MODELS[name], data, torch.float64), run(name, data, WORKLOADS["cpu"], device="cpu")
    return traced, {each: fit[each][0, -1] for each in traced.free_shapes}


def step_row(prepared, chains, options):
    traced, init = prepared()
    starts, steps = starts_of(traced, chains, init), {}
    for device in sorted({"cpu", options.device}):
        for engine in ("fused", "batched"):
            advance = large.stepping(traced, chains, device, engine, starts).advance
            steps[f"{engine} on {device}"] = time_work(advance, device)
    auto = large.stepping(traced, chains, "auto" if options.device == "cuda" else "cpu")
    return {"seeds": [1], "step_seconds": steps, "auto": f"{auto.name} on {auto._target.device.type}"}


def step_rows(options):
    """Each way takes the same steps to the same posterior, so a step's time decides."""
    counts = dict.fromkeys([*POSTERIORS, "robust"], sorted({4, WORKLOADS[options.device].chains}))
    counts |= {"logistic": (4, 64), "hierarchy": (4,)}
    for name in chosen(counts, options.models):
        prepared = functools.cache(functools.partial(traced_and_start, name, options))
        for chains in counts[name]:
            yield attempt(f"{name}, {chains:,} chains", step_row, prepared, chains, options)


def rate_within(seconds, name, data, work, **options):
    """Zero if it is stopped."""
    run(name, data, work._replace(warmup=0, draws=64), max_depth=1, **options)  # Compiles.
    alarm = threading.Timer(seconds, _thread.interrupt_main)
    alarm.start()
    try:
        fit = run(name, data, work, **options)
    finally:
        alarm.cancel()
    return rate(name, fit) if fit.complete else 0


def metric_row(name, options):
    data, device = read_data(options.posteriors, name), options.device
    work, seeds = WORKLOADS[device], options.seeds or METRIC_SEEDS[device]
    fits = [run(name, data, work, seed, device=device) for seed in (seeds[0], *seeds)][1:]
    limit = PATIENCE * fits[0].timings["sample"] + fits[0].timings["compile"] + 2
    rates = {
        metric: [rate_within(limit, name, data, work, seed=seed, metric=metric, device=device) for seed in seeds]
        for metric in METRICS
    }
    rates["auto"] = [rate(name, fit) for fit in fits]
    return {"seeds": list(seeds), "ess_a_second": rates, "auto": fits[0].metric}


def metric_rows(options):
    for name in chosen(POSTERIORS, options.models):
        yield attempt(name, metric_row, name, options)


def opencl_row(name, options):
    data, seconds = read_data(options.posteriors, name), {}
    for device in ("cuda", "opencl"):
        with mock.patch.object(Job, "_diagnosed", lambda job, result, *_: result):  # Not timed, and slow on the host.
            fits = (run(name, data, WORKLOADS["cuda"], device=device, engine="fused") for _ in range(4))
            seconds[device] = [fit.timings["sample"] for fit in fits][1:]
    return {"seeds": [1], "sample_seconds": seconds}


def opencl_rows(options):
    yield attempt("radon_mn", opencl_row, "radon_mn", options)
