"""What is kept of each call that a model makes on the fitted rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from cobnut._model.checks.label_codes import Labelled
from cobnut._prediction.freezing.calls import Place
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._support.source_lines import Line


class Kept(NamedTuple):
    value: Tensor  # At the rehearsal's parameters.
    snapshot: Snapshot | None  # If it depends on them.
    labelled: Labelled | None = None  # If it holds codes.


class Setting(NamedTuple):
    """A value that is repeated down a column, or down each group's rows. New rows may give another."""

    fitted: Kept
    axes: list[list[int]]  # The row axes of each operand.
    extent: int  # How many rows there were.
    written: Tensor | None = None  # For a table with a value for each group, the cells that the rows wrote.


class Constant(NamedTuple):
    """A column that a call sums up though it never varies, within a group or at all."""

    operand: int
    values: Tensor  # Of each group.
    groups: Tensor | None  # In order.


class Doubt(NamedTuple):
    """The call may as well be meant of the new rows, so it is refused if that makes a difference."""

    message: str
    line: Line | None


@dataclass
class Note:
    """What one call had on the fitted rows."""

    operands: dict[int, Any] = field(default_factory=dict)  # By their numbers.
    result: list[Kept] | None = None  # If it summarises.
    container: Any = None  # The tuple in which several results came.
    summary: list[Kept] | None = None  # If it has a row formula.
    spare: Kept | None = None  # If it picks a row, which the new data may lack.
    is_by_level: bool = False  # Whether the result would need an element for a new level.
    normalises: bool = False  # If so, it is of the rows at hand, and only the guard holds it to the fitted value.
    setting: Setting | None = None
    constant: Constant | None = None
    doubt: Doubt | None = None


Notes = dict[Place, dict[int, Note]]
