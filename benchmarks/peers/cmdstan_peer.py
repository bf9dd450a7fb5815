"""CmdStan's NUTS, from the installation that $CMDSTAN names."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import PARAMETERS, Job, Result, stan_programs

MODELS = stan_programs()
# STAN_NO_RANGE_CHECKS=true would define the same macro, but also rebuild main.o inside the installation.
MAKE_FLAGS = ("STANCFLAGS=--O1", "CXXFLAGS_NO_RANGE_CHECKS=-DSTAN_NO_RANGE_CHECKS")


def installation() -> Path:
    home = Path(os.environ.get("CMDSTAN", ""))
    if not (home / "bin" / "stanc").is_file():
        raise SystemExit(
            f"CMDSTAN={os.environ.get('CMDSTAN', '')} has no bin/stanc; set it to a built CmdStan's folder"
        )
    return home.resolve()


def version() -> str:
    return "cmdstan " + re.search(r"CMDSTAN_VERSION := (\S+)", (installation() / "makefile").read_text())[1]


def call(*command, **options) -> None:
    """Run a command, and show its output only if it fails."""
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if finished.returncode:
        raise SystemExit(f"{command[0]} ended with status {finished.returncode}:\n{finished.stdout}")


def build(source: Path, folder: Path) -> Path:
    home, program = installation(), Path(shutil.copy(source, folder)).with_suffix("")
    # conda-forge keeps the compilers that built CmdStan in the folder above it.
    path = f"{home.parent}{os.pathsep}{os.environ['PATH']}"
    call("make", program, *MAKE_FLAGS, cwd=home, env=os.environ | {"PATH": path})
    return program


def read_chain(path: Path) -> tuple[list[str], np.ndarray, float]:
    """A CSV file's variable for each column, its rows, and the seconds of warm-up and sampling that it reports."""
    text = path.read_text()
    header, *rows = (line for line in text.splitlines() if line and not line.startswith("#"))
    # Without the leading space, the search is quadratic in the length of a row.
    seconds = float(re.search(r" (\S+) seconds \(Total\)", text)[1])
    return [name.split(".")[0] for name in header.split(",")], np.loadtxt(rows, delimiter=",", ndmin=2), seconds


def prepare(job: Job):
    folder = Path(tempfile.mkdtemp())
    program, data, output = build(MODELS[job.model], folder), folder / "data.json", folder / "chain.csv"
    data.write_text(json.dumps(job.data, default=np.ndarray.tolist))

    def run_chain(seed: int, chain: int):
        lengths = f"num_warmup={job.warmup}", f"num_samples={job.draws}"
        files = "data", f"file={data}", "output", f"file={output}", "refresh=0"
        # The chain gets an alarm just after ours, so that it does not outlive a run that --limit ends.
        left = signal.getitimer(signal.ITIMER_REAL)[0]
        alarm = partial(signal.setitimer, signal.ITIMER_REAL, left and left + 0.1)
        call(program, f"id={chain}", "sample", *lengths, "random", f"seed={seed}", *files, preexec_fn=alarm)
        return read_chain(output)

    def sample(seed: int) -> Result:
        headers, rows, seconds = zip(*(run_chain(seed, chain + 1) for chain in range(job.chains)), strict=True)
        variables, table = np.array(headers[0]), np.stack(rows)

        def kept(name):
            block = table[:, :, variables == name]
            return block[:, :, 0] if block.shape[2] == 1 else block

        parameters = {name: kept(name) for name in PARAMETERS[job.model]}
        return Result(parameters, sum(seconds), int(kept("divergent__").sum()), int(kept("n_leapfrog__").sum()))

    return sample
