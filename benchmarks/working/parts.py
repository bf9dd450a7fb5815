"""The working models beside NumPyro: a step, a gradient, a fit, and growth with the rows."""

import torch

from benchmarks.results import attempt
from benchmarks.sampling import judge
from benchmarks.working.turns import in_turns
from benchmarks.workloads import (
    FITTED,
    GROWING,
    STEP_CHAINS,
    WORKING,
    WORKING_FIT,
    chosen,
    working_fit,
)

PEER = "numpyro"
GRADIENTS = 4  # Points a call, as a default fit has chains.


def job(side, measure, model, options, **more):
    return {"side": side, "measure": measure, "model": model, "scale": options.scale, "device": options.device} | more


def sides(options):
    return ["ours", *["theirs"] * len(chosen([PEER], options.peers))]


def named(name, options):
    """The targets count only rows of the whole size."""
    return name + f", at {options.scale:g} of the size" * (options.scale != 1)


def timed(model, key, peer, ours, theirs=None):
    row = {"model": model, "seeds": [1], **ours[key], "times": {"cobnut": ours[key]["times"]}}
    if theirs is not None:
        row["times"][peer], row["peer_version"] = theirs[key]["times"], theirs[key]["version"]
    return row


def step_rows(options):
    jobs = {
        model: [job(side, "steps", model, options, counts=STEP_CHAINS) for side in sides(options)]
        for model in chosen(WORKING, options.models)
    }
    for model, found in in_turns(jobs, options):
        for chains in STEP_CHAINS:
            yield attempt(named(f"{model}, {chains} chains", options), timed, model, chains, "NumPyro", *found)


def gradient_rows(options):
    jobs = {
        model: [job(side, "gradients", model, options, count=GRADIENTS) for side in sides(options)]
        for model in chosen(WORKING, options.models)
    }
    for model, found in in_turns(jobs, options):
        yield attempt(named(model, options), timed, model, "gradient", "JAX", *found)


def growth_rows(options):
    scales = options.scale, 10 * options.scale
    jobs = {
        model: [job("ours", "growth", model, options, scale=scale, chains=STEP_CHAINS[0]) for scale in scales]
        for model in chosen(GROWING, options.models)
    }
    for model, found in in_turns(jobs, options):
        yield attempt(named(model, options), lambda both: {"sizes": [each["step"] for each in both]}, found)


def fit_rows(options):
    seeds, jobs = options.seeds or [1], {}
    works = {model: working_fit(model, options.device, dict(options.lengths)) for model in FITTED}
    own = {"ours": {"seeds": seeds, "limit": options.cold_limit}, "theirs": {"seeds": options.peer_seeds or seeds}}
    for model in chosen(FITTED, options.models):
        jobs[model] = [
            job(side, "fits", model, options, work=works[model]._asdict(), **own[side]) for side in sides(options)
        ]

    def row(model, ours, theirs=None):
        facts = {"model": model, "seeds": seeds, **works[model]._asdict(), "shortened": works[model] != WORKING_FIT}
        return facts | {
            "ours": ours["side"],
            "theirs": None if theirs is None else their_side(theirs, own["theirs"]["seeds"], options),
        }

    for model, found in in_turns(jobs, options):
        yield attempt(named(model, options), row, model, *found)


def their_side(results, seeds, options):
    runs = [results[seed] for seed in seeds if seed in results or not results.was_stopped]
    for run in runs:
        run |= judge([torch.from_numpy(block).to(options.device) for block in run.pop("draws")])
    return results["compiled"] | {"runs": runs} | ({"stopped_after": options.peer_limit} if results.was_stopped else {})
