"""NumPyro's NUTS: one chain after another on the CPU, all chains vectorised on a GPU."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import Job, Result
from numpyro.infer import MCMC, NUTS


def eight_schools(J, y, sigma):
    theta_trans = numpyro.sample("theta_trans", dist.Normal(0, 1).expand([J]))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("y", dist.Normal(mu + tau * theta_trans, sigma), obs=y)


def radon_mn(J, county_idx, floor_measure, log_radon, **unused):
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_beta = numpyro.sample("sigma_beta", dist.HalfNormal(1))
    alpha_raw = numpyro.sample("alpha_raw", dist.Normal(0, 1).expand([J]))
    beta_raw = numpyro.sample("beta_raw", dist.Normal(0, 1).expand([J]))
    alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10)) + sigma_alpha * alpha_raw
    beta = numpyro.sample("mu_beta", dist.Normal(0, 10)) + sigma_beta * beta_raw
    county = county_idx.astype(np.int32) - 1
    mean = alpha[county] + beta[county] * floor_measure
    numpyro.sample("log_radon", dist.Normal(mean, sigma_y), obs=log_radon)


def irt_2pl(y, **unused):
    items, people = y.shape
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    theta = numpyro.sample("theta", dist.Normal(0, sigma_theta).expand([people]))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    a = numpyro.sample("a", dist.LogNormal(0, sigma_a).expand([items]))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([items]))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


def kidiq(kid_score, mom_hs, mom_iq, **unused):
    predictors = np.stack([np.ones_like(mom_iq), mom_hs, mom_iq, mom_hs * mom_iq], axis=1)
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (4,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(jnp.dot(predictors, beta), sigma), obs=kid_score)


MODELS = {model.__name__: model for model in (eight_schools, radon_mn, irt_2pl, kidiq)}


def prepare(job: Job):
    numpyro.set_platform(job.device)
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    return compile_sampler(job, vectorised=job.device == "cuda")


def compile_sampler(job: Job, vectorised: bool):
    """Compile the whole run ahead of time, so that leaving compilation out costs no second run."""
    data = {name: np.array(x, dtype=float) if isinstance(x, list) else x for name, x in job.data.items()}

    def run(key):
        mcmc = MCMC(
            NUTS(lambda: MODELS[job.model](**data)),
            num_warmup=job.warmup,
            num_samples=job.draws,
            num_chains=job.chains if vectorised else 1,
            chain_method="vectorized" if vectorised else "sequential",
            progress_bar=False,
        )
        mcmc.run(key, extra_fields=("diverging", "num_steps"))
        return mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields(group_by_chain=True)

    compiled = jax.jit(run).lower(jax.random.PRNGKey(0)).compile()

    def sample(seed: int) -> Result:
        keys = list(jax.random.split(jax.random.PRNGKey(seed), 1 if vectorised else job.chains))
        jax.block_until_ready(keys)
        start = time.perf_counter()
        runs = [jax.block_until_ready(compiled(key)) for key in keys]
        seconds = time.perf_counter() - start
        parameters, stats = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(runs))
        return Result(parameters, seconds, int(stats["diverging"].sum()), int(stats["num_steps"].sum()))

    return sample
