"""Runs the benchmarks beside their peers, and adds each row to FOLDER/<device>.json as soon as it is measured."""

import argparse
import importlib
import os
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

import torch

from benchmarks import results
from benchmarks.machine import describe_run
from benchmarks.report import page
from benchmarks.report.leads import leads_of
from benchmarks.workloads import PEERS, POSTERIORS, WORKING

# Each is a module and its function from the options to rows. A module is imported only when its part runs.
PARTS = {
    "steps": ("working.parts", "step_rows"),
    "gradients": ("working.parts", "gradient_rows"),
    "fits": ("working.parts", "fit_rows"),
    "growth": ("working.parts", "growth_rows"),
    "nuts": ("nuts", "rows"),
    "start": ("overheads", "start_rows"),
    "rows": ("overheads", "scaling_rows"),
    "logistic": ("large", "logistic_rows"),
    "compilers": ("large", "compiler_rows"),
    "large": ("large", "fit_rows"),
    "many": ("many", "rows"),
    "engines": ("automatic", "step_rows"),
    "metrics": ("automatic", "metric_rows"),
    "opencl": ("automatic", "opencl_rows"),
    "operations": ("operations", "rows"),
    "inverse": ("inverse", "rows"),
    "inverse-uses": ("inverse", "derived_rows"),
    "gp": ("gp", "gradient_rows"),
    "gp-large": ("gp", "large_rows"),
    "gp-held-out": ("gp", "held_out_rows"),
}
ON_POSTERIORS = ("nuts", "start", "engines", "metrics", "opencl")
LEFT_OUT = {"cpu": ("steps", "large", "opencl"), "cuda": ("gradients",)}
MODELS = (*WORKING, *POSTERIORS, "robust", "logistic", "hierarchy")
PEER_NAMES = tuple(dict.fromkeys([*PEERS["cpu"], *PEERS["cuda"], "cupy"]))


def lengths(text):
    match = re.fullmatch(r"([^:]+):([^=]+)=(\d+)\+(\d+)", text)
    if not match or match[1] not in (*MODELS, "*") or match[2] not in (*PEER_NAMES, "*"):
        raise argparse.ArgumentTypeError(f"{text!r} is not MODEL:PEER=WARMUP+DRAWS, as in 'irt_2pl:*=200+100'")
    return (match[1], match[2]), (int(match[3]), int(match[4]))


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--posteriors", type=Path, default=os.environ.get("COBNUT_POSTERIORS"), help="a folder with MODEL/data.json")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--cores", type=int, default=1, help="for --device cpu; with N above 1, the file is cpuN.json")
    add("--out", type=Path, default=results.FOLDER, metavar="FOLDER", help="the default also rewrites the manual")
    add("--parts", nargs="+", choices=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}")
    add("--models", nargs="+", choices=MODELS, metavar="MODEL", help="for the parts that have several")
    add("--scale", type=float, default=1, help="multiplies the working models' rows, for a quick trial")
    add("--peers", nargs="*", choices=PEER_NAMES, metavar="PEER", help=f"of {', '.join(PEER_NAMES)}")
    add("--peer-python", default=sys.executable, help="a Python with benchmarks/peers/requirements.txt")
    add("--seeds", nargs="+", type=int, help="default: 1 2 3, and 1 to 9 for metrics on the CPU")
    add("--peer-seeds", nargs="+", type=int, help="default: --seeds if given, else 1 2 3 on the CPU and 1 on a GPU")
    add("--lengths", nargs="+", type=lengths, default=[], metavar="MODEL:PEER=WARMUP+DRAWS", help="* stands for any")
    add("--peer-limit", type=int, default=0, help="seconds after which a peer's run is stopped")
    add("--cold-limit", type=float, default=120, help="seconds for a side's cold starts, or for a usable answer")
    add("--commit", help="the commit to record, where there is no git")
    options = parser.parse_args(arguments)
    if not options.posteriors and set(ON_POSTERIORS) & set(options.parts or PARTS):
        parser.error(f"the parts {', '.join(ON_POSTERIORS)} need --posteriors")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if set(LEFT_OUT[options.device]) & set(options.parts or ()):
        parser.error(f"--device {options.device} lacks the parts {', '.join(LEFT_OUT[options.device])}")
    if not 0.05 <= options.scale <= 100:
        parser.error(f"--scale is {options.scale}, but must lie between 0.05 and 100")
    if not shutil.which(options.peer_python):
        parser.error(f"--peer-python {options.peer_python} is not a program")
    if not 1 <= options.cores <= len(os.sched_getaffinity(0)):
        parser.error(f"--cores is {options.cores}, but this process may use {len(os.sched_getaffinity(0))}")
    return options


def rows_of(part, options):
    module, function = PARTS[part]
    try:
        torch.cuda.empty_cache()  # What the last part held, a peer's process may need.
        yield from getattr(importlib.import_module(f"benchmarks.{module}"), function)(options)
    except Exception as error:
        yield results.failure(results.WHOLE_PART, error)


def measure(options, run):
    """Returns the number of failures."""
    device = f"cpu{options.cores}" if options.device == "cpu" and options.cores > 1 else options.device
    failures = 0
    for part in options.parts or PARTS:
        for found in rows_of(part, options) if part not in LEFT_OUT[options.device] else ():
            row = {"part": part} | found | {"run": run}
            results.add(options.out, device, [row])
            failures += "error" in row
            leads = (f"{what} {lead}" for what, lead in leads_of(row))
            print(f"{part}: {row['name']}", row.get("error") or ", ".join(leads) or "done", sep=": ", flush=True)
    return failures


def main(arguments=None):
    options = parse(arguments)
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC reads the driver's cache, which would hide our compile time.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the peers' processes end too.
    warnings.simplefilter("ignore")
    if options.device == "cpu":  # New processes inherit the cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
        os.environ["OMP_NUM_THREADS"] = str(options.cores)
        torch.set_num_threads(options.cores)
    failures = measure(options, describe_run(options.device, options.commit))
    if options.out.resolve() == results.FOLDER.resolve():
        page.write(results.read_folder(options.out))
    return f"{failures} failed; the results file holds the errors." if failures else 0


if __name__ == "__main__":
    sys.exit(main())
