"""Each function measures one program, from the paths of its text and its data, and returns a row."""

import hashlib
import importlib
import json
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import platformdirs
import torch

import cobnut as cn
from benchmarks import models
from benchmarks.stan.corpus import by_name
from benchmarks.timing import empty_cache, in_new_process, time_call

CHAINS = 4
PEERS = Path(__file__).parents[1] / "peers"


def smallest_ess(variables):
    """Bulk ESS. An element that never changes has none."""
    found = torch.cat(
        [cn.diagnostics.ess_bulk(torch.as_tensor(each)).flatten() for each in variables if each.shape[-1]]
    )
    return found[found.isfinite()].min().item()


def parameters_of(program, data):
    return list(cn.compile(program, data, device="cpu").layout.shapes)


def errors(fit, reference):
    """The largest error of a mean, in its standard errors, and the largest ratio of standard deviations."""
    scores, ratios = [], []
    for (name, index), theirs in reference.items():
        ours, theirs = fit[name][:, :, *index].cpu(), torch.from_numpy(theirs)
        noise = torch.hypot(*map(cn.diagnostics.mcse_mean, (ours, theirs)))
        scores.append(((ours.mean() - theirs.mean()) / noise).abs().item())
        ratios.append((ours.std() / theirs.std()).log().abs().exp().item())
    return {"z": max(scores), "sd_ratio": max(ratios)}


def our_fit(model, data, names, seed, reference=None, **options):
    fit = cn.sample(model, data, seed=seed, progress=False, **options)
    seconds = fit.timings["sample"] + fit.timings.get("generate", 0)
    row = {"ess": smallest_ess(fit[name] for name in names or fit), "seconds": seconds, "engine": fit.engine}
    return row | {"warnings": len(fit.warnings)} | (errors(fit, reference) if reference else {})


def stanli_fit(program, data, names, seed):
    import stanli

    model = stanli.Model(stan_code=program.read_text(), data=json.loads(data.read_text()))
    started = time.perf_counter()
    fit = model.sample(chains=CHAINS, seed=seed, parallel_chains=1, refresh=0)
    seconds = time.perf_counter() - started
    variables = by_name(fit.names, fit.draws())
    return {"ess": smallest_ess(variables[name] for name in names if name in variables), "seconds": seconds}


def _cmdstan():
    sys.path.append(str(PEERS))
    return importlib.import_module("cmdstan_peer")


def built(program):
    """CmdStan's executable. It is kept, since a build takes far longer than most runs."""
    folder = platformdirs.user_cache_path("cobnut-benchmarks") / hashlib.sha256(program.read_bytes()).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / program.stem if (folder / program.stem).exists() else _cmdstan().build(program, folder)


def _cmdstan_chain(program, data, seed, chain, *options):
    files = "data", f"file={data}", "output", f"file={(output := data.with_name('chain.csv'))}", "refresh=0"
    _cmdstan().call(built(program), f"id={chain}", "sample", *options, "random", f"seed={seed}", *files)
    return _cmdstan().read_chain(output)


def cmdstan_steps(program, data, seed):
    """Leapfrog steps a second in the first iterations of one chain, for a program whose whole run takes hours."""
    options, rates = ("num_warmup=20", "num_samples=1", "save_warmup=1", "algorithm=hmc", "engine=nuts"), []
    for depth in (6, 10):  # Longer trees hide the time to write the draws, but take too long if a step is slow.
        columns, table, seconds = _cmdstan_chain(program, data, seed, 1, *options, f"max_depth={depth}")
        rates.append(table[:, columns.index("n_leapfrog__")].sum() / seconds)
        if seconds > 5:
            break
    return {"rate": max(rates)}


def our_steps(program, data, seed, device, chains):
    """Likewise, over all the chains. The search for starts counts in the time, and its gradients do not."""
    fit = cn.sample(program, data, chains=chains, warmup=0, draws=10, seed=seed, device=device, keep=[], progress=False)
    return {"rate": fit.stats["n_steps"].sum().item() / fit.timings["sample"], "engine": fit.engine}


def cmdstan_fit(program, data, names, seed):
    tables, seconds = [], 0
    for chain in range(1, CHAINS + 1):
        columns, table, own = _cmdstan_chain(program, data, seed, chain)
        tables.append(table[:, np.isin(columns, names)])
        seconds += own
    return {"ess": smallest_ess([np.stack(tables)]), "seconds": seconds}


def gradient(program, data):
    """Seconds for one. stanli's are net of the time that Python takes to call a program that does nothing."""
    import stanli

    def theirs(model, q):
        return min(time_call(lambda: model.log_prob_grad(q), "cpu"))

    model = stanli.Model(stan_code=program.read_text(), data=json.loads(data.read_text()))
    density, random = cn.compile(program, data, device="cpu"), np.random.default_rng(1)
    points = torch.from_numpy(np.vstack([random.uniform(-reach, reach, (64, density.dim)) for reach in (0.5, 2)]))
    point = points[density.log_density_and_gradient(points)[0].isfinite()][0]
    values = {name: each.tolist() for name, each in density.constrain(point).items() if name in density.layout.shapes}
    empty = stanli.Model(stan_code="parameters { real x; } model { target += x; }", data={})
    seconds = theirs(model, model.unconstrain(values)) - theirs(empty, np.zeros(1))
    batch = point.repeat(256 if seconds < 1e-4 else 16, 1)
    return {
        "stanli": seconds,
        "cobnut": min(time_call(lambda: density.log_density_and_gradient(batch), "cpu")) / len(batch),
    }


def _until_sampling(program, data, device):
    started = time.perf_counter()
    fit = cn.sample(program, data, chains=CHAINS, warmup=0, draws=1, seed=1, device=device, progress=False)
    return {"seconds": time.perf_counter() - started, "generate": fit.timings.get("generate", 0)}


def start(program, data, device):
    """A whole call for one draw, in a new process that has an empty cache and has imported cobnut."""
    multiprocessing.set_forkserver_preload([__name__])
    with empty_cache():
        return in_new_process(_until_sampling, program, data, device)


def twin(name, folder, device):
    """Seconds a leapfrog step, in a default fit of the Stan program and of the same model in Python."""

    def per_step(model, data):
        fits = [cn.sample(model, data, seed=seed, device=device, progress=False) for seed in (1, 2, 3)]
        return min(each.timings["sample"] / each.stats["n_steps"].sum().item() for each in fits)

    stan = per_step(PEERS / "stan" / f"{name}.stan", Path(folder, name, "data.json"))
    return {"stan": stan, "python": per_step(models.MODELS[name], models.read_data(folder, name))}
