"""Tells which values of a graph can never be negative, so that they may serve as scales."""

import numbers

from torch import Tensor

from cobnut._compiler.ir.graph import Call, Constant, Value, View, leaves
from cobnut._model.run import Run
from cobnut._support.torch_internals import untraced

_NEVER_NEGATIVE = {"exp", "exp2", "softplus", "sigmoid", "sqrt", "rsqrt", "abs", "_softmax", "linalg_vector_norm"}
_OF_ALL_ARGUMENTS = {"mul", "div", "add", "cat", "stack", "maximum", "minimum"}
_OF_THE_FIRST = {"clone", "_to_copy", "reciprocal", "pow", "log1p", "index", "index_select", "gather", "sum", "mean"}


def non_negative_values(run: Run) -> set[Value]:
    found = {
        base for name in run.non_negative if isinstance(base := run.tracer.view(run.variables[name].value).base, Value)
    }
    for call in run.tracer.graph.calls:
        if call.line and not call.loops and _keeps_sign(call, found):
            found.update(call.results)
    return found


def is_non_negative(item: object, found: set[Value]) -> bool:
    if not isinstance(item, View):
        return isinstance(item, numbers.Real) and float(item) >= 0
    return _all_non_negative(item.base.tensor) if isinstance(item.base, Constant) else item.base in found


def _all_non_negative(tensor: Tensor) -> bool:
    with untraced():
        return bool((tensor >= 0).all())


def _keeps_sign(call: Call, found: set[Value]) -> bool:
    if call.name in _OF_ALL_ARGUMENTS:
        operands = call.args[0] if call.name in ("cat", "stack") else [call.args, call.kwargs]
        return all(is_non_negative(each, found) for each in leaves(operands))
    return call.name in _NEVER_NEGATIVE or (call.name in _OF_THE_FIRST and is_non_negative(call.args[0], found))
