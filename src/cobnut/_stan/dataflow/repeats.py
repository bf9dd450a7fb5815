"""Computes a costly function once for each distinct row of its arguments, as in a table of capture histories."""

import math

import numpy as np

from cobnut._stan.dataflow.boxes import Array, bits, compact, is_box
from cobnut._stan.dataflow.graph import Graph, Site
from cobnut._stan.dataflow.ops import Op, Shape

_FEWEST_REPEATS = 4  # On average. With fewer, looking the results up costs more than it saves.


def without_repeats(graph: Graph, op: Op, args: list[Array], batch: Shape, core: Shape, site: Site) -> Array:
    """The elements of `op` on that batch."""
    most = math.prod(batch) // _FEWEST_REPEATS
    if not (op.is_cheap or op.signature or op.flags) and most >= _FEWEST_REPEATS:
        source, *others = graph.sources(args[0]) or [None]
        if len(args) == 1 and source and not others and source.size <= most and is_box(args[0]).all():
            # The result keeps the source's shape, so that its rows can be gathered whole.
            node = graph.shared(op, [source.elements()], source.shape, (), site)
            return node.elements().ravel()[graph.locate(args[0])[1]]
        if found := _distinct_rows(args, most):
            firsts, labels = found
            rows = [compact(np.broadcast_to(each, batch).ravel()[firsts]) for each in args]
            return graph.shared(op, rows, firsts.shape, (), site).elements()[labels]
    return graph.shared(op, args, batch, core, site).elements()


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
