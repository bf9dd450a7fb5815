"""NUTS beside its peers. A row holds one peer's side of one model, and cobnut's from the same run and lengths.

A side has `runs`, one a seed; `compile_seconds`; and `cold`, the tries from a cold start, of which the last counts.
"""

import contextlib
import functools
import time

from benchmarks.peer_process import PeerProcess
from benchmarks.results import attempt, failure
from benchmarks.sampling import run_cobnut
from benchmarks.timing import empty_cache, in_new_process
from benchmarks.workloads import PEER_SEEDS, POSTERIORS, SEEDS, chosen, peers_of, reaches_goal, workload_of

MOST_DOUBLINGS = 5  # Chains in different modes never agree, and their draws would fill the memory.


def rows(options):
    known = (*POSTERIORS, *["logistic"] * (options.device == "cuda"))
    for model in chosen(known, options.models):
        try:
            yield from model_rows(model, options)
        except Exception as error:
            yield failure(f"{model}, cobnut", error)


def model_rows(model, options):
    peers = peers_of(model, options.device, options.peers)
    works = {each: workload_of(model, each, options.device, dict(options.lengths)) for each in ("cobnut", *peers)}
    whole, seeds = works["cobnut"], options.seeds or SEEDS
    ours = our_sides(model, options, list(dict.fromkeys(works.values())), seeds)
    retry_cold(ours[whole], whole, options, lambda work: our_sides(model, options, [work], seeds[:1])[work])

    def row(sampler, measure=dict):
        work = works[sampler]
        facts = {"model": model, "sampler": sampler, **work._asdict(), "shortened": work != whole}
        return facts | {"ours": ours[work] | {"cold": ours[whole]["cold"]}} | measure()

    yield attempt(f"{model}, cobnut", row, "cobnut")
    seeds = options.peer_seeds or options.seeds or PEER_SEEDS[options.device]
    with contextlib.ExitStack() as stack:
        waiting = {}
        for peer in peers if options.device == "cuda" else ():  # They compile together, and then sample in turn.
            waiting[peer] = PeerProcess(peer, model, works[peer], seeds, options, wait=True)
            stack.callback(waiting[peer].close)
        for process in waiting.values():
            process.wait_until_ready()
        for peer in peers:
            measure = functools.partial(their_side, peer, model, works[peer], seeds, options, waiting.get(peer))
            yield attempt(f"{model}, {peer}", row, peer, measure)


def our_sides(model, options, works, seeds):
    with empty_cache():
        arguments = model, options.posteriors, options.device, works, seeds, time.time()
        return in_new_process(run_cobnut, *arguments, method="spawn")


def their_side(peer, model, work, seeds, options, waiting):
    def run(work, seeds):
        with contextlib.closing(PeerProcess(peer, model, work, seeds, options)) as process:
            return process.side()

    side = waiting.side() if waiting else run(work, seeds)
    if side:
        retry_cold(side, work, options, lambda longer: run(longer, seeds[:1]))
    return {"theirs": side}


def retry_cold(side, work, options, run):
    """On the CPU, doubles the kept draws until the goal is met or the tries together would pass the limit."""
    tries = side["cold"]
    if options.device != "cpu" or not tries:
        return
    sampling = side["runs"][0]["seconds"]
    while not reaches_goal(tries[-1]):
        spent, likely = sum(each["seconds"] for each in tries), tries[-1]["seconds"] + sampling
        if spent + likely > options.cold_limit or len(tries) > MOST_DOUBLINGS:
            return
        work = work._replace(draws=2 * work.draws)
        if not (longer := run(work))["cold"]:
            return
        tries += longer["cold"]
        sampling = longer["runs"][0]["seconds"]
