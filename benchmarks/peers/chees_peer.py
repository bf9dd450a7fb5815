"""BlackJAX's ChEES-HMC (Hoffman, Radul and Sountsov, 2021) on the NumPyro models, with all chains vectorised.

BlackJAX estimates a metric only late in warm-up and only for chains that have already found the posterior: from
random starts it does not converge on badly scaled models. It also adds the chains to that estimate one at a time,
which is slow on a GPU. So warm-up here runs in stages, and the chains' spread after each stage preconditions the next.
"""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpyro_models
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn
from common import Job
from jax.flatten_util import ravel_pytree
from jax_runner import compile_sampler
from numpyro.infer.util import initialize_model

MODELS = numpyro_models.MODELS

STAGES = 7  # Each takes a tenth of warm-up. What is left tunes the final step size and trajectory length.
STAGE_STEPS, FINAL_STEPS = 100, 1000  # Caps on a trajectory's leapfrog steps. The second is BlackJAX's default.
CHAINS_FOR_DENSE = 10  # For each dimension. With fewer, the chains' correlations are too noisy to use.
OPTIMISER = optax.adam(0.25, b1=0, b2=0.95)


def multiply(factor, z):
    """Whitened coordinates to the model's. `factor` is a lower triangle, or a vector of scales."""
    return z @ factor.T if factor.ndim == 2 else z * factor


def divide(factor, q):
    return jax.scipy.linalg.solve_triangular(factor, q.T, lower=True).T if factor.ndim == 2 else q / factor


def spread(q, dense: bool):
    """A square root of the chains' covariance, or of its diagonal."""
    if not dense:
        return q.std(axis=0)
    return jnp.linalg.cholesky(jnp.cov(q, rowvar=False) + jnp.diag(1e-9 * q.var(axis=0)))


def replace_stragglers(key, q, log_density):
    """Restart chains far below the others from copies of those, since one stuck chain shrinks everyone's step."""
    # A Gaussian's log density has the standard deviation sqrt(dimensions / 2).
    good = log_density > jnp.median(log_density) - 10 - 5 * (q.shape[1] / 2) ** 0.5
    return jnp.where(good[:, None], q, jax.random.choice(key, q, (len(q),), p=good / good.sum()))


def adapt(key, log_density, z, iterations: int, cap: int):
    warmup = blackjax.chees_adaptation(
        log_density, len(z), max_leapfrog_steps=cap, adaptation_info_fn=get_filter_adapt_info_fn()
    )
    return warmup.run(key, z, 0.1, OPTIMISER, iterations)[0]


def precondition(key, log_density, q, iterations: int):
    """Run the stages from `q`. Returns the chains' positions and the factor that whitens them."""
    dense = len(q) >= CHAINS_FOR_DENSE * q.shape[1]

    def stage(carry, key):
        (q, factor), (adapt_key, replace_key) = carry, jax.random.split(key)
        states, _ = adapt(
            adapt_key, lambda z: log_density(multiply(factor, z)), divide(factor, q), iterations, STAGE_STEPS
        )
        q = replace_stragglers(replace_key, multiply(factor, states.position), states.logdensity)
        return (q, spread(q, dense)), None

    identity = jnp.eye(q.shape[1]) if dense else jnp.ones(q.shape[1])
    return jax.lax.scan(stage, (q, identity), jax.random.split(key, STAGES))[0]


def draw(key, kernel, states, draws: int):
    """The positions as (chain, draw, dimension), and the counts of divergences and steps."""
    # With one jitter index for all chains, the leapfrog loop has one length and needs no masks.
    axes = type(states)(0, 0, 0, None)
    step = jax.vmap(kernel.step, in_axes=(0, axes), out_axes=(axes, 0))

    def transition(states, key):
        states, info = step(jax.random.split(key, len(states.position)), states)
        return states, (states.position, info.is_divergent.sum(), info.num_integration_steps.sum())

    states = states._replace(random_generator_arg=states.random_generator_arg[0])
    _, (z, divergences, steps) = jax.lax.scan(transition, states, jax.random.split(key, draws))
    return z.swapaxes(0, 1), divergences.sum(), steps.sum()


def run(job: Job, key, model):
    start_key, stage_key, adapt_key, draw_key = jax.random.split(key, 4)
    info = initialize_model(start_key, model)
    unravel = ravel_pytree(info.param_info.z)[1]

    def start(key):
        return ravel_pytree(initialize_model(key, model).param_info.z)[0]

    def log_density(q):
        return -info.potential_fn(unravel(q))

    def whitened(z):
        return log_density(multiply(factor, z))

    q = jax.vmap(start)(jax.random.split(start_key, job.chains))
    q, factor = precondition(stage_key, log_density, q, job.warmup // 10)
    left = job.warmup - STAGES * (job.warmup // 10)
    states, tuned = adapt(adapt_key, whitened, divide(factor, q), left, FINAL_STEPS)
    z, divergences, steps = draw(draw_key, blackjax.dynamic_hmc(whitened, **tuned), states, job.draws)
    constrain = jax.vmap(jax.vmap(lambda q: info.postprocess_fn(unravel(q))))
    return constrain(multiply(factor, z)), divergences, steps


def prepare(job: Job):
    if job.chains < 16 or job.warmup < 10:
        raise SystemExit(
            f"chees adapts across chains and in stages, but chains={job.chains} and warmup={job.warmup}; "
            "give at least --chains 16 and --warmup 10"
        )
    return compile_sampler(job, partial(run, job))
