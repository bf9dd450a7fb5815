"""Compares the graph of a model on some rows with its graph on all, to prove that the parts add up to the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Call, Constant, Graph, View, leaves, needed_calls, views_of

_ADDS_ROWS = {"sum", "dot", "mv", "mm"}
_KEEPS_SUMS = {"neg", "clone", "_to_copy", "sum"}


class RowProof:
    def __init__(self, whole: Graph, part: Graph, rows: int, own: range) -> None:
        self._graphs, self._rows, self._own = (whole, part), rows, own

    def fault(self, whole: View, part: View, may_be_summed: bool) -> Call | bool:
        """The first call after which `part` is neither the whole's value, nor its rows, nor its share of a sum over
        them. True if there is such a fault, but no call to blame."""
        calls = [needed_calls(graph, [view]) for graph, view in zip(self._graphs, (whole, part), strict=True)]
        shares: set[Any] = set()
        for theirs, ours in zip(*calls, strict=False):
            if not self._is_same_call(theirs, ours):
                return theirs
            by_row = [a.shape != b.shape for a, b in zip(views_of(theirs), views_of(ours), strict=True)]
            summed = [view.base in shares for view in views_of(ours)]
            drops_rows = any(by_row) and all(
                a.shape == b.shape for a, b in zip(theirs.results, ours.results, strict=True)
            )
            if any(summed) and (any(by_row) or not _is_linear(ours, summed)):
                return theirs
            if drops_rows and ours.name not in _ADDS_ROWS:
                return theirs
            if any(summed) or drops_rows:
                shares.update(ours.results)
        is_partial = part.base in shares or whole.shape != part.shape
        return len(calls[0]) != len(calls[1]) or not self._is_same(whole, part) or (is_partial and not may_be_summed)

    def _is_same_call(self, theirs: Call, ours: Call) -> bool:
        whole, part = (leaves([call.args, call.kwargs]) for call in (theirs, ours))
        return theirs.name == ours.name and len(whole) == len(part) and all(map(self._is_same, whole, part))

    def _is_same(self, whole: Any, part: Any) -> bool:
        if not (isinstance(whole, View) and isinstance(part, View)):
            return bool(whole == part or (whole != whole and part != part))
        if not (isinstance(whole.base, Constant) and isinstance(part.base, Constant)):
            return type(whole.base) is type(part.base)
        theirs = whole.base.tensor.as_strided(whole.shape, whole.strides, whole.offset)
        return self.has_own_rows(theirs, part.base.tensor.as_strided(part.shape, part.strides, part.offset))

    def has_own_rows(self, whole: Tensor, part: Tensor) -> bool:
        """Whether `part` is the whole, or this rank's rows of it."""
        for axis in _differing(whole.shape, part.shape):
            each = whole.shape[axis] // self._rows
            whole = whole.narrow(axis, each * self._own.start, each * len(self._own))
        if whole.shape != part.shape or not whole.is_floating_point():
            return torch.equal(whole, part)
        tolerance = 100 * torch.finfo(whole.dtype).eps
        scale = whole.nan_to_num(0, 0, 0).abs().mean().item() if whole.numel() else 0
        return part.allclose(whole, tolerance, tolerance * (1 + scale), equal_nan=True)


def _differing(whole: Sequence[int], part: Sequence[int]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b][:1]


def _is_linear(call: Call, summed: list[bool]) -> bool:
    """Whether the call's result is a share of a sum, given which of its tensors are."""
    if call.name in ("add", "sub"):
        return summed == [True, True]
    if call.name in ("mul", "div"):
        return sum(summed) == 1 and (call.name == "mul" or summed[0])
    return call.name in _KEEPS_SUMS
