"""Starts from the paths that search.h stopped on their way down a funnel.

Where latent values can fit the data exactly, the density grows without bound as the noise vanishes. Heights then say
nothing, so such paths are compared by the masses at their entries, which lie above the neck.
"""

import numpy as np

from cobnut._inference.starts.ends import MOST_STARTS, Ends, leeway


def _masses(ends: Ends) -> np.ndarray:
    return np.where(ends.has_fallen, ends.entry_mass, -np.inf)


def without_funnels(ends: Ends) -> Ends:
    """Forgets those ends, and any whose entry is far lighter than theirs. A peak gets twice the leeway."""
    least = _masses(ends).max(1, keepdims=True) - np.where(ends.converged, 2, 1) * leeway(ends)
    return ends.without(ends.has_fallen | (ends.entry_mass < least))


def start_above_funnels(starts: np.ndarray, ends: Ends, rest: Ends) -> list[int]:
    """Changes `starts`, which are by fit and chain, and were chosen among the `rest`. Returns the fits concerned.

    The mass may lie above a funnel although there is a peak elsewhere. So the last quarter of the chains start there,
    and R-hat compares them. Where there is no peak all do, and the unfinished paths are taken to be falling too.
    """
    chains, others = starts.shape[1], np.where(rest.value > -np.inf, rest.entry_mass, -np.inf)
    has_no_peak = ends.has_fallen.any(1, keepdims=True) & ~rest.converged.any(1, keepdims=True)
    masses = np.maximum(_masses(ends), np.where(has_no_peak, others, -np.inf))
    best, rival, leeways = masses.max(1, keepdims=True), others.max(1, keepdims=True), leeway(ends)
    is_given = has_no_peak | ((np.arange(chains) >= max(1, 3 * chains // 4)) & (best > rival - 2 * leeways))
    fits = np.flatnonzero(is_given.any(1)).tolist()
    for fit in fits:
        good = np.flatnonzero((masses[fit] >= best[fit] - leeways[fit]) & (ends.paths[fit] > 0))
        good = good[np.argsort(-masses[fit, good], kind="stable")]
        chosen = fit, np.resize(good[_far_apart(ends.at((fit, good)))], is_given[fit].sum())
        starts[fit, is_given[fit]] = np.stack([ends.entry[chosen], ends.entry_variance[chosen]], 1)
    return fits


def _far_apart(ends: Ends) -> list[int]:
    """The first entry, and then each time the furthest from those before, in standard deviations.

    With no peaks to jump between, a mode shows only if it has a chain.
    """
    variance = np.median(ends.entry_variance, 0)
    points, distances, chosen = np.where(variance > 0, ends.entry / variance**0.5, 0), np.inf, [0]
    while len(chosen) < min(len(points), MOST_STARTS):
        distances = np.minimum(distances, np.square(points - points[chosen[-1]]).sum(1))
        chosen.append(int(distances.argmax()))
    return chosen
