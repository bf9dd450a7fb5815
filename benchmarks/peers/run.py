"""Time another library's NUTS on one posterior, and write FOLDER/<seed>.npz for each seed.

Runs in an environment made from requirements.txt, without cobnut or torch. Each file holds `draws`
(chain, draw, element), `names` (of the elements), `seconds` (warm-up and sampling), `compile_seconds`,
`divergences` and `steps` (both over the kept draws), and `version`.
"""

import argparse
import importlib
import json
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
from common import PARAMETERS, Job, Result

# A peer's module, and the packages that set its speed. The module has MODELS, and `prepare(job)`,
# which compiles and returns a function from a seed to a Result.
PEERS = {
    "numpyro": ("numpyro_peer", ("numpyro", "jax")),
    "stanli": ("stanli_peer", ("stanli",)),
    "nutpie": ("nutpie_peer", ("nutpie", "stanli")),
    "nutpie-pymc": ("pymc_peer", ("nutpie", "pymc")),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, choices=PEERS)
    parser.add_argument("--model", required=True, choices=PARAMETERS)
    parser.add_argument("--posteriors", required=True, type=Path, help="a folder with MODEL/data.json")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--chains", type=int, help="default: 4 on the CPU, 1024 on cuda")
    parser.add_argument("--warmup", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=1000, help="for each chain")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--out", required=True, type=Path)
    return parser


def flatten(job: Job, result: Result) -> tuple[np.ndarray, list[str]]:
    """The draws as (chain, draw, element), and each element's name as Stan writes it."""
    blocks, names = [], []
    for name in PARAMETERS[job.model]:
        block = result.parameters[name]
        names += [name] if block.ndim == 2 else [f"{name}[{i + 1}]" for i in range(block.shape[2])]
        blocks.append(block.reshape(job.chains, job.draws, -1))
    return np.concatenate(blocks, axis=2), names


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    path = args.posteriors / args.model / "data.json"
    if not path.is_file():
        parser.error(f"{path} does not exist; give --posteriors a folder with {args.model}/data.json")
    if args.device == "cuda" and args.peer != "numpyro":
        parser.error(f"--peer {args.peer} has no GPU sampler; use --device cpu or --peer numpyro")
    module, packages = PEERS[args.peer]
    peer = importlib.import_module(module)
    if args.model not in peer.MODELS:
        parser.error(f"--peer {args.peer} has no model {args.model}; choose from {', '.join(peer.MODELS)}")
    chains = args.chains or (1024 if args.device == "cuda" else 4)
    job = Job(args.model, json.loads(path.read_text()), args.device, chains, args.warmup, args.draws)

    start = time.perf_counter()
    sample = peer.prepare(job)
    compile_seconds = time.perf_counter() - start

    args.out.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        result = sample(seed)
        draws, names = flatten(job, result)
        np.savez(
            args.out / f"{seed}.npz",
            draws=draws,
            names=names,
            seconds=result.seconds,
            compile_seconds=compile_seconds,
            divergences=result.divergences,
            steps=result.steps,
            version=", ".join(f"{package} {version(package)}" for package in packages),
        )
        print(f"{args.peer} {args.model} seed {seed}: {result.seconds:.3f} s", flush=True)


if __name__ == "__main__":
    main()
