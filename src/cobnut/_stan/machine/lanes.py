"""A *lane* is one turn of a loop whose turns run side by side. A value's first axis is the lanes', or has length 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.ops import Shape
from cobnut._stan.syntax import nodes as n


@dataclass(eq=False)
class Frame:
    """All the turns of one loop, for all the lanes that enter it."""

    shape: Shape  # It has an axis for each loop around it, as far as they are rectangular.
    parent: "Frame | None" = None
    owners: Array = field(default_factory=lambda: np.empty(0, int))  # For each lane, the parent's that it belongs to,
    turns: Array = field(default_factory=lambda: np.empty(0, int))  # and which turn it is.
    entered: int = 0  # On the machine's clock.
    loop: n.Node | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Fact = tuple[Array, bool]
"""A condition for each lane, and whether it is known to hold."""


@dataclass(frozen=True, eq=False)
class Lanes:
    """Those of a frame that reach some statement. The data choose the lanes, and parameters can only mask them.

    Attributes:
        guard: for each lane, the condition on parameters under which it is here.
        branch: stands for that guard, and is the same for any part of these lanes.
        sibling: in an `else`, the guard of the `if`, and the branch in which both stand.
    """

    frame: Frame
    numbers: Array
    is_whole: bool = False
    guard: Array | None = None
    branch: object = None
    facts: tuple[Fact, ...] = ()
    sibling: tuple[Array, object] | None = None

    @classmethod
    def of(cls, frame: Frame) -> "Lanes":
        return cls(frame, np.arange(frame.size), True)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def shape(self) -> Shape:
        return self.frame.shape if self.is_whole else (len(self),)

    def at(self, places: Array) -> "Lanes":
        return Lanes(
            self.frame,
            self.numbers[places],
            False,
            None if self.guard is None else self.guard[places],
            self.branch,
            tuple((condition[places], holds) for condition, holds in self.facts),
            self.sibling and (self.sibling[0][places], self.sibling[1]),
        )

    def where(self, mask: Array) -> "Lanes":
        return self if mask.all() else self.at(np.flatnonzero(mask))

    def none(self) -> "Lanes":
        return Lanes(self.frame, self.numbers[:0])

    def places_of(self, part: "Lanes") -> Array:
        """For each lane of `part`, which may be of an inner frame, the place of ours that it belongs to."""
        numbers = part.within(self.frame)
        return numbers if self.is_whole else np.searchsorted(self.numbers, numbers)

    def within(self, outer: Frame) -> Array:
        frame, numbers = self.frame, self.numbers
        while frame is not outer:
            assert frame.parent
            frame, numbers = frame.parent, frame.owners[numbers]
        return numbers

    def outwards(self, outer: Frame) -> Iterator[tuple[Frame, Array]]:
        """Each frame that lies within `outer`, with the turn that each lane is in."""
        frame, numbers = self.frame, self.numbers
        while frame is not outer:
            assert frame.parent
            yield frame, frame.turns[numbers]
            frame, numbers = frame.parent, frame.owners[numbers]

    def nested(self, counts: Array, clock: int, loop: n.Node) -> tuple["Lanes", Array]:
        """The lanes of a loop with `counts` turns, and for each the place of ours that it comes from."""
        places = np.repeat(np.arange(len(self)), counts)
        turns = np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
        shape = (*self.shape, int(counts[0])) if (counts == counts[0]).all() else (len(places),)
        inner = self.at(places)
        frame = Frame(shape, self.frame, inner.numbers, turns, clock, loop)
        return replace(inner, frame=frame, numbers=np.arange(len(places)), is_whole=True), places


class Ragged(Exception):
    """A size differs between lanes. The statement is run again, for the lanes of each size."""

    def __init__(self, lanes: Lanes, sizes: Array) -> None:
        self._lanes, self._sizes = lanes, sizes

    def parts(self, lanes: Lanes) -> list[Lanes]:
        labels = np.full(len(lanes), -1)
        labels[lanes.places_of(self._lanes)] = np.unique(self._sizes, return_inverse=True)[1].ravel()
        order = np.argsort(labels, kind="stable")
        return list(map(lanes.at, np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)))
