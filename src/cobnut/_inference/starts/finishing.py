"""Paths that ran out of steps. Those that may be on the way to another mode are followed to their ends.

Beside parameters that converge slowly, as those of a collinear regression do, every path runs out. Finishing them all
would take much of a run, so the host first looks along the line from each to the highest.
"""

import numpy as np

from cobnut._inference.engines.chains import Chains
from cobnut._inference.starts.asking import Rounds, evaluate
from cobnut._inference.starts.ends import Ends, are_unfinished
from cobnut._inference.starts.protocol import QUEUE_BASE, searching_chains, send_back

_SHARES = np.array([0.24, 0.47, 0.73])  # Of the line. Evenly spaced peaks would lie at simple fractions of it.
_LEAST_SAG = 1  # In nats.


def beyond_a_valley(chains: Chains, ends: Ends) -> Rounds[np.ndarray]:
    """By fit and end: for an unfinished one, how far the log density sags on the line to the highest; otherwise zero.

    A sag is measured from the chord between two neighbouring points. So it shows a valley even on a line that rises
    all the way, from an end that its slow parameters have left far below its peak.
    """
    is_open, highest = are_unfinished(ends), ends.value.argmax(1)
    is_open[np.arange(len(highest)), highest] = False
    sags, fits = np.zeros(is_open.shape), np.flatnonzero(is_open.any(1))
    if not len(fits):
        return sags
    ids, tops = searching_chains(len(chains.states) // len(highest), fits), ends.at((fits, highest[fits]))
    # Each chain takes its own open ends, which come first in this order.
    by_chain = is_open[fits].reshape(*ids.shape, -1)
    order = np.argsort(~by_chain, 2, kind="stable")[..., : by_chain.sum(2).max()]
    taken = fits[:, None], (order + by_chain.shape[2] * np.arange(ids.shape[1])[:, None]).reshape(len(fits), -1)
    starts = ends.peak[taken][:, :, None]
    points = starts + _SHARES[:, None] * (tops.peak[:, None, None] - starts)
    values, _ = yield from evaluate(chains, ids, points.reshape(*ids.shape, -1, chains.stride))
    first, last = np.broadcast_arrays(ends.value[taken], tops.value[:, None])
    line = np.concatenate([first[..., None], values.reshape(*first.shape, -1), last[..., None]], 2)
    gaps = np.diff([0, *_SHARES, 1])
    chords = (line[..., :-2] * gaps[1:] + line[..., 2:] * gaps[:-1]) / (gaps[:-1] + gaps[1:])
    sags[taken] = np.nan_to_num((chords - line[..., 1:-1]).max(2), nan=np.inf)
    return np.where(is_open & (sags > _LEAST_SAG), sags, 0)


def finish(chains: Chains, ends: Ends, sags: np.ndarray) -> bool:
    """Once after each search, has chains finish those ends and the highest. Returns whether there were any."""
    rivals = len(chains.states) // len(sags)
    fits = np.flatnonzero(sags.any(1) & (chains.states["has_finished_ends"][::rivals] == 0))
    if not len(fits):
        return False
    ids, priorities = searching_chains(rivals, fits), np.where(sags > 0, ends.value, -np.inf)[fits]
    highest = np.arange(len(fits)), ends.value[fits].argmax(1)
    priorities[highest] = np.where(ends.converged[fits][highest], -np.inf, np.inf)
    priorities = priorities.reshape(*ids.shape, -1)
    order = np.argsort(-priorities, 2, kind="stable")
    digits = np.where(np.take_along_axis(priorities, order, 2) > -np.inf, order + 1, 0)
    queues = digits @ QUEUE_BASE ** np.arange(digits.shape[2])
    chains.states["has_finished_ends"][ids] = 1
    send_back(chains, ids[queues > 0], "STARTING", ends_to_finish=queues[queues > 0])
    return True
