"""Gives a variable the meaning that it has in a sequential loop, while the loop's turns run side by side.

A read is answered with a guess. When the loop has run, the reads and writes are sorted into the order that the program
gives them, which shows what each read should have seen. If every guess was right the result is exact, by induction on
that order. Otherwise the loop is run again, and the `Hints` say how to do better.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow.boxes import Array, bits, has_boxes
from cobnut._stan.dataflow.graph import Graph, Site
from cobnut._stan.dataflow.ops import ALIAS
from cobnut._stan.machine.lanes import Frame, Lanes
from cobnut._stan.syntax import nodes as n


@dataclass
class Hints:
    careful: set[Hashable] = field(default_factory=set)  # Variables whose latest write is a poor guess.
    deferred: set[Hashable] = field(default_factory=set)  # Reads that get aliases, and so make a recurrence.
    forecasts: dict[Hashable, Array] = field(default_factory=dict)  # What the last attempt shows that a read will see.
    sequential: set[n.Node | None] = field(default_factory=set)  # Loops that must take their turns one by one.


class _Access(NamedTuple):
    """The arrays have a row for each lane."""

    lanes: Lanes
    clock: int
    cells: Array
    values: Array
    key: tuple[Hashable, int] = (None, 0)  # Of a read: its site, and how often that has read before.
    is_deferred: bool = False
    overwritten: Array | None = None  # Of a write.
    increments: Array | None = None  # Of a write that adds known numbers to what was there.


class Verdict(NamedTuple):
    is_exact: bool
    carrying: list[Frame]  # The loops that hand known numbers from one turn to another, against our guess.


class Journal:
    def __init__(self, memory: Array, frame: Frame, name: Hashable, graph: Graph, hints: Hints) -> None:
        """`memory` is flat, and is changed in place. `frame` is the variable's."""
        self._memory, self._frame, self._name, self._graph, self._hints = memory, frame, name, graph, hints
        self.reads: list[_Access] = []
        self._writes: list[_Access] = []
        self._counts = Counter[Hashable]()
        self._is_careful = name in hints.careful

    def read(self, lanes: Lanes, cells: Array, clock: int, site: Site) -> Array:
        where = (self._name, site.key)
        self._counts[where] += 1
        access = _Access(lanes, clock, cells, cells, (where, self._counts[where]), where in self._hints.deferred)
        forecast, last = self._hints.forecasts.get(access.key), self._writes[-1] if self._writes else None
        if access.is_deferred:
            values = self._graph.add(ALIAS, [], cells.shape, (), site).elements()
        elif forecast is not None and forecast.shape == cells.shape:
            values = forecast
        elif not (last and self._is_careful):
            values = self._memory[cells]
        elif last.lanes is lanes and cells.shape[1] == 1 and np.array_equal(last.cells, cells):
            values = last.values
        else:
            values = _History(self._frame, [access], self._writes, self._memory).seen.reshape(cells.shape)
        self.reads.append(access._replace(values=values))
        return values

    def write(self, lanes: Lanes, cells: Array, values: Array, clock: int, increments: Array | None) -> None:
        self._writes.append(
            _Access(lanes, clock, cells, values, overwritten=self._memory[cells], increments=increments)
        )
        self._memory[cells] = values
        # Lanes that overwrite each other are sharing the variable as scratch.
        self._is_careful = self._is_careful or bool((bits(self._memory[cells]) != bits(values)).any())

    def mark(self) -> tuple[int, int]:
        return len(self.reads), len(self._writes)

    def undo(self, mark: tuple[int, int] = (0, 0)) -> None:
        del self.reads[mark[0] :]
        while len(self._writes) > mark[1]:
            write = self._writes.pop()
            self._memory[write.cells] = write.overwritten

    def defer_reads(self) -> bool:
        """After a guess has led to an error. Returns whether that changes anything."""
        before = len(self._hints.deferred)
        if any(has_boxes(each.values) for each in self._writes):
            self._hints.deferred.update(each.key[0] for each in self.reads)
        return len(self._hints.deferred) > before

    def check(self) -> Verdict:
        self._history = history = _History(self._frame, self.reads, self._writes, self._memory)
        is_symbolic = any(has_boxes(each.values) for each in self._writes)
        is_exact, carrying = True, []
        for read, own in zip(self.reads, history.spans, strict=True):
            stale = own.start + np.flatnonzero(bits(read.values).ravel() != bits(history.seen[own]))
            if read.is_deferred or not len(stale):
                continue
            is_exact, frame = False, history.carrier(read, stale)
            if not frame and self._name not in self._hints.careful and read.key not in self._hints.forecasts:
                self._hints.careful.add(self._name)
            elif is_symbolic:
                self._hints.deferred.add(read.key[0])
            else:
                self._hints.forecasts[read.key] = history.forecast()[own].reshape(read.cells.shape)
                carrying.append(frame or list(read.lanes.outwards(self._frame))[-1][0])
        return Verdict(is_exact, carrying)

    def commit(self) -> None:
        """After a `check` that found every guess right."""
        for read, own in zip(self.reads, self._history.spans, strict=True):
            if read.is_deferred:
                self._graph.replace(read.values, self._history.seen[own])
        cells, values = self._history.finals()
        self._memory[cells] = values


def _joined(arrays: Sequence[Array], dtype: type = float) -> Array:
    return np.concatenate([np.empty(0, dtype), *(each.ravel() for each in arrays)])


class _History:
    """The writes by cell and in the program's order, and for each element that is read, the last write before it."""

    def __init__(self, frame: Frame, reads: list[_Access], writes: list[_Access], memory: Array) -> None:
        self._frame, self._writes, accesses = frame, writes, [*reads, *writes]
        ends = np.cumsum([0, *(each.cells.size for each in reads)]).tolist()
        self.spans = list(map(slice, ends, ends[1:]))
        self._stamps = _stamps(frame, accesses)
        ranks = np.empty(len(self._stamps), np.int64)
        ranks[np.lexsort(self._stamps.T[::-1])] = np.arange(len(ranks))
        widths = _joined([np.full(len(each.lanes), each.cells.shape[1]) for each in accesses], int)
        rows, cells = np.repeat(np.arange(len(ranks)), widths), _joined([each.cells for each in accesses], int)
        keys, count = cells * len(ranks) + ranks[rows], ends[-1]
        self._order = np.argsort(keys[count:], kind="stable")
        self._cells, self._write_rows, self._read_rows = cells[count:][self._order], rows[count:][self._order], rows
        self._values = _joined([each.values for each in writes])[self._order]
        self._last = np.searchsorted(keys[count:][self._order], keys[:count]) - 1
        self._is_written = (self._last >= 0) & (np.append(self._cells, -1)[self._last] == cells[:count])
        # The first write that was made to a cell has kept what it held before the loop.
        written, firsts = np.unique(cells[count:], return_index=True)
        place = np.searchsorted(written, cells[:count])
        kept = np.append(_joined([np.asarray(each.overwritten) for each in writes])[firsts], 0)
        self._initial = np.where(np.append(written, -1)[place] == cells[:count], kept[place], memory[cells[:count]])
        self.seen = self._as_read(self._values)

    def _as_read(self, values: Array) -> Array:
        return np.where(self._is_written, np.append(values, 0)[self._last], self._initial)

    def finals(self) -> tuple[Array, Array]:
        is_last = np.diff(self._cells, append=-1) != 0
        return self._cells[is_last], self._values[is_last]

    def carrier(self, read: _Access, stale: Array) -> Frame | None:
        """The innermost loop in which an earlier turn has written, later in its body, what these elements missed."""
        stale = stale[self._is_written[stale]]
        readers, writers = self._stamps[self._read_rows[stale]], self._stamps[self._write_rows[self._last[stale]]]
        is_later = writers[:, -1] > read.clock
        if not is_later.any():
            return None
        frames = [frame for frame, _ in read.lanes.outwards(self._frame)][::-1]
        return frames[min(int((readers != writers)[is_later].argmax(1).max()) // 2, len(frames) - 1)]

    def forecast(self) -> Array:
        """As `seen`, but with each increment added to the write before it, as a running position needs."""
        steps = [
            np.full(each.cells.shape, np.nan) if each.increments is None else each.increments for each in self._writes
        ]
        increments = _joined(steps)[self._order]
        restarts = ~np.isfinite(increments) | (np.diff(self._cells, prepend=-1) != 0)
        totals = np.cumsum(np.where(restarts, 0, increments))
        starts = np.maximum.accumulate(np.where(restarts, np.arange(len(totals)), 0))
        return self._as_read(self._values[starts] + (totals - totals[starts]))


def _stamps(frame: Frame, accesses: list[_Access]) -> Array:
    """A row for each lane of each access, which sorts as the program runs: a turn and a time, for each loop inwards."""
    tables = []
    for access in accesses:
        columns: list[Array | int] = []
        time = access.clock
        for inner, turns in access.lanes.outwards(frame):
            columns, time = [turns, time, *columns], inner.entered
        tables.append(columns)
    stamps = np.zeros((sum(len(each.lanes) for each in accesses), max(map(len, tables), default=0) + 1), np.int64)
    start = 0
    for access, columns in zip(accesses, tables, strict=True):
        own = stamps[start : (start := start + len(access.lanes))]
        own[:, -1] = access.clock
        for place, column in enumerate(columns):
            own[:, place] = column
    return stamps
