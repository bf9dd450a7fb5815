"""Finds normalising totals: sums over rows that depend on parameters, and end in a denominator or a logarithm.

A group's normalising total, as in a conditional logit, is part of the likelihood of that group's rows. So it is
computed on the new rows. It must show itself by making shares: its own terms are divided by it. A total that is divided
by data is a mean, and keeps its fitted value. One with weights that its numerator lacks may be either.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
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
_SHIFTS = {"add", "sub", "iadd", "isub", "subtract"}
_MOST_FACTORS = 8  # A loop in Python would make a list as long as the rows.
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
    "alone. For the new one, divide the very terms that it adds up, as in w * u / total[group] if it is of w * u; or "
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
    spans_columns: bool = False  # It runs along each row of a matrix outcome.
    is_averaged: bool = False
    is_relative: bool = False  # The rows are scaled by it so that they average 1, as in `n[g] * u / total[g]`.
    is_inverted: bool = False  # So a product with it is a division.
    makes_shares: bool = False
    log_terms: list[Tensor] = field(default_factory=list)  # From each visit.

    @property
    def may_be_a_mean(self) -> bool:
        return self.is_averaged or self.is_relative or not self.makes_shares


class Totals:
    def __init__(self, lengths: Collection[int], columns: Collection[int] = ()) -> None:
        self._lengths, self._columns = lengths, columns
        self._totals: dict[CallSite, _Total] = {}
        self._call_sites = WeakIdKeyDictionary()  # For a tensor, the call sites of the totals that it carries.
        self._behind = WeakIdKeyDictionary()  # And those of all the totals that it is computed from.
        self._factors = WeakIdKeyDictionary()  # For a product, or a sum of logarithms: its latest factors.

    def add(self, tracer: Tracer, call: Call, results: list[Tensor], axes: Axes) -> None:
        """Records a summary that depends on parameters, if it is a sum or a maximum."""
        if not (how := _kind_of_total(call)):
            return
        new = _Total(current_line(), tracer.origins(call.operands), how == "max", call.name in _NORMALISERS)
        total = self._totals.setdefault(call.site, new)
        total.visits += 1
        total.makes_shares |= call.name in _NORMALISERS and not call.name.endswith("logsumexp")
        total.log_terms += _log_terms(tracer, call)
        with untraced():
            for each, own in zip(call.operands, axes, strict=True):
                if isinstance(each, Tensor) and own:
                    weights = each.exp() if new.normalises and call.name != "normalize" else each
                    counts = (weights != 0).movedim(own[0], 0).unsqueeze(-1).flatten(1)
                    is_partition = counts.shape[1] > 1 and bool((counts.sum(1) <= 1).all())
                    total.by_group |= call.name in _BY_INDEX or is_partition
                    total.selects |= len(counts) not in self._lengths and each.numel() not in self._lengths
                    total.spans_columns |= all(each.shape[axis] in self._columns for axis in own)
                    total.masks |= not counts.all()
        if not total.makes_shares or call.name not in _NORMALISERS:
            self._behind[results[0]] = {call.site}
        if call.name not in _NORMALISERS:
            self._call_sites[results[0]] = {call.site}

    def follow(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        """For every call, since any may use a total."""
        self._follow_total(tracer, call, results)
        self._follow_shares(tracer, call, results)

    def _follow_total(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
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
                self._totals[call_site].is_inverted |= not call.name.startswith("log")
        if call.name in _DIVISIONS and not tracer.is_traced(operands[1]):
            for call_site in call_sites[0]:
                self._totals[call_site].is_averaged = True
        if call.name in _PASSES_ON:
            self._call_sites.update((each, set().union(*call_sites)) for each in results)
        elif call.target is not None:
            self._call_sites.pop(call.target, None)

    def _follow_shares(self, tracer: Tracer, call: Call, results: list[Tensor]) -> None:
        """Records whether the call puts a total's own terms over it, and whether the result then averages 1."""
        traced = [each for each in tensors_in(call.operands) if tracer.is_traced(each)]
        factors = [*traced, *(factor for each in traced for factor in self._factors.get(each, ()))]
        combines = call.name in _SCALINGS | _SHIFTS
        if (combines or call.name == "exp") and call.target is None:
            self._factors[results[0]] = factors[:_MOST_FACTORS]
        if not (behind := set().union(*(self._behind.get(each, ()) for each in traced))):
            return
        for call_site in behind if combines else ():
            total, is_in_logs = self._totals[call_site], call.name in _SHIFTS
            total.is_relative |= _averages_one(results[0], is_in_logs)
            if total.normalises and not total.makes_shares:
                numerators = [each for each in factors if call_site not in self._behind.get(each, ())]
                divides = is_in_logs or total.is_inverted or call.name in _DIVISIONS
                total.makes_shares = _are_shares(results[0], is_in_logs) or (
                    divides and _holds_terms(numerators, total.log_terms, is_in_logs)
                )
        self._behind.update((each, behind | self._behind.get(each, set())) for each in results)

    def shares(self, tag: Callable[[CallSite], Origin]) -> set[CallSite]:
        """The totals that normalise and are no means in disguise, and the maxima that shift their terms."""
        found = {
            call_site
            for call_site, total in self._totals.items()
            if total.normalises and not (total.is_maximum or total.may_be_a_mean)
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
            is_whole = total.spans_columns or tag(call_site) in in_one_event
            is_grouped = total.by_group or is_one_of_several or normalises_a_subset or is_whole
            if total.is_maximum or (total.is_averaged and not total.normalises):
                continue
            may_be_a_mean = total.is_averaged if tag(call_site) in in_one_event else total.may_be_a_mean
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


def _log_terms(tracer: Tracer, call: Call) -> list[Tensor]:
    """The logarithms of what the call adds up. Empty if it weights them itself, as `w @ v` does."""
    operands = [each for each in tensors_in(call.operands[call.name in _BY_INDEX :]) if each.is_floating_point()]
    with untraced():
        terms = [each.detach() for each in operands if tracer.is_traced(each)]
        weights = [each for each in operands if not tracer.is_traced(each)]
        if len(terms) != 1 or not all(((each == 0) | (each == 1)).all() for each in weights):
            return []
        return [(terms[0].clone() if call.name.endswith("logsumexp") else terms[0].abs().log()).flatten()]


def _holds_terms(factors: list[Tensor], log_terms: list[Tensor], are_logs: bool) -> bool:
    """Whether a factor of the numerator has all the terms, or the numerator itself, which comes first, only terms."""
    with untraced():
        terms = _counted(torch.cat([torch.zeros(0), *log_terms]))
        logs = [_counted(each.detach() if are_logs else each.detach().abs().log()) for each in factors]
        exponents = [] if are_logs else [_counted(each.detach()) for each in factors[1:]]
        is_a_choice = any(len(each) > 1 and _is_among(each, terms) for each in logs[:1])
        return is_a_choice or (len(terms) > 0 and any(_is_among(terms, each) for each in logs + exponents))


def _counted(logs: Tensor) -> Tensor:
    """Sorted, and without the terms that are masked, as by -1e9."""
    return logs[logs.isfinite() & (logs > -1e8)].to(torch.get_default_dtype()).sort().values


def _is_among(some: Tensor, others: Tensor) -> bool:
    """Whether each value occurs in `others` at least as often, to rounding. Both are sorted."""
    slack = 16 * torch.finfo(some.dtype).eps * (1 + some.abs())

    def count(values: Tensor, within: Tensor) -> Tensor:
        return torch.searchsorted(values, some + within) - torch.searchsorted(values, some - within)

    return bool((count(some, slack) <= count(others, 2 * slack)).all())


def _are_shares(tensor: Tensor, is_in_logs: bool) -> bool:
    """Whether they lie between 0 and 1 and add up to a number of groups. Parameters do not do that by chance."""
    with untraced():
        shares = (tensor.detach().double().exp() if is_in_logs else tensor.detach().double()).flatten()
        total, slack = shares.sum(), 16 * torch.finfo(torch.get_default_dtype()).eps
        is_whole = total > 0.5 and (total - total.round()).abs() < slack * total.sqrt()
        return bool(is_whole and shares.min() >= 0 and shares.min() < 1 - slack and shares.max() <= 1 + slack)


def _kind_of_total(call: Call) -> str | None:
    """Whether it is a "sum" or a "max". None for any other summary."""
    if call.name in ("scatter_reduce", "index_reduce"):
        return {"sum": "sum", "prod": "sum", "amax": "max"}.get(call.argument(4, "reduce"))
    if call.name in ("index_put", "scatter"):
        return "sum" if is_accumulating(call) else None
    if call.name in ("max", "amax"):
        return "max" if len(tensors_in(call.operands)) == 1 else None
    return "sum" if call.name in _NORMALISERS | _BY_INDEX | _TOTALS else None
