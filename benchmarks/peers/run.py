"""Time another library's sampler on one posterior, and write FOLDER/<seed>.npz for each seed.

Runs in an environment made from requirements.txt, without cobnut or torch. Each file holds `draws`
(chain, draw, element), `names` (of the elements), `seconds` (warm-up and sampling), `compile_seconds`,
`startup_seconds` (from this script's start until the sampler is ready, so with imports and compilation),
`divergences` and `steps` (both over the kept draws), and `version`. The exit status is 3 if the peer lacks the model.
"""

# ruff: noqa: E402
import time

STARTED = time.perf_counter()

import argparse
import importlib
import json
import os
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import PARAMETERS, Job, Result

NO_SUCH_MODEL = 3


class Peer(NamedTuple):
    module: str  # Has MODELS, and `prepare(job, **options)`, which compiles a function from a seed to a Result.
    packages: tuple[str, ...]  # Those that set its speed. With none, the module has `version()`.
    options: dict
    cuda: bool = False


PEERS = {
    "numpyro": Peer("numpyro_peer", ("numpyro", "jax"), {"dense_mass": False}, cuda=True),
    "numpyro-dense": Peer("numpyro_peer", ("numpyro", "jax"), {"dense_mass": True}, cuda=True),
    "chees": Peer("chees_peer", ("blackjax", "numpyro", "jax"), {}, cuda=True),
    "stanli": Peer("stanli_peer", ("stanli",), {}),
    "nutpie": Peer("nutpie_peer", ("nutpie", "stanli"), {}),
    "nutpie-pymc": Peer("pymc_peer", ("nutpie", "pymc"), {}),
    "cmdstan": Peer("cmdstan_peer", (), {}),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, choices=PEERS)
    parser.add_argument("--model", required=True, choices=PARAMETERS)
    parser.add_argument("--posteriors", required=True, type=Path, help="a folder with MODEL/data.json or data.npz")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--chains", type=int, help="default: 4 on the CPU, 1024 on cuda")
    parser.add_argument("--warmup", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=1000, help="for each chain")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--limit", type=int, default=0, help="seconds of one run after which SIGALRM ends the process")
    parser.add_argument("--wait", action="store_true", help="once compiled, print `ready` and wait for a line on stdin")
    parser.add_argument("--out", required=True, type=Path)
    return parser


def read_data(folder: Path) -> dict | None:
    """The contents of data.json or, failing that, of data.npz; None if the folder has neither."""
    if (folder / "data.json").is_file():
        return json.loads((folder / "data.json").read_text())
    if (folder / "data.npz").is_file():
        with np.load(folder / "data.npz") as saved:
            return {name: x if x.ndim else x.item() for name, x in saved.items()}
    return None


def flatten(job: Job, result: Result) -> tuple[np.ndarray, list[str]]:
    """The draws as (chain, draw, element), and each element's name as Stan writes it."""
    blocks, names = [], []
    for name in PARAMETERS[job.model]:
        block = result.parameters[name]
        for index in np.ndindex(block.shape[2:]):
            names.append(f"{name}[{','.join(str(i + 1) for i in index)}]" if index else name)
        blocks.append(block.reshape(job.chains, job.draws, -1))
    return np.concatenate(blocks, axis=2), names


def isolate(scratch: str) -> None:
    """Send temporary files and compile caches to an empty folder. Peers read these variables on import."""
    tempfile.tempdir = scratch
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["NUMBA_CACHE_DIR"] = f"{scratch}/numba"
    os.environ["PYTENSOR_FLAGS"] = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={scratch}/pytensor"
    # Several peers may hold compiled samplers on one card while they wait.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def measure(args: argparse.Namespace, job: Job) -> None:
    peer = PEERS[args.peer]
    module = importlib.import_module(peer.module)
    if job.model not in module.MODELS:
        print(f"{args.peer} {job.model}: this peer has no such model", file=sys.stderr)
        sys.exit(NO_SUCH_MODEL)

    start = time.perf_counter()
    sample = module.prepare(job, **peer.options)
    ready = time.perf_counter()
    versions = ", ".join(f"{package} {version(package)}" for package in peer.packages) or module.version()
    if args.wait:
        print("ready", flush=True)
        if not sys.stdin.readline():
            sys.exit("--wait: stdin closed before a line arrived; send one to start the timing")

    args.out.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        signal.alarm(args.limit)
        result = sample(seed)
        signal.alarm(0)
        draws, names = flatten(job, result)
        np.savez(
            args.out / f"{seed}.npz",
            draws=draws,
            names=names,
            seconds=result.seconds,
            compile_seconds=ready - start,
            startup_seconds=ready - STARTED,
            divergences=result.divergences,
            steps=result.steps,
            version=versions,
        )
        print(f"{args.peer} {job.model} seed {seed}: {result.seconds:.3f} s", flush=True)


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    folder = args.posteriors / args.model
    data = read_data(folder)
    if data is None:
        parser.error(f"{folder} has no data.json or data.npz; give --posteriors a folder with {args.model}/data.json")
    if args.device == "cuda" and not PEERS[args.peer].cuda:
        parser.error(f"--peer {args.peer} has no GPU sampler; use --device cpu or --peer numpyro")
    chains = args.chains or (1024 if args.device == "cuda" else 4)
    with tempfile.TemporaryDirectory() as scratch:
        isolate(scratch)
        measure(args, Job(args.model, data, args.device, chains, args.warmup, args.draws))


if __name__ == "__main__":
    main()
