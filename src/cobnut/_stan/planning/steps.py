"""Arranges the nodes of a recurrence by steps. An *instance* is one member of a node's batch.

In each step the nodes run in order, so an instance may read earlier steps, and earlier nodes in its own.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow.boxes import Array, compact, has_boxes
from cobnut._stan.dataflow.graph import Graph, Node

_MOST_UNROLLED = 48  # Nodes, over all the steps.

IDLE = np.array(0x7FFA << 48).view(np.float64)
"""The argument of a slot that has no instance in some step. Any value will do for it."""


class _Edges(NamedTuple):
    """Between instances, which are numbered across the nodes."""

    sources: Array
    readers: Array
    waits: Array  # 1 where the reader's node does not come after the source's.


def arrange(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Replaces the nodes by ones whose first axis is the step, and returns those. A short one is unrolled instead."""
    starts = np.cumsum([0, *(math.prod(each.batch) for each in nodes)])
    edges = _edges(graph, nodes, starts)
    tables = _along_an_axis(nodes, edges) or _as_soon_as_possible(starts, edges)
    if len(tables[0]) > 1 and len(tables[0]) * len(nodes) > _MOST_UNROLLED:
        return [_regrouped(graph, node, table) for node, table in zip(nodes, tables, strict=True)]
    for node, table in zip(nodes, tables, strict=True):
        for row in map(np.asarray, table):
            _regrouped(graph, node, row if (row >= 0).all() else row[row >= 0])
    return []


def _edges(graph: Graph, nodes: list[Node], starts: Array) -> _Edges:
    ranks = np.full(len(graph.nodes) + 1, -1)
    ranks[[each.number for each in nodes]] = range(len(nodes))
    core_sizes = np.array([math.prod(each.core) for each in nodes])
    parts = []
    for rank, node in enumerate(nodes):
        for arg in node.args:
            numbers, places = graph.locate(arg)
            if (ranks[numbers] >= 0).any():
                read, places = (
                    node.whole(each).reshape(math.prod(node.batch), -1) for each in (ranks[numbers], places)
                )
                readers, columns = np.nonzero(read >= 0)
                read, places = read[readers, columns], places[readers, columns]
                parts.append((starts[read] + places // core_sizes[read], starts[rank] + readers, read >= rank))
    return _Edges(*map(np.concatenate, zip(*parts, strict=True)))


def _along_an_axis(nodes: list[Node], edges: _Edges) -> list[Array] | None:
    """For each node, its instances by step, if the steps are the turns of one rectangular loop."""
    for axis in range(min(len(each.batch) for each in nodes)):
        if len({each.batch[axis] for each in nodes}) == 1:
            steps = np.concatenate([np.indices(each.batch)[axis].ravel() for each in nodes])
            if (steps[edges.sources] + edges.waits <= steps[edges.readers]).all():
                numbered = (np.arange(math.prod(each.batch)).reshape(each.batch) for each in nodes)
                return [np.moveaxis(each, axis, 0) for each in numbered]
    return None


def _as_soon_as_possible(starts: Array, edges: _Edges) -> list[Array]:
    """For each node, a row of instances for each step, filled up with -1."""
    steps, series = _longest_paths(int(starts[-1]), edges)
    _delay_until_needed(steps, starts, edges)
    lengths = np.zeros_like(steps)
    np.maximum.at(lengths, series, steps)
    tables = []
    for own in map(slice, starts, starts[1:]):
        # The longest series come first, so that each keeps its slots while others end.
        order = np.lexsort((series[own], -lengths[series[own]], steps[own]))
        rows = steps[own][order]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        tables.append(np.full((steps.max() + 1, slots.max() + 1), -1))
        tables[-1][rows, slots] = order
    return tables


def _longest_paths(count: int, edges: _Edges) -> tuple[Array, Array]:
    """Each instance's earliest step (Kahn, 1962), and a label that it shares with all to which it is joined."""
    order = np.argsort(edges.sources, kind="stable")
    firsts = np.searchsorted(edges.sources[order], np.arange(count + 1)).tolist()
    readers, waits = edges.readers[order].tolist(), edges.waits[order].tolist()
    unmet = np.bincount(edges.readers, minlength=count).tolist()
    steps, parents = [0] * count, list(range(count))

    def root(instance: int) -> int:
        while parents[instance] != instance:
            parents[instance] = parents[parents[instance]]
            instance = parents[instance]
        return instance

    ready = [instance for instance in range(count) if not unmet[instance]]
    for source in ready:
        for edge in range(firsts[source], firsts[source + 1]):
            reader = readers[edge]
            steps[reader] = max(steps[reader], steps[source] + waits[edge])
            parents[root(reader)] = root(source)
            unmet[reader] -= 1
            if not unmet[reader]:
                ready.append(reader)
    assert len(ready) == count
    return np.array(steps), np.array(list(map(root, range(count))))


def _delay_until_needed(steps: Array, starts: Array, edges: _Edges) -> None:
    """What only later nodes read is computed in their step, and so needs no place in the carry."""
    for first, end in reversed(list(itertools.pairwise(starts))):
        own = (edges.sources >= first) & (edges.sources < end)
        if not edges.waits[own].any():
            steps[edges.sources[own]] = steps.max()
            np.minimum.at(steps, edges.sources[own], steps[edges.readers[own]])


def _regrouped(graph: Graph, node: Node, table: Array) -> Node:
    """A node whose batch is those instances."""
    args, is_used = [], table >= 0
    for arg in node.args:
        batch, core = arg.shape[: len(node.batch)], arg.shape[len(node.batch) :]
        rows = np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), node.batch).ravel()[table]
        flat = arg.reshape(math.prod(batch), *core)
        if (len(flat) > 1 or has_boxes(flat)) and not is_used.all():
            flat, rows = np.concatenate([flat, np.full((1, *core), IDLE)]), np.where(is_used, rows, -1)
        args.append(np.asarray(flat[compact(np.asarray(rows))]))
    new = graph.add(node.op, args, table.shape, node.core, node.site)
    old = node.elements().reshape(-1, *node.core)
    graph.replace(old[table[is_used]], new.elements()[is_used])
    return new
