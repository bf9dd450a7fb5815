"""A peer's side of a NUTS comparison: one process of peers/run.py, and what it leaves."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.large import logistic_data
from benchmarks.sampling import judge

SCRIPT = Path(__file__).parent / "peers" / "run.py"
NO_SUCH_MODEL = 3  # The script's exit status.


class PeerProcess:
    """Starts at once. With `wait` it compiles, and samples only when `side` is called. `close` ends it."""

    def __init__(self, peer, model, work, seeds, options, wait=False):
        self._work, self._seeds, self._options = work, seeds, options
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._temporary.name)
        if model == "logistic":
            (folder / model).mkdir()
            np.savez(folder / model / "data.npz", **logistic_data())
        flags = {"peer": peer, "model": model, "posteriors": folder if model == "logistic" else options.posteriors}
        flags |= work._asdict() | {"device": options.device, "limit": options.peer_limit, "out": folder}
        command = [options.peer_python, SCRIPT, "--seeds", *map(str, seeds), *["--wait"] * wait]
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_CACHE_DISABLE"}
        environment["TMPDIR"] = str(folder)  # A peer that is stopped cannot tidy up.
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self._process = subprocess.Popen(
                [*command, *(f"--{flag}={value}" for flag, value in flags.items())],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                process_group=0,  # So that a sampler that it starts ends with it.
            )

    def _printed(self, stream):
        return (self._folder / stream).read_text(errors="replace")

    def wait_until_ready(self):
        while self._process.poll() is None and "ready" not in self._printed("stdout").splitlines():
            time.sleep(0.05)

    def side(self):
        """Lets it sample, and judges its draws. None if the peer has no such model."""
        self._process.communicate(b"\n")
        status = self._process.returncode
        if status == NO_SUCH_MODEL:
            return None
        if status not in (0, -signal.SIGALRM):
            printed = self._printed("stderr").strip()
            print(printed[-2000:], file=sys.stderr)
            raise RuntimeError(f"The peer ended with status {status}: {' '.join(printed.splitlines()[-2:]).strip()}")
        side = {"runs": [], "cold": []} | ({"stopped_after": self._options.peer_limit} if status else {})
        for seed in self._seeds:
            if (path := self._folder / f"{seed}.npz").exists():
                with np.load(path) as saved:
                    self._read(saved, seed, side)
        return side

    def _read(self, saved, seed, side):
        verdict, seconds = judge([torch.from_numpy(saved["draws"]).to(self._options.device)]), float(saved["seconds"])
        if not side["runs"]:
            cold = {"seconds": float(saved["startup_seconds"]) + seconds, "draws": self._work.draws} | verdict
            side.update(version=str(saved["version"]), compile_seconds=float(saved["compile_seconds"]), cold=[cold])
        steps = float(saved["steps"]) / (self._work.chains * self._work.draws)
        counts = {"divergences": int(saved["divergences"]), "steps": steps}
        side["runs"].append({"seed": seed, **verdict, "seconds": seconds, **counts})

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        self._temporary.cleanup()
