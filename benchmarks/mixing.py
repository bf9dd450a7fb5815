"""How well the default sampler mixes: `python -m benchmarks.mixing [--device D] [--seeds S ...] [MODEL ...]`.

It needs only `cn.sample`, so with another commit's `src` on the path it measures that. The reference posteriors need
COBNUT_POSTERIORS, and have the chains and lengths of the comparison with the peers.
"""

import argparse
import os
import warnings
from statistics import geometric_mean

import numpy as np

import cobnut as cn
from benchmarks.models import MODELS, read_data
from benchmarks.sampling import parameters
from benchmarks.working import datasets, in_cobnut
from benchmarks.workloads import SEEDS, WORKLOADS
from cobnut import distributions as D


def funnel(m):
    m.param("x", D.Normal(0, (m.param("v", D.Normal(0, 3)) / 2).exp()), shape=9)


def centred_schools(m, y, se):
    mu, tau = m.param("mu", D.Normal(0, 5)), m.param("tau", D.HalfCauchy(5))
    m.observe("y", D.Normal(m.param("theta", D.Normal(mu, tau), shape=8), se), y)


def weak_hierarchy(m, group, y):
    mu, tau = m.param("mu", D.Normal(0, 5)), m.param("tau", D.HalfNormal(1))
    m.observe("y", D.Normal(m.param("level", D.Normal(mu, tau), shape=20)[group], 1.0), y)


def weak_data():
    random, group = np.random.default_rng(4), np.repeat(np.arange(20), 3)
    return {"group": group, "y": 0.5 * random.normal(size=20)[group] + random.normal(size=60)}


def autoregression(m):
    x = m.param("x", shape=1000)
    m.add(-(x[0] ** 2) / 2 - (x[1:] - 0.5 * x[:-1]).square().sum() / 1.5)


SCHOOLS = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "se": [15.0, 10, 16, 11, 9, 11, 10, 18]}
HARD = {
    "funnel": (funnel, None, {}),
    "centred_schools": (centred_schools, SCHOOLS, {}),
    "weak_hierarchy": (weak_hierarchy, weak_data(), {}),
    # This step size puts the U-turn between two depths.
    "autoregression": (autoregression, None, {"metric": "diagonal", "target_accept": 0.65}),
}


def problem(name, device):
    """A model, its data, and its options."""
    if name in MODELS:
        return MODELS[name], read_data(os.environ["COBNUT_POSTERIORS"], name), WORKLOADS[device]._asdict()
    return HARD[name] if name in HARD else (getattr(in_cobnut, name), datasets.make(name), {})


def measure(name, device, seeds):
    """The smallest bulk ESS for 1,000 kept gradients, and for a second with warm-up; steps a draw; runs that warn."""
    model, data, options = problem(name, device)
    runs = []
    for seed in seeds:
        fit = cn.sample(model, data, seed=seed, device=device, progress=False, **options)
        ess = min(cn.diagnostics.ess_bulk(each).nan_to_num(np.inf).min().item() for each in parameters(name, fit))
        steps = fit.stats["n_steps"].double()
        runs.append((1000 * ess / steps.sum().item(), ess / fit.timings["sample"], steps.mean().item(), fit.warnings))
    *figures, found = zip(*runs, strict=True)
    return *map(geometric_mean, figures), sum(map(bool, found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*HARD, *MODELS])
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.models:
        by_gradient, by_second, steps, warned = measure(name, options.device, options.seeds)
        print(
            f"{name}: ESS {by_gradient:.1f} for 1,000 gradients and {by_second:.0f} a second, "
            f"{steps:.1f} steps a draw, {warned} of {len(options.seeds)} runs warn",
            flush=True,
        )


if __name__ == "__main__":
    main()
