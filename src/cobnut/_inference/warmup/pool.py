"""Adaptation pooled over chains.

All chains stop at *sync points*: fixed iterations, each twice as late as the one before, the last at 85% of warm-up.
The host estimates one metric from the draws recorded since the previous one, and broadcasts it. At the end of warm-up
it broadcasts the median step size. Each chain decides for itself whether to take them (pool.h). Every chain's draws
are centred on their own mean, so the distance between two modes does not enter the metric.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._inference.engines.sampler import NEVER
from cobnut._inference.engines.settings import Settings
from cobnut._inference.warmup import fisher
from cobnut._inference.warmup.fisher import Array
from cobnut._inference.warmup.metric_choice import MetricPlan
from cobnut._inference.warmup.slow_coordinates import FEWEST_DIMENSIONS, raised_variances
from cobnut._model.layout import Layout, places_in

AGREEMENT = 100
"""A chain belongs to the pool if each of its variances is within this factor of the pool's."""

_FIRST_SYNC = 12
_MOST_RECORDING_CHAINS = 64
_HALFWAY_DEPTH, _FIRST_DEPTH = 8, 4  # Limits on the trees of the first half of warm-up.
_FEWEST_FOR_MEDIAN = 16  # With so many chains, early trees are also limited by what the median chain needs.
_MOST_DRAWS, _FEWEST_DRAWS, _MOST_NUMBERS = 2048, 64, 2**23  # In one estimate.
_PROMISING_GAIN = 1.25
_LARGEST_DENSE_TABLE = 2048  # Beyond this dimension, even a dense metric is kept as two factors; see metric.h.
# A history of up to so many numbers is worked on by the host, in less time than a GPU takes to load its libraries.
_LARGEST_ON_HOST = 2**20
# Beyond these, NumPy's BLAS starts threads of its own, which go on spinning on the cores that the chains need.
_NUMPY_DIM, _NUMPY_MULTIPLICATIONS = 24, 210_000


class Broadcast(NamedTuple):
    """What the host tells all chains. The kernel reads `max_depth` as `s->broadcast[MAX_DEPTH]`, and so on."""

    target_accept: float
    fixed_step: float
    max_depth: int
    sync_point: int = 0  # How many have passed.
    next_sync: int = NEVER  # The iteration at which chains stop.
    has_metric: bool = False
    pool_rank: int = 0  # Of that metric's rotation, rounded up to a multiple of four.
    pool_step: float = 0.0  # The median step size; zero until warm-up ends.
    # The recording chains record the draw of this iteration and of every n-th after it; none if n is zero.
    first_recorded: int = 0
    recorded_every: int = 0
    last_centring: int = 0  # See centring.py.


class Report(NamedTuple):
    """What the host learns from the chains at a sync point."""

    evaluations: float  # The median of the chains' counts so far.
    step_sizes: np.ndarray  # Of those in the pool.


def sync_points(warmup: int) -> list[int]:
    """The iterations at which the metric changes."""
    found = [int(0.85 * warmup)]
    while found[-1] >= _FIRST_SYNC:
        found.append(found[-1] // 2)
    return found[-2::-1]


def median(values: np.ndarray) -> float:
    """`np.median` spends several times as long on its checks."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


class Pool:
    def __init__(self, settings: Settings, first: Broadcast, plan: MetricPlan, layout: Layout) -> None:
        """`first` holds the options that the user gave."""
        self._settings, self._first, self._plan, self._dim = settings, first, plan, layout.dim
        self.places = places_in(layout)
        self._has_gaps = int(self.places[-1]) >= layout.dim
        self.is_dense = plan.form == "dense" and layout.size <= _LARGEST_DENSE_TABLE
        self.rows = layout.size if self.is_dense else -(-plan.most_rank // 4) * 4
        draws = max(_FEWEST_DRAWS, min(_MOST_DRAWS, _MOST_NUMBERS // layout.dim), 2 * plan.most_rank)
        self.recording_chains = min(settings.chains, _MOST_RECORDING_CHAINS, draws // 8)
        self._later_syncs = [] if first.fixed_step or not settings.is_one_fit else sync_points(settings.warmup)
        self.history_length = min(draws // self.recording_chains, settings.warmup) if self._later_syncs else 0
        self._later_syncs += [settings.warmup] if self._later_syncs and settings.chains > 1 else []
        self.rank = 0  # The number of directions in which the last metric is not diagonal.
        self.gain: float | None = None  # How many times quicker than a diagonal one the last estimate promised to be.
        self._evaluations, self._recorded = 0.0, 0
        self.broadcast = self._with_next(first, 0)

    def state(self) -> dict[str, Any]:
        return {
            "broadcast": self.broadcast._asdict(),
            "rank": self.rank,
            "predicted_gain": self.gain,
            "later_syncs": self._later_syncs,
            "last_sync": self._last_sync,
            "recorded": self._recorded,
            "evaluations": self._evaluations,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.broadcast, self.rank, self.gain = Broadcast(**state["broadcast"]), state["rank"], state["predicted_gain"]
        self._later_syncs, self._last_sync = state["later_syncs"], state["last_sync"]
        self._recorded, self._evaluations = state["recorded"], state["evaluations"]

    def _with_next(self, broadcast: Broadcast, now: int, steps_a_draw: float | None = None) -> Broadcast:
        """Completes the broadcast with the next sync point, the draws to record before it, and a limit on trees."""
        self._last_sync = now
        if not self._later_syncs:
            return broadcast
        end = self._later_syncs.pop(0)
        if end == self._settings.warmup:
            return broadcast._replace(next_sync=end)
        window = end - (now or end // 3)  # The very first draws are far from the rest.
        every = max(1, window // self.history_length)
        self._recorded = min(self.history_length, window)
        # Under a poor metric long trees teach little, and all chains would wait for the longest.
        if halvings := int(math.log2(self._settings.warmup / end)):
            depth = _HALFWAY_DEPTH - halvings
            if steps_a_draw and self._settings.chains >= _FEWEST_FOR_MEDIAN:
                # One level more than the median chain used, so that a limit which most chains reach is raised.
                depth = min(depth, math.ceil(math.log2(steps_a_draw)) + 1)
            broadcast = broadcast._replace(max_depth=min(broadcast.max_depth, max(_FIRST_DEPTH, depth)))
        return broadcast._replace(
            next_sync=end, first_recorded=end - 1 - (self._recorded - 1) * every, recorded_every=every
        )

    def synchronise(self, history: Callable[[], Tensor], report: Report) -> Tensor | None:
        """Makes the next broadcast, and returns the pool's new table if it has one."""
        settings, now, table = self._settings, self.broadcast.next_sync, None
        broadcast = self._first._replace(sync_point=self.broadcast.sync_point + 1)
        steps_a_draw = max(1, (report.evaluations - self._evaluations) / (now - self._last_sync))
        if now == settings.warmup:
            broadcast = broadcast._replace(pool_step=median(report.step_sizes) if len(report.step_sizes) else 0.0)
        else:
            # `draws` is not used, so that a longer run begins with the draws of a shorter one.
            steps_left = steps_a_draw * (settings.warmup - now + max(settings.warmup, 1000))
            table = self._estimate(history(), steps_left)
            broadcast = broadcast._replace(has_metric=table is not None, pool_rank=-(-self.rank // 4) * 4)
        self._evaluations = report.evaluations
        self.broadcast = self._with_next(broadcast, now, steps_a_draw)
        return table

    def _estimate(self, history: Array, steps_left: float) -> Tensor | None:
        """The metric as metric.h reads it, from the recorded draws."""
        if self._recorded * math.prod(history.shape[1:]) <= _LARGEST_ON_HOST:
            history = history[: self._recorded].numpy(force=True)
        history = history[: self._recorded]
        diagonal = fisher.diagonal(history, self._columns(history), AGREEMENT)
        if diagonal is None:
            return None
        shape = (1 + 2 * self.rows, history.shape[-1])
        table = history.new_zeros(shape) if isinstance(history, Tensor) else np.zeros(shape, history.dtype)
        _put(table, 0, diagonal.places, diagonal.variances)
        # Once an estimate has promised next to nothing, only the last one, from the most draws, is worth making.
        is_promising = (
            not self._plan.is_free
            or (self.gain or math.inf) > _PROMISING_GAIN
            or 2 * self.broadcast.next_sync > self._settings.warmup
        )
        if self.rank or (is_promising and self._plan.worth_estimating(diagonal.draws, self._dim, steps_left)):
            with np.errstate(all="ignore"):
                self._add_rotation(table, diagonal)
        # In earlier windows, a spread is mostly the drift towards the typical set.
        if not self.rank and self._dim >= FEWEST_DIMENSIONS and 4 * self.broadcast.next_sync > self._settings.warmup:
            with np.errstate(all="ignore"):
                variances = raised_variances(diagonal)
            _put(table, 0, diagonal.places, table.new_tensor(variances) if isinstance(table, Tensor) else variances)
        return _as_tensor(table)

    def _add_rotation(self, table: Array, diagonal: fisher.Diagonal) -> None:
        arrays = table, diagonal.variances**0.5, *diagonal.scaled_draws()
        is_small = self._dim <= _NUMPY_DIM and diagonal.draws * self._dim**2 <= _NUMPY_MULTIPLICATIONS
        table, scales, positions, gradients = arrays if is_small else map(_as_tensor, arrays)
        values, vectors = fisher.spectrum(positions, gradients, self._plan.searched(self._dim))
        on_host = values.numpy(force=True) if isinstance(values, Tensor) else values
        order, self.gain = self._plan.choose(on_host, self._dim)
        self.rank = len(order)
        if not self.rank:
            return
        values, vectors, columns = values[order], vectors[order], self._columns(table)
        outer, inner = (values**0.5 - 1)[:, None] * vectors * scales, vectors / scales
        rows = slice(self.rank)
        if self.is_dense:
            inner = outer.T @ inner
            outer, rows = inner.T, columns if isinstance(columns, slice) else columns[:, None]
        _put(table[1:], rows, columns, outer)
        _put(table[1 + self.rows :], rows, columns, inner)

    def _columns(self, array: Array) -> Array | slice:
        """`places`, as the quickest index for `array`."""
        if not self._has_gaps:
            return slice(self._dim)
        return self.places.to(array.device) if isinstance(array, Tensor) else self.places.numpy(force=True)


def _as_tensor(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def _put(table: Array, rows: Any, columns: Any, values: Array) -> None:
    table[rows, columns] = values.to(table.dtype) if isinstance(table, Tensor) else values
