"""L-BFGS (Nocedal and Wright, chapter 7), for a log density that may be NaN in places."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MOST_STEPS = 10_000
_HISTORY, _MOST_TRIALS, _PATIENCE = 30, 80, 30

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray


def maximise(objective: Objective, start: np.ndarray, rounding: float) -> tuple[Point, bool]:
    """The highest point reached, and whether the search converged. `rounding` is the objective's relative error."""
    point, idle = Point(start, *objective(start)), 0
    history: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_HISTORY)
    least_expected_gain = np.inf
    for _ in range(MOST_STEPS):
        direction, noise = _direction(point.gradient, history), rounding * (1 + abs(point.value))
        expected_gain = point.gradient @ direction
        if history or not expected_gain:  # Without curvature, the direction says nothing of the distance to go.
            least_expected_gain = min(least_expected_gain, expected_gain)
        following = _search(objective, point, direction, noise) if expected_gain > rounding**2 else None
        if idle == _PATIENCE or not (following or history):
            return point, bool(least_expected_gain < max(1e-6, 100 * noise))
        if not following:  # The curvature may be stale, so try once without.
            history.clear()
            continue
        step, change = following.position - point.position, point.gradient - following.gradient
        if step @ change > 0 and change @ change > 0:
            history.append((step, change))
        if following.value > point.value + noise:
            idle, least_expected_gain = 0, np.inf
        else:
            idle += 1
        point = following
    return point, False


def _direction(gradient: np.ndarray, history: collections.deque[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    if not history:
        return gradient / max(1.0, np.abs(gradient).max())
    direction, weights = gradient.copy(), []
    for step, change in reversed(history):
        weights.append(step @ direction / (step @ change))
        direction -= weights[-1] * change
    step, change = history[-1]
    direction *= step @ change / (change @ change)
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        direction += (weight - change @ direction / (step @ change)) * step
    return direction


def _search(objective: Objective, point: Point, direction: np.ndarray, noise: float) -> Point | None:
    """Bisects to Wolfe's conditions. Where a gain is lost in rounding, the slope decides (Hager and Zhang, 2005)."""
    slope, short, long, length, best = point.gradient @ direction, 0.0, np.inf, 1.0, None
    for _ in range(_MOST_TRIALS):
        position = point.position + length * direction
        trial = Point(position, *objective(position))
        gain, its_slope = trial.value - point.value, trial.gradient @ direction
        is_sound = np.isfinite(trial.value) and np.isfinite(its_slope)
        has_risen = gain > max(noise, 1e-4 * length * slope) or (abs(gain) <= noise and its_slope > -0.9 * slope)
        if not (is_sound and has_risen):
            long = length
        elif its_slope > 0.9 * slope:
            short, best = length, trial if gain > noise else best
        else:
            return trial
        length = 4 * length if long == np.inf else (short + long) / 2 if short else long / 4
    return best
