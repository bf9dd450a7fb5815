"""Takes a total apart into the elements that it adds up, each with the number of times that it counts.

Partial sums then cost nothing, rows that repeat are computed once, and a prior is seen whichever way it reaches the
target.
"""

from collections.abc import Iterable

import numpy as np

from cobnut._stan.dataflow.boxes import Array, box, has_boxes, ids_of, is_box
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import ADD, SUBTRACT, SUM


class Addends:
    def __init__(self, graph: Graph, terms: Iterable[tuple[Array, int]]) -> None:
        self._graph, self._weights, self.constant = graph, np.zeros(graph.size), 0.0
        for array, times in terms:
            self._add(array, np.full(array.shape, float(times)))
        for node in reversed(graph.nodes):
            is_shift = node.op is SUBTRACT and not has_boxes(node.args[1])
            if (is_shift or node.op in (ADD, SUM)) and (weights := self.weights_of(node)).any():
                own, weights[...] = weights.copy(), 0
                for arg, sign in zip(node.args, (1, -1 if is_shift else 1), strict=False):
                    shared = tuple(axis for axis in range(own.ndim) if arg.shape[axis] == 1)
                    each = sign * own.sum(shared, keepdims=True)
                    self._add(arg, np.broadcast_to(each[..., None] if node.op is SUM else each, arg.shape))

    def weights_of(self, node: Node) -> Array:
        """A view, in the node's shape."""
        return self._weights[node.start : node.start + node.size].reshape(node.shape)

    def _add(self, array: Array, weights: Array) -> None:
        array = self._graph.resolved(array)
        boxed = is_box(array)
        np.add.at(self._weights, ids_of(array)[boxed], weights[boxed])
        counted = ~boxed & (weights != 0)
        self.constant += float(array[counted] @ weights[counted])

    def elements(self) -> tuple[Array, Array]:
        """And their weights."""
        ids = np.flatnonzero(self._weights)
        return box(ids), self._weights[ids]
