"""Runs an engine to the end, in chunks of a fraction of a second."""

import time
from collections.abc import Callable

from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.watch import Watch
from cobnut._inference.run.checkpoints import Checkpoints
from cobnut._inference.run.progress_bar import Show
from cobnut._runtime.ranks import ALONE, Ranks


def drive(
    engine: Engine,
    show: Show | None = None,
    checkpoints: Checkpoints | None = None,
    in_step: Ranks = ALONE,
    has_other_draws: bool = False,
) -> None:
    """`show` moves a progress bar. The ranks `in_step` run the same chains, and so must take the same steps.

    Ctrl-C raises `Abandoned` if it leaves a slow step running. `has_other_draws` says that the caller loses by that.
    """
    if in_step.size > 1:  # One that left a step early would leave the others waiting for its gradient.
        return _in_chunks(engine, engine.advance, show, checkpoints, in_step)
    watch = Watch(engine, has_other_draws)
    watch.run(lambda: _in_chunks(engine, watch.advance, show, checkpoints, in_step))


def _in_chunks(
    engine: Engine, advance: Callable[[int], None], show: Show | None, checkpoints: Checkpoints | None, in_step: Ranks
) -> None:
    steps, chunk_seconds = 1, min(engine.chunk_seconds, engine.draws.chunk_seconds)
    while True:
        started = time.perf_counter()
        advance(steps)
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
