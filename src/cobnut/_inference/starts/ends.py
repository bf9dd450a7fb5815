"""Where the search's paths ended, and which of those ends chains should start from."""

import math
from typing import NamedTuple

import numpy as np

# An end is ruled out if its region would hold next to no mass even were it this many times wider than the best one's,
# in every coordinate, and level throughout.
_WIDEST, _NEGLIGIBLE = 10_000, 1e-5
LEAST_STARTING_WEIGHT = 1e-3  # Beside the heaviest mode's, for a mode to get a chain.
DOUBT = 0.25  # How wrong the logarithm of a weight may also be, for each coordinate.
MOST_STARTS = 16
_BEHIND = 20  # A path that is lower than the best by this, and by one more for each coordinate, gives no start.
_LOST_DIGITS = 0.75  # As a share of all.
FALLEN = -1e300  # The value of an end in a funnel.
_BOX, _MARGIN = 2, 2  # Half the width of the box that paths start in, and how far outside an entry may lie.


class Ends(NamedTuple):
    """Each array begins with the axes (fit, end). A variance is the search's estimate, and zero if it has none."""

    peak: np.ndarray
    variance: np.ndarray
    entry: np.ndarray  # See search.h.
    entry_variance: np.ndarray
    value: np.ndarray  # The log density at the peak; minus infinity where a fit has fewer ends than others.
    converged: np.ndarray
    paths: np.ndarray  # How many ended there.
    entry_mass: np.ndarray

    def at(self, index: object) -> "Ends":
        return Ends(*(each[index] for each in self))  # type: ignore[call-overload]

    def without(self, is_forgotten: np.ndarray) -> "Ends":
        return self._replace(
            value=np.where(is_forgotten, -np.inf, self.value), converged=self.converged & ~is_forgotten
        )

    @property
    def has_fallen(self) -> np.ndarray:
        return np.asarray(self.value == FALLEN)


def are_contenders(ends: Ends) -> np.ndarray:
    """Those that cannot be ruled out."""
    least = ends.value.max(-1, keepdims=True) - _dims(ends) * math.log(_WIDEST) + math.log(_NEGLIGIBLE)
    return (ends.value >= least) & (ends.value > -np.inf)  # Rounding leaves no margin below a value such as -1e20.


def _dims(ends: Ends) -> np.ndarray:
    return (ends.variance > 0).sum(-1).max(-1, keepdims=True)


def are_apart(ends: Ends, other: Ends) -> np.ndarray:
    """Whether the peaks are more than one standard deviation from each other, by the wider estimate."""
    return (np.square(ends.peak - other.peak) / np.maximum(ends.variance, other.variance).clip(1e-30)).sum(-1) > 1


def may_have_several_modes(ends: Ends) -> np.ndarray:
    """For each fit, whether paths converged to distinct peaks that cannot be ruled out."""
    values = np.where(ends.converged, ends.value, -np.inf)
    best = ends.at((np.arange(len(values))[:, None], values.argmax(1)[:, None]))
    return (are_contenders(ends._replace(value=values)) & are_apart(ends, best)).any(1)


def are_unfinished(ends: Ends) -> np.ndarray:
    """Paths that ran out of steps, and cannot be ruled out. Where most did, a low one may only have been slow."""
    is_open = ~ends.converged & (ends.value > -np.inf)
    are_most = is_open.sum(-1, keepdims=True) > (ends.paths * ends.converged).sum(-1, keepdims=True)
    return is_open & (are_most | are_contenders(ends))


def are_high(ends: Ends) -> np.ndarray:
    """Those that are as high as a mode that gets a chain."""
    return ends.value > ends.value.max(-1, keepdims=True) + math.log(LEAST_STARTING_WEIGHT) - DOUBT * _dims(ends)


def without_runaways(ends: Ends, are_logarithmic: np.ndarray, epsilon: float) -> Ends:
    """Forgets the low ends of paths that ran along a logarithm or a logit until its parameter had few digits left.

    Rounding stopped them, which says nothing of the mass there. In many dimensions their height cannot rule them out.
    """
    best = np.take_along_axis(ends.peak, ends.value.argmax(1)[:, None, None], 1)
    is_far = are_logarithmic[:, None] & (abs(ends.peak) - abs(best) > -_LOST_DIGITS * math.log(epsilon))
    return ends.without(is_far.any(2) & ~are_high(ends))


def without_overshoots(ends: Ends, are_logarithmic: np.ndarray) -> Ends:
    """Brings each entry's logarithms and logits back to between its peak and the box.

    The density is nearly linear in their tails. A path that gains enough elsewhere can throw one hundreds of units out,
    where it passes for a wide region, and from where a chain takes very long to return.
    """
    low, high = np.minimum(ends.peak, -_BOX) - _MARGIN, np.maximum(ends.peak, _BOX) + _MARGIN
    entry = np.where(are_logarithmic[:, None], ends.entry.clip(low, high), ends.entry)
    return ends._replace(entry=entry, entry_variance=np.where(entry == ends.entry, ends.entry_variance, 0))


def choose_ends(ends: Ends, chains: int) -> np.ndarray:
    """For fits with one mode, the end whose entry each chain starts from: the best few in turn.

    A path that stopped below a peak has shown nothing. One that stopped above it may lead to a higher mode.
    """
    highest_peak = np.where(ends.converged, ends.value, -np.inf).max(1, keepdims=True)
    lowest = np.maximum(highest_peak - 1, ends.value.max(1, keepdims=True) - leeway(ends))
    counts = ((ends.value >= lowest) & (ends.paths > 0)).sum(1, keepdims=True).clip(1, MOST_STARTS)
    return np.take_along_axis(np.argsort(-ends.value, 1, kind="stable"), np.arange(chains) % counts, 1)


def leeway(ends: Ends) -> np.ndarray:
    """By fit, how far below the best a path may be, and still give a start."""
    return _BEHIND + _dims(ends)
