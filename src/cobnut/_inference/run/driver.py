"""Runs an engine to the end, in chunks of a fraction of a second."""

import time

from cobnut._inference.engines.engine import Engine
from cobnut._inference.run.checkpoints import Checkpoints
from cobnut._inference.run.progress_bar import Show
from cobnut._runtime.ranks import ALONE, Ranks


def drive(
    engine: Engine, show: Show | None = None, checkpoints: Checkpoints | None = None, in_step: Ranks = ALONE
) -> None:
    """`show` moves a progress bar. The ranks `in_step` run the same chains, and so must take the same steps."""
    steps, chunk_seconds = 1, min(engine.chunk_seconds, engine.draws.chunk_seconds)
    while True:
        started = time.perf_counter()
        engine.advance(steps)
        with in_step.together():
            progress = engine.progress()
            seconds = time.perf_counter() - started
            if checkpoints:
                checkpoints.write(now=progress.finished)
        if show:
            show(progress)
        # The next chunk is sized by this one's speed.
        steps = max(1, min(32 * steps, int(progress.steps / seconds * chunk_seconds)))
        if in_step.size > 1:
            steps = _agreed(in_step, engine, steps)
        if progress.finished:
            return


def _agreed(ranks: Ranks, engine: Engine, steps: int) -> int:
    proposals, states = zip(*ranks.gather([steps, engine.chains.checksum()]), strict=True)
    if len(set(states)) > 1:
        raise RuntimeError(
            "The ranks' copies of the chains have drifted apart, so their gradients no longer add up. "
            'split="rows" needs the same kind of device, the same number of threads and the same libraries on each.'
        )
    return int(min(proposals))
