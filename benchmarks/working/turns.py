"""Workers that compile at the same time, and then have the machine to themselves, one after another."""

import contextlib
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import ROOT

PROGRAM = ["-m", "benchmarks.working.worker"]


class Results(dict):
    """What a worker found. Asking for anything else raises the reason why it is missing."""

    was_stopped = False

    def __missing__(self, key):
        raise RuntimeError(self.get("error", "It was stopped." if self.was_stopped else "Its process died."))


class Worker:
    """Starts at once. `job` has the `side`, its function `measure`, and that one's arguments."""

    def __init__(self, job, options):
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._temporary.name)
        (folder / "job.pickle").write_bytes(pickle.dumps(job))
        # JAX would take three quarters of the card for each process.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        environment |= {"COBNUT_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
        python, self._limit = sys.executable, None
        if job["side"] == "theirs":
            python, self._limit = os.path.abspath(shutil.which(options.peer_python)), options.peer_limit or None
            environment.pop("CUDA_CACHE_DISABLE", None)
        command = [python, *PROGRAM, folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, env=environment)

    def wait_until_ready(self):
        while self._process.poll() is None and not (self._folder / "ready").exists():
            time.sleep(0.05)

    def take_turn(self):
        results = Results()
        try:
            self._process.communicate(b"\n", self._limit)
        except subprocess.TimeoutExpired:
            results.was_stopped = True
        self._end()
        with contextlib.suppress(FileNotFoundError, EOFError), (self._folder / "results.pickle").open("rb") as file:
            while True:
                results.update([pickle.load(file)])
        return results

    def _end(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def close(self):
        self._end()
        self._temporary.cleanup()


def in_turns(jobs, options):
    """`jobs` maps each model to a list of jobs. Yields each model, with a list of their results.

    As many models compile together as there are cores. On one core, so that compile times count, no two jobs do.
    """
    models, width = list(jobs), len(os.sched_getaffinity(0))
    for first in range(0, len(models), width):
        with contextlib.ExitStack() as stack:
            workers = {model: [] for model in models[first : first + width]}
            for model, own in workers.items():
                for job in jobs[model]:
                    own.append(stack.enter_context(contextlib.closing(Worker(job, options))))
                    if width == 1:
                        own[-1].wait_until_ready()
            for worker in itertools.chain(*workers.values()):
                worker.wait_until_ready()
            for model, own in workers.items():
                yield model, [worker.take_turn() for worker in own]
