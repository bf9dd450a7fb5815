"""Finds which of the search's ends are separate peaks. L-BFGS may stop anywhere along a wide peak or a narrow ridge."""

import numpy as np

from cobnut._inference.starts.asking import Asking
from cobnut._inference.starts.ends import Ends, are_apart, are_contenders

_GOLDEN_SECTION = 0.382  # Evenly spaced peaks have another one halfway.
_LEAST_DIP = 1e-3  # In nats.


def separate_peaks(ends: Ends) -> Asking[Ends]:
    """The highest, and then those that the density dips on the way to."""
    peaks = _contending(ends)
    between, _ = yield peaks.peak + _GOLDEN_SECTION * (peaks.peak[0] - peaks.peak)
    is_kept = ~(peaks.value - between <= _LEAST_DIP) & are_apart(peaks, peaks.at(0))
    peaks.paths[0], is_kept[0] = peaks.paths[~is_kept].sum(), True
    return _distinct(peaks.at(is_kept))


def _contending(ends: Ends) -> Ends:
    ends = ends._replace(value=np.where(ends.converged, ends.value, -np.inf))
    order = np.argsort(-ends.value, kind="stable")
    return ends.at(order[are_contenders(ends)[order]])


def _distinct(peaks: Ends) -> Ends:
    left, found = np.arange(len(peaks.value)), []
    while len(left):
        found.append(left[0])
        is_apart = are_apart(peaks.at(left), peaks.at(left[0]))
        peaks.paths[left[0]] = peaks.paths[left[~is_apart]].sum()
        left = left[is_apart]
    return peaks.at(found)
