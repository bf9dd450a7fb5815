"""Prints the tables of docs/performance.md: `python -m benchmarks --posteriors FOLDER`."""

import argparse
import os
import platform
import sys
from pathlib import Path

import torch

from benchmarks import automatic, gp, inverse, large, many, operations, overheads, speed
from cobnut._runtime import describe_devices

ON_POSTERIORS = ("speed", "start", "engines", "metrics", "opencl")
PARTS = (
    *ON_POSTERIORS,
    "rows",
    "logistic",
    "compilers",
    "large",
    "many",
    "operations",
    "inverse",
    "gp",
    "gp-large",
    "gp-held-out",
)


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
    parser.add_argument("--peer-limit", type=int, default=0, help="seconds after which a peer's run is stopped")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 1 2 3 on the CPU, 1 on a GPU")
    parser.add_argument("--cores", type=int, default=1, help="for --device cpu")
    options = parser.parse_args()
    if not options.posteriors and set(ON_POSTERIORS) & set(options.parts):
        parser.error(f"the parts {', '.join(ON_POSTERIORS)} need --posteriors")

    device = options.device
    if device == "cpu":  # Peers inherit the cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
        torch.set_num_threads(options.cores)
    name = describe_devices()["cpu" if device == "cpu" else "cuda:0"]
    print(f"{name}; {platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}")
    if "speed" in options.parts:
        print_table("NUTS in float64", speed.rows(options))
    if "start" in options.parts:
        print_table(
            "radon_mn in a new process, from cn.sample to the first draw",
            overheads.start_rows(options.posteriors, device),
        )
    if "rows" in options.parts:
        print_table("A varying-intercept regression with 1,000 groups, 4 chains", overheads.scaling_rows(device))
    if "engines" in options.parts:
        print_table("Microseconds for a step of all chains", automatic.step_rows(options))
    if "metrics" in options.parts:
        print_table("Smallest ESS a second with each metric", automatic.metric_rows(options))
    if "opencl" in options.parts and device == "cuda":
        print_table("1,024 chains through CUDA and through OpenCL", automatic.opencl_rows(options))
    if "logistic" in options.parts:
        print_table("A NUTS step of a logistic regression on 200,000 x 100", large.logistic_rows(device))
    if "compilers" in options.parts:
        print_table("Its density and gradient for 64 chains", large.compiler_rows(device))
    if "large" in options.parts and device == "cuda":
        print_table("4 chains of 300 warm-up and 300 kept draws", large.fit_rows())
    if "many" in options.parts:
        print_table(f"{many.FITS[device]:,} regressions of 20 to 200 rows, 4 chains each", many.rows(options))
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
