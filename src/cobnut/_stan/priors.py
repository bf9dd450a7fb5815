"""Finds each parameter's prior among the terms of the target, for the search for starts and for centring.

A parameter has one if densities of a single family each add once to the target, and between them take each of its
elements once as their outcome.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.families import CONTINUOUS
from cobnut._stan.functions.multivariate import DIRICHLET, NORMALS
from cobnut._stan.planning.order import needs_of
from cobnut._stan.planning.sums import Addends
from cobnut._stan.syntax.positions import Position

_MAKERS: dict[Op, Callable[..., Any]] = {each.density: each.of for each in CONTINUOUS.values() if each.may_be_prior}
_MAKERS |= {op: lambda _, *args, make=make: make(*args) for op, make in NORMALS.items()}


class Prior(NamedTuple):
    make: Callable[..., Any]  # Takes the parameter's value, and then the arguments.
    args: list[Array]
    ranks: list[int]
    position: Position | None


class _Part(NamedTuple):
    node: Node
    instances: Array  # Its places that count,
    events: Array  # and which of the parameter's elements, or vectors, each one takes.


def _parts(graph: Graph, addends: Addends) -> Iterator[tuple[Node, _Part]]:
    for node in (each for each in graph.nodes if each.op in _MAKERS):
        outcome = graph.resolved(node.args[0])
        width = outcome.shape[-1] if node.op.signature else 1
        numbers, places = graph.locate(node.whole(outcome).reshape(-1, width))
        is_event = (numbers == numbers[:, :1]).all(1) & (
            places == places[:, :1] // width * width + np.arange(width)
        ).all(1)
        counts = is_event & (numbers[:, 0] >= 0) & (addends.weights_of(node).ravel() == 1)
        for number in np.unique(numbers[counts, 0]):
            source, instances = graph.nodes[number], np.flatnonzero(counts & (numbers[:, 0] == number))
            if not node.op.signature or source.shape[-1:] == (width,):
                yield source, _Part(node, instances, places[instances, 0] // width)


def outcomes_in(graph: Graph) -> Collection[Node]:
    """The nodes behind the outcome of any density."""
    densities = {*_MAKERS, DIRICHLET, *(each.density for each in CONTINUOUS.values())}
    outcomes = (graph.resolved(node.args[0]) for node in graph.nodes if node.op in densities)
    return needs_of(graph, [node for each in outcomes for node in graph.sources(each)])


def take_priors(graph: Graph, addends: Addends, parameters: list[Node]) -> dict[Node, Prior]:
    """Their terms leave the `addends`."""
    candidates = defaultdict[tuple[Node, Op], list[_Part]](list)
    for source, part in _parts(graph, addends):
        candidates[source, part.node.op].append(part)
    priors: dict[Node, Prior] = {}
    for (parameter, op), parts in candidates.items():
        if parameter in priors or parameter not in parameters:
            continue
        shape = parameter.shape[:-1] if op.signature else parameter.shape
        events = np.concatenate([each.events for each in parts])
        if len(events) != np.prod(shape) or len(np.unique(events)) != len(events):
            continue
        args = [_argument(parts, place, shape) for place in range(1, len(parts[0].node.args))]
        if parameter in needs_of(graph, [each for arg in args for each in graph.sources(graph.resolved(arg))]):
            continue
        for node, instances, _ in parts:
            addends.weights_of(node).reshape(-1)[instances] = 0
        priors[parameter] = Prior(_MAKERS[op], args, op.ranks(1 + len(args))[1:], parts[0].node.site.position)
    return priors


def _argument(parts: list[_Part], place: int, shape: tuple[int, ...]) -> Array:
    """Arranged as the parameter is."""
    first = parts[0].node
    core = first.args[place].shape[len(first.batch) :]
    if len(parts) == 1 and first.args[place].size == np.prod(core):
        return first.args[place].reshape((1,) * len(shape) + core)
    whole = np.empty((int(np.prod(shape)), *core))
    for node, instances, events in parts:
        whole[events] = node.whole(node.args[place]).reshape(-1, *core)[instances]
    return whole.reshape(shape + core)
