"""Finds the totals that normalise: sums over rows that depend on parameters, and end in a denominator or a logarithm.

That of a group, as in a conditional logit, belongs to the likelihood of the group's rows, so it is taken of the rows at
hand. One that is divided by data is a mean, and keeps its fitted value.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.origins import Origin
from cobnut._prediction.freezing.calls import Call, Place
from cobnut._prediction.freezing.notes import Doubt, Notes
from cobnut._prediction.freezing.settings import Axes, is_accumulating
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import untraced

_NORMALISERS = {
    "logsumexp", "special_logsumexp", "softmax", "special_softmax", "log_softmax", "special_log_softmax", "normalize",
}  # fmt: skip
_BY_INDEX = {"index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put", "scatter"}
_TOTALS = {"sum", "nansum", "prod", "matmul", "rmatmul", "mm", "mv", "dot", "einsum"}
_DIVISIONS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_INVERTS = {"reciprocal", "rdiv", "rtruediv", "log", "log1p", "log2", "log10"}
_HANDS_ON = {
    "getitem", "gather", "index_select", "take", "take_along_dim", "repeat_interleave", "stack", "cat", "setitem",
    "where", "add", "radd", "iadd", "clamp", "clamp_min", "clip", "matmul", "mv", "view", "reshape", "flatten",
    "squeeze", "unsqueeze", "expand", "expand_as", "clone", "contiguous", "to", "double", "float", "get", "t",
    "transpose", "unbind",
}  # fmt: skip
_TWO_MEANINGS = (
    "The model adds up some of its rows, in a quantity that depends on parameters, and that total may be the fitted "
    "rows' or the new ones'. For the fitted one, write it as a mean, or as a total of the data alone. For the new one, "
    "fold the groups into a panel, as in x.view(-1, size).sum(1)."
)


@dataclass
class _Total:
    line: Line | None
    origins: frozenset[Any]
    is_maximum: bool
    normalises: bool
    turns: int = 0
    by_group: bool = False  # Each element of the result has rows of its own.
    selects: bool = False  # Its operand has only some of the rows.
    masks: bool = False  # Some rows of its operand count for nothing.
    is_averaged: bool = False


class Totals:
    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths = lengths
        self._totals: dict[Place, _Total] = {}
        self._places = WeakIdKeyDictionary()  # Of the totals that a tensor hands on.

    def add(self, tracer: Tracer, call: Call, results: list[Tensor], axes: Axes) -> None:
        """For a summary of rows that depends on parameters."""
        if not (how := _how(call)):
            return
        fresh = _Total(current_line(), tracer.origins(call.operands), how == "max", call.name in _NORMALISERS)
        total = self._totals.setdefault(call.place, fresh)
        total.turns += 1
        with untraced():
            for each, own in zip(call.operands, axes, strict=True):
                if isinstance(each, Tensor) and own:
                    weights = each.exp() if fresh.normalises and call.name != "normalize" else each
                    counts = (weights != 0).movedim(own[0], 0).unsqueeze(-1).flatten(1)
                    is_partition = counts.shape[1] > 1 and bool((counts.sum(1) <= 1).all())
                    total.by_group |= call.name in _BY_INDEX or is_partition
                    total.selects |= len(counts) not in self._lengths and each.numel() not in self._lengths
                    total.masks |= not counts.all()
        if call.name not in _NORMALISERS:
            self._places[results[0]] = {call.place}

    def follow(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        operands = call.operands
        places: list[set[Place]] = [
            self._places.get(each, set()) if isinstance(each, Tensor) else set() for each in operands
        ]
        if not any(places):
            return
        is_negative_power = call.name == "pow" and isinstance(operands[1], int | float) and operands[1] < 0
        for place in (
            places[1] if call.name in _DIVISIONS else places[0] if call.name in _INVERTS or is_negative_power else ()
        ):
            self._totals[place].normalises = True
        if call.name in _DIVISIONS and not tracer.is_traced(operands[1]):
            for place in places[0]:
                self._totals[place].is_averaged = True
        if call.name in _HANDS_ON:
            self._places.update((each, set().union(*places)) for each in results)
        elif call.target is not None:
            self._places.pop(call.target, None)

    def settle(self, notes: Notes, tag: Callable[[Place], Origin], in_one_event: Collection[Origin]) -> None:
        """`in_one_event` is behind an outcome whose classes are the rows, so that they are all one group."""
        fresh = set()
        for place, total in self._totals.items():
            is_one_of_several = (total.selects or total.masks) and total.turns > 1
            has_own_rows = total.selects and place[0].endswith(("softmax", "normalize"))
            is_grouped = total.by_group or is_one_of_several or has_own_rows or tag(place) in in_one_event
            if total.is_maximum or (total.is_averaged and not total.normalises):
                continue
            if total.normalises and is_grouped and not total.is_averaged:
                fresh.add(place)
            elif total.by_group or total.selects or (total.masks and total.normalises):
                for note in notes.get(place, {}).values():
                    note.doubt = Doubt(_TWO_MEANINGS, total.line)
        # A maximum that is taken off ahead of the exponential, against overflow, goes with its total.
        behind = frozenset().union(*(self._totals[place].origins for place in fresh))
        for place, total in self._totals.items():
            if place in fresh or (total.is_maximum and tag(place) in behind and (total.by_group or total.selects)):
                for note in notes.get(place, {}).values():
                    note.normalises = True


def _how(call: Call) -> str | None:
    """Whether it is a "sum" or a "max". None for any other summary."""
    if call.name in ("scatter_reduce", "index_reduce"):
        return {"sum": "sum", "prod": "sum", "amax": "max"}.get(call.argument(4, "reduce"))
    if call.name in ("index_put", "scatter"):
        return "sum" if is_accumulating(call) else None
    if call.name in ("max", "amax"):
        return "max" if len(tensors_in(call.operands)) == 1 else None
    return "sum" if call.name in _NORMALISERS | _BY_INDEX | _TOTALS else None
