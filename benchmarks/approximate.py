"""Pathfinder and variational inference beside the default sampler: their errors, and the evaluations that they take.

Run `python -m benchmarks.approximate`. It prints the table of docs/sampling.md. Counts do not depend on the clock.
"""

import argparse
import json
import os
import re
import statistics
import warnings
from pathlib import Path
from unittest import mock

import cobnut as cn
from benchmarks.models import MODELS, read_data
from cobnut._inference.engines.engine import Engine

REGRESSIONS = ("kidiq", "earnings", "sblrc", "diamonds", "arK")
HIERARCHIES = ("radon_mn", "radon_all")
METHODS = {
    "`pathfinder`": (cn.pathfinder, {}),
    "`pathfinder`, `draws=1000`": (cn.pathfinder, {"draws": 1000}),
    "`variational`": (cn.variational, {}),
}


def largest_error(fit, folder, name):
    """Of the means, in the reference's standard deviations."""
    reference = json.loads(Path(folder, name, "reference.json").read_text())["parameters"]
    means = fit.summary()["mean"]
    return max(
        abs(means[re.sub(r"(?<=\[)\d+", lambda number: str(int(number[0]) - 1), label)] - each["mean"]) / each["sd"]
        for label, each in reference.items()
    )


def evaluations(fit):
    """An approximation's counts of gradients, and of evaluations of the density alone."""
    return [int(count.replace(",", "")) for count in re.findall(r"\d[\d,]*", fit.choices["evaluations"])]


def sampler_gradients(model, data, **options):
    """All that `cn.sample` takes. Only its engine counts those of the search and the warm-up."""
    with mock.patch.object(Engine, "progress", autospec=True, side_effect=Engine.progress) as progress:
        cn.sample(model, data, progress=False, **options)
    return int(progress.call_args.args[0].chains.states["evaluations"].sum())


def row(folder, name, seeds, device):
    model, data = MODELS[name], read_data(folder, name)
    nuts = statistics.median(sampler_gradients(model, data, seed=seed, device=device) for seed in seeds)
    cells = [name, f"{nuts:,.0f}"]
    for method, options in METHODS.values():
        fits = [method(model, data, seed=seed, device=device, **options) for seed in seeds]
        gradients, densities = (statistics.median(counts) for counts in zip(*map(evaluations, fits), strict=True))
        error, warned = max(largest_error(fit, folder, name) for fit in fits), sum(bool(fit.warnings) for fit in fits)
        cells.append(f"{error:.2f}; {gradients:,.0f} + {densities:,.0f}" + (f"; {warned} warn" if warned else ""))
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.approximate", description=__doc__)
    add = parser.add_argument
    add("--posteriors", type=Path, default=os.environ.get("COBNUT_POSTERIORS"), help="a folder with MODEL/data.json")
    add("--models", nargs="+", choices=MODELS, default=[*REGRESSIONS, *HIERARCHIES], metavar="MODEL")
    add("--seeds", nargs="+", type=int, default=range(1, 10), help="default: 1 to 9")
    add("--device", default="cpu")
    options = parser.parse_args()
    if not options.posteriors:
        parser.error("give --posteriors, or set COBNUT_POSTERIORS")
    warnings.simplefilter("ignore")
    print("| " + " | ".join(["posterior", "`sample`", *METHODS]) + " |\n|---|---:|" + "---|" * len(METHODS))
    for name in options.models:
        print("| " + " | ".join(row(options.posteriors, name, options.seeds, options.device)) + " |", flush=True)


if __name__ == "__main__":
    main()
