"""Makes the tensor that an array of references stands for: by views where it can, which cost a kernel nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cobnut._stan.dataflow.boxes import Array, compact, fingerprint, has_boxes, is_box
from cobnut._stan.dataflow.graph import Graph, Node
from cobnut._stan.dataflow.ops import Shape, as_real
from cobnut._stan.planning.values import Values

_MOST_PIECES = 16

_Make = Callable[[Values], Tensor]


@dataclass(eq=False)
class Gather:
    make: _Make
    shape: Shape
    is_constant: bool = False

    def __call__(self, values: Values) -> Tensor:
        if self not in values.tensors:
            values.tensors[self] = self.make(values)
        return values.tensors[self]

    def expanded(self, values: Values, shape: Shape) -> Tensor:
        return as_real(self(values)).expand(values.lead + shape)


class Gathers:
    """Equal arrays get one gather, and so one tensor. The condensing of regressions depends on that."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[Shape, bytes], Gather] = {}
        self._indices: dict[tuple[Shape, bytes], Array] = {}

    def of(self, array: Array, core_rank: int = 0) -> Gather:
        """Its last `core_rank` axes have their whole length. Any other is cut to 1 if nothing changes along it."""
        small = compact(self._graph.resolved(array))
        if (key := fingerprint(small)) not in self._known:
            self._known[key] = Gather(self._plan(small), small.shape, not has_boxes(small))
        found, lead = self._known[key], array.ndim - core_rank
        if (shape := small.shape[:lead] + array.shape[lead:]) == small.shape:
            return found
        return Gather(
            lambda values: found(values).expand(values.lead * (not found.is_constant) + shape), shape, found.is_constant
        )

    def _plan(self, array: Array) -> _Make:
        sources = self._graph.sources(array)
        if not sources:
            return lambda values: values.constant(array)
        numbers, places = self._graph.locate(array)
        if len(sources) == 1 and is_box(array).all():
            return _by_block(sources[0], places) or self._by_lags(array, places) or self._by_axes(sources[0], places)
        return self._by_pieces(array, numbers) or self._from_pool(array, numbers)

    def _index(self, places: Array) -> Array:
        return self._indices.setdefault(fingerprint(places), places)

    def _by_axes(self, node: Node, places: Array) -> _Make:
        """Slices the source's axes that it can, and indexes the others together."""
        coordinates = [compact(each) for each in np.unravel_index(places, node.shape)] if node.shape else []
        varies = [[axis for axis, extent in enumerate(each.shape) if extent > 1] for each in coordinates]
        readers = [axis for axes in varies for axis in axes]
        basic: list[int | slice] = []
        sliced: dict[int, int] = {}  # The result's axis, by its place among the source's that remain.
        indexed: dict[int, tuple[Array, int]] = {}
        for coordinate, axes, extent in zip(coordinates, varies, node.shape, strict=True):
            first, steps, place = int(coordinate.flat[0]), np.diff(coordinate.ravel()), len(sliced) + len(indexed)
            if not axes:
                basic.append(first)
            elif len(axes) == 1 and readers.count(axes[0]) == 1 and steps[0] > 0 and (steps == steps[0]).all():
                basic.append(slice(first, int(coordinate.flat[-1]) + 1, int(steps[0])))
                sliced[place] = axes[0]
            else:
                basic.append(slice(None))
                indexed[place] = coordinate, extent
        flat = np.zeros((1,) * places.ndim, np.int64)
        for coordinate, extent in indexed.values():
            flat = flat * extent + coordinate
        index = self._index(flat.squeeze())
        axes = [*(axis for axis, extent in enumerate(flat.shape) if extent > 1), *sliced.values()]

        def make(values: Values) -> Tensor:
            lead = len(values.lead)
            tensor = _permuted(values.tensors[node][..., *basic], lead, [*indexed, *sliced])
            if indexed:
                tensor = as_real(tensor).flatten(lead, lead + len(indexed) - 1)
                tensor = tensor[(slice(None),) * lead + (values.constant(index),)]
            return _permuted(tensor, lead, np.argsort(axes).tolist()).reshape(values.lead + places.shape)

        return make

    def _by_pieces(self, array: Array, numbers: Array) -> _Make | None:
        """Joins a few stretches of one axis, each from one source."""
        cuts = {}
        for axis in range(array.ndim):
            along = np.moveaxis(numbers, axis, 0).reshape(array.shape[axis], -1)
            if len(changes := np.flatnonzero((along[1:] != along[:-1]).any(1)) + 1):
                cuts[axis] = changes
        if math.prod(len(each) + 1 for each in cuts.values()) > _MOST_PIECES:
            return None
        return self._joined(array, *next(iter(cuts.items())))

    def _by_lags(self, array: Array, places: Array) -> _Make | None:
        """Overlapping windows of a vector, as in an autoregression, are one slice for each lag."""
        axes = sorted((axis for axis, extent in enumerate(array.shape) if extent > 1), key=lambda at: array.shape[at])
        if len(axes) != 2 or array.shape[axes[0]] > _MOST_PIECES or np.ptp(places) + 1 >= places.size:
            return None
        is_sliding = (np.diff(places, axis=axes[1]) == 1).all()
        return self._joined(array, axes[0], np.arange(1, array.shape[axes[0]])) if is_sliding else None

    def _joined(self, array: Array, axis: int, cuts: Array) -> _Make:
        pieces = [(self.of(each), each.shape) for each in np.split(array, cuts, axis)]
        return lambda values: torch.cat([each.expanded(values, shape) for each, shape in pieces], axis - array.ndim)

    def _from_pool(self, array: Array, numbers: Array) -> _Make:
        """Puts the elements that are read end to end, and indexes that."""
        pieces, index, start = [], np.zeros(array.shape, np.int64), 0
        for source in np.unique(numbers):
            distinct, inverse = np.unique(array[numbers == source].view(np.int64), return_inverse=True)
            pieces.append((self.of(distinct.view(np.float64)), distinct.shape))
            index[numbers == source] = start + inverse
            start += len(distinct)
        index = self._index(index)

        def make(values: Values) -> Tensor:
            return torch.cat([each.expanded(values, shape) for each, shape in pieces], -1)[..., values.constant(index)]

        return make


def _permuted(tensor: Tensor, lead: int, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(*range(lead), *(lead + each for each in order))


def _by_block(node: Node, places: Array) -> _Make | None:
    """All of the source, in another shape, or with its axes in another order."""
    if places.size != node.size:
        return None
    corner = (0,) * places.ndim
    strides = [places[(*corner[:axis], min(1, n - 1), *corner[axis + 1 :])] for axis, n in enumerate(places.shape)]
    order = sorted((axis for axis, extent in enumerate(places.shape) if extent > 1), key=lambda axis: -strides[axis])
    order += [axis for axis, extent in enumerate(places.shape) if extent == 1]
    if not np.array_equal(places.transpose(order).ravel(), np.arange(node.size)):
        return None
    is_in_order = np.array_equal(places.ravel(), np.arange(node.size))
    shape = places.shape if is_in_order else tuple(places.shape[axis] for axis in order)

    def make(values: Values) -> Tensor:
        tensor = values.tensors[node]
        tensor = tensor if node.shape == shape else tensor.reshape(values.lead + shape)
        return tensor if is_in_order else _permuted(tensor, len(values.lead), np.argsort(order).tolist())

    return make
