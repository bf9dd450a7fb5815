"""What a CSV file of a million rows costs to load, beside `pandas.read_csv`. Run `python -m benchmarks.reading`.

cobnut's side ends when every column that is used is the tensor that a model receives. Each figure is the least of nine
new processes: seconds by the clock, CPU seconds, and the growth of peak memory. The two sides take turns, so that a
busy spell of the machine falls on both.
"""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.overheads import peak_host_bytes
from benchmarks.timing import in_new_process
from cobnut._data.data import Data, entry_names, read_entry

ROWS = 10**6
REPEATS = 9
UNUSED = "unused"  # The name of a column that the model does not ask for.


def files():
    """By name: the table, how it is written, and what pandas must be told to read it."""
    random = np.random.default_rng(1)
    x, y = random.normal(size=(2, ROWS))
    shop = np.array([f"shop {number}" for number in range(1000)], dtype=object)[random.integers(1000, size=ROWS)]
    counts = random.poisson(20, ROWS)
    table = pd.DataFrame({"shop": shop, "n": counts, "x": x, "y": y})
    days = pd.date_range("2020-01-01", periods=1000).strftime("%d.%m.%Y")[random.integers(1000, size=ROWS)]
    german = {"sep": ";", "decimal": ","}
    yield "labels and numbers", table, {}, {}
    yield "two short numbers", pd.DataFrame({"n": counts, "x": x.round(2)}), {}, {}
    yield "quoted, with blanks", table.mask(random.random(table.shape) < 0.01), {"quoting": csv.QUOTE_NONNUMERIC}, {}
    yield "dates, accents, decimal commas", table.assign(day=days, shop=shop + "é"), german, german
    yield "dates, with blanks in the last column", table.assign(day=days.where(random.random(ROWS) > 0.01)), {}, {}
    identifiers = [f"u{number:x}" for number in random.choice(2**40, ROWS, replace=False)]
    timestamps = pd.date_range("2020-01-01", periods=ROWS, freq="37s")
    for name, labels in (("identifiers", identifiers), ("ISO timestamps", timestamps)):
        yield f"{name} that all differ, unused", pd.DataFrame({UNUSED: labels, "x": x, "y": y}), {}, {}
        yield f"{name} that all differ, used", pd.DataFrame({"key": labels, "x": x, "y": y}), {}, {}


def with_cobnut(path):
    data = Data(path)
    return [read_entry(data, name, torch.float64) for name in entry_names(data) if name != UNUSED]


def cost(read, path, options):
    before, started, used = peak_host_bytes(), time.perf_counter(), time.process_time()
    read(path, **options)
    return time.perf_counter() - started, time.process_time() - used, (peak_host_bytes() - before) / 2**20


def least_costs(path, options):
    sides = ((with_cobnut, path, {}), (pd.read_csv, path, options))
    return np.min([[in_new_process(cost, *side) for side in sides] for _ in range(REPEATS)], axis=0)


def main():
    print("| file | seconds | ratio | CPU seconds | ratio | MiB | ratio |\n|---" + "|---:" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.csv")
        for name, table, writing, reading in files():
            table.to_csv(path, index=False, **writing)
            sides = least_costs(path, reading).T
            print(f"| {name} |", *(f"{ours:.3g} | {ours / theirs:.1f} |" for ours, theirs in sides))


if __name__ == "__main__":
    main()
