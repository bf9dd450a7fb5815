"""Starts from the paths that search.h stopped on their way down a funnel.

Where latent values can fit the data exactly, the density grows without bound as the noise vanishes. Heights then say
nothing, so such paths are compared by the masses at their entries, which lie above the neck.
"""

import numpy as np

from cobnut._inference.starts.ends import MOST_STARTS, Ends, leeway


def _masses(ends: Ends) -> np.ndarray:
    return np.where(ends.has_fallen, ends.entry_mass, -np.inf)


def may_have_stalled(ends: Ends, rest: Ends) -> np.ndarray:
    """A path may stall in a neck, as if at a peak. These are the peaks of the `rest` that a fallen path outweighs."""
    return rest.converged & (rest.entry_mass < _masses(ends).max(1, keepdims=True))


def without_funnels(ends: Ends) -> Ends:
    """Forgets those ends, and any whose entry is far lighter than theirs. A peak gets twice the leeway."""
    least = _masses(ends).max(1, keepdims=True) - np.where(ends.converged, 2, 1) * leeway(ends)
    return ends.without(ends.has_fallen | (ends.entry_mass < least))


def may_hide_modes(ends: Ends, rest: Ends) -> np.ndarray:
    """By fit, whether there may be mass above a funnel. `rest` are the ends that have not been forgotten."""
    rival = _masses_of_rest(rest).max(1)
    return _has_no_peak(ends, rest) | (_masses(ends).max(1) > rival - 2 * leeway(ends)[:, 0])


def _masses_of_rest(rest: Ends) -> np.ndarray:
    return np.where(rest.value > -np.inf, rest.entry_mass, -np.inf)


def _has_no_peak(ends: Ends, rest: Ends) -> np.ndarray:
    return np.asarray(ends.has_fallen.any(1) & ~rest.converged.any(1))


def start_above_funnels(starts: np.ndarray, ends: Ends, rest: Ends) -> list[int]:
    """Changes `starts`, which are by fit and chain, and were chosen among the `rest`. Returns the fits concerned.

    The mass may lie above a funnel although there is a peak elsewhere. So the last quarter of the chains start there,
    and R-hat compares them. Where there is no peak all do, and the unfinished paths are taken to be falling too.
    """
    chains, has_no_peak = starts.shape[1], _has_no_peak(ends, rest)
    leeways = 2 * leeway(ends)  # One entry may be heavier than all the rest by luck, and must not get every chain.
    masses = np.maximum(_masses(ends), np.where(has_no_peak[:, None], _masses_of_rest(rest), -np.inf))
    firsts = np.where(has_no_peak, 0, max(1, 3 * chains // 4))
    fits = np.flatnonzero(may_hide_modes(ends, rest) & (firsts < chains)).tolist()
    for fit in fits:
        good = np.flatnonzero((masses[fit] >= masses[fit].max() - leeways[fit]) & (ends.paths[fit] > 0))
        good, first = good[np.argsort(-masses[fit, good], kind="stable")], firsts[fit]
        order = _far_apart(ends.at((fit, good)), starts[fit, : min(first, MOST_STARTS), 0])
        chosen = fit, np.resize(good[order], chains - first)
        starts[fit, first:] = np.stack([ends.entry[chosen], ends.entry_variance[chosen]], 1)
    return fits


def _far_apart(ends: Ends, taken: np.ndarray) -> list[int]:
    """Each time the entry furthest from the starts that are `taken` and from those before, in standard deviations.

    With no peaks to jump between, a mode shows only if it has a chain. Entries far along a ridge could take them all.
    So the second and third are the two that lie on opposite sides of the median most often, as a factor's signs do.
    """
    variance = np.median(ends.entry_variance, 0)
    points, taken = (np.where(variance > 0, each / variance**0.5, 0) for each in (ends.entry, taken))
    sides = np.sign(points - np.median(points, 0))
    agreement = sides @ sides.T
    opposed = np.unravel_index(agreement.argmin(), agreement.shape)
    distances, chosen = np.square(points - taken[:, None]).sum(2).min(0, initial=np.inf), list[int]()
    while len(chosen) < min(len(points), MOST_STARTS):
        waiting = [int(each) for each in opposed if each not in chosen]
        chosen.append(waiting[0] if chosen and waiting else int(distances.argmax()))
        distances = np.minimum(distances, np.square(points - points[chosen[-1]]).sum(1))
    return chosen
