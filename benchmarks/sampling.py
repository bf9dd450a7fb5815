"""cobnut's side of a NUTS comparison, and the one estimator that judges every side's draws."""

import math
import time

import torch

import cobnut as cn
from benchmarks.large import logistic, logistic_data
from benchmarks.models import MODELS, read_data

# Left out of the ESS and R-hat, as the peers leave them out of their draws.
DERIVED = {"eight_schools": ["theta"], "radon_mn": ["alpha", "beta"], "radon_all": ["alpha"], "gp_pois_regr": ["f"]}


def parameters(name, fit):
    return [fit[each] for each in fit if each not in DERIVED.get(name, [])]


def smallest_ess(blocks):
    return torch.stack([cn.diagnostics.ess_bulk(block).min() for block in blocks]).min().item()


def varying(block):
    """As `(chain, draw, element)`, less the elements that the support fixes, as it does a Cholesky factor's zeros."""
    block = block.reshape(*block.shape[:2], -1)
    return block[..., (block != block[:1, :1]).any(1).any(0)] if block.shape[2] > 1 else block


def judge(blocks):
    blocks = list(map(varying, blocks))
    ess, rhat = smallest_ess(blocks), torch.stack([cn.diagnostics.rhat(block).max() for block in blocks]).max().item()
    if not math.isfinite(ess + rhat):
        raise ValueError(f"The ESS is {ess} and R-hat {rhat}: some draws are not finite, or never move.")
    return {"ess": ess, "rhat": rhat}


def run_cobnut(name, posteriors, device, works, seeds, started):
    """A side for each workload. Call it in a new process, begun at `started`: its first run is the cold one."""
    model, data = (logistic, logistic_data()) if name == "logistic" else (MODELS[name], read_data(posteriors, name))
    first, runs = {}, {work: [] for work in works}
    for work in works:
        for seed in seeds:
            fit = cn.sample(model, data, **work._asdict(), seed=seed, device=device, progress=False)
            if not first:
                fit.summary()
                first = {"compile_seconds": fit.timings["compile"], "cold_seconds": time.time() - started}
            runs[work].append(describe(name, fit))
    cold = {"seconds": first["cold_seconds"], "draws": works[0].draws}
    cold |= {key: runs[works[0]][0][key] for key in ("ess", "rhat")}
    return {work: {"runs": runs[work], "compile_seconds": first["compile_seconds"], "cold": [cold]} for work in works}


def describe(name, fit):
    return {
        "seed": fit.seed,
        **judge(parameters(name, fit)),
        "seconds": fit.timings["sample"],  # Warm-up and sampling; neither side's compilation or diagnostics.
        "divergences": int(fit.stats["diverging"].sum()),
        "steps": fit.stats["n_steps"].double().mean().item(),  # Leapfrog steps a kept draw.
    }
