"""From a traced graph to one expression for each output."""

from collections.abc import Sequence

import torch

from cobnut.compiler.algebra import argument, as_bool, as_real
from cobnut.compiler.array import Array
from cobnut.compiler.expr import EXPENSIVE, Kind, buffer, constant, literal
from cobnut.compiler.graph import Call, Constant, Graph, Value, View, leaves, map_leaves
from cobnut.compiler.lowerings import COMPARES_WITH_RESULT, LOWERINGS, Unsupported
from cobnut.compiler.positions import flatten, row_major, unflatten, variables
from cobnut.compiler.source_lines import located


def lower(graph: Graph, offsets: Sequence[int], outputs: Sequence[View]) -> list[Array]:
    """The outputs, for inputs that start at `offsets` in one vector."""
    lowering = _Lowering()
    for value, offset in zip(graph.inputs, offsets, strict=True):
        lowering.arrays[value] = Array.of_buffer(buffer("input", (), offset, value.shape))
    for call in _needed(graph, outputs):
        try:
            lowering.call(call)
        except Unsupported as error:
            where = "" if call.line else " in the model's gradient"
            message = (
                f"cobnut cannot compile {error}{where}. Write this step with the operations listed in "
                "docs/models.md, or apply it to data alone, where any operation works."
            )
            raise ValueError(located(message, call.line)) from None
    return [lowering.read(view) for view in outputs]


def _views(call: Call) -> list[View]:
    return [leaf for leaf in leaves([call.args, call.kwargs]) if isinstance(leaf, View)]


def _needed(graph: Graph, outputs: Sequence[View]) -> list[Call]:
    live, calls = {view.base for view in outputs}, []
    for call in reversed(graph.calls):
        if not live.isdisjoint(call.results):
            calls.append(call)
            live.update(view.base for view in _views(call))
    return calls[::-1]


def _typed(array: Array, dtype: torch.dtype) -> Array:
    if dtype.is_complex:
        raise Unsupported("complex numbers")
    return Array(array.shape, (as_bool if dtype == torch.bool else as_real)(array.element))


def _constant_array(source: Constant) -> Array:
    tensor = source.tensor
    if not tensor.numel() or tensor.is_complex():
        return _typed(Array(tuple(tensor.shape), literal(0)), tensor.dtype)
    first = tensor.flatten()[0]
    # The source may depend on what the model's code spells out, but never on values from the data.
    if not source.from_data and bool((tensor == first).all()):
        return _typed(Array(tuple(tensor.shape), argument(first.item())), tensor.dtype)
    return _typed(Array.of_buffer(constant(tensor)), tensor.dtype)


class _Lowering:
    def __init__(self) -> None:
        self.arrays: dict[Value | Constant, Array] = {}

    def call(self, call: Call) -> None:
        if call.name not in LOWERINGS:
            raise Unsupported(f"the operation {call.name!r} on a value that depends on parameters")
        if call.name in COMPARES_WITH_RESULT:
            base = call.args[0].base
            pinned = self.arrays[base].in_memory()
            self.arrays[base] = _typed(pinned, base.dtype)
        args, kwargs = map_leaves(View, self.read, (call.args, call.kwargs))
        results = LOWERINGS[call.name](call.results[0], *args, **kwargs)
        for value, array in zip(call.results, [results] if isinstance(results, Array) else results, strict=True):
            self.arrays[value] = _typed(array, value.dtype)

    def read(self, view: View) -> Array:
        base = view.base
        if base not in self.arrays and isinstance(base, Constant):
            self.arrays[base] = _constant_array(base)
        array = self.arrays[base]
        strides = base.strides if isinstance(base, Value) else row_major(array.shape)
        if not array.element.axes or (view.shape, view.strides, view.offset) == (array.shape, strides, 0):
            return Array(view.shape, array.element)
        indices = unflatten(flatten(variables(view.shape), view.strides, view.offset), array.shape, strides)
        shifted = any(index.args for index in indices)
        if shifted and array.element.cost >= EXPENSIVE and array.element.kind is Kind.REAL:
            array = array.in_memory()  # Each new index would compute it again.
        return Array(view.shape, array.at(indices))
