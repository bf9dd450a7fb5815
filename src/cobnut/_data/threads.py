"""Work on a long file that NumPy or Arrow does outside the interpreter's lock, and so can do on several cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(len(items), cores, 8)) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(workers) as pool:
        return [*pool.map(function, items)]
