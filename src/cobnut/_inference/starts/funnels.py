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


def start_above_funnels(starts: np.ndarray, ends: Ends, rest: Ends) -> None:
    """Changes `starts`, which are by fit and chain, and were chosen among the `rest`.

    The mass may lie above a funnel although there is a peak elsewhere. So the last quarter of the chains start there,
    and R-hat compares them. If no other end is left, all do.
    """
    masses, chains = _masses(ends), starts.shape[1]
    best, is_left = masses.max(1, keepdims=True), rest.value > -np.inf
    rival = np.where(is_left, rest.entry_mass, -np.inf).max(1, keepdims=True)
    is_given = (np.arange(chains) >= max(1, 3 * chains // 4)) & (best > rival - 2 * leeway(ends))
    is_given |= ~is_left.any(1, keepdims=True) & ends.has_fallen.any(1, keepdims=True)
    for fit in np.flatnonzero(is_given.any(1)):
        good = np.flatnonzero(masses[fit] >= best[fit] - leeway(ends.at(fit)))
        good = good[np.argsort(-masses[fit, good], kind="stable")]
        chosen = fit, np.resize(good[_far_apart(ends.entry[fit, good])], is_given[fit].sum())
        starts[fit, is_given[fit]] = np.stack([ends.entry[chosen], ends.entry_variance[chosen]], 1)


def _far_apart(points: np.ndarray) -> list[int]:
    """The first, and then each time the furthest from those before. With no peaks to jump between, a mode shows only
    if it has a chain."""
    points, distances, chosen = points / points.std(0).clip(1e-30), np.full(len(points), np.inf), [0]
    while len(chosen) < min(len(points), MOST_STARTS):
        distances = np.minimum(distances, np.square(points - points[chosen[-1]]).sum(1))
        chosen.append(int(distances.argmax()))
    return chosen
