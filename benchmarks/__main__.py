"""Prints the tables of docs/performance.md: `python -m benchmarks --posteriors FOLDER`."""

import argparse
import os
import platform
import sys
from pathlib import Path

import torch

from benchmarks import gp, inverse, operations, overheads, speed
from cobnut.runtime import describe_devices

PARTS = ("speed", "start", "rows", "operations", "inverse", "gp", "gp-large", "gp-held-out")


def print_table(title, rows):
    print(f"\n{title}\n")
    for number, row in enumerate(rows):
        if not number:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)


def main():
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC reads the driver's cache, which would hide our compile time.
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--posteriors", type=Path, default=os.environ.get("COBNUT_POSTERIORS"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", help="default: those with a speed target on the device")
    parser.add_argument("--peers", nargs="*", help="default: all that run on the device")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with benchmarks/peers/requirements.txt")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 1 2 3 on the CPU, 1 on a GPU")
    parser.add_argument("--cores", type=int, default=1, help="for --device cpu")
    options = parser.parse_args()
    if not options.posteriors and {"speed", "start"} & set(options.parts):
        parser.error("the parts speed and start need --posteriors")

    device = options.device
    if device == "cpu":  # Peers inherit the cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
        torch.set_num_threads(options.cores)
    name = describe_devices()["cpu" if device == "cpu" else "cuda:0"]
    print(f"{name}; {platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}")
    if "speed" in options.parts:
        work = speed.WORKLOADS[device]
        print_table(
            f"{work.chains:,} chains of {work.warmup:,} warm-up and {work.draws:,} kept draws, float64",
            speed.rows(options),
        )
    if "start" in options.parts:
        print_table(
            "radon_mn in a new process, from cn.sample to the first draw",
            overheads.start_rows(options.posteriors, device),
        )
    if "rows" in options.parts:
        print_table("A varying-intercept regression with 1,000 groups, 4 chains", overheads.scaling_rows(device))
    if "operations" in options.parts:
        print_table(f"Tensor operations on {operations.ELEMENTS[device]:,} elements", operations.rows(options))
    if "inverse" in options.parts:
        print_table("tri_inverse beside solve_triangular(L, I)", inverse.rows(device))
        print_table("What is built on it", inverse.derived_rows(device))
    if "gp" in options.parts:
        print_table("The GP's log posterior and its gradient", gp.gradient_rows(device))
    if "gp-large" in options.parts:
        print_table(f"A fit, and predictions at {gp.HELD_OUT:,} new points", gp.large_rows(device))
    if "gp-held-out" in options.parts:
        print_table(f"The GP under {gp.FOLDS}-fold cross-validation", gp.held_out_rows(device))


if __name__ == "__main__":
    main()
