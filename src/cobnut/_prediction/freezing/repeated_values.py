"""Tells a repeated value, such as a subject's dose, from a summary: every row of the group would give the same."""

import math

import torch
from torch import Tensor

from cobnut._prediction.freezing.calls import Axes, Call
from cobnut._prediction.freezing.fitted_calls import ConstantColumn
from cobnut._support.torch_internals import untraced

_WRITES = {"setitem", "scatter", "index_put", "index_copy"}
_GROUP_SUMMARIES = {"index_add", "scatter_add", "scatter_reduce", "index_reduce", "bincount"}
_COLUMN_SUMMARIES = {
    "mean", "nanmean", "min", "max", "amin", "amax", "median", "nanmedian", "mode", "unique", "unique_consecutive",
}  # fmt: skip


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def picks_alike(call: Call, axes: Axes) -> bool:
    """Whether the pick gives the same value from any row."""
    with untraced():
        column = call.operands[0].detach()
        alike = torch.ones_like(column, dtype=torch.bool)
        for axis in axes[0]:
            alike = alike & _same(column, column.narrow(axis, 0, 1)).all(axis, keepdim=True)
        return bool(call.with_operands({0: alike}).run().all())


def _index_and_column(call: Call, axes: Axes) -> tuple[Tensor, int] | None:
    """For a call that writes each row to a cell of a table: the cells' indices, and the written operand's position."""
    operands = call.operands
    with_rows = [number for number, own in enumerate(axes[: len(operands)]) if own]
    if len(with_rows) < 2 or any(axes[each] != [0] or not isinstance(operands[each], Tensor) for each in with_rows):
        return None
    *indices, column = (operands[each] for each in with_rows)
    if any(each.is_floating_point() or each.dtype == torch.bool or len(each) != len(column) for each in indices):
        return None
    return torch.cat([each.unsqueeze(-1).flatten(1) for each in indices], 1), with_rows[-1]


def _by_group(index: Tensor, column: Tensor) -> tuple[Tensor, Tensor] | None:
    """The groups and their values. None if a group has several values."""
    groups, inverse = index[:, 0].unique(return_inverse=True)
    if index.shape[1] > 1:
        groups, inverse = index.unique(dim=0, return_inverse=True)
    values = column.new_zeros(len(groups), *column.shape[1:]).index_copy(0, inverse, column)
    return (groups, values) if _same(values[inverse], column).all() else None


def written_alike(call: Call, axes: Axes) -> Tensor | None:
    """The cells that the call overwrites, if the rows that meet in one all bring the same value."""
    if call.name not in _WRITES or is_accumulating(call):
        return None
    with untraced():
        if not (found := _index_and_column(call, axes)):
            return None
        index, number = found
        if len(index) and not _by_group(index, call.operands[number].detach()):
            return None
        cells = torch.zeros(call.operands[0].shape)
        result = call.with_operands({0: cells, number: torch.ones(call.operands[number].shape)}).run()
        return (cells if result is None else result).bool()


def is_accumulating(call: Call) -> bool:
    return bool(call.argument(3, "accumulate")) if call.name == "index_put" else "reduce" in call.kwargs


def constant_column(call: Call, axes: Axes) -> ConstantColumn | None:
    """The column of a mean, a maximum or the like, if its rows all have one value, or one in each group."""
    with untraced():
        if call.name in _COLUMN_SUMMARIES and axes[0] == [0] and len(column := call.operands[0]) > 1:
            return ConstantColumn(0, column[:1].clone(), None) if _same(column, column[:1]).all() else None
        if call.name in _GROUP_SUMMARIES and (found := _index_and_column(call, axes)) and found[0].shape[1] == 1:
            table = _by_group(found[0], call.operands[found[1]])
            if table and len(table[0]) < len(found[0]):
                return ConstantColumn(found[1], table[1], table[0])
    return None


def departs_from(call: Call, constant: ConstantColumn) -> bool:
    """Whether a row that is not blank has another value than the fitted rows all had."""
    with untraced():
        column, expected = call.operands[constant.operand].detach(), constant.values
        if constant.groups is not None:
            index = next(each for each in call.operands[constant.operand - 1 :: -1] if isinstance(each, Tensor))
            known = torch.isin(index.flatten(), constant.groups)
            column, expected = column[known], expected[torch.searchsorted(constant.groups, index.flatten()[known])]
        return column.shape[1:] != expected.shape[1:] or bool(((column != expected) & ~column.isnan()).any())


def lacks_rows(column: Tensor) -> bool:
    """Whether the column is empty or all blank."""
    with untraced():
        return not math.prod(column.shape) or bool(column.isnan().all())
