"""Adds to a run's draws what its program generates from them."""

import dataclasses
import time
from collections.abc import Collection

import torch
from torch import Tensor

from cobnut._density.generating import Generation
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import derived_seed
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.options import Options
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.inputs import sum_of_first_draws
from cobnut._results.io.store import Store
from cobnut._runtime import open_target, parse_device
from cobnut._support.source_lines import warn_here


def device_for(name: str) -> torch.device:
    """torch has no OpenCL device, and a run there leaves its draws on the CPU."""
    return found if isinstance(found := parse_device(name), torch.device) else torch.device("cpu")


def with_generated(contents: Contents, generation: Generation, keep: Collection[str] | None = None) -> Contents:
    """`keep` names all that is wanted. The `contents` may hold more, since the generation needs it."""
    started, shape, names = time.perf_counter(), contents.sample_shape, generation.wanted(keep)
    seed, device = derived_seed(contents.facts.seed, "generated"), device_for(contents.facts.device)
    values, warnings = generation.collect(contents.draws, shape, seed, device, names)
    draws = {name: each for name, each in contents.draws.items() if keep is None or name in keep}
    inputs = contents.inputs and dataclasses.replace(contents.inputs, first_draws=sum_of_first_draws(draws | values))
    contents = contents.with_facts(timings=contents.facts.timings | {"generate": time.perf_counter() - started})
    return dataclasses.replace(contents, draws=draws, inputs=inputs).with_generated(values).with_warnings(warnings)


def into_store(store: Store, contents: Contents, generation: Generation, keep: Collection[str] | None) -> list[str]:
    """Writes them a stretch at a time, since they need not fit in memory. Returns any warning."""
    kinds = {name: generation.kinds[name] for name in generation.wanted(keep)}
    seed, device = derived_seed(contents.facts.seed, "generated"), device_for(contents.facts.device)
    with store.writing_generated(kinds, contents.sample_shape) as append:

        def put(_: slice, values: dict[str, Tensor]) -> None:
            append([values[name] for name in kinds])

        return generation.run(contents.draws, contents.sample_shape, seed, device, put)


def simulate(traced: TracedModel, generation: Generation, options: Options, seed: int, started: float) -> Fit:
    """For a program that has no parameters, and only generates."""
    if options.store is not None:
        raise ValueError("The program has no parameters, so there is no run to store. Use fit.save in place of store=.")
    shape, device = (options.settings.chains, options.settings.kept), device_for(str(options.device))
    facts = RunFacts(seed=seed, engine="batched", device=open_target(device).name)
    draws = {name: each.expand(*shape, *each.shape).to(device) for name, each in traced.recorded.items()}
    stats = {"lp": torch.zeros(shape, dtype=traced.dtype, device=device)}
    contents = with_generated(Contents(draws=draws, stats=stats, facts=facts), generation, options.keep)
    for message in contents.facts.warnings:
        warn_here(message)
    contents = contents.with_facts(timings={"sample": time.perf_counter() - started})
    return Fit(attach_data(contents, traced.bound, traced.usage, traced))
