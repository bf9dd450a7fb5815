"""Adaptation pooled over chains.

Chains stop for a *meeting* at fixed iterations, each twice as late as the one before, the last at 85% of warm-up. The
host estimates one metric from the draws since the previous meeting, and posts it. At the end of warm-up it posts the
median step size. Each chain decides for itself whether to take them (pool.h). Every chain's draws are centred on their
own mean, so the distance between two modes enters nothing.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._inference import fisher
from cobnut._inference.metric_choice import MetricPlan
from cobnut._inference.settings import Settings
from cobnut._model.layout import Layout

AGREEMENT = 100
"""A chain belongs to the pool if each of its variances is within this factor of the pool's."""

NEVER = 2**40

_FIRST_MEETING = 12
_MOST_WITNESSES = 64
_HALFWAY_DEPTH, _FIRST_DEPTH = 8, 4  # Limits on the trees of the first half of warm-up.
_FEWEST_MISHAPS, _MISHAP_SHARE, _CAREFUL_ACCEPT = 4, 0.002, 0.95
_MOST_DRAWS, _FEWEST_DRAWS, _MOST_NUMBERS = 2048, 64, 2**23  # In one estimate.
_LARGEST_DENSE_TABLE = 2048
_LARGEST_ON_HOST = 2**20  # Numbers in a history. A GPU takes longer to load its libraries than the host does for these.
_STATE = {name.lstrip("_"): name for name in ("notice", "rank", "gain", "_ahead", "_since", "_shown", "_evaluations")}


class Notice(NamedTuple):
    """In the order of chain.h."""

    target_accept: float
    fixed_step: float
    max_depth: int
    meeting: int = 0  # How many have been held.
    next_meeting: int = NEVER  # The iteration at which chains stop.
    has_metric: bool = False
    rank: int = 0
    step: float = 0.0  # None if zero.
    first_shown: int = 0  # Witnesses show the draws of this iteration and of every n-th after it; none if n is zero.
    shown_every: int = 0


class Report(NamedTuple):
    """What the chains bring to a meeting. The last two are of those in the pool."""

    strays: np.ndarray
    evaluations: float  # A chain's mean count so far.
    mishaps: np.ndarray  # Divergences since the last meeting, under a metric that is not diagonal.
    step_sizes: np.ndarray


def meetings(warmup: int) -> list[int]:
    """The iterations at which the metric changes."""
    found = [int(0.85 * warmup)]
    while found[-1] >= _FIRST_MEETING:
        found.append(found[-1] // 2)
    return found[-2::-1]


class Pool:
    def __init__(self, settings: Settings, plan: MetricPlan, layout: Layout, stride: int) -> None:
        self._settings, self.plan, self._stride, self._dtype = settings, plan, stride, layout.dtype
        self.places = Layout(layout.shapes, torch.int64, layout.align * 8 // layout.dtype.itemsize).unpack(
            torch.arange(layout.size)
        )
        self.is_dense = plan.form == "dense" and layout.size <= _LARGEST_DENSE_TABLE
        self.rows = layout.size if self.is_dense else -(-plan.most_rank // 4) * 4
        draws = max(_FEWEST_DRAWS, min(_MOST_DRAWS, _MOST_NUMBERS // layout.dim), 2 * plan.most_rank)
        self.witnesses = min(settings.chains, _MOST_WITNESSES, draws // 8)
        self._ahead = [] if settings.fixed_step or not settings.pools else meetings(settings.warmup)
        self.length = min(draws // self.witnesses, settings.warmup) if self._ahead else 0
        self._ahead += [settings.warmup] if self._ahead and settings.chains > 1 else []
        self.rank = 0  # Of the last metric.
        self.gain: float | None = None  # How many times quicker than a diagonal one the last estimate promised to be.
        self._evaluations, self._shown = 0.0, 0
        self.notice = self._with_next(Notice(float(settings.target_accept), settings.fixed_step, settings.max_depth), 0)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, attribute) for name, attribute in _STATE.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, attribute in _STATE.items():
            setattr(self, attribute, state[name])
        self.notice = Notice(*self.notice)

    def _with_next(self, notice: Notice, now: int) -> Notice:
        self._since = now
        if not self._ahead:
            return notice
        end = self._ahead.pop(0)
        if end == self._settings.warmup:
            return notice._replace(next_meeting=end)
        window = end - (now or end // 3)  # The very first draws are far from the rest.
        every = max(1, window // self.length)
        self._shown = min(self.length, window)
        # Under a poor metric long trees teach little, and all chains would wait for the longest.
        if halvings := int(math.log2(self._settings.warmup / end)):
            notice = notice._replace(max_depth=min(notice.max_depth, max(_FIRST_DEPTH, _HALFWAY_DEPTH - halvings)))
        return notice._replace(next_meeting=end, first_shown=end - 1 - (self._shown - 1) * every, shown_every=every)

    def meet(self, history: Callable[[], Tensor], report: Report) -> Tensor | None:
        """Makes the next notice, and returns the pool's new table if it has one."""
        settings, now, table = self._settings, self.notice.next_meeting, None
        notice = Notice(self.notice.target_accept, settings.fixed_step, settings.max_depth, self.notice.meeting + 1)
        if now == settings.warmup:
            notice = notice._replace(step=float(np.median(report.step_sizes)) if len(report.step_sizes) else 0.0)
        else:
            steps_a_draw = (report.evaluations - self._evaluations) / (now - self._since)
            witnesses = np.setdiff1d(range(self.witnesses), report.strays)
            steps_left = steps_a_draw * (settings.warmup + settings.draws - now)
            table = self._estimate(history()[: self._shown], witnesses, steps_left)
            notice = notice._replace(has_metric=table is not None, rank=-(-self.rank // 4) * 4)
            # A metric that fits the bulk closely allows steps that are too long for a curved tail.
            draws = len(report.mishaps) * (now - self._since)
            if 4 * now > settings.warmup and report.mishaps.sum() >= max(_FEWEST_MISHAPS, _MISHAP_SHARE * draws):
                notice = notice._replace(target_accept=max(notice.target_accept, _CAREFUL_ACCEPT))
        self._evaluations = report.evaluations
        self.notice = self._with_next(notice, now)
        return table

    @torch.inference_mode()  # A small model waits mostly for the dispatcher here.
    def _estimate(self, history: Tensor, witnesses: np.ndarray, steps_left: float) -> Tensor | None:
        if not len(witnesses):
            return None
        history = history.cpu() if history.numel() <= _LARGEST_ON_HOST else history
        history = history[:, witnesses] if len(witnesses) < self.witnesses else history
        places = self.places.to(history.device)
        dim = len(places)
        kept = history[..., :dim] if int(self.places[-1]) == dim - 1 else history.index_select(-1, places)
        scaled = fisher.scaled_draws(kept[:, :, 0].double(), kept[:, :, 1].double(), AGREEMENT)
        if scaled is None:
            return None
        table = history.new_zeros(1 + 2 * self.rows, self._stride)
        table[0, places] = scaled.variances.to(self._dtype)
        if self.rank or self.plan.worth_estimating(len(scaled.positions), dim, steps_left):
            values, vectors = fisher.spectrum(scaled.positions, scaled.gradients)
            order, self.gain = self.plan.choose(values.numpy(force=True), dim)
            self.rank, chosen = len(order), torch.from_numpy(order).to(values.device)
            scales, vectors = scaled.variances.sqrt(), vectors[chosen]
            outer, inner = (values[chosen].sqrt() - 1).unsqueeze(1) * vectors * scales, vectors / scales
            first, second = table[1:].unflatten(0, (2, self.rows))
            if self.is_dense:
                rotation = (outer.T @ inner).to(self._dtype)
                first[places.unsqueeze(1), places], second[places.unsqueeze(1), places] = rotation.T, rotation
            else:
                first[: self.rank, places], second[: self.rank, places] = outer.to(self._dtype), inner.to(self._dtype)
        return table
