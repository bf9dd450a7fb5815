"""Stands in for benchmarks/peers/run.py. The peer's name decides what it does. It logs to the posteriors' folder."""

import argparse
import signal
import sys
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
for flag, kind in {"peer": str, "posteriors": Path, "out": Path, "draws": int}.items():
    parser.add_argument(f"--{flag}", type=kind)
parser.add_argument("--seeds", type=int, nargs="+")
parser.add_argument("--wait", action="store_true")
args, _ = parser.parse_known_args()


def log(event):
    with (args.posteriors / "log").open("a") as file:
        print(event, args.peer, file=file)


if args.peer == "cmdstan":
    sys.exit(3)
if args.peer == "numpyro-dense":
    sys.exit("it broke")
if args.peer == "nutpie":
    signal.raise_signal(signal.SIGALRM)
if args.wait:
    log("ready")
    print("ready", flush=True)
    sys.stdin.readline()
log("begin")
for seed in args.seeds:
    draws = np.random.default_rng(seed).normal(size=(4, args.draws, 2))
    draws[0] += args.peer == "stanli" and args.draws < 2000
    times = {"seconds": 2.0, "compile_seconds": 1.0, "startup_seconds": 1.5}
    np.savez(args.out / f"{seed}.npz", draws=draws, divergences=1, steps=12 * args.draws, version="fake 1", **times)
log("end")
