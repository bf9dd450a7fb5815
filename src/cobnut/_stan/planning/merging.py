"""Makes one node of the many that one place in a program has made, so that the code does not grow with the data."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from cobnut._stan.dataflow.boxes import Array, bits
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import INPUT, Shape

_MOST_APART = 3  # So few keep their own shapes, which makes better code.
_MOST_PADDING = 4  # The padded size, over the true one.


def merge_repeats(graph: Graph, nodes: list[Node]) -> None:
    groups = defaultdict[Hashable, list[Node]](list)
    for node in sorted(nodes, key=lambda each: each.number):
        if node.op is not INPUT:
            groups[node.site.key, node.op, () if node.op.padding else tuple(_cores(node))].append(node)
    for group in groups.values():
        for alike in _of_like_size(group) if len(group) > _MOST_APART else ():
            _merge(graph, alike)


def _cores(node: Node) -> list[Shape]:
    return [each.shape[len(node.batch) :] for each in node.args]


def _of_like_size(group: list[Node]) -> Iterator[list[Node]]:
    """One very long row must not pad all the rest."""
    widths = np.array([max(map(math.prod, _cores(each))) for each in group])
    counts = np.array([math.prod(each.batch) for each in group])
    is_wasteful = widths.max() * counts.sum() > _MOST_PADDING * (widths @ counts)
    classes = np.log(widths) // math.log(_MOST_PADDING) * is_wasteful
    for each in np.unique(classes):
        yield [group[place] for place in np.flatnonzero(classes == each)]


def _merge(graph: Graph, nodes: list[Node]) -> None:
    first = nodes[0]
    cores = [tuple(np.max(shapes, 0).astype(int).tolist()) for shapes in zip(*map(_cores, nodes), strict=True)]
    is_stacked = all(each.batch == first.batch for each in nodes)
    counts = [math.prod(each.batch) for each in nodes]
    batch = (len(nodes), *first.batch) if is_stacked else (sum(counts),)
    args = []
    for place, core in enumerate(cores):
        padding = first.op.padding[place] if first.op.padding else None
        parts = [_padded(each.args[place], core, padding) for each in nodes]
        if all(each.size == math.prod(core) and (bits(each).ravel() == bits(parts[0]).ravel()).all() for each in parts):
            args.append(parts[0].reshape((1,) * len(batch) + core))
        elif is_stacked:
            common = np.broadcast_shapes(*{each.shape for each in parts})
            args.append(np.stack([np.broadcast_to(each, common) for each in parts]))
        else:
            rows = zip(nodes, parts, counts, strict=True)
            args.append(np.concatenate([node.whole(part).reshape(count, *core) for node, part, count in rows]))
    result = first.op.core(cores)
    assert result is not None
    merged = graph.add(first.op, args, batch, result, first.site)
    elements = np.split(merged.elements().reshape(-1, *result), np.cumsum(counts)[:-1])
    for node, own in zip(nodes, elements, strict=True):
        ends = (slice(whole - extent, None) for whole, extent in zip(result, node.core, strict=True))
        graph.replace(node.elements(), own[:, *ends])


def _padded(array: Array, core: Shape, padding: float | None) -> Array:
    """The padding comes first, so that in a growing sum over the past, each column is one lag."""
    widths = [(0, 0)] * (array.ndim - len(core))
    widths += [(wanted - extent, 0) for wanted, extent in zip(core, array.shape[len(widths) :], strict=True)]
    if not any(map(any, widths)):
        return array
    return np.pad(array, widths, "edge") if padding is None else np.pad(array, widths, constant_values=padding)
