"""Finds the row axes in one call of a model: those that grow when every row is given twice."""

import math
from collections.abc import Collection

import torch

from cobnut._compiler.ir.graph import tensors_in
from cobnut._prediction.freezing.calls import ODE_ARGUMENT, Axes, Call
from cobnut._prediction.freezing.roles import PICKS
from cobnut._prediction.freezing.shapes import Shapes, changed_axes
from cobnut._support.torch_internals import untraced

REDUCTIONS = {
    "mean", "nanmean", "sum", "nansum", "std", "var", "std_mean", "var_mean", "min", "max", "amin", "amax", "aminmax",
    "median", "nanmedian", "quantile", "nanquantile", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp",
}  # fmt: skip
_CONTRACTIONS = {"matmul", "rmatmul", "mm", "mv", "dot", "einsum", "cov", "index_add", "scatter_add", "bincount"}


def row_axes_in(call: Call, shapes: Shapes, doubled: Shapes | None, lengths: Collection[int]) -> tuple[Axes, bool]:
    """The row axes of each operand, and whether a result has any.

    `doubled` are the call's shapes when every row is given twice, and `lengths` the numbers of fitted rows.
    """
    if doubled is None:
        return _guessed_axes(call, shapes, lengths)
    if len(doubled.operands) != len(shapes.operands):  # A list with an item for each row.
        return [[0] for _ in shapes.operands], True
    has_rows = doubled.results != shapes.results or all(0 in shape for shape in shapes.results)
    return list(map(changed_axes, shapes.operands, doubled.operands)), has_rows


def _guessed_axes(call: Call, shapes: Shapes, lengths: Collection[int]) -> tuple[Axes, bool]:
    """From the lengths of the axes alone, for a call that the run on doubled rows did not reach.

    Rows that are folded into a panel lie along its first axis, as they do after `view(-1, T)`.
    """

    def along(shape: tuple[int, ...] | None) -> list[int]:
        if found := [axis for axis, extent in enumerate(shape or ()) if extent in lengths]:
            return found
        return [0] if shape and shape[0] > 1 and math.prod(shape[:2]) in lengths else []

    axes, in_results = list(map(along, shapes.operands)), any(map(along, shapes.results))
    if call.name in _CONTRACTIONS:
        keeps_the_first = any(each[:1] == (shapes.operands[0] or ())[:1] for each in shapes.results)
        return axes, in_results or (axes[0] == [0] and keeps_the_first)
    if call.name not in {*REDUCTIONS, *PICKS, ODE_ARGUMENT} or not (first := shapes.operands[0]):
        return axes, any(axes) or in_results
    if call.name in REDUCTIONS and axes[0] == [0] and first[0] not in lengths:
        return axes, keeps_the_first_axis(call, first)
    shrinks = all(len(each) < len(first) or 1 in each for each in shapes.results)
    return axes, in_results or (any(axes) and not shrinks)


def keeps_the_first_axis(call: Call, shape: tuple[int, ...]) -> bool:
    """The extents of a square panel cannot tell, so the reduction is tried on a longer one."""
    with untraced():
        longer = call.with_operands({0: torch.ones(max(shape) + 1, *shape[1:], dtype=call.operands[0].dtype)})
        try:
            return any(max(shape) + 1 in each.shape for each in tensors_in(longer.run()))
        except RuntimeError:  # As in `torch.max(a, b)`, which reduces nothing.
            return True
