"""Nodes, each one operation on a batch, whose arguments refer to single elements of other nodes.

A node may refer to its own elements, or to a later node's. That is a recurrence: the elements never form a cycle.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow.boxes import Array, bits, box, fingerprint, ids_of, is_box
from cobnut._stan.dataflow.ops import Op, Shape
from cobnut._stan.syntax.positions import Position


class Site(NamedTuple):
    """Where in the program an operation comes from. Its `key` is the same each time that place is reached."""

    key: Hashable
    position: Position | None


@dataclass(eq=False)
class Node:
    op: Op
    args: list[Array]  # Each has the batch's axes, some cut to length 1, and then its core axes.
    batch: Shape
    core: Shape
    site: Site
    number: int
    start: int  # The id of its first element.

    @property
    def shape(self) -> Shape:
        return self.batch + self.core

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def elements(self) -> Array:
        return box(np.arange(self.start, self.start + self.size)).reshape(self.shape)

    def whole(self, arg: Array) -> Array:
        """An argument, with the whole batch."""
        return np.broadcast_to(arg, self.batch + arg.shape[len(self.batch) :])


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.size = 0
        self._starts = np.zeros(64, np.int64)
        self._replacements = np.empty(0)  # For each id so far, itself or what has taken its place.
        self._unsettled: list[Array] = []
        self._by_contents: dict[Hashable, Node] = {}

    def add(self, op: Op, args: list[Array], batch: Shape, core: Shape, site: Site) -> Node:
        node = Node(op, args, batch, core, site, len(self.nodes), self.size)
        if node.number == len(self._starts):
            self._starts = np.resize(self._starts, 2 * node.number)
        self._starts[node.number] = node.start
        self.nodes.append(node)
        self.size += node.size
        return node

    def shared(self, op: Op, args: list[Array], batch: Shape, core: Shape, site: Site) -> Node:
        """As `add`, but a program that repeats a computation gets the node that it had."""
        if (key := (op, *map(fingerprint, args))) not in self._by_contents:
            self._by_contents[key] = self.add(op, args, batch, core, site)
        return self._by_contents[key]

    def locate(self, array: Array) -> tuple[Array, Array]:
        """For each element, the number of its node and its place there. A plain number has -1 and 0."""
        boxed, starts = is_box(array), self._starts[: len(self.nodes)]
        ids = np.where(boxed, ids_of(array), 0)
        numbers = np.searchsorted(starts, ids, "right") - 1
        return np.where(boxed, numbers, -1), np.where(boxed, ids - self._starts[numbers], 0)

    def sources(self, array: Array) -> list[Node]:
        if not (ids := ids_of(array)[is_box(array)]).size:
            return []
        starts = self._starts[: len(self.nodes)]
        first, last = np.searchsorted(starts, [ids.min(), ids.max()], "right") - 1
        numbers = [first] if first == last else np.unique(np.searchsorted(starts, ids, "right") - 1)
        return [self.nodes[each] for each in numbers]

    def operand(self, array: Array, op: Op) -> Array | None:
        """If every element is `op` of some other, those others."""
        sources = self.sources(array)
        if not (sources and all(each.op is op for each in sources) and is_box(array).all()):
            return None
        found = np.empty(array.size)
        for node, where, places in self.by_node(array.ravel()):
            found[where] = node.whole(node.args[0]).ravel()[places]
        return found.reshape(array.shape)

    def by_node(self, array: Array) -> Iterator[tuple[Node, Array, Array]]:
        """Each node that a flat array refers to, with where it does so, and to which of the node's places."""
        numbers, places = self.locate(array)
        order = np.argsort(numbers, kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(part) and numbers[part[0]] >= 0:
                yield self.nodes[numbers[part[0]]], part, places[part]

    def replace(self, old: Array, new: Array) -> None:
        if (known := len(self._replacements)) < self.size:
            self._replacements = np.concatenate([self._replacements, box(np.arange(known, max(self.size, 2 * known)))])
        ids = ids_of(old).ravel()
        self._replacements[ids] = new.ravel()
        self._unsettled.append(ids)

    def resolved(self, array: Array) -> Array:
        """With every replacement made."""
        if self._unsettled:  # Each round halves the chains of replacements, such as `x[t] = x[t - 1]` makes.
            ids, self._unsettled = np.concatenate(self._unsettled), []
            while len(ids):
                before = self._replacements[ids]
                self._replacements[ids] = after = self._replaced(before)
                ids = ids[bits(before) != bits(after)]
        while (after := self._replaced(array)) is not array:
            array = after
        return array

    def _replaced(self, array: Array) -> Array:
        found = is_box(array) & (ids_of(array) < len(self._replacements))
        before = array[found]
        if (bits(after := self._replacements[ids_of(before)]) == bits(before)).all():
            return array
        array = np.array(array)
        array[found] = after
        return array
