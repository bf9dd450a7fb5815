"""Marks the tensors that may or may not have to keep their fitted values, depending on how the model uses them.

`len(x)`, for one, keeps its fitted value as a divisor, and takes the new one as a size.
"""

import enum
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cobnut._compiler.ir.graph import tensors_in
from cobnut._prediction.freezing.calls import Axes, Call

PICKS = {"getitem", "select", "narrow", "unbind", "split", "chunk", "tensor_split"}
ARITHMETIC = {
    f"{side}{name}"
    for name in ("add", "sub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "pow")
    for side in ("", "r", "i")
} | {"eq", "ne", "lt", "le", "gt", "ge", "tensor", "as_tensor"}
_WRITES = {"setitem", "scatter", "index_put", "index_copy"}


class Role(enum.Enum):
    PICKED = enum.auto()  # Rows taken by position. Frozen in `t - t[0]`, but not in a lag or a recurrence.
    COUNT = enum.auto()  # A number of rows. Frozen in `total / count`, but not in `shape=count`.
    BLANKS = enum.auto()  # A test for missing values. Its `any` or `all` is computed on the new rows.
    SORTED = enum.auto()  # A column in another order, or the table of its distribution function.
    ORDER = enum.auto()  # The result of `argsort`: harmless as an index, and refused as ranks.
    DISTINCT = enum.auto()  # The result of `unique`. It may gain new values, but its summaries are frozen.


def is_pick(call: Call) -> bool:
    return call.name in PICKS and len(tensors_in(call.operands)) == 1


def is_count(call: Call, results: list[Tensor]) -> bool:
    return call.name in ("sum", "count_nonzero") and not results[0].dim() and not results[0].is_floating_point()


def sorts_rows(call: Call, axes: Axes) -> bool:
    if call.name not in ("sort", "argsort") or not axes[0]:
        return False
    return call.argument(1, "dim", -1) % call.operands[0].dim() in axes[0]


class Roles:
    def __init__(self) -> None:
        self._roles = WeakIdKeyDictionary()

    def of(self, operand: Any) -> Role | None:
        return self._roles.get(operand) if isinstance(operand, Tensor) else None

    def follow(
        self,
        call: Call,
        results: list[Tensor],
        axes: Axes,
        has_rows: bool,
        is_summary: bool,
        last_is_external: bool,
    ) -> None:
        """Gives the results their roles."""
        given = set(map(self.of, call.operands))
        roles: list[Role | None] = [None] * len(results)
        if sorts_rows(call, axes):
            roles = [Role.SORTED, Role.ORDER][-len(results) :]  # type: ignore[assignment]
        elif call.name.startswith("unique") and is_summary:
            roles[0] = Role.DISTINCT
        elif call.name in ("isnan", "isfinite", "isinf"):
            roles[0] = Role.BLANKS
        elif call.name in _WRITES and Role.ORDER in given and last_is_external:  # As in `ranks[order] = arange(n)`.
            roles[0] = Role.ORDER
        elif is_summary or (has_rows and call.name != "unbind"):
            return
        elif (is_pick(call) and any(axes)) or Role.PICKED in given:
            roles = [Role.PICKED] * len(results)
        elif (is_count(call, results) and any(axes)) or (Role.COUNT in given and not results[0].is_floating_point()):
            roles[0] = Role.COUNT
        self._roles.update((each, role) for each, role in zip(results, roles, strict=True) if role)

    def takes_ranks(self, call: Call, results: list[Tensor]) -> bool:
        """Whether the call uses an order of the rows as numbers, which makes it ranks."""
        if call.name in ARITHMETIC:
            return Role.ORDER in map(self.of, call.operands)
        return Role.ORDER in map(self.of, [*call.operands[:1], results[0]]) and results[0].is_floating_point()
