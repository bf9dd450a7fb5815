"""A part of a variable, as indices pick it out. Nothing is read until it is loaded, and then only that part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, has_boxes, number
from cobnut._stan.dataflow.ops import Shape
from cobnut._stan.machine.machine import Machine, along
from cobnut._stan.machine.variables import Addend, Variable
from cobnut._stan.syntax import nodes as n


class Span(NamedTuple):
    first: Array | None = None
    last: Array | None = None


Index = Array | Span


class _Axis(NamedTuple):
    extent: int
    stride: int
    table: Array | None = None  # In place of a stride: the offsets, by lane.
    choice: Array | None = None  # An index that depends on parameters. The whole axis is read, and it then picks.

    def offsets(self, positions: Array) -> Array:
        if self.table is None:
            return positions * self.stride
        return self.table[along(np.arange(len(self.table)), positions), positions]


@dataclass(frozen=True)
class Place:
    variable: Variable
    base: Array | None  # The offset of its first element, by lane. None if it is the whole variable.
    axes: tuple[_Axis, ...]

    @classmethod
    def of(cls, variable: Variable) -> "Place":
        shape = variable.shape
        return cls(variable, None, tuple(_Axis(shape[at], math.prod(shape[at + 1 :])) for at in range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(
            n for each in self.axes for n in ((each.extent,) if each.choice is None else each.choice.shape[1:])
        )

    def indexed(self, machine: Machine, indices: Sequence[Index]) -> "Place":
        base, axes, rest = np.zeros(1, np.int64) if self.base is None else self.base, [], list(indices)
        for axis in self.axes:
            if not rest or (axis.choice is not None and axis.choice.ndim == 1):
                axes.append(axis)
                continue
            index, extent = rest.pop(0), axis.extent if axis.choice is None else axis.choice.shape[1]
            if isinstance(index, Span):
                first, count = _window(machine, index, extent)
                if axis.table is None and axis.choice is None:
                    base = base + first * axis.stride
                    axes.append(_Axis(count, axis.stride))
                    continue
                positions = first[:, None] + np.arange(count)
            elif has_boxes(index):
                _require_inside(machine, index, extent)
                machine.known(_or_zero(axis.choice), "An index into the result of another index")
                axes.append(axis._replace(choice=index))
                continue
            else:
                positions = _positions(machine, index, extent)
            if axis.choice is not None:
                axes.append(axis._replace(choice=axis.choice[along(np.arange(len(axis.choice)), positions), positions]))
            elif positions.ndim == 1:
                base = base + axis.offsets(positions)
            else:
                axes.append(_Axis(positions.shape[1], 0, axis.offsets(positions)))
        return replace(self, base=base, axes=tuple(axes))

    def _offsets(self, machine: Machine) -> Array | None:
        if (offsets := self.base) is None:
            return None
        machine.check_size((len(offsets), *(each.extent for each in self.axes)))
        for axis in self.axes:
            own = axis.offsets(np.arange(axis.extent)[None])
            offsets = offsets[..., None] + own.reshape(len(own), *[1] * (offsets.ndim - 1), axis.extent)
        return offsets

    def load(self, machine: Machine) -> Array:
        offsets = self._offsets(machine)
        if offsets is not None and not math.prod(self.variable.shape):  # Its index has failed a check.
            return np.zeros((1, *self.shape))
        array = machine.assuming(self.variable.read(machine, offsets), machine.lanes.facts)
        for at, axis in reversed(list(enumerate(self.axes, 1))):
            if axis.choice is not None:
                options, choice = np.moveaxis(array, at, -1), axis.choice
                options = np.expand_dims(options, at) if choice.ndim > 1 else options
                choice = choice.reshape(len(choice), *[1] * (at - 1), *choice.shape[1:], *[1] * (array.ndim - at - 1))
                array = machine.apply(ops.PICK, options, choice)
        return array

    def _spread(self, machine: Machine, values: Array) -> tuple[Array, Array | None]:
        """The values with an axis for each of ours, and where they apply if parameters decide that."""
        lanes = machine.lanes
        mask = None if lanes.branch is self.variable.lanes.branch else lanes.guard
        if all(each.choice is None for each in self.axes):
            return values, mask
        values = np.expand_dims(values, [at for at, each in enumerate(self.axes, 1) if each.choice is not None])
        for at, axis in enumerate(self.axes, 1):
            if axis.choice is not None:
                if axis.choice.ndim > 1:
                    machine.known(axis.choice, "An array of indices on the left of an assignment")
                candidates = along(np.arange(1.0, axis.extent + 1).reshape(*[1] * at, -1), values)
                hits = machine.apply(ops.EQUAL, along(axis.choice, values), candidates)
                mask = hits if mask is None else machine.both(along(mask, hits), hits)
        return values, mask

    def store(self, machine: Machine, values: Array, increments: Array | None = None) -> None:
        self._check_shape(machine, values)
        if not math.prod(self.variable.shape):
            return
        offsets, (values, mask), lanes = self._offsets(machine), self._spread(machine, values), machine.lanes
        if mask is not None:
            # Where the guard fails, nothing that this branch has written matters, and its sibling has run.
            facts = [] if lanes.guard is None or mask is not lanes.guard else [(lanes.guard, False)]
            if facts and lanes.sibling and lanes.sibling[1] is self.variable.lanes.branch:
                facts.append((lanes.sibling[0], True))
            values = machine.select(mask, values, machine.assuming(self.variable.read(machine, offsets), facts))
        self.variable.write(machine, offsets, values, increments if mask is None else None)

    def accumulate(self, machine: Machine, statement: n.Node, values: Array) -> None:
        """Adds a scalar, or values of this shape, to a variable that the loop does not read."""
        assert self.variable.addends is not None
        if values.ndim == 1:
            values = np.broadcast_to(values.reshape(-1, *[1] * len(self.shape)), (len(values), *self.shape))
        self._check_shape(machine, values)
        offsets, (values, mask) = self._offsets(machine), self._spread(machine, values)
        values = values if mask is None else machine.select(mask, values, np.zeros((1,) * values.ndim))
        offsets = self.variable.all_offsets() if offsets is None else offsets
        self.variable.addends.append((statement, Addend(machine.lanes, offsets, values)))

    def _check_shape(self, machine: Machine, values: Array) -> None:
        if values.shape[1:] != self.shape:
            raise machine.error(
                f"The left side has size {list(self.shape)}, and the right side {list(values.shape[1:])}. "
                "Correct the declaration, or the indices."
            )


def _or_zero(array: Array | None) -> Array:
    return number(0) if array is None else array


def _require_inside(machine: Machine, index: Array, extent: int) -> None:
    above = machine.apply(ops.AT_MOST, along(number(1), index), index)
    holds = machine.both(above, machine.apply(ops.AT_MOST, index, along(number(extent), index)))
    wanted = f"must be from 1 to {extent:,}. Indices count from 1; check the data and the sizes."
    machine.require(holds, f"An index {wanted}", lambda at: f"An index is {_spelled(index[at])}, and {wanted}")


def _spelled(index: float) -> str:
    return "an int that has no value yet" if index == UNSET_INT else f"{index:,.0f}"


UNSET_INT = -(2.0**31)
"""As in Stan."""


def _positions(machine: Machine, index: Array, extent: int) -> Array:
    """From 0. One that is out of range is replaced, since its failure may be masked or may wait."""
    if not (is_inside := (index >= 1) & (index <= extent)).all():
        _require_inside(machine, index, extent)
        index = np.where(is_inside, index, 1)
    return index.astype(np.int64) - 1


def _window(machine: Machine, span: Span, extent: int) -> tuple[Array, int]:
    """The first position by lane, and how many there are."""
    first = number(1) if span.first is None else machine.known(span.first, "The start of a range")
    last = number(extent) if span.last is None else machine.known(span.last, "The end of a range")
    count = machine.size(np.maximum(last - first + 1, 0))
    if not count:
        return np.zeros(1, np.int64), 0
    _positions(machine, last, extent)
    start = _positions(machine, first, extent)
    if count > extent:
        raise machine.error(f"This range has {count:,} elements, of only {extent:,}. Check the data and the sizes.")
    return np.minimum(start, extent - count), count
