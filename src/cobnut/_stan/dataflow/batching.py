"""Chooses the batch on which an elementwise operation is best computed.

A costly one is computed once for each distinct row of its arguments, as in a table of capture histories. One on a
flattened matrix keeps the matrix's axes, so that a kernel needs no division to find its elements.
"""

import math

import numpy as np

from cobnut._stan.dataflow.boxes import Array, bits, compact, is_box
from cobnut._stan.dataflow.graph import Graph, Node, Site
from cobnut._stan.dataflow.ops import Op, Shape

_FEWEST_REPEATS = 4  # On average. With fewer, looking the results up costs more than it saves.


def in_best_batch(graph: Graph, op: Op, args: list[Array], batch: Shape, core: Shape, site: Site) -> Array:
    """The elements of `op`, arranged as `batch` is."""
    most = math.prod(batch) // _FEWEST_REPEATS
    if not (op.is_cheap or op.signature or op.flags) and most >= _FEWEST_REPEATS:
        source = _only_source(graph, args[0])
        if len(args) == 1 and source and source.size <= most and is_box(args[0]).all():
            # The result keeps the source's shape, so that its rows can be gathered whole.
            node = graph.shared(op, [source.elements()], source.shape, (), site)
            return node.elements().ravel()[graph.locate(args[0])[1]]
        if found := _distinct_rows(args, most):
            firsts, labels = found
            rows = [compact(np.broadcast_to(each, batch).ravel()[firsts]) for each in args]
            return graph.shared(op, rows, firsts.shape, (), site).elements()[labels]
    if not op.signature and (order := _unflattening(graph, args, batch)) is not None:
        turned = [compact(np.broadcast_to(each, batch).ravel()[order]) for each in args]
        elements = np.empty(order.size)
        elements[order] = graph.shared(op, turned, order.shape, (), site).elements()
        return elements.reshape(batch)
    return graph.shared(op, args, batch, core, site).elements()


def _only_source(graph: Graph, arg: Array) -> Node | None:
    sources = graph.sources(arg)
    return sources[0] if len(sources) == 1 else None


def _unflattening(graph: Graph, args: list[Array], batch: Shape) -> Array | None:
    """If an argument is a whole node made flat, as by `to_vector`: where in the batch each of its elements is."""
    for arg in (each for each in args if each.size == max(batch, default=0) > 1 and each.shape == batch):
        source = _only_source(graph, arg)
        if source and max(source.shape, default=1) < source.size == arg.size:
            order = np.argsort(bits(arg).ravel()).reshape(source.shape)
            if np.array_equal(bits(arg.ravel()[order]), bits(source.elements())):
                return order
    return None


def _distinct_rows(args: list[Array], most: int) -> tuple[Array, Array] | None:
    """Where each first occurs, and which one each element has. None if there are more than `most`."""
    firsts = labels = np.zeros((), np.int64)
    for arg in args:
        values, own = np.unique(bits(arg), return_inverse=True)
        if len(values) > most:
            return None
        labels = labels * len(values) + own.reshape(arg.shape)
        _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
        labels = inverse.reshape(labels.shape)
    return (firsts, labels) if len(firsts) <= most else None
