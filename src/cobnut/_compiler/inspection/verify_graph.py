"""The rules of a traced graph."""

import math
from collections.abc import Sequence

from cobnut._compiler.inspection.print_graph import call_text
from cobnut._compiler.inspection.rules import require, showing
from cobnut._compiler.ir.graph import Call, Constant, Graph, Value, View, tensors_in, views_of

Defined = dict[Value, frozenset[int]]
"""The values so far, each with the sequential loops that it belongs to."""


def verify_graph(graph: Graph, outputs: Sequence[View]) -> None:
    defined: Defined = {}
    for value in graph.inputs:
        _define(value, frozenset(), defined)
    with showing(lambda: call_text(graph, call)):
        for call in graph.calls:
            _verify_call(call, defined)
    for view in outputs:
        require(not _loops_of(view, defined), "An output must lie outside every sequential loop.")


def _verify_call(call: Call, defined: Defined) -> None:
    require(not tensors_in([call.args, call.kwargs]), "A call's tensors must have become views.")
    require(all(0 <= place < len(call.args) for place in call.cotangents), "A cotangent must be one of the arguments.")
    read = frozenset().union(*(_loops_of(view, defined) for view in views_of(call)))
    ended = {call.args[0]} if call.name == "loop_end" else set()
    require(read - ended <= call.loops or not call.results, "Only its loop_end may take a value out of a loop.")
    for value in call.results:
        _define(value, call.loops, defined)


def _define(value: Value, loops: frozenset[int], defined: Defined) -> None:
    require(value not in defined, "A value must be defined only once.")
    require(_is_dense(value), "A value must lie densely in memory.")
    defined[value] = loops


def _is_dense(value: Value) -> bool:
    dims = sorted((stride, extent) for stride, extent in zip(value.strides, value.shape, strict=True) if extent != 1)
    extents = [extent for _, extent in dims]
    return 0 in extents or all(stride == math.prod(extents[:place]) for place, (stride, _) in enumerate(dims))


def _loops_of(view: View, defined: Defined) -> frozenset[int]:
    """Checks a read, and returns the loops of what is read."""
    base = view.base
    require(isinstance(base, Constant) or base in defined, "A value must be defined before it is used.")
    require(len(view.shape) == len(view.strides), "A view must have a stride for each dimension.")
    count = base.tensor.numel() if isinstance(base, Constant) else math.prod(base.shape)
    last = view.offset + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
    is_inside = min((view.offset, *view.strides)) >= 0 and last < count
    require(is_inside or 0 in view.shape, "A view must lie within its base.")
    return frozenset() if isinstance(base, Constant) else defined[base]
