"""NumPyro's side of the working models. Each function is a worker's `measure`, and yields results with their keys."""

import time
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import NUTS, util

from benchmarks.working import datasets, in_numpyro, points
from benchmarks.working.worker import DEPTH, STEP_SIZE, TREE_STEPS, time_units

VERSION = f"numpyro {version('numpyro')}, jax {version('jax')}"
LARGE = 200_000  # Real arrays of this many elements are arguments, since XLA is slow to fold a large constant.


def load(name, scale, device):
    """The model, bound to most of its data; the rest, which it takes by name; and all of them."""
    numpyro.set_platform(device)
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    data = datasets.make(name, scale)
    large = {key: x for key, x in data.items() if x.size >= LARGE and x.dtype.kind == "f"}
    small = {key: x for key, x in data.items() if key not in large}
    return partial(getattr(in_numpyro, name), **small), jax.device_put(large), data


def unconstrained(model, large, values):
    return jax.jit(jax.vmap(lambda each, large: util.unconstrain_fn(model, (), large, each), (0, None)))(values, large)


def compile_chains(kernel, large, key, warmup, rows, starts=None):
    """`begin(key)` gives a state, and `advance(state, n)` the next, the last `rows` positions, and its counts.

    A batch of keys vectorises the chains, as `MCMC` does.
    """

    def advance(state, count, large):
        def iterate(index, carry):
            state, kept, steps, divergences = carry
            state = kernel.sample(state, (), large)
            kept = jax.tree.map(lambda each, z: each.at[index % rows].set(z), kept, state.z)
            return state, kept, steps + state.num_steps.sum(), divergences + state.diverging.sum()

        empty = jax.tree.map(lambda z: jnp.zeros((rows, *z.shape)), state.z)
        return jax.lax.fori_loop(0, count, iterate, (state, empty, jnp.int64(0), jnp.int64(0)))

    begin = jax.jit(lambda key, starts, large: kernel.init(key, warmup, starts, (), large))
    begin = begin.lower(key, starts, large).compile()
    loop = jax.jit(advance).lower(begin.out_info, 1, large).compile()
    return lambda key: begin(key, starts, large), lambda state, count: jax.block_until_ready(loop(state, count, large))


def steps(wait, model, scale, device, counts):
    function, large, data = load(model, scale, device)
    starts, compiled = unconstrained(function, large, points.make(model, data, max(counts))), {}
    fixed = {"step_size": STEP_SIZE, "max_tree_depth": DEPTH, "adapt_step_size": False, "adapt_mass_matrix": False}
    for chains in counts:
        keys, own = jax.random.split(jax.random.PRNGKey(1), chains), {key: z[:chains] for key, z in starts.items()}
        compiled[chains] = keys, *compile_chains(NUTS(function, **fixed), large, keys, 0, 1, own)
    wait()
    for chains, (keys, begin, advance) in compiled.items():
        yield chains, {"times": time_units(partial(trees, advance, begin(keys), chains)), "version": VERSION}


def trees(advance, state, chains, count):
    if int(advance(state, count)[2]) != chains * count * TREE_STEPS:
        raise RuntimeError(f"Some trees did not have {TREE_STEPS} steps.")
    return count * TREE_STEPS


def gradients(wait, model, scale, device, count):
    """JAX takes the points one after another, or vectorised, whichever is quicker."""
    function, large, data = load(model, scale, device)
    z = unconstrained(function, large, points.make(model, data, count))

    def gradient(large):
        return jax.value_and_grad(partial(util.potential_energy, function, (), large))

    def work(compiled, calls):
        for _ in range(calls):
            jax.block_until_ready(compiled(z, large))
        return calls * count

    ways = lambda z, large: jax.lax.map(gradient(large), z), lambda z, large: jax.vmap(gradient(large))(z)
    programs = [jax.jit(way).lower(z, large).compile() for way in ways]
    wait()
    times = min((time_units(partial(work, each)) for each in programs), key=np.median)
    yield "gradient", {"times": times, "version": VERSION}


def fits(wait, model, scale, device, work, seeds):
    """With NumPyro's defaults. Its chains are vectorised on a GPU, and run one after another on the CPU."""
    started, chains = time.perf_counter(), work["chains"]
    function, large, _ = load(model, scale, device)

    def keys_of(seed):
        keys = jax.random.split(jax.random.PRNGKey(seed), chains)
        return [keys] if device == "cuda" else list(keys)

    begin, advance = compile_chains(NUTS(function), large, keys_of(0)[0], work["warmup"], work["draws"])
    yield "compiled", {"compile_seconds": time.perf_counter() - started, "version": VERSION}
    wait()
    for seed in seeds:
        keys, started = keys_of(seed), time.perf_counter()
        states = [advance(begin(key), work["warmup"])[0] for key in keys]
        warm = time.perf_counter()
        _, kept, taken, divergences = zip(*(advance(state, work["draws"]) for state in states), strict=True)
        run = {"seed": seed, "seconds": time.perf_counter() - started, "warmup_seconds": warm - started}
        run |= {"divergences": int(sum(divergences)), "steps": int(sum(taken)) / (chains * work["draws"])}
        z = kept[0] if device == "cuda" else jax.tree.map(lambda *each: np.stack(each, 1), *kept)
        yield seed, run | {"draws": constrained(function, large, z)}


def constrained(model, large, z):
    """From `(draw, chain, ...)` by name, to a list of `(chain, draw, ...)`."""
    values = jax.jit(jax.vmap(jax.vmap(partial(util.constrain_fn, model, (), large))))(z)
    return [np.array(each).swapaxes(0, 1) for each in values.values()]
