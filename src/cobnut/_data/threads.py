"""Work on a long file that NumPy or Arrow does outside the interpreter's lock, and so can do on several cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(len(items), cores, 8)) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(workers) as pool:
        return [*pool.map(function, items)]


def in_pieces(function: Callable[[Any], np.ndarray], rows: Any) -> np.ndarray:
    """A function that takes each row by itself, of all the rows. A piece stays in the processor's cache."""
    step = 2**16
    return np.concatenate(map_in_threads(function, [rows[at : at + step] for at in range(0, len(rows) or 1, step)]))
