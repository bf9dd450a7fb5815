"""Finds normalising totals: sums over rows that depend on parameters, and end in a denominator or a logarithm.

A group's normalising total, as in a conditional logit, is part of the likelihood of that group's rows. So it is
computed on the new rows. A total that is divided by data is a mean, and keeps its fitted value.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.origins import Origin
from cobnut._prediction.freezing.calls import Axes, Call, CallSite
from cobnut._prediction.freezing.fitted_calls import Ambiguity, FittedCalls
from cobnut._prediction.freezing.repeated_values import is_accumulating
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import untraced

_NORMALISERS = {
    "logsumexp", "special_logsumexp", "softmax", "special_softmax", "log_softmax", "special_log_softmax", "normalize",
}  # fmt: skip
_BY_INDEX = {"index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put", "scatter"}
_TOTALS = {"sum", "nansum", "prod", "matmul", "rmatmul", "mm", "mv", "dot", "einsum"}
_DIVISIONS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_INVERTS = {"reciprocal", "rdiv", "rtruediv", "log", "log1p", "log2", "log10"}
_PASSES_ON = {
    "getitem", "gather", "index_select", "take", "take_along_dim", "repeat_interleave", "stack", "cat", "setitem",
    "where", "add", "radd", "iadd", "clamp", "clamp_min", "clip", "matmul", "mv", "view", "reshape", "flatten",
    "squeeze", "unsqueeze", "expand", "expand_as", "clone", "contiguous", "to", "double", "float", "get", "t",
    "transpose", "unbind",
}  # fmt: skip
_AMBIGUOUS_TOTAL = (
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
    visits: int = 0
    by_group: bool = False  # Each element of the result has rows of its own.
    selects: bool = False  # Its operand has only some of the rows.
    masks: bool = False  # Some rows of its operand count for nothing.
    is_averaged: bool = False


class Totals:
    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths = lengths
        self._totals: dict[CallSite, _Total] = {}
        self._call_sites = WeakIdKeyDictionary()  # For a tensor, the call sites of the totals that it carries.

    def add(self, tracer: Tracer, call: Call, results: list[Tensor], axes: Axes) -> None:
        """Records a summary that depends on parameters, if it is a sum or a maximum."""
        if not (how := _kind_of_total(call)):
            return
        new = _Total(current_line(), tracer.origins(call.operands), how == "max", call.name in _NORMALISERS)
        total = self._totals.setdefault(call.site, new)
        total.visits += 1
        with untraced():
            for each, own in zip(call.operands, axes, strict=True):
                if isinstance(each, Tensor) and own:
                    weights = each.exp() if new.normalises and call.name != "normalize" else each
                    counts = (weights != 0).movedim(own[0], 0).unsqueeze(-1).flatten(1)
                    is_partition = counts.shape[1] > 1 and bool((counts.sum(1) <= 1).all())
                    total.by_group |= call.name in _BY_INDEX or is_partition
                    total.selects |= len(counts) not in self._lengths and each.numel() not in self._lengths
                    total.masks |= not counts.all()
        if call.name not in _NORMALISERS:
            self._call_sites[results[0]] = {call.site}

    def follow(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        """Records whether the call divides by a total, takes its logarithm, averages it, or passes it on."""
        operands = call.operands
        call_sites: list[set[CallSite]] = [
            self._call_sites.get(each, set()) if isinstance(each, Tensor) else set() for each in operands
        ]
        if not any(call_sites):
            return
        is_negative_power = call.name == "pow" and isinstance(operands[1], int | float) and operands[1] < 0
        if call.name in _DIVISIONS or call.name in _INVERTS or is_negative_power:
            for call_site in call_sites[1 if call.name in _DIVISIONS else 0]:
                self._totals[call_site].normalises = True
        if call.name in _DIVISIONS and not tracer.is_traced(operands[1]):
            for call_site in call_sites[0]:
                self._totals[call_site].is_averaged = True
        if call.name in _PASSES_ON:
            self._call_sites.update((each, set().union(*call_sites)) for each in results)
        elif call.target is not None:
            self._call_sites.pop(call.target, None)

    def finish(
        self, fitted_calls: FittedCalls, tag: Callable[[CallSite], Origin], in_one_event: Collection[Origin]
    ) -> None:
        """Marks each total as normalising or ambiguous, or leaves it frozen.

        `in_one_event` are the origins of any outcome whose classes are the rows, which are then all one group.
        """
        normalising = set()
        for call_site, total in self._totals.items():
            is_one_of_several = (total.selects or total.masks) and total.visits > 1
            normalises_a_subset = total.selects and call_site[0].endswith(("softmax", "normalize"))
            is_grouped = total.by_group or is_one_of_several or normalises_a_subset or tag(call_site) in in_one_event
            if total.is_maximum or (total.is_averaged and not total.normalises):
                continue
            if total.normalises and is_grouped and not total.is_averaged:
                normalising.add(call_site)
            elif total.by_group or total.selects or (total.masks and total.normalises):
                for saved in fitted_calls.get(call_site, {}).values():
                    saved.ambiguity = Ambiguity(_AMBIGUOUS_TOTAL, total.line)
        # A maximum that is subtracted before the exponential, against overflow, is treated as its total is.
        behind = frozenset().union(*(self._totals[call_site].origins for call_site in normalising))
        for call_site, total in self._totals.items():
            is_shift = total.is_maximum and tag(call_site) in behind and (total.by_group or total.selects)
            if call_site in normalising or is_shift:
                for saved in fitted_calls.get(call_site, {}).values():
                    saved.normalises = True


def _kind_of_total(call: Call) -> str | None:
    """Whether it is a "sum" or a "max". None for any other summary."""
    if call.name in ("scatter_reduce", "index_reduce"):
        return {"sum": "sum", "prod": "sum", "amax": "max"}.get(call.argument(4, "reduce"))
    if call.name in ("index_put", "scatter"):
        return "sum" if is_accumulating(call) else None
    if call.name in ("max", "amax"):
        return "max" if len(tensors_in(call.operands)) == 1 else None
    return "sum" if call.name in _NORMALISERS | _BY_INDEX | _TOTALS else None
