"""Runs for other processes to make, which tests can kill and measure."""

import functools
import multiprocessing
import resource
import warnings

import numpy as np

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import draw_buffer, engine
from cobnut._inference.run import checkpoints

RANDOM = np.random.default_rng(0)
DATA = {"shop": RANDOM.choice(list("abcdef"), 300), "x": RANDOM.normal(5, 1, 300), "y": RANDOM.normal(size=300)}


def shops(m, shop, x, y):
    level, slope = m.param("level", D.Normal(0, 3), dims="shop"), m.param("slope", D.Normal(0, 1))
    m.record("best", level.argmax())
    m.observe("y", D.Normal(level[shop] + slope * x, m.param("sigma", D.HalfNormal(1))), y)


def in_new_process(function, *arguments):
    """Started, but not joined. The server has imported cobnut already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def always_writing(pipe, options):
    """Reports its progress, and spends most of its time writing, where a kill does most harm."""
    warnings.simplefilter("ignore")
    checkpoints._SHORTEST_INTERVAL, checkpoints._SHARE, write = 0, 10**6, checkpoints.Checkpoints.write
    draw_buffer._WINDOW_BYTES = 40_000
    # Chunks are counted in steps. Timed ones this short would shrink to a single step on a busy machine.
    for kind in engine.Engine.__subclasses__():
        kind.advance = lambda self, steps, advance=kind.advance: advance(self, 53)

    def reporting(self, now):
        pipe.send(int(self._engine.chains.states["iteration"].min()))
        write(self, now)

    checkpoints.Checkpoints.write = reporting
    cn.sample(shops, DATA, **options)


def peak_memory(pipe, options):
    warnings.simplefilter("ignore")
    call = functools.partial(cn.sample_many, data={"shop": [0, 1]}) if "by" in options else cn.sample
    fit = call(lambda m: m.param("x", D.Normal(0, 1), shape=20), seed=1, device="cpu", max_depth=2, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    pipe.send((peak, 0 if "by" in options else fit["x"].nbytes / 2**20))
