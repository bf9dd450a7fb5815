"""Measures some parts, adds their rows to FOLDER/<device>.json, and prints a summary of all that is there."""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import models, results
from benchmarks.machine import describe_run
from benchmarks.stan import corpus, measures
from benchmarks.stan.summary import summary

PARTS = ("fits", "stanli", "cmdstan", "gradients", "start", "twins", "steps", "cmdstan_steps")
LARGEST = ["nn_rbm1bJ10", "ldaK5", "bym2_offset_only", "logistic_regression_rhs", "misc-probit-multi-good"]
MANY_CHAINS = {"chains": 1024, "warmup": 300, "draws": 100}


def measure(part, program, options):
    with tempfile.TemporaryDirectory() as folder:
        files = program.files(folder)
        if part == "gradients":
            return measures.gradient(*files)
        if part == "start":
            return measures.start(*files, options.device)
        if part == "steps":
            return measures.our_steps(*files, options.seed, options.device, 1024 if options.many else measures.CHAINS)
        if part == "cmdstan_steps":
            return measures.cmdstan_steps(*files, options.seed)
        names = measures.parameters_of(*files)
        if part != "fits":
            return getattr(measures, f"{part}_fit")(*files, names, options.seed)
        reference, lengths = program.reference and program.reference_draws(), MANY_CHAINS if options.many else {}
        return measures.our_fit(*files, names, options.seed, reference, device=options.device, **lengths)


def rows(part, options):
    if part == "twins":
        for name in options.programs or models.MODELS:
            yield results.attempt(name, measures.twin, name, os.environ["COBNUT_POSTERIORS"], options.device)
        return
    wanted = options.programs or (LARGEST if part.endswith("steps") else [])
    for program in corpus.programs():
        if program.name in wanted or not (wanted or (part in PARTS[:3] and not program.reference)):
            yield results.attempt(program.name, measure, part, program, options)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stan", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument(
        "--programs",
        nargs="+",
        default=[],
        help="default: all; for a fit, those with reference draws; for steps, the largest",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--many", action="store_true", help=f"fit with {MANY_CHAINS}")
    parser.add_argument("--core", type=int, default=-1, help="which of this process's cores to use on the CPU")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=results.FOLDER / "stan", metavar="FOLDER")
    parser.add_argument("--commit", help="the commit to record, where there is no git")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    warnings.simplefilter("ignore")
    if options.device == "cpu":
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[options.core]])
        torch.set_num_threads(1)
    run = describe_run(options.device, options.commit)
    for part in options.parts:
        for row in rows(part, options):
            print(part, row, flush=True)
            # The peers have files of their own, since they are seldom run again.
            name = part.partition("_")[0] if part.startswith(("stanli", "cmdstan")) else options.device
            results.add(options.out, name, [{"part": part + " of many chains" * options.many} | row | {"run": run}])
    print(summary(results.read_folder(options.out)))


if __name__ == "__main__":
    main()
