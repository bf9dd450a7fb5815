"""A variable's memory, which has a row for each lane that declared it."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, has_boxes
from cobnut._stan.machine.journal import Journal
from cobnut._stan.machine.lanes import Lanes
from cobnut._stan.machine.machine import Machine, along, flattened
from cobnut._stan.syntax import nodes as n


class Addend(NamedTuple):
    lanes: Lanes
    offsets: Array
    values: Array


class Variable:
    """`offsets` count the elements of one row. They have a first axis of lanes, and None stands for them all."""

    def __init__(self, array: Array, lanes: Lanes, name: Hashable = None) -> None:
        self._array, self.lanes, self.name = array, lanes, name
        self.shape, self._is_own = array.shape[1:], False
        self.journal: Journal | None = None
        # In a loop that only adds to it: what each statement has added, by its calls and itself.
        self.addends: list[tuple[n.Node, Addend]] | None = None

    def all_offsets(self) -> Array:
        return np.arange(math.prod(self.shape)).reshape(1, *self.shape)

    def read(self, machine: Machine, offsets: Array | None) -> Array:
        lanes = machine.lanes
        if self.journal:
            cells = self._cells(machine, offsets)
            return self.journal.read(lanes, flattened(cells), machine.tick(), machine.site()).reshape(cells.shape)
        if offsets is None and (len(self._array) == 1 or lanes is self.lanes):
            self._is_own = False
            return self._array
        if offsets is None:
            machine.check_size((len(lanes), *self.shape))
            return self._array[self.lanes.places_of(lanes)]
        self._array = np.ascontiguousarray(self._array)
        return self._array.ravel()[offsets if len(self._array) == 1 else self._cells(machine, offsets)]

    def write(self, machine: Machine, offsets: Array | None, values: Array, increments: Array | None = None) -> None:
        lanes = machine.lanes
        if self.journal:
            cells = self._cells(machine, offsets)
            values, steps = (
                flattened(np.broadcast_to(each, cells.shape)) for each in (values, _or(increments, values))
            )
            self.journal.write(lanes, flattened(cells), values, machine.tick(), None if increments is None else steps)
        elif offsets is None and lanes is self.lanes:
            self._array, self._is_own = values, False
        elif lanes is self.lanes and offsets is not None and len(self._array) == len(offsets) == len(values) == 1:
            self._memory(machine, 1)[offsets] = values
        else:
            self._memory(machine, len(self.lanes))[self._cells(machine, offsets)] = values

    def _cells(self, machine: Machine, offsets: Array | None) -> Array:
        offsets = self.all_offsets() if offsets is None else offsets
        machine.check_size((len(machine.lanes), *offsets.shape[1:]))
        return along(self.lanes.places_of(machine.lanes) * math.prod(self.shape), offsets) + offsets

    def _memory(self, machine: Machine, rows: int) -> Array:
        """Flat, and shared with no value that has been read or assigned."""
        if not self._is_own or len(self._array) != rows:
            machine.check_size((rows, *self.shape))
            self._array, self._is_own = np.array(np.broadcast_to(self._array, (rows, *self.shape)), order="C"), True
        return self._array.reshape(-1)

    def open_journal(self, machine: Machine) -> None:
        memory = self._memory(machine, len(self.lanes))
        self.journal = Journal(memory, self.lanes.frame, self.name, machine.graph, machine.hints)

    def add_up(self, machine: Machine) -> None:
        """Ends a loop that has only added to the variable. The present lanes are those that entered it."""
        by_statement: dict[n.Node, list[Addend]] = {}
        for statement, addend in self.addends or ():
            by_statement.setdefault(statement, []).append(addend)
        self.addends, outer = None, machine.lanes
        for statement, addends in by_statement.items():
            self._add(machine, statement, addends)
            machine.lanes = outer

    def _add(self, machine: Machine, statement: n.Node, addends: list[Addend]) -> None:
        outer, size = machine.lanes, math.prod(self.shape)
        pairs = [np.broadcast_arrays(along(outer.places_of(own) * size, at) + at, new) for own, at, new in addends]
        keys, values = (np.concatenate([each.ravel() for each in column]) for column in zip(*pairs, strict=True))
        if not len(keys):
            return
        order = np.argsort(keys, kind="stable")
        keys, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        values = values[order]
        if not has_boxes(values):
            values, starts, counts = np.add.reduceat(values, starts), np.arange(len(keys)), np.ones_like(counts)
        totals = np.empty(len(keys))
        for count in np.unique(counts):
            own = np.flatnonzero(counts == count)
            rows = self._arranged(machine, outer, keys[own] // size, values[starts[own, None] + np.arange(count)])
            machine.at(statement, "sum")
            total = machine.apply(ops.SUM, rows) if count > 1 else rows[..., 0]
            totals[own] = np.broadcast_to(total, rows.shape[:-1]).ravel()
        offsets, totals = (self._arranged(machine, outer, keys // size, each) for each in (keys % size, totals))
        machine.at(statement, "total")
        increments = None if has_boxes(totals) else totals
        self.write(machine, offsets, machine.apply(ops.ADD, self.read(machine, offsets), totals), increments)

    @staticmethod
    def _arranged(machine: Machine, outer: Lanes, places: Array, rows: Array) -> Array:
        """The rows by lane, if each of `outer` has equally many. Otherwise each row becomes a lane."""
        if (np.bincount(places, minlength=len(outer)) * len(outer) == len(places)).all():
            machine.lanes = outer
            return rows.reshape(len(outer), -1, *rows.shape[1:])
        machine.lanes = outer.at(places)
        return rows


def _or(array: Array | None, default: Array) -> Array:
    return default if array is None else array
