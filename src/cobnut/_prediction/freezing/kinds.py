"""Follows the tensors whose meaning for new rows shows only in their use."""

import enum
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.ir.graph import tensors_in
from cobnut._prediction.freezing.calls import Call

PICKS = {"getitem", "select", "narrow", "unbind", "split", "chunk", "tensor_split"}
ARITHMETIC = {
    f"{side}{name}"
    for name in ("add", "sub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "pow")
    for side in ("", "r", "i")
} | {"eq", "ne", "lt", "le", "gt", "ge", "tensor", "as_tensor"}
_WRITES = {"setitem", "scatter", "index_put", "index_copy"}


class Kind(enum.Enum):
    PICKED = enum.auto()  # Some rows: an origin in `t - t[0]`, but the start of a recurrence or a part of a lag.
    COUNT = enum.auto()  # Of rows: an amount in `total / count`, but a size in `shape=count`.
    BLANKS = enum.auto()  # Whether any row is blank is asked of the rows at hand.
    SORTED = enum.auto()  # A column in another order, or the table of its distribution function.
    ORDER = enum.auto()  # An index, or else ranks.
    DISTINCT = enum.auto()  # They may gain the values of new rows, and their summaries must not.


def is_pick(call: Call) -> bool:
    return call.name in PICKS and len(tensors_in(call.operands)) == 1


def is_count(call: Call, results: list[Tensor]) -> bool:
    return call.name in ("sum", "count_nonzero") and not results[0].dim() and not results[0].is_floating_point()


def sorts_rows(call: Call, axes: list[list[int]]) -> bool:
    if call.name not in ("sort", "argsort") or not axes[0]:
        return False
    return call.argument(1, "dim", -1) % call.operands[0].dim() in axes[0]


class Kinds:
    def __init__(self) -> None:
        self._kinds = WeakIdKeyDictionary()

    def of(self, operand: Any) -> Kind | None:
        return self._kinds.get(operand) if isinstance(operand, Tensor) else None

    def follow(
        self, call: Call, results: list[Tensor], axes: list[list[int]], has_rows: bool, is_kept: bool, is_foreign: bool
    ) -> None:
        """`axes` are the row axes of each operand. `is_foreign` tells of the last operand."""
        given = set(map(self.of, call.operands))
        kinds: list[Kind | None] = [None] * len(results)
        if sorts_rows(call, axes):
            kinds = [Kind.SORTED, Kind.ORDER][-len(results) :]  # type: ignore[assignment]
        elif call.name.startswith("unique") and is_kept:
            kinds[0] = Kind.DISTINCT
        elif call.name in ("isnan", "isfinite", "isinf"):
            kinds[0] = Kind.BLANKS
        elif call.name in _WRITES and Kind.ORDER in given and is_foreign:  # As in `ranks[order] = arange(n)`.
            kinds[0] = Kind.ORDER
        elif is_kept or (has_rows and call.name != "unbind"):
            return
        elif (is_pick(call) and any(axes)) or Kind.PICKED in given:
            kinds = [Kind.PICKED] * len(results)
        elif (is_count(call, results) and any(axes)) or (Kind.COUNT in given and not results[0].is_floating_point()):
            kinds[0] = Kind.COUNT
        self._kinds.update((each, kind) for each, kind in zip(results, kinds, strict=True) if kind)

    def takes_ranks(self, call: Call, results: list[Tensor]) -> bool:
        """Whether the call uses an order of the rows as amounts."""
        if call.name in ARITHMETIC:
            return Kind.ORDER in map(self.of, call.operands)
        return Kind.ORDER in map(self.of, [*call.operands[:1], results[0]]) and results[0].is_floating_point()
