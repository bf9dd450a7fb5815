"""Finds the arithmetic that must round as torch's does, and lowers it so.

Elsewhere the compiler multiplies by a reciprocal, regroups factors and lets products fuse with sums, which moves a
result by a last digit. That is a whole unit once a model rounds or compares it: 49 * (1 / 49) is under 1. Data that a
loop computes with are kept exact too, as they are outside one, since data often lie exactly on such a boundary.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cobnut._compiler.build.array import Array
from cobnut._compiler.ir.algebra import apply
from cobnut._compiler.ir.graph import Call, Graph, Value, views_of
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.lowering.lowerings.pointwise import element

_JUMPS = {
    "eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round", "frac", "sign", "sgn", "signbit",
    "remainder", "fmod", "floor_divide", "searchsorted", "bucketize", "argmax", "argmin",
}  # fmt: skip

Edges = Mapping[Any, Sequence[Any]]


def exact_values(graph: Graph, calls: Sequence[Call]) -> set[Value]:
    """The results, among those of `calls`, that the model's own code computes and that must be exact."""
    users_calls = [call for call in calls if call.is_users]
    jumps = [call for call in users_calls if _jumps(call)]
    if not jumps and not any(call.loops for call in users_calls):
        return set()
    sources, uses = _sources(calls), defaultdict(list)
    for value, bases in sources.items():
        for base in bases:
            uses[base].append(value)
    decisive = _reached(sources, (view.base for call in jumps for view in views_of(call)))
    varying = _reached(uses, graph.inputs)
    return {value for call in users_calls for value in call.results if value in decisive or value not in varying}


def _jumps(call: Call) -> bool:
    is_cast = call.name in ("_to_copy", "copy") and not call.results[0].dtype.is_floating_point
    return call.name in _JUMPS or is_cast or bool(call.kwargs.get("rounding_mode"))


def _sources(calls: Sequence[Call]) -> Edges:
    """What each value is computed from. A loop's state comes from its first value and from the iteration before."""
    sources: dict[Any, list[Any]] = {}
    for call in calls:
        if call.name == "loop_state":
            sources[call.results[0]] = [("state", call.args[1])]
        elif call.name == "loop_end":
            states, series = call.args[2:4]
            sources.update({("state", number): [first.base, following.base] for number, first, following in states})
            ends = [*(("state", number) for number, _, _ in states), *(view.base for view in series)]
            sources.update({value: [end] for value, end in zip(call.results, ends, strict=True)})
        else:
            sources.update({value: [view.base for view in views_of(call)] for value in call.results})
    return sources


def _reached(edges: Edges, starts: Iterable[Any]) -> set[Any]:
    reached, stack = set(), list(starts)
    while stack:
        if (item := stack.pop()) not in reached:
            reached.add(item)
            stack += edges.get(item, ())
    return reached


def exact_result(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array | None:
    """None if the ordinary lowering of `call` is exact already, or none could be."""
    result = call.results[0]
    if call.name == "mean":
        total = LOWERINGS["sum"](result, *args, **kwargs)
        count = math.prod(args[0].shape) / max(1, math.prod(result.shape))
        return Array(result.shape, apply("exact_div", total.element, count))
    if call.name not in ("mul", "div", "reciprocal", "pow") or kwargs.get("rounding_mode"):
        return None
    operands = [element(result, each) for each in args]
    if call.name in ("mul", "div"):
        return Array(result.shape, apply(f"exact_{call.name}", *operands))
    exponent = -1 if call.name == "reciprocal" else args[1]
    if exponent not in (-2, -1, 2, 3):  # torch multiplies these out.
        return None
    power = functools.reduce(functools.partial(apply, "exact_mul"), operands[:1] * int(abs(exponent)))
    return Array(result.shape, power if exponent > 0 else apply("exact_div", 1, power))
