"""What "auto" chooses, beside each manual choice; and OpenCL beside CUDA."""

import _thread
import threading
import warnings
from unittest import mock

import torch

import cobnut as cn
from benchmarks import large
from benchmarks.models import MODELS, read_data
from benchmarks.speed import DERIVED, smallest_ess
from cobnut._inference.options import starts_of
from cobnut._model.traced import TracedModel

NAMES = ("eight_schools", "radon_mn", "kidiq", "irt_2pl", "diamonds")
NAMES += ("garch11", "arma11", "hmm_example", "lotka_volterra", "gp_pois_regr")
LENGTHS = {4: 1000, 1024: 500}  # Of warm-up, and of the kept draws, by the number of chains.
METRICS = ("diagonal", "dense", "low_rank")
PATIENCE = 5  # A manual metric gets this many times the automatic one's sampling, and some seconds to start.


def ways(options):
    return [(device, engine) for device in sorted({"cpu", options.device}) for engine in ("fused", "batched")]


def chain_counts(options):
    return tuple(LENGTHS) if options.device == "cuda" else (4,)


def run(name, data, chains, seed=1, **options):
    length = LENGTHS[chains]
    with warnings.catch_warnings(action="ignore"):
        return cn.sample(MODELS[name], data, chains=chains, warmup=length, draws=length, seed=seed, **options)


def rate(name, fit):
    return smallest_ess(fit[each] for each in fit if each not in DERIVED.get(name, [])) / fit.timings["sample"]


def step_row(name, traced, chains, options, init=None):
    starts = starts_of(traced, chains, init)
    steps = {
        (device, engine): large.seconds_a_call(
            large.stepping(traced, chains, device, engine, starts).advance, device, least=0.03
        )
        for device, engine in ways(options)
    }
    chosen = large.stepping(traced, chains, "auto" if options.device == "cuda" else "cpu")
    way = chosen._target.device.type, chosen.name
    return {
        "model": name,
        "chains": f"{chains:,}",
        **{f"{engine} on {device}": f"{1e6 * seconds:,.1f}" for (device, engine), seconds in steps.items()},
        "auto": f"{way[1]} on {way[0]}",
        "times the best": f"{steps[way] / min(steps.values()):.2f}",
    }


def step_rows(options):
    """Each way takes the same steps to the same posterior, so a step's time decides. It is timed at a typical point."""
    for name in options.models or (*NAMES, "logistic", "hierarchy"):
        if name == "logistic":
            traced = TracedModel(large.logistic, large.logistic_data(), torch.float64)
            yield from (step_row(name, traced, chains, options) for chains in (4, 64))
        elif name == "hierarchy":
            yield step_row(name, TracedModel(large.hierarchy, large.hierarchy_data(10**6), torch.float64), 4, options)
        else:
            data = read_data(options.posteriors, name)
            traced, fit = TracedModel(MODELS[name], data, torch.float64), run(name, data, 4, device="cpu")
            for chains in chain_counts(options):
                yield step_row(name, traced, chains, options, {each: fit[each][0, -1] for each in traced.free_shapes})


def rate_within(seconds, name, data, chains, **options):
    cn.sample(MODELS[name], data, chains=chains, warmup=0, draws=64, max_depth=1, **options)  # Compiles.
    alarm = threading.Timer(seconds, _thread.interrupt_main)
    alarm.start()
    fit = run(name, data, chains, **options)
    alarm.cancel()
    return rate(name, fit) if fit.complete else 0


def metric_rows(options):
    for name in options.models or NAMES:
        data, (chains,) = read_data(options.posteriors, name), chain_counts(options)[-1:]
        seeds, common = options.seeds or (1, 2, 3)[: 3 if chains == 4 else 1], {"device": options.device}
        fits = [run(name, data, chains, seed, **common) for seed in (seeds[0], *seeds)][1:]
        limit = PATIENCE * fits[0].timings["sample"] + fits[0].timings["compile"] + 2
        with warnings.catch_warnings(action="ignore"):
            rates = {
                metric: [rate_within(limit, name, data, chains, seed=seed, metric=metric, **common) for seed in seeds]
                for metric in METRICS
            }
        rates["auto"] = [rate(name, fit) for fit in fits]
        medians = {metric: sorted(each)[len(each) // 2] for metric, each in rates.items()}
        yield {
            "model": name,
            **{metric: f"{each:,.0f}" if each else "stopped" for metric, each in medians.items()},
            "auto took": fits[0].metric,
            "the best over auto": f"{max(medians.values()) / medians['auto']:.2f}",
        }


def opencl_rows(options):
    for name in options.models or ("radon_mn",):
        data, seconds = read_data(options.posteriors, name), {}
        for device in ("cuda", "opencl"):
            with mock.patch("cobnut._inference.job.Job._diagnose"):  # Not timed, and slow on the host.
                fit = [run(name, data, 1024, device=device, engine="fused") for _ in range(2)][-1]
            seconds[device] = fit.timings["sample"]
        yield {
            "model": name,
            **{f"{device}, s": f"{each:.3f}" for device, each in seconds.items()},
            "ratio": f"{seconds['opencl'] / seconds['cuda']:.2f}",
        }
