"""Stan's NUTS as stanli runs it."""

import time

import stanli
from common import PARAMETERS, Job, Result, stan_programs

MODELS = stan_programs() | stan_programs("stan/fast_math")


def prepare(job: Job):
    # Fast mode changes only the last bits. It reduces a normal likelihood to sufficient statistics where it can.
    model = stanli.Model(stan_code=MODELS[job.model].read_text(), data=job.data, fast_math=True)

    def sample(seed: int) -> Result:
        start = time.perf_counter()
        fit = model.sample(
            chains=job.chains, seed=seed, warmup=job.warmup, samples=job.draws, parallel_chains=1, refresh=0
        )
        seconds = time.perf_counter() - start
        parameters = {name: fit.draws(name) for name in PARAMETERS[job.model]}
        return Result(parameters, seconds, int(fit["divergent__"].sum()), int(fit["n_leapfrog__"].sum()))

    return sample
