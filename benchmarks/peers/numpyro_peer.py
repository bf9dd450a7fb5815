"""NumPyro's NUTS: one chain after another on the CPU, all chains vectorised on a GPU."""

import numpyro_models
from common import Job
from jax_runner import compile_sampler
from numpyro.infer import MCMC, NUTS

MODELS = numpyro_models.MODELS


def prepare(job: Job, dense_mass: bool):
    vectorised = job.device == "cuda"

    def run(key, model):
        mcmc = MCMC(
            NUTS(model, dense_mass=dense_mass),
            num_warmup=job.warmup,
            num_samples=job.draws,
            num_chains=job.chains if vectorised else 1,
            chain_method="vectorized" if vectorised else "sequential",
            progress_bar=False,
        )
        mcmc.run(key, extra_fields=("diverging", "num_steps"))
        stats = mcmc.get_extra_fields()
        return mcmc.get_samples(group_by_chain=True), stats["diverging"].sum(), stats["num_steps"].sum()

    return compile_sampler(job, run, calls=1 if vectorised else job.chains)
