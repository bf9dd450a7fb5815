"""One side's process for one working model. It compiles, waits for its turn, and measures.

`python -m benchmarks.working.worker FOLDER` reads FOLDER/job.pickle, and adds each result to FOLDER/results.pickle.
This file needs neither torch nor JAX, since each side's environment may lack the other's.
"""

import functools
import importlib
import math
import pickle
import sys
import time
import traceback
import warnings
from pathlib import Path

REPEATS, LEAST_SECONDS = 3, 0.05
DEPTH, STEP_SIZE = 5, 1e-7  # Steps this short never turn back, so every tree has this depth.
TREE_STEPS = 2**DEPTH - 1


def time_units(work):
    """Seconds a unit, in each of a few batches. `work(n)` does about n pieces, and returns its count of units."""

    def batch(count):
        started = time.perf_counter()
        return work(count), time.perf_counter() - started

    batch(1)
    count, (units, seconds) = 1, batch(1)
    while seconds < LEAST_SECONDS:
        count = math.ceil(count * min(1.5 * LEAST_SECONDS / seconds, 100))
        units, seconds = batch(count)
    return [seconds / units, *(seconds / units for units, seconds in (batch(count) for _ in range(REPEATS - 1)))]


def main(folder):
    job = pickle.loads((folder / "job.pickle").read_bytes())

    @functools.cache
    def wait():
        """Returns how many seconds it waited."""
        started = time.perf_counter()
        (folder / "ready").touch()
        if not sys.stdin.readline():
            sys.exit("The benchmark ended before this side's turn.")
        return time.perf_counter() - started

    def save(key, result):
        with (folder / "results.pickle").open("ab") as file:
            file.write(pickle.dumps((key, result)))

    warnings.simplefilter("ignore")
    try:
        side = importlib.import_module(f"benchmarks.working.{job.pop('side')}")
        for key, result in getattr(side, job.pop("measure"))(wait, **job):
            save(key, result)
    except Exception as error:
        traceback.print_exception(error)
        save("error", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
