"""How a call is timed, and how it gets a new process and an empty cache."""

import contextlib
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from cobnut._compiler.rewrites import least_squares

REPEATS = 5
EVERY_ROW = ", every row visited"  # Ends the name of a row that was measured under `visiting`.


def time_work(work, device, least=0.02):
    """Seconds a call, in each of five batches of `least` seconds or more. `work(n)` makes n calls.

    A batch includes the host's work, and ends when the device does.
    """

    def batch(count):
        started = time.perf_counter()
        work(count)
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    batch(1)
    count = 1
    while (first := batch(count)) < least:
        count *= 2
    return [first / count, *(batch(count) / count for _ in range(REPEATS - 1))]


def time_call(call, device):
    def work(count):
        for _ in range(count):
            call()

    return time_work(work, device)


def time_sides(calls, device):
    """The part of a row from which the report takes a lead."""
    return {"times": {side: time_call(call, device) for side, call in calls.items()}}


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, COBNUT_CACHE_DIR=folder):
        yield Path(folder)


def visiting(every_row):
    """A normal regression's rows are condensed before sampling. This stands for likelihoods that are not."""
    return mock.patch.object(least_squares, "FEWEST_ROWS", math.inf) if every_row else contextlib.nullcontext()


def prepare(environment):
    os.environ.update(environment)
    warnings.simplefilter("ignore")


def in_new_process(function, *arguments, method="forkserver"):
    # A spawned process would inherit this one's peak memory. The fork server is small, but keeps its first environment.
    with ProcessPoolExecutor(1, multiprocessing.get_context(method), prepare, (dict(os.environ),)) as pool:
        return pool.submit(function, *arguments).result()
