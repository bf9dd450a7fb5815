"""Foresees from the trace, without the cost of lowering, which loops `build/parallel_scans.py` will solve."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cobnut._compiler.build.parallel_scans import FEWEST_ITERATIONS, MOST_COUPLED
from cobnut._compiler.ir.graph import Call, View, views_of

_LINEAR = {"add", "sub", "rsub", "neg", "clone", "copy", "_to_copy", "where", "cat", "stack", "sum"}
_BILINEAR = {"mul", "mv", "mm", "dot"}


class _Dependence(NamedTuple):
    """On the states of loops, by their numbers."""

    any: frozenset[int] = frozenset()
    nonlinear: frozenset[int] = frozenset()


def affine_loops(calls: Sequence[Call]) -> set[int]:
    """The long loops with a few numbers for a carry, none of which depends on itself but linearly."""
    found, loops = defaultdict[object, _Dependence](_Dependence), set()
    for call in calls:
        if call.name == "loop_state":
            found[call.results[0]] = _Dependence(frozenset([call.args[1]]))
        elif call.name == "loop_end" and not (call.kwargs["reverse"] or call.kwargs["conditional"]):
            loop, length, updates = call.args[:3]
            cells = max((math.prod(first.shape) for _, first, _ in updates), default=0)
            is_worth_it = 0 < cells <= MOST_COUPLED and length >= cells * FEWEST_ITERATIONS
            if is_worth_it and _is_affine({number: found[value.base] for number, _, value in updates}):
                loops.add(loop)
        elif call.loops:
            found |= dict.fromkeys(call.results, _through(call, [found[view.base] for view in views_of(call)]))
    return loops


def _through(call: Call, operands: Sequence[_Dependence]) -> _Dependence:
    states = frozenset[int]().union(*(each.any for each in operands))
    nonlinear = frozenset[int]().union(*(each.nonlinear for each in operands))
    if call.name in _BILINEAR:
        return _Dependence(states, states if sum(bool(each.any) for each in operands) > 1 else nonlinear)
    if call.name == "div":
        return _Dependence(states, states if operands[-1].any and isinstance(call.args[1], View) else nonlinear)
    return _Dependence(states, nonlinear if call.name in _LINEAR else states)


def _is_affine(updates: Mapping[int, _Dependence]) -> bool:
    """A state may depend in any way on another that does not read it, since that one is solved first."""
    return not any(
        own in updates[other].any for own, update in updates.items() for other in update.nonlinear & updates.keys()
    )
