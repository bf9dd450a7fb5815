"""Compile a JAX sampler's whole run ahead of time, so that leaving compilation out costs no second run."""

import time
from functools import partial

import jax
import numpy as np
import numpyro
from common import PARAMETERS, Job, Result
from numpyro_models import MODELS

# XLA specialises a program to data that it sees as constants, but folding a large constant is slow.
# Arrays of this many elements or more are arguments of the program.
LARGE = 200_000


def compile_sampler(job: Job, run, calls: int = 1):
    """A function from a seed to a Result, which joins the chains of `calls` calls of `run(key, model)`.

    `run` returns the constrained draws by name, each (chain, draw, ...), and its counts of divergences and steps.
    """
    numpyro.set_platform(job.device)
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    data = job.arrays()
    large = jax.device_put({name: x for name, x in data.items() if np.size(x) >= LARGE})

    def program(key, large):
        parameters, divergences, steps = run(key, partial(MODELS[job.model], **data | large))
        return {name: parameters[name] for name in PARAMETERS[job.model]}, divergences, steps

    compiled = jax.jit(program).lower(jax.random.PRNGKey(0), large).compile()

    def sample(seed: int) -> Result:
        keys = list(jax.random.split(jax.random.PRNGKey(seed), calls))
        jax.block_until_ready((keys, large))
        start = time.perf_counter()
        runs = [jax.block_until_ready(compiled(key, large)) for key in keys]
        seconds = time.perf_counter() - start
        parts, divergences, steps = zip(*jax.device_get(runs), strict=True)
        parameters = parts[0] if calls == 1 else jax.tree.map(lambda *chains: np.concatenate(chains), *parts)
        return Result(parameters, seconds, int(sum(divergences)), int(sum(steps)))

    return sample
