"""Moves an engine's draws and state into a store, and its state back."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from cobnut._inference.engines.engine import Engine
from cobnut._inference.run import earlier_checkpoints, raw_checkpoints
from cobnut._results.io.store import Store

_SHORTEST_INTERVAL = 0.25  # Seconds between two checkpoints.
_SHARE = 0.05  # The most of a run's time that checkpoints may take.


class Checkpoints:
    def __init__(
        self, engine: Engine, store: Store, part: int, first_chain: int, facts: Mapping[str, Any], writes: bool = True
    ) -> None:
        """Takes up the part's checkpoint, if there is one. `facts` go into each new one."""
        self._engine, self._store, self._part, self._first_chain = engine, store, part, first_chain
        self._facts, self._writes, self._due = facts, writes, 0.0
        if (saved := store.read_checkpoint(part, with_state=True)) and not _restore(engine, saved):
            saved = None
        self.earlier_seconds = saved["seconds"] if saved else 0.0
        self._started, self._written = time.perf_counter(), engine.counts()
        if saved and "checksums" in saved:
            self._checksums = saved["checksums"]
        else:  # Any draws are from a store of version 1, and are checked from now on.
            self._checksums = store.checksums_of(store.array_count(), first_chain, self._written)
        engine.draws.drain = self._write_draws

    def write(self, now: bool) -> None:
        started = time.perf_counter()
        if self._writes and (now or started >= self._due):
            self._write_draws()
            arrays, warm_up = self._engine.checkpoint()
            seconds = self.earlier_seconds + started - self._started
            # A chain that found no start leaves its fit without draws. Only the other fits of a launch go on.
            draws = 0 if self._engine.failed and self._engine.settings.is_one_fit else self._engine.common_count()
            facts = {"warm_up": warm_up, "draws": draws, "seconds": seconds, **self._facts}
            facts |= {"extended_to": self._engine.settings.draws} if self._engine.settings.may_extend else {}
            arrays |= {"counts": self._written, "checksums": self._checksums}
            self._store.write_checkpoint(self._part, arrays, facts)
            self._due = started + max(_SHORTEST_INTERVAL, (time.perf_counter() - started) / _SHARE)

    def _write_draws(self) -> None:
        engine, counts = self._engine, self._engine.counts()
        if self._writes and (counts > self._written).any():
            first, spans = int(self._written[counts > self._written].min()), np.stack([self._written, counts], 1)
            values, stats = engine.in_window(first, int(counts.max()))
            # A store from before a statistic existed has no file for it.
            arrays = [*values.values(), *stats.values()][: len(self._checksums)]
            self._store.write_draws(arrays, (self._first_chain, first), spans, self._checksums)
        self._written = counts


def _restore(engine: Engine, saved: dict[str, Any]) -> bool:
    """Returns whether there was anything to go on from."""
    arrays = saved["state"]
    if raw_checkpoints.is_raw(arrays):
        arrays = raw_checkpoints.named_arrays(arrays, engine.chains.wide.itemsize)
        warm_up = raw_checkpoints.warm_up_state(saved)
    else:
        warm_up = saved["warm_up"]
    if earlier_checkpoints.is_earlier(arrays):
        if not earlier_checkpoints.has_begun(arrays):
            return False
        arrays, warm_up = earlier_checkpoints.upgraded(arrays, warm_up)
    elif earlier_checkpoints.has_earlier_centring(arrays):
        arrays, warm_up = earlier_checkpoints.warmed_up_again(engine, arrays)
    if "extended_to" in saved:
        engine.extend(saved["extended_to"])
    engine.restore(arrays, warm_up)
    return True
