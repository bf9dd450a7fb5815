"""Finds the row axes in each call of a model: those that grow when every row is given twice."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._prediction.freezing.calls import ODE_ARGUMENT, Axes, Call
from cobnut._prediction.freezing.shapes import Shapes, changed_axes
from cobnut._prediction.freezing.summaries.roles import PICKS
from cobnut._prediction.replay.dry_run import CANNOT_RUN
from cobnut._support.torch_internals import untraced

REDUCTIONS = {
    "mean", "nanmean", "sum", "nansum", "std", "var", "std_mean", "var_mean", "min", "max", "amin", "amax", "aminmax",
    "median", "nanmedian", "quantile", "nanquantile", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp",
}  # fmt: skip
_CONTRACTIONS = {"matmul", "rmatmul", "mm", "mv", "dot", "einsum", "cov", "index_add", "scatter_add", "bincount"}
_RESHAPES = {"view", "reshape", "unflatten", "view_as", "reshape_as"}


class RowAxes:
    """Follows one run on the fitted rows, whose numbers are `lengths`.

    The run on doubled rows ends at a panel of a fixed size, such as `x.view(4, 3)`. Its rows lie along its first axis,
    as they do after `view(-1, 3)`. From there on, each call is tried by itself with that axis doubled.
    """

    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths = lengths
        self._blocks: set[int] = set()  # The first extent of each such panel.
        self._followed = WeakIdKeyDictionary()  # The row axes of the tensors that come from one.

    def of(self, call: Call, shapes: Shapes, results: list[Tensor], doubled: Shapes | None) -> tuple[Axes, bool]:
        """The row axes of each operand, and whether a result has any. `doubled` are the shapes on doubled rows."""
        if doubled is None:
            return self._beyond_the_doubled_run(call, shapes, results)
        if len(doubled.operands) != len(shapes.operands):  # A list with an item for each row.
            return [[0] for _ in shapes.operands], True
        has_rows = doubled.results != shapes.results or all(0 in shape for shape in shapes.results)
        return list(map(changed_axes, shapes.operands, doubled.operands)), has_rows

    def _beyond_the_doubled_run(self, call: Call, shapes: Shapes, results: list[Tensor]) -> tuple[Axes, bool]:
        operands, known = call.operands, self._followed
        axes = [
            known[each] if isinstance(each, Tensor) and each in known else self._by_extent(shape)
            for each, shape in zip(operands, shapes.operands, strict=True)
        ]
        extents = {shape[axis] for shape, own in zip(shapes.operands, axes, strict=True) if shape for axis in own}
        if results and extents & self._blocks and (grown := _grown_alone(call, results, axes, extents)):
            grown = [own or self._by_extent(shape, False) for own, shape in zip(grown, shapes.results, strict=True)]
            known.update(zip(results, grown, strict=True))
            return axes, any(grown)
        if call.name in _RESHAPES and axes[0] == [0] and results[0].dim() > 1 and len(results[0]) > 1:
            known[results[0]] = self._by_extent(shapes.results[0], False) or [0]
            self._blocks |= {len(results[0])} - set(self._lengths) if known[results[0]] == [0] else set()
            return axes, True
        return axes, _seems_to_keep_rows(call, shapes, axes, any(map(self._by_extent, shapes.results)))

    def _by_extent(self, shape: tuple[int, ...] | None, or_folded: bool = True) -> list[int]:
        """The axes that are as long as the rows, or else that of the blocks if the first two hold the rows."""
        if found := [axis for axis, extent in enumerate(shape or ()) if extent in self._lengths]:
            return found
        if not (or_folded and shape and shape[0] > 1 and math.prod(shape[:2]) in self._lengths):
            return []
        return [int(shape[0] not in self._blocks and shape[1] in self._blocks)]


def _grown_alone(call: Call, results: list[Tensor], axes: Axes, extents: set[int]) -> Axes | None:
    """The axes of the results that grow with the operands' rows. None if the call cannot take more rows.

    An operand without rows may have to match them, as a parameter with an element for each block does.
    """

    def doubled(operand: Tensor, own: list[int], matches: bool) -> Tensor:
        own = own or [axis for axis, extent in enumerate(operand.shape) if matches and extent in extents]
        return operand.detach().repeat([1 + (axis in own) for axis in range(operand.dim())])

    for matches in (False, True):
        with untraced(), contextlib.suppress(*CANNOT_RUN):
            pairs = enumerate(zip(call.operands, axes, strict=True))
            longer: dict[int, Any] = {
                n: doubled(each, own, matches) for n, (each, own) in pairs if isinstance(each, Tensor)
            }
            result = (trial := call.with_operands(longer)).run()
            if len(shapes := Shapes.of(trial, result).results) != len(results):  # One result for each block.
                return None
            return [changed_axes(tuple(each.shape), shape) for each, shape in zip(results, shapes, strict=True)]
    return None


def _seems_to_keep_rows(call: Call, shapes: Shapes, axes: Axes, in_results: bool) -> bool:
    """From the extents alone. `in_results` says that a result has an axis as long as the rows."""
    if call.name in _CONTRACTIONS:
        keeps_the_first = any(each[:1] == (shapes.operands[0] or ())[:1] for each in shapes.results)
        return in_results or (axes[0] == [0] and keeps_the_first)
    if call.name not in {*REDUCTIONS, *PICKS, ODE_ARGUMENT} or not (first := shapes.operands[0]):
        return any(axes) or in_results
    if call.name in REDUCTIONS and axes[0] == [0] and len(first) > 1:
        return in_results or keeps_the_first_axis(call, first)
    shrinks = all(len(each) < len(first) or 1 in each for each in shapes.results)
    return in_results or (any(axes) and not shrinks)


def folds_by_count(call: Call, shapes: Shapes, doubled: Shapes | None, counts: Collection[Any]) -> bool:
    """Whether it makes a panel whose rows lie along a later axis only because one of `counts` has changed."""
    if (
        call.name not in _RESHAPES
        or doubled is None
        or len(shapes.operands[0] or ()) >= len(shape := shapes.results[0])
    ):
        return False
    sizes = [each for each in leaves(call.operands[1:]) if isinstance(each, int)][-len(shape) :]
    return any(0 < axis < len(sizes) and sizes[axis] in counts for axis in changed_axes(shape, doubled.results[0]))


def keeps_the_first_axis(call: Call, shape: tuple[int, ...]) -> bool:
    """The extents of a square panel cannot tell, so the reduction is tried on a longer one."""
    with untraced():
        longer = call.with_operands({0: torch.ones(max(shape) + 1, *shape[1:], dtype=call.operands[0].dtype)})
        try:
            return any(max(shape) + 1 in each.shape for each in tensors_in(longer.run()))
        except RuntimeError:  # As in `torch.max(a, b)`, which reduces nothing.
            return True
