"""Smallest effective sample size a second, beside the peers. One estimator judges every side."""

import math
import os
import signal
import statistics
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import cobnut as cn
from benchmarks.large import logistic, logistic_data
from benchmarks.models import MODELS, read_data
from benchmarks.overheads import empty_cache


class Workload(NamedTuple):
    chains: int
    warmup: int
    draws: int
    seeds: tuple[int, ...]
    peers: tuple[str, ...]


_CORE = Workload(4, 1000, 1000, (1, 2, 3), ("stanli", "nutpie", "nutpie-pymc", "numpyro"))
_GPU = Workload(1024, 500, 500, (1,), ("numpyro",))
_SERIES = ("garch11", "arma11", "hmm_example", "lotka_volterra", "gp_pois_regr")
WORKLOADS = {
    "cpu": dict.fromkeys(("eight_schools", "radon_mn", "irt_2pl", "garch11"), _CORE)
    | {"diamonds": _CORE._replace(seeds=(1,), peers=("stanli", "nutpie", "numpyro", "numpyro-dense"))},
    "cuda": dict.fromkeys(("eight_schools", "radon_mn", "kidiq", "irt_2pl", *_SERIES), _GPU)
    | {"logistic": _GPU._replace(chains=64)},
}
DERIVED = {
    "eight_schools": ["theta"],
    "radon_mn": ["alpha", "beta"],
    "radon_all": ["alpha"],
    "gp_pois_regr": ["f"],
}  # Left out of the ESS.


class Run(NamedTuple):
    ess: float
    seconds: float  # Warm-up and sampling; neither side's compilation or diagnostics.
    compile_seconds: float
    divergences: int
    steps: float  # Leapfrog steps a kept draw.

    @property
    def rate(self):
        return self.ess / self.seconds


def smallest_ess(blocks):
    return min(cn.diagnostics.ess_bulk(block).min().item() for block in blocks)


def run_cobnut(name, options, work, seeds):
    model, data = (
        (logistic, logistic_data()) if name == "logistic" else (MODELS[name], read_data(options.posteriors, name))
    )
    with empty_cache(), warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            fit = cn.sample(
                model,
                data,
                chains=work.chains,
                warmup=work.warmup,
                draws=work.draws,
                seed=seed,
                device=options.device,
                progress=False,
            )
            ess = smallest_ess(fit[each] for each in fit if each not in DERIVED.get(name, []))
            divergences, steps = (
                fit.stats["diverging"].sum().item(),
                fit.stats["n_steps"].double().mean().item(),
            )
            yield Run(ess, fit.timings["sample"], fit.timings["compile"], divergences, steps)


def run_peer(peer, name, options, work, seeds):
    with tempfile.TemporaryDirectory() as folder:
        if name == "logistic":
            Path(folder, name).mkdir()
            np.savez(Path(folder, name, "data.npz"), **logistic_data())
        flags = {
            "peer": peer,
            "model": name,
            "posteriors": folder if name == "logistic" else options.posteriors,
            "device": options.device,
            "out": folder,
        }
        flags |= {"chains": work.chains, "warmup": work.warmup, "draws": work.draws, "limit": options.peer_limit}
        command = [
            options.peer_python,
            Path(__file__).parent / "peers" / "run.py",
            "--seeds",
            *map(str, seeds),
        ]
        finished = subprocess.run(
            [*command, *(f"--{flag}={value}" for flag, value in flags.items())],
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != "CUDA_CACHE_DISABLE"},
        )
        if finished.returncode == -signal.SIGALRM:
            return
        finished.check_returncode()
        for seed in seeds:
            with np.load(Path(folder, f"{seed}.npz")) as saved:
                ess = smallest_ess([torch.from_numpy(saved["draws"]).to(options.device)])
                steps = saved["steps"] / (work.chains * work.draws)
                yield Run(
                    ess,
                    float(saved["seconds"]),
                    float(saved["compile_seconds"]),
                    int(saved["divergences"]),
                    float(steps),
                )


def rows(options):
    """Medians over the seeds. Compile time is the first seed's, since later ones find a cache."""
    workloads = WORKLOADS[options.device]
    for name in options.models or workloads:
        work, ours, row = workloads.get(name, workloads["eight_schools"]), None, {}
        seeds = options.seeds or work.seeds
        for sampler in ("cobnut", *(work.peers if options.peers is None else options.peers)):
            runs = list(
                run_cobnut(name, options, work, seeds)
                if sampler == "cobnut"
                else run_peer(sampler, name, options, work, seeds)
            )
            if not runs:  # Whatever its draws would have been, the estimator gives N of them at most N log10 N.
                count = work.chains * work.draws
                most = count * math.log10(count) / options.peer_limit
                yield dict.fromkeys(row, "") | {
                    "model": name,
                    "sampler": sampler,
                    "ESS a second": f"under {most:,.0f}",
                    "cobnut's lead": f"over {ours / most:.1f}",
                    "seconds": f"over {options.peer_limit}",
                }
                continue
            median, rates = Run(*map(statistics.median, zip(*runs, strict=True))), [run.rate for run in runs]
            rate = statistics.median(rates)
            ours = ours or rate
            row = {
                "model": name,
                "sampler": sampler,
                "ESS a second": f"{rate:,.0f}" + (f" ({min(rates):,.0f} to {max(rates):,.0f})" if runs[1:] else ""),
                "cobnut's lead": "" if sampler == "cobnut" else f"{ours / rate:.1f}",
                "smallest ESS": f"{median.ess:,.0f}",
                "seconds": f"{median.seconds:.3g}",
                "steps a draw": f"{median.steps:.1f}",
                "divergences": f"{median.divergences:,.0f}",
                "compile, s": f"{runs[0].compile_seconds:.1f}",
            }
            yield row
