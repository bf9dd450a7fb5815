"""NUTS's warm-up as an engine sees it. At each sync point it reads the chains, and uploads the pool's answer."""

from typing import Any

import numpy as np
import torch

from cobnut._inference.engines.chains import Chains, SharedArray, stride_of
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.sampler import WarmUp
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.state import Field, rare
from cobnut._inference.starts.report import ModeReport, report_modes, visits_of
from cobnut._inference.starts.search import Fits, Search
from cobnut._inference.warmup import centring
from cobnut._inference.warmup.metric_choice import MetricPlan
from cobnut._inference.warmup.pool import AGREEMENT, Broadcast, Pool, Report, median
from cobnut._model.layout import Layout
from cobnut._runtime import Target, defines

ADAPTATION_STATE = (
    # The step size, and its dual averaging (adaptation.h).
    Field("wide", "step_size"),
    *rare(
        Field("int", "probe_direction"),  # Whether the search for a first step size is doubling it or halving it.
        Field("wide", "log_step_centre"),  # What dual averaging shrinks towards.
        Field("wide", "acceptance_error"),
        Field("int", "updates"),
        Field("wide", "log_step_average"),
        Field("int", "averaged"),  # The updates in that average.
        # The chain's own estimate of the metric.
        Field("int", "foreground"),  # Which of the two estimators is in use.
        Field("int", "foreground_count"),
        Field("int", "background_count"),
        Field("int", "window"),  # The draws after which the background estimator takes over.
        Field("int", "metric_changed"),
        # Its place in the pool (pool.h).
        Field("int", "pooled"),  # Whether it uses the pool's metric.
    ),
    Field("int", "sync_point"),  # How many it has heard of.
    Field("int", "metric_rank"),  # Of the metric's rotation; zero for a diagonal metric.
)


class PooledWarmUp(WarmUp):
    def __init__(
        self, fits: Fits, settings: Settings, first: Broadcast, plan: MetricPlan, layout: Layout, target: Target
    ) -> None:
        if target.wide == torch.float32 and settings.iterations > 2**24:  # The broadcast counts iterations in `wide`.
            raise ValueError(
                f"draws={settings.draws:,} is too many for {target.name}, which has no float64. Keep warmup and draws "
                f"to {2**24:,} together, and run more chains."
            )
        self._settings, self._wide, stride = settings, target.wide, stride_of(layout)
        self.pool = pool = Pool(
            settings, first._replace(last_centring=centring.last_centring(settings.warmup)), plan, layout
        )
        self._fits, self.search = fits, Search(fits, settings, layout)
        self.next_sync, self.work = 0, pool.rows * layout.size
        self.arrays = {
            "broadcast": SharedArray("const wide", (len(first),), is_saved=False),
            "pool": SharedArray("const real", (1 + 2 * pool.rows, stride)),  # The metric, as metric.h reads it.
            "history": SharedArray("real", (pool.history_length, pool.recording_chains, 2, stride)),
            **self.search.arrays,
        }
        constants = {
            "POOL_ROWS": pool.rows,
            "METRIC_IS_DENSE": int(pool.is_dense),
            "RECORDING_CHAINS": pool.recording_chains,
            "AGREEMENT": AGREEMENT,
        }
        names = f"enum {{ {', '.join(Broadcast._fields).upper()} }};\n"
        self.declarations = defines(constants) + names + self.search.declarations + centring.DECLARATIONS

    def begin(self, chains: Chains) -> None:
        self.search.begin(chains)
        if chains.is_centred:
            centring.begin(chains, self._fits, self._settings.warmup)

    def upload(self, chains: Chains) -> None:
        chains.write("broadcast", torch.tensor(self.pool.broadcast, dtype=self._wide, device="cpu"))

    def synchronise(self, chains: Chains) -> None:
        if not self.search.has_ended:
            self.search.synchronise(chains)
        else:
            if chains.is_centred:
                centring.pool_choices(chains)
            states = chains.states
            report = Report(median(states["evaluations"]), states["step_size"][states["pooled"] != 0])
            if (metric := self.pool.synchronise(lambda: chains.read("history"), report)) is not None:
                chains.write("pool", metric)
        self._schedule()

    def _schedule(self) -> None:
        self.next_sync = self.pool.broadcast.next_sync if self.search.has_ended else 0

    def state(self) -> dict[str, Any]:
        return self.pool.state() | {"search": self.search.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.pool.restore(state)
        self.search.restore(state["search"])
        self._schedule()

    def mode_reports(self, chains: Chains) -> dict[int, ModeReport]:
        """By fit, for those in which the search found several peaks or a funnel."""
        facts, fits = self.search.facts, self._fits
        visits, models = visits_of(chains) if facts else np.empty(0), np.repeat(range(len(fits.counts)), fits.counts)
        return {fit: report_modes(chains, fit, each, fits.models[models[fit]], visits) for fit, each in facts.items()}


def warm_up_of(engine: Engine) -> PooledWarmUp:
    """Of an engine that runs NUTS."""
    assert isinstance(engine.warm_up, PooledWarmUp)
    return engine.warm_up


def unpooled(chains: Chains) -> list[int]:
    """The chains that have metrics of their own."""
    return np.flatnonzero(chains.states["pooled"] == 0).tolist()
