"""Tells modes from the search's other ends, by the curvature at each, and makes the table that jumps.h reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cobnut._inference.starts.asking import Asking
from cobnut._inference.starts.ends import DOUBT, LEAST_STARTING_WEIGHT, Ends, are_high, choose_ends
from cobnut._inference.starts.peaks import separate_peaks

_LEAST_WEIGHT = 1e-6  # Beside the heaviest mode's. The normal approximation may be wrong by a large factor.
_EVEN_SHARE = 0.1  # Of the proposals, that go to all modes alike, in case their weights are misjudged.
_DIFFERENCE, _MOST_ROUNDS = 0.1, 5  # The step of the central differences, in standard deviations.
_MANY_LONE_PEAKS = 4
_PROBES = 8
_LOW_PEAK_SHARE = 1e-4
_UNLIKE_WIDTHS = 0.1  # From this logarithm of their ratio on, a coordinate has its whole doubt.
_STEEPEST_FALL = 5  # In nats, one standard deviation from a peak. A normal falls by a half.

NO_TABLE: dict[str, Any] = {"weights": [], "place": 0, "is_rugged": False}  # Such a survey's facts.


@dataclass(frozen=True)
class TableShape:
    """A mode's row holds its centre, then the other parts in the order of `offsets`."""

    modes: int
    leading: int
    stride: int

    @property
    def offsets(self) -> dict[str, int]:
        sizes = {"CENTRE": self.stride, "WIDTHS": self.stride, "PLACES": self.leading, "WHITENING": self.leading**2}
        sizes |= {"COLOURING": self.leading**2, "HEIGHT": 1, "LOG_VOLUME": 1, "CHANCE": 1, "MODE_SIZE": 0}
        return dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))


class _Mode(NamedTuple):
    centre: np.ndarray
    variance: np.ndarray
    height: float
    precision: np.ndarray  # Of the leading coordinates.
    end: Ends
    widths: np.ndarray  # Of the other coordinates, beside the first peak's. One for the leading.

    @property
    def log_mass(self) -> float:
        return self.height + np.log(self.widths).sum() - np.linalg.slogdet(self.precision)[1] / 2

    def squared_distance(self, point: np.ndarray, places: np.ndarray) -> float:
        offset = (point - self.centre)[places]
        return float(offset @ self.precision @ offset)


class Survey(NamedTuple):
    """Of one fit."""

    starts: np.ndarray  # For each chain, a position and a variance.
    table: np.ndarray  # Empty unless there are several modes.
    facts: dict[str, Any]  # As JSON, for the fit's warnings.
    may_miss_modes: bool = False  # Whether it has two modes that matter, or many peaks of any weight.


def survey(
    ends: Ends, sags: np.ndarray, highest_lost: float, chains: int, shape: TableShape, dtype: np.dtype
) -> Asking[Survey | None]:
    """None if the ends are all on one peak.

    `ends` are one fit's, `sags` are from `beyond_a_valley`, and `highest_lost` is the best peak that the ends had no
    room for. Points are evaluated in `dtype`.
    """
    # No jump brings a chain back from an unfinished path, so a low one would mostly strand it where there is no mass.
    order = np.argsort(-sags, kind="stable")
    unfinished = [ends.at(number) for number in order[((sags > 0) & are_high(ends))[order]]]
    peaks = (yield from separate_peaks(ends)) if ends.converged.any() else None
    if peaks is None or len(peaks.value) == 1:
        near = ends._replace(value=np.where(sags > 0, -np.inf, ends.value))
        return _without_table(near, unfinished, chains, shape) if sags.any() else None
    examined = peaks.at(slice(2 * shape.modes))
    places = _leading_places(examined, shape.leading)
    modes, others = yield from _examine(examined, places, dtype)
    others += [ends.at(number) for number in np.flatnonzero(~ends.converged & (ends.value > peaks.value[0] + 1))]
    modes, weights, doubted, on_ridges = yield from _weigh(modes, places)
    count = min(int((doubted > np.log(_LEAST_WEIGHT)).sum()), shape.modes)
    # Many peaks that only one path each has found mean that many more are unfound (Good, 1953).
    is_lone = np.array([mode.end.paths == 1 for mode in modes], bool) & (doubted > np.log(_LEAST_WEIGHT))
    is_unexamined = peaks.value[2 * shape.modes :] > peaks.value[0] + np.log(_LEAST_WEIGHT)
    lone = int(is_lone.sum() + (peaks.paths[2 * shape.modes :][is_unexamined] == 1).sum())
    has_lost = highest_lost > peaks.value[0] + np.log(LEAST_STARTING_WEIGHT)
    has_lost |= (weights[count:] > LEAST_STARTING_WEIGHT).any()
    is_rugged = len(modes) > 1 and (lone >= _MANY_LONE_PEAKS or has_lost)
    # From an entry a chain may slide into another mode, even one of no mass.
    starts = [
        (mode.end.peak, mode.variance) if len(modes) > 1 else (mode.end.entry, mode.end.entry_variance)
        for mode, most in zip(modes, doubted, strict=True)
        if most > np.log(LEAST_STARTING_WEIGHT)
    ]
    modes, weights = modes[:count], weights[:count] / weights[:count].sum()
    table = _table(modes, weights, places, shape) if count > 1 else np.empty((0, shape.offsets["MODE_SIZE"]))
    facts = {"weights": weights.tolist(), "place": int(places[0]), "is_rugged": bool(is_rugged)}
    has_many_peaks = max(len(is_lone), len(others)) >= _MANY_LONE_PEAKS
    may_miss_modes = is_rugged or (weights > _LEAST_WEIGHT).sum() > 1 or has_many_peaks
    return Survey(_dealt(starts, _entries(others + on_ridges + unfinished), chains), table, facts, bool(may_miss_modes))


def are_modes(peaks: Ends, shape: TableShape, dtype: np.dtype) -> Asking[np.ndarray]:
    """Whether a normal describes each, in the coordinates where they differ most."""
    places = _leading_places(peaks, shape.leading)
    curvatures = yield from _curvatures(peaks, places, dtype)
    found = (_as_mode(peaks.at(n), *each, np.ones(1), places) for n, each in enumerate(zip(*curvatures, strict=True)))
    return np.array([each is not None for each in found])


def _entries(ends: list[Ends]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(end.entry, end.entry_variance) for end in ends]


def _without_table(ends: Ends, others: list[Ends], chains: int, shape: TableShape) -> Survey:
    best = [ends.at(number) for number in choose_ends(ends.at(np.newaxis), chains)[0]]
    starts = _dealt(_entries(best), _entries(others), chains)
    return Survey(starts, np.empty((0, shape.offsets["MODE_SIZE"])), NO_TABLE)


def _examine(peaks: Ends, places: np.ndarray, dtype: np.dtype) -> Asking[tuple[list[_Mode], list[Ends]]]:
    """The distinct modes; and the ends that no normal describes, being at a wall, on a ridge or not yet at a peak."""
    values, gradients, precisions = yield from _curvatures(peaks, places, dtype)
    widths = yield from _other_widths(peaks, places, dtype)
    modes: list[_Mode] = []
    others = []
    for number in range(len(values)):
        end = peaks.at(number)
        if not (mode := _as_mode(end, values[number], gradients[number], precisions[number], widths[number], places)):
            others.append(end)
        elif all(
            min(a.squared_distance(b.centre, places) for a, b in ((each, mode), (mode, each))) > 1 for each in modes
        ):
            modes.append(mode)
    return modes, [end for end in others if not any(_lies_on(mode, end, places) for mode in modes)]


def _weigh(modes: list[_Mode], places: np.ndarray) -> Asking[tuple[list[_Mode], np.ndarray, np.ndarray, list[Ends]]]:
    """The modes, with those that may matter first; their weights; the most that the logarithms of those may be; and
    the ends of the modes that prove to be points of a ridge."""
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    weights = np.exp([mode.log_mass - modes[0].log_mass for mode in modes])
    doubted = np.array([_most_log_weight(mode, modes[0]) for mode in modes])
    is_ridge = yield from _are_on_ridges(modes, places)
    on_ridges = [modes[number].end for number in np.flatnonzero(is_ridge & (doubted > np.log(LEAST_STARTING_WEIGHT)))]
    order = np.argsort(doubted < np.log(_LEAST_WEIGHT), kind="stable")
    order = order[~is_ridge[order]]
    return [modes[number] for number in order], weights[order], doubted[order], on_ridges


def _most_log_weight(mode: _Mode, heaviest: _Mode) -> float:
    """The peak of a hierarchy is narrower than its bulk, so half of what a mode loses by being narrow is in doubt.

    Where two modes are equally wide, as in all but one subject's effects, their normals err alike.
    """
    weight, height = mode.log_mass - heaviest.log_mass, mode.height - heaviest.height
    ratios = np.append(mode.widths / heaviest.widths, (heaviest.precision / mode.precision).diagonal() ** 0.5)
    return weight + max(0, height - weight) / 2 + DOUBT * np.square(np.log(ratios) / _UNLIKE_WIDTHS).clip(0, 1).sum()


def _leading_places(peaks: Ends, count: int) -> np.ndarray:
    """The coordinates in which the peaks differ most. Padding, whose variance is zero, is left out.

    Modes are told apart by these alone. So first comes, for each peak from the highest down, the one that parts it from
    the nearest higher peak. The rest go to the peaks that are high enough to matter, before any other.
    """
    variance, firsts = peaks.variance[0], []
    scores = np.where(variance > 0, 0.0, -1)
    for number, is_high in enumerate(are_high(peaks)[1:], 1):
        distances = np.where(variance > 0, np.square(peaks.peak[:number] - peaks.peak[number]) / variance, 0)
        nearest = distances[distances.max(1).argmin()]
        firsts.append(nearest.argmax())
        relative = distances[0] / distances[0].max()
        scores = np.where(variance > 0, np.fmax(scores, relative if is_high else _LOW_PEAK_SHARE * relative), -1)
    places = list(dict.fromkeys([*firsts, *np.argsort(-scores, kind="stable")]))
    return np.array(places[: min(count, (variance > 0).sum())])


def _curvatures(peaks: Ends, places: np.ndarray, dtype: np.dtype) -> Asking[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each peak's log density, gradient and precision. A round scales its steps by the curvature found in the last."""
    count, size, each = len(peaks.value), len(places), np.arange(len(places))
    scales, left = np.sqrt(peaks.variance[:, places]), np.arange(count)
    values, gradients, precisions = np.empty(count), np.empty((count, size)), np.empty((count, size, size))
    for _ in range(_MOST_ROUNDS):
        points = np.repeat(peaks.peak[left, None], 2 * size + 1, 1)
        points[:, each, places] += _DIFFERENCE * scales[left]
        points[:, size + each, places] -= _DIFFERENCE * scales[left]
        points = points.astype(dtype)
        heights, slopes = yield points.reshape(-1, points.shape[-1])
        slopes = slopes.reshape(points.shape)[..., places]
        steps = points[:, each, places] - points[:, size + each, places]
        values[left], gradients[left] = heights[2 * size :: 2 * size + 1], slopes[:, -1]
        precisions[left] = (slopes[:, size:-1] - slopes[:, :size]) / steps[..., None]
        curvature, before = precisions[left][:, each, each], scales[left]
        guess = np.where(np.isfinite(curvature) | (steps == 0), 100 * before, before / 100)
        scales[left] = np.where((curvature > 0) & np.isfinite(curvature), curvature**-0.5, guess)
        if not len(left := left[(abs(np.log(scales[left] / before)) > np.log(5)).any(1)]):
            break
    return values, gradients, (precisions + precisions.swapaxes(1, 2)) / 2


def _other_widths(peaks: Ends, places: np.ndarray, dtype: np.dtype) -> Asking[np.ndarray]:
    """By peak and coordinate, from the Hessian's diagonal as random signs probe it (Bekas, Kokiopoulou and Saad, 2007).

    All peaks get the same probes or their reflections, so where their curvatures agree the widths are exactly 1.
    """
    scales, widths = np.sqrt(peaks.variance[0]), np.ones(peaks.peak.shape)
    scales[places] = 0
    if not scales.any():
        return widths
    moves = _DIFFERENCE * scales * np.random.default_rng(0).choice([-1, 1], (_PROBES, len(scales)))
    signs = _mirrored(peaks.peak, peaks.peak[0])[:, None, None]
    points = (peaks.peak[:, None, None] + signs * np.stack([moves, -moves])).astype(dtype)
    _, slopes = yield points.reshape(-1, len(scales))
    slopes = slopes.reshape(points.shape)
    curvatures = ((slopes[:, 1] - slopes[:, 0]) / (points[:, 0] - points[:, 1])).mean(1)
    is_measured = (scales > 0) & ((curvatures > 0) & np.isfinite(curvatures)).all(0)
    return np.where(is_measured, np.sqrt(curvatures[0] / curvatures), widths)


def _as_mode(
    end: Ends, value: float, gradient: np.ndarray, precision: np.ndarray, widths: np.ndarray, places: np.ndarray
) -> _Mode | None:
    """None unless the density curves down in every direction, and peaks within one standard deviation."""
    unit = precision.diagonal() ** -0.5
    scaled = precision * unit * unit[:, None]
    if not (np.isfinite(scaled).all() and np.isfinite(gradient).all() and np.linalg.eigvalsh(scaled)[0] > 1e-8):
        return None
    covariance = np.linalg.inv(scaled) * unit * unit[:, None]
    step, centre, variance = covariance @ gradient, end.peak.copy(), end.variance.copy()
    centre[places] += step
    variance[places] = unit * covariance.diagonal() ** 0.5
    return _Mode(centre, variance, value + gradient @ step / 2, precision, end, widths) if gradient @ step < 1 else None


def _are_on_ridges(modes: list[_Mode], places: np.ndarray) -> Asking[np.ndarray]:
    """Whether the density bends away on both sides of each one's longest axis, as round a ring of equal peaks."""
    if not modes:
        return np.zeros(0, bool)
    points = np.array([[mode.centre] * 2 for mode in modes])
    for pair, mode in zip(points, modes, strict=True):
        unit = mode.precision.diagonal() ** -0.5
        values, vectors = np.linalg.eigh(mode.precision * unit * unit[:, None])
        pair[:, places] += np.outer([1, -1], unit * vectors[:, 0] / values[0] ** 0.5)
    heights, _ = yield points.reshape(-1, points.shape[-1])
    falls = np.array([[mode.height] for mode in modes]) - heights.reshape(-1, 2)
    return (falls < _STEEPEST_FALL).sum(1) == 0


def _lies_on(mode: _Mode, end: Ends, places: np.ndarray) -> bool:
    """Whether the end is about as low as a point on that mode's slope would be."""
    return mode.squared_distance(end.peak, places) / 2 < 5 + 2 * (mode.height - end.value)


def _dealt(modes: list[Any], others: list[Any], chains: int) -> np.ndarray:
    """Jumps cannot reach the other ends, so those get up to half of the chains, and R-hat compares them."""
    share = chains if not modes else chains // 2 if others else 0
    return np.array(
        [modes[n % len(modes)] for n in range(chains - share)] + [others[n % len(others)] for n in range(share)]
    )


def _mirrored(centres: np.ndarray, first: np.ndarray) -> np.ndarray:
    """-1 for the coordinates in which a mode is the first one's reflection, as a factor's loadings and scores are."""
    return np.where(abs(centres + first) < abs(centres - first) / 4, -1, 1)


def _table(modes: list[_Mode], weights: np.ndarray, places: np.ndarray, shape: TableShape) -> np.ndarray:
    """The roots are symmetric in common units, so that between modes of one shape the map shifts or reflects."""
    unit = modes[0].precision.diagonal() ** -0.5
    rows = []
    spare = shape.leading - len(places)  # A fit that is padded repeats its last place, with no weight in a score.
    for mode, weight in zip(modes, weights, strict=True):
        signs = _mirrored(mode.centre, modes[0].centre)
        own = unit * signs[places]
        values, vectors = np.linalg.eigh(mode.precision * own * own[:, None])
        whitening = vectors * values**0.5 @ vectors.T / own[:, None]
        colouring = vectors * values**-0.5 @ vectors.T * own
        chance = (1 - _EVEN_SHARE) * weight + _EVEN_SHARE / len(modes)
        spread = np.log(mode.widths).sum()
        parts: list[Any] = [
            mode.centre,
            mode.widths * signs,
            np.pad(places, (0, spare), "edge"),
            np.pad(whitening, (0, spare)).ravel(),
            np.pad(np.pad(colouring, [(0, 0), (0, spare)], "edge"), [(0, spare), (0, 0)]).ravel(),
            [mode.height - modes[0].height + spread, spread - np.log(values).sum() / 2, chance],
        ]
        rows.append(np.concatenate(parts))
    return np.array(rows)
