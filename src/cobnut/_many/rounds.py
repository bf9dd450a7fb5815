"""Runs and checks the launches of `cn.sample_many`.

With `ess=`, the fits that fall short are run again by themselves, twice as long. Their seeds give the same first draws,
and all the earlier rounds together take about as long as the last. So no fit waits for another, nor takes memory for
another's draws, and its length does not depend on which others there are.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

import numpy as np

from cobnut._inference.engines.watch import Abandoned
from cobnut._inference.run.options import Options
from cobnut._many.batch import Batch
from cobnut._many.data_sets import DataSets
from cobnut._many.groups import Group
from cobnut._many.launch import Launch, into_launches
from cobnut._results.io.store import Store
from cobnut._runtime import Target
from cobnut._runtime.ranks import Ranks


class Rounds:
    """Of several `batches` that hold a fit, the last counts. `failures` are messages, by data set."""

    def __init__(self, sets: DataSets, ranks: Ranks, target: Target, store: Store | None, options: Options) -> None:
        self._sets, self._ranks, self._target, self._store, self._options = sets, ranks, target, store, options
        self.batches: list[Batch] = []
        self.failures: dict[int, str] = {}
        self.timings = dict.fromkeys(("compile", "sample", "diagnose"), 0.0)
        self._launched, self._is_interrupted = 0, False

    def run(self, groups: Sequence[Group]) -> None:
        launches, goal = self._sample(groups), self._options.goal
        for launch in launches:
            self.failures |= dict.fromkeys(
                () if launch.report["length"] else launch.members, "Sampling was interrupted."
            )
            self.failures |= {int(number): message for number, message in launch.report["failures"].items()}
        short = self._check([launch for launch in launches if launch.report["length"]])
        while goal and short and not self._is_interrupted and not goal.is_at_limit(self._options.settings):
            settings = dataclasses.replace(self._options.settings, draws=goal.next_draws(self._options.settings))
            self._options = dataclasses.replace(self._options, settings=settings)
            groups = [group.only(own) for group in groups if (own := np.isin(group.members, short)).any()]
            short = self._check([each for each in self._sample(groups) if each.report["length"] == settings.kept])

    def _sample(self, groups: Sequence[Group]) -> list[Launch]:
        started, ranks, store = time.perf_counter(), self._ranks, self._store
        launches = into_launches(groups, self._sets, self._options, ranks.size)
        numbers = range(self._launched, self._launched + len(launches))
        self._launched, shown = numbers.stop, self._options.progress if ranks.rank == 0 else False
        stores = [store and Store(store.folder / f"launch-{number}") for number in numbers]
        with ranks.together(), self._until_interrupted():
            run_id = (store.description() or {}).get("id") if store else None
            for number, launch, own in zip(numbers, launches, stores, strict=True):
                if launch.rank == ranks.rank:
                    with own.locked(0) if own else contextlib.nullcontext():
                        launch.run(self._target, own, run_id and f"{run_id}/{number}", shown)
        reports = ranks.gather([launch.report for launch in launches])
        for place, (launch, own) in enumerate(zip(launches, stores, strict=True)) if ranks.size > 1 else ():
            launch.report = reports[launch.rank][place]
            launch.fetch(ranks, self._target.device, own)
        compiling = sum(launch.compile_seconds for launch in launches)
        self.timings["compile"] += compiling
        self.timings["sample"] += time.perf_counter() - started - compiling
        return launches

    def _check(self, launches: list[Launch]) -> list[int]:
        """Adds their batches. Returns the data sets that fall short of `ess=`, as the first rank sees it."""
        started, batches = time.perf_counter(), [each for one in launches for each in one.batches(self._target.device)]
        self.batches += batches
        with self._until_interrupted():
            for batch in batches:
                batch.check()
        self.timings["diagnose"] += time.perf_counter() - started
        short = [batch.members[place] for batch in batches for place in np.flatnonzero(batch.falls_short)]
        return list(self._ranks.gather([number for number in short if number not in self.failures])[0])

    @contextlib.contextmanager
    def _until_interrupted(self) -> Iterator[None]:
        """Ctrl-C ends the block, and the call goes on to return what it has. Several ranks just stop."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self._ranks.size > 1 or isinstance(interrupt, Abandoned):
                raise
            self._is_interrupted = True
