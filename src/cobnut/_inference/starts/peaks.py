"""Finds which of the search's ends are separate peaks. L-BFGS may stop anywhere along a wide peak or a narrow ridge."""

import numpy as np

from cobnut._inference.starts.asking import Asking, Hierarchies
from cobnut._inference.starts.ends import Ends, are_apart, are_contenders, are_unfinished

_GOLDEN_SECTION = 0.382  # Evenly spaced peaks have another one halfway.
_LEAST_DIP = 1e-3  # In nats.
_DEEP = 5  # Trajectories seldom cross a valley of so many nats.
_MOST_UNFINISHED = 15
_LEAST_SHARE_OF_DIP = 1e-3
_MOST_LEVELS = 8  # Of effects whose locations or scales are effects.


def separate_peaks(ends: Ends, has_hierarchies: bool) -> Asking[tuple[Ends, list[Ends]]]:
    """The highest, and then those that the density dips on the way to; and the ends that are in doubt.

    An end is in doubt if nearly all of its dip comes from the bend of a hierarchy's ridge. The hierarchy then needs
    centring more than it needs jumps, which would rule that out.
    """
    peaks = _contending(ends)
    straight, dips = yield from _dips(peaks, has_hierarchies)
    is_kept = ~(dips <= _LEAST_DIP) & are_apart(peaks, peaks.at(0))
    is_doubted = is_kept & (dips < _LEAST_SHARE_OF_DIP * straight)
    peaks.paths[0], is_kept[0] = peaks.paths[~is_kept].sum(), True
    return _distinct(peaks.at(is_kept & ~is_doubted)), [peaks.at(number) for number in np.flatnonzero(is_doubted)]


def unfinished_beyond_a_valley(ends: Ends, has_hierarchies: bool) -> Asking[list[Ends]]:
    """Of the paths that ran out of steps, those that a deep valley parts from the highest end, the deepest first."""
    order = np.argsort(-ends.value, kind="stable")
    ends = ends.at([order[0], *order[1:][are_unfinished(ends)[order[1:]]][:_MOST_UNFINISHED]])
    if len(ends.value) == 1:
        return []
    _, dips = yield from _dips(ends, has_hierarchies)
    return [ends.at(number) for number in np.argsort(-dips, kind="stable") if dips[number] > _DEEP]


def _dips(ends: Ends, has_hierarchies: bool) -> Asking[tuple[np.ndarray, np.ndarray]]:
    """How far the density falls from each end towards the first: on the straight line, and by the better way."""
    between, _ = yield _towards_first(ends.peak)
    straight = ends.value - between
    dips, is_open = straight.copy(), ~(straight <= _LEAST_DIP)
    if has_hierarchies and is_open[1:].any():
        is_open[0] = True
        between, _ = yield (yield from _along_ridge(ends.peak[is_open]))
        dips[is_open] = np.fmin(straight[is_open], ends.value[is_open] - between)
    return straight, dips


def _contending(ends: Ends) -> Ends:
    ends = ends._replace(value=np.where(ends.converged, ends.value, -np.inf))
    order = np.argsort(-ends.value, kind="stable")
    return ends.at(order[are_contenders(ends)[order]])


def _towards_first(points: np.ndarray) -> np.ndarray:
    return points + _GOLDEN_SECTION * (points[0] - points)


def _along_ridge(peaks: np.ndarray) -> Asking[np.ndarray]:
    """As `_towards_first`, in centred coordinates.

    The search is non-centred, so where the data pin the effects down it meets a thin, curved ridge. Between effects
    that ridge is straight.
    """
    locations, scales = yield Hierarchies(peaks)
    points, effects = _towards_first(peaks), _towards_first(locations + scales * peaks)
    for _ in range(_MOST_LEVELS):
        locations, scales = yield Hierarchies(points)
        before, points = points, np.where(scales > 0, (effects - locations) / scales, points)
        if np.array_equal(before, points, equal_nan=True):
            break
    return points


def _distinct(peaks: Ends) -> Ends:
    left, found = np.arange(len(peaks.value)), []
    while len(left):
        found.append(left[0])
        is_apart = are_apart(peaks.at(left), peaks.at(left[0]))
        peaks.paths[left[0]] = peaks.paths[left[~is_apart]].sum()
        left = left[is_apart]
    return peaks.at(found)
