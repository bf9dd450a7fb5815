"""The steps that compute some elements of a graph."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import INPUT
from cobnut._stan.planning.gathers import Gather, Gathers
from cobnut._stan.planning.merging import merge_repeats
from cobnut._stan.planning.order import components, needs_of
from cobnut._stan.planning.recurrences import Recurrence
from cobnut._stan.planning.steps import arrange
from cobnut._stan.planning.values import Values


class Plan:
    """Rewrites the graph, so each graph has one plan. After a run, `gathers` gives any part of the `results`."""

    def __init__(self, graph: Graph, results: Sequence[Array], inputs: Sequence[Node] = ()) -> None:
        """The `inputs` are read in that order, whether or not a result needs them."""

        def roots() -> list[Node]:
            return [*inputs, *(node for each in results for node in graph.sources(graph.resolved(each)))]

        first_seen: dict[Hashable, int] = {}
        for node in graph.nodes:
            first_seen.setdefault(node.site.key, node.number)
        merge_repeats(graph, list(needs_of(graph, roots())))
        cycles, needs = [], needs_of(graph, roots())
        for nodes in components(needs):
            if nodes[1:] or nodes[0] in needs[nodes[0]]:
                cycles.append(arrange(graph, sorted(nodes, key=lambda each: (first_seen[each.site.key], each.number))))
        if cycles:
            needs = needs_of(graph, [*roots(), *(node for cycle in cycles for node in cycle)])
        self._graph, self.gathers, self.nodes = graph, Gathers(graph), list(needs)
        self._steps: list[Callable[[Values], None]] = []
        cycle_of = {node: cycle for cycle in cycles for node in cycle}
        wanted = {each for node in needs for each in needs[node] if cycle_of.get(each) is not cycle_of.get(node)}
        wanted.update(roots())
        for node, *_ in components(needs):
            if node in cycle_of:
                self._steps.append(Recurrence(graph, self.gathers, cycle_of[node], wanted))
            else:
                args = [self.gathers.of(each, each.ndim - len(node.batch)) for each in node.args]
                self._steps.append(functools.partial(_compute, node, args))

    def by_node(self, elements: Array, weights: Array | None = None) -> Iterator[tuple[Node, Array, Array]]:
        """Flat elements, with their total weights. A whole node keeps its shape, and so its loop in a kernel."""
        for node, where, places in self._graph.by_node(self._graph.resolved(elements)):
            own = np.bincount(places, None if weights is None else weights[where], node.size).reshape(node.shape)
            yield (node, node.elements(), own) if own.all() else (node, node.elements()[own != 0], own[own != 0])

    def run(self, values: Values) -> None:
        for step in self._steps:
            step(values)


def _compute(node: Node, args: list[Gather], values: Values) -> None:
    tensors = [each(values) for each in args]
    is_input = node.op is INPUT
    values.tensors[node] = values.read(node, *tensors) if is_input else values.apply(node, node.batch, tensors)
