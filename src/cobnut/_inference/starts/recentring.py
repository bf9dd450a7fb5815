"""Chooses the coordinates in which the search goes on, if a hierarchy slows it or it has found several peaks.

The search begins non-centred, since a centred hierarchy has no peak. But where the data pin the effects down, that
makes a thin, curved ridge, on which paths do not converge and no normal describes a mode. If the data give an effect
the precision h, then z times sqrt(1 + h * scale²) is as wide at one scale as at another. In that coordinate the ridge
is straight, and the peak is that of the scale's marginal density.

That takes h for a constant. Where it follows other parameters, as in an item-response model or under a noise scale that
may vanish, the new coordinates may only lead paths down a funnel. So the search goes back to non-centred ones if a path
has gained height but lost mass, or if the choices do not settle.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from cobnut._density.centring.coordinates import TUNING_ROWS
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains
from cobnut._inference.starts.asking import Rounds, evaluate
from cobnut._inference.starts.ends import Ends, may_have_several_modes
from cobnut._inference.starts.protocol import ENTROPY_WEIGHT, MOST_RECENTRINGS, POINTS, searching_chains, send_back

_DIFFERENCE = 0.1  # In standard deviations.
_SCORING_STEPS = 6
_FURTHEST_TURN = 100  # Times the scale. Effects that have no data would put it at infinity.
_GOOD_MISFIT, _BAD_MISFIT = 0.25, 2  # Beyond these, coordinates are chosen again, and given up.
_CLASSES = POINTS - 1  # Of effects, which are probed in turn.


class _Choice(NamedTuple):
    rates: np.ndarray  # The root of h.
    usual: np.ndarray  # The scale that the effects suggest,
    turn: np.ndarray  # and the one above which their data outweigh their prior.

    @property
    def location_weights(self) -> np.ndarray:
        """At the usual scale, the location is then centred by the same share as the scale."""
        return np.asarray(self.rates**2 * self.usual / _spread(self.rates, self.usual))


class _Proposal(NamedTuple):
    """By fit. A mass is a log density plus ENTROPY_WEIGHT times the effects' entropy, as in search.h."""

    misfit: np.ndarray  # Of the present coordinates,
    highest_mass: np.ndarray  # and the mass of the highest end in them, with one nat an effect for its doubt.
    rows: np.ndarray  # Of the new coordinates,
    mass: np.ndarray  # the mass in them of the end that they were chosen for,
    positions: np.ndarray  # and each chain's own end in them.


def _spread(rates: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """As in `_density/centring`. The search leaves the scale weights at zero."""
    return np.asarray(np.hypot(1, rates * scales))


def recentre(chains: Chains, ends: Ends, models: Sequence[TracedModel]) -> Rounds[bool]:
    """Returns whether any fit's search begins again. `models` has one for each fit.

    Heights in the old coordinates say nothing in the new, so the ends are forgotten. But each chain's first path goes
    on from its highest.
    """
    rivals = len(chains.states) // len(ends.value)
    left, is_slow = chains.states["recentrings_left"][::rivals], (~ends.converged & (ends.paths > 0)).any(1)
    is_first = left == MOST_RECENTRINGS  # The first slow path has then cut its chain's search short.
    fits = np.flatnonzero(np.where(is_first, is_slow | may_have_several_modes(ends), left > 0))
    if not len(fits):
        return False
    ids = searching_chains(rivals, fits)
    values = ends.value[fits].reshape(*ids.shape, -1)
    own = ends.at((fits[:, None], values.argmax(2) + values.shape[2] * np.arange(ids.shape[1])))
    open_models = [models[fit] for fit in fits.tolist()]
    classes = {model: _classes(chains, model) for model in set(open_models)}
    proposal = yield from _propose(chains, ids, own, np.array([classes[model] for model in open_models]))
    left = left[fits]
    is_funnel = ~ends.converged.any(1) & (2 * ends.has_fallen.sum(1) >= (ends.paths > 0).sum(1))
    has_fallen = is_funnel[fits] | (proposal.highest_mass < chains.states["recentred_mass"][ids[:, 0]])
    is_last = has_fallen | (left == 1)
    is_new = (is_first & is_slow)[fits] | has_fallen | (proposal.misfit > np.where(is_last, _BAD_MISFIT, _GOOD_MISFIT))
    if not is_new.any():
        return False
    proposal.rows[is_last] = 0
    _write(chains, fits[is_new], rivals, proposal.rows[is_new])
    for name, values in {"recentrings_left": np.where(is_last, 0, left - 1), "recentred_mass": proposal.mass}.items():
        chains.states[name][ids[is_new]] = values[is_new, None]
    forgotten = {"ends": 0, "paths": 0, "highest_end": -np.inf, "highest_lost": -np.inf, "has_finished_ends": 0}
    send_back(chains, ids[is_new].ravel(), "STARTING", **forgotten)
    if (goes_on := (is_new & ~is_last)[:, None] & (own.paths > 0) & ~own.has_fallen).any():
        starts = np.zeros((ids.max() + 1, 1, chains.stride))
        starts[ids, 0] = proposal.positions
        chains.write_rows("position", starts, len(starts))
        send_back(chains, ids[goes_on], "RELEASED")
    return True


def _propose(chains: Chains, ids: np.ndarray, own: Ends, classes: np.ndarray) -> Rounds[_Proposal]:
    """`own` has the highest end of each of those chains."""
    fits, used = np.arange(len(ids)), ids.max() + 1
    highest = fits, own.value.argmax(1)
    gradients, curvatures = yield from _probe(chains, ids, own, classes)
    rows = (chains.read_rows(name, 1, used)[ids, 0].astype(float) for name in TUNING_ROWS[1:])
    location_weights, rates, scales, locations = rows
    scales = np.where(own.variance > 0, scales, 0)
    spreads = _spread(rates, scales)
    standard = (own.peak - location_weights * locations) / spreads
    gradients, curvatures = gradients * spreads, curvatures * spreads**2
    log_widths = np.where(scales > 0, -np.log(np.fmax(curvatures, 1)) / 2, 0)
    entropies = (np.log(spreads) + log_widths).sum(2)
    # An end may be high only because the coordinates do not suit it, so the effects are integrated out to compare them.
    best = fits, np.nan_to_num(own.value + entropies, nan=-np.inf, neginf=-np.inf).argmax(1)
    choice = _choose(scales[best], standard[best], gradients[best], curvatures[best])
    new_spreads = _spread(choice.rates[:, None], scales)
    growth, effects = np.log(new_spreads / spreads).sum(2), (scales > 0).sum(2)
    return _Proposal(
        _misfit(rates[best], choice, classes),
        (own.value + ENTROPY_WEIGHT * entropies + effects)[highest],
        _rows_of(choice),
        (own.value - growth + ENTROPY_WEIGHT * (entropies + growth))[best],
        np.where(scales > 0, choice.location_weights[:, None] * locations + new_spreads * standard, own.peak),
    )


def _classes(chains: Chains, model: TracedModel) -> np.ndarray:
    """By coordinate, from 0. Effects of one scale are in one class, and it is -1 outside a hierarchy."""
    assert model.centring
    classes, numbers = np.full(chains.stride, -1), model.centring.scale_numbers
    parts = [numbers.get(name, torch.full(shape, -1)).flatten() for name, shape in model.free_shapes.items()]
    classes[chains.places[: model.dim]] = torch.cat(parts).fmod(_CLASSES).numpy()
    return classes


def _probe(chains: Chains, ids: np.ndarray, ends: Ends, classes: np.ndarray) -> Rounds[tuple[np.ndarray, np.ndarray]]:
    """The gradient at each chain's end, and the curvature along each effect.

    The classes take turns to move by random signs. That measures the size of each row of their own block of the Hessian
    (Dauphin, de Vries and Bengio, arXiv:1502.04390), which is seldom much under its diagonal. The end itself is
    evaluated last, which leaves its scales and locations in the chain's vectors.
    """
    turns = np.arange(_CLASSES)[:, None] % (classes.max(1).clip(0)[:, None, None] + 1)
    is_moved = (classes[:, None] == turns)[:, None]
    # On a ridge L-BFGS may find a variance so small that the step would be lost to rounding.
    least = torch.finfo(chains.layout.dtype).eps ** (2 / 3) * abs(ends.peak).clip(1) * (ends.variance > 0)
    steps = np.maximum(_DIFFERENCE * np.sqrt(ends.variance), least)
    moves = is_moved * steps[:, :, None] * np.random.default_rng(0).choice([-1, 1], (_CLASSES, chains.stride))
    points = ends.peak[:, :, None] + np.pad(moves, [(0, 0), (0, 0), (1, 0), (0, 0)])
    _, gradients = yield from evaluate(chains, ids, points)
    squares = np.where(is_moved, np.square(gradients[:, :, 1:] - gradients[:, :, :1]), 0)
    return gradients[:, :, 0], np.sqrt(squares.sum(2) / is_moved.sum(2)) / steps


def _choose(scales: np.ndarray, standard: np.ndarray, gradients: np.ndarray, curvatures: np.ndarray) -> _Choice:
    """By fit and coordinate. The arguments are in terms of z, and the scale is zero outside a hierarchy."""
    is_known = (scales > 0) & np.isfinite(curvatures + gradients + standard)
    keys = np.arange(len(scales))[:, None] + 1j * scales  # Equal for the effects of one fit that have one scale.
    groups = np.unique(keys.ravel(), return_inverse=True)[1].reshape(keys.shape)
    precisions = np.where(is_known, curvatures - 1, 0).clip(0)
    scores = np.where(is_known, (1 + precisions) * standard + gradients, 0)  # The likelihood's slope at z = 0.

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups.ravel(), values.ravel())[groups] / np.bincount(groups.ravel())[groups]

    # A non-centred peak has far too large a scale. This is the variance of z by Fisher scoring (Fay and Herriot, 1979).
    variances = np.ones(scales.shape)
    for _ in range(_SCORING_STEPS):
        trust = (1 + variances * precisions) ** -2
        estimates = mean(trust * (scores**2 - precisions)) / mean(trust * precisions**2)
        variances = np.nan_to_num(estimates, posinf=0).clip(0)
    turn = np.minimum(1 / mean(precisions), _FURTHEST_TURN**2 * variances.clip(1)) ** 0.5
    return _Choice(np.where(is_known, precisions**0.5 / scales, 0), scales * variances**0.5, scales * turn)


def _misfit(present: np.ndarray, choice: _Choice, classes: np.ndarray) -> np.ndarray:
    """Of the present rates, by fit, for its worst class.

    It is the number of variances by which an effect's peak moves when the scale changes e-fold.
    """
    scales = np.maximum(choice.usual, choice.turn)
    old, new = (_spread(rates, scales) ** 2 for rates in (present, choice.rates))
    errors = (1 / new - 1 / old) ** 2 * new
    members = classes[:, None] == np.arange(_CLASSES)[:, None]
    return ((errors[:, None] * members).sum(2) / members.sum(2).clip(1)).max(1)


def _rows_of(choice: _Choice) -> np.ndarray:
    """By fit: the location weights, the rates, and START_WIDTH of search.h."""
    widths = np.where(choice.turn > 0, _spread(choice.rates, choice.usual), 0)
    return np.stack([choice.location_weights, choice.rates, widths], 1)


def _write(chains: Chains, fits: np.ndarray, rivals: int, rows: np.ndarray) -> None:
    """Gives all the chains of those fits their `rows`."""
    ids = fits[:, None] * rivals + np.arange(rivals)
    for name, values in zip((*TUNING_ROWS[1:3], "step_start"), np.split(rows, 3, 1), strict=True):
        if rivals < len(chains.states):
            own, values = values, chains.read_rows(name, 1)
            values[ids] = own[:, None]
        chains.write_rows(name, values)
