"""Finds normalising totals: sums over rows that depend on parameters, and end in a denominator or a logarithm.

A group's normalising total, as in a conditional logit, is part of the likelihood of that group's rows. So it is
computed on the new rows. A total that is divided by data is a mean, and keeps its fitted value. One whose terms
are divided instead, so that their weights add up to 1, may be either.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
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
_SCALINGS = _DIVISIONS | {"mul", "rmul", "multiply"}
_SHIFTS = {"add", "sub"}
_INVERTS = {"reciprocal", "rdiv", "rtruediv", "log", "log1p", "log2", "log10"}
_PASSES_ON = {
    "getitem", "gather", "index_select", "take", "take_along_dim", "repeat_interleave", "stack", "cat", "setitem",
    "where", "add", "radd", "iadd", "clamp", "clamp_min", "clip", "matmul", "mv", "view", "reshape", "flatten",
    "squeeze", "unsqueeze", "expand", "expand_as", "clone", "contiguous", "to", "double", "float", "get", "t",
    "transpose", "unbind",
}  # fmt: skip
_AMBIGUOUS_TOTAL = (
    "The model adds up some of its rows, in a quantity that depends on parameters, and that total may be the fitted "
    "rows' or the new ones'. For the fitted one, write it as a mean, dividing after the sum, or as a total of the data "
    "alone. For the new one, fold the groups into a panel, as in x.view(-1, size).sum(1)."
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
    is_weighted: bool = True  # At every visit, the weights of its terms add up to 1.
    is_relative: bool = False  # The rows are scaled by it so that they average 1, as in `n[g] * u / total[g]`.
    terms: Tensor | None = None


class Totals:
    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths = lengths
        self._totals: dict[CallSite, _Total] = {}
        self._call_sites = WeakIdKeyDictionary()  # For a tensor, the call sites of the totals that it carries.
        self._behind = WeakIdKeyDictionary()  # And those of all the totals that it is computed from.
        self._scalings = WeakIdKeyDictionary()  # For a function of parameters times or over data, that call.

    def add(self, tracer: Tracer, call: Call, results: list[Tensor], axes: Axes, doubled: list[float] | None) -> None:
        """Records a summary that depends on parameters, if it is a sum or a maximum.

        `doubled` are its `largest_terms` when every row is given twice. Weights that the model computes then halve.
        """
        if not (how := _kind_of_total(call)):
            return
        new = _Total(current_line(), tracer.origins(call.operands), how == "max", call.name in _NORMALISERS)
        total = self._totals.setdefault(call.site, new)
        total.visits += 1
        halves = any(now < 0.6 * old for old, now in zip(largest_terms(tracer, call), doubled or (), strict=False))
        total.is_weighted &= halves or self._has_unit_weights(tracer, call)
        total.terms = tensors_in(call.operands)[-1]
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
            self._call_sites[results[0]] = self._behind[results[0]] = {call.site}

    def _has_unit_weights(self, tracer: Tracer, call: Call) -> bool:
        """Whether each group's sum is 1 once its terms are 1, but for the data by which they were last scaled."""
        if call.name not in _BY_INDEX | _TOTALS - {"prod"}:
            return False

        def on_ones(call: Call, through: bool) -> Tensor:
            ones = {
                number: on_ones(self._scalings[each], False)
                if through and each in self._scalings
                else torch.ones_like(each)
                for number, each in enumerate(call.operands)
                if isinstance(each, Tensor) and tracer.is_traced(each)
            }
            start = {0: torch.zeros_like(call.operands[0])} if call.name in _BY_INDEX else {}
            return call.with_operands(ones | start).run()

        with untraced():
            sums = on_ones(call, True)
            return bool(sums.any()) and torch.allclose(sums, (sums != 0).to(sums.dtype))

    def follow(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        """Records whether the call divides by a total, takes its logarithm, averages it, or passes it on."""
        operands = call.operands
        self._follow_weights(tracer, call, results)
        call_sites: list[set[CallSite]] = [
            self._call_sites.get(each, set()) if isinstance(each, Tensor) else set() for each in operands
        ]
        if not any(call_sites):
            return
        is_negative_power = call.name == "pow" and isinstance(operands[1], int | float) and operands[1] < 0
        if call.name in _DIVISIONS or call.name in _INVERTS or is_negative_power:
            for call_site in call_sites[1 if call.name in _DIVISIONS else 0]:
                total = self._totals[call_site]
                total.normalises = True
                total.is_weighted &= operands[0] is not total.terms  # Terms over their own total are shares.
        if call.name in _DIVISIONS and not tracer.is_traced(operands[1]):
            for call_site in call_sites[0]:
                self._totals[call_site].is_averaged = True
        if call.name in _PASSES_ON:
            self._call_sites.update((each, set().union(*call_sites)) for each in results)
        elif call.target is not None:
            self._call_sites.pop(call.target, None)

    def _follow_weights(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        if call.name in _SCALINGS and call.target is None and sum(map(tracer.is_traced, call.operands)) == 1:
            self._scalings[results[0]] = call
        if not (behind := set().union(*(self._behind.get(each, ()) for each in tensors_in(call.operands)))):
            return
        self._behind.update((each, behind) for each in results)
        if call.name in _SCALINGS | _SHIFTS and _averages_one(results[0], call.name in _SHIFTS):
            for call_site in behind:
                self._totals[call_site].is_relative = True

    def shares(self, tag: Callable[[CallSite], Origin]) -> set[CallSite]:
        """The totals that normalise and are no means in disguise, and the maxima that shift their terms."""
        found = {
            call_site
            for call_site, total in self._totals.items()
            if total.normalises and not total.is_maximum
            if not (total.is_averaged or total.is_weighted or total.is_relative)
        }
        behind = frozenset().union(*(self._totals[call_site].origins for call_site in found))
        return found | {site for site, total in self._totals.items() if total.is_maximum and tag(site) in behind}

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
            may_be_a_mean = total.is_averaged or (
                (total.is_weighted or total.is_relative) and tag(call_site) not in in_one_event
            )
            if total.normalises and is_grouped and not may_be_a_mean:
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


def _averages_one(tensor: Tensor, is_in_logs: bool) -> bool:
    if not tensor.is_floating_point():
        return False
    with untraced():
        errors = (tensor.detach().exp() if is_in_logs else tensor.detach()).double() - 1
        return bool(errors.mean().abs() < 100 * torch.finfo(tensor.dtype).eps * errors.abs().mean())


def largest_terms(tracer: Tracer, call: Call) -> list[float]:
    """The largest size in each real operand of a sum that depends on parameters. Empty for any other call."""
    is_in_logs = call.name.endswith("logsumexp")
    if not (is_in_logs or call.name in _BY_INDEX | _TOTALS) or not any(map(tracer.is_traced, call.operands)):
        return []
    with untraced():
        terms = [each.detach() for each in tensors_in(call.operands[call.name in _BY_INDEX :])]
        real = [each for each in terms if each.is_floating_point() and each.numel()]
        return [(each.max().exp() if is_in_logs else each.abs().max()).item() for each in real]


def _kind_of_total(call: Call) -> str | None:
    """Whether it is a "sum" or a "max". None for any other summary."""
    if call.name in ("scatter_reduce", "index_reduce"):
        return {"sum": "sum", "prod": "sum", "amax": "max"}.get(call.argument(4, "reduce"))
    if call.name in ("index_put", "scatter"):
        return "sum" if is_accumulating(call) else None
    if call.name in ("max", "amax"):
        return "max" if len(tensors_in(call.operands)) == 1 else None
    return "sum" if call.name in _NORMALISERS | _BY_INDEX | _TOTALS else None
