"""What is saved from each call that a model makes on the fitted rows, for the same call on new rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from cobnut._model.checks.label_codes import Labelled
from cobnut._prediction.freezing.calls import Axes, CallSite
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._support.source_lines import Line


class FittedValue(NamedTuple):
    """A tensor as it was on the fitted rows."""

    value: Tensor  # At the parameter values of the dry run.
    snapshot: Snapshot | None  # To compute it for each draw, if it depends on parameters.
    labelled: Labelled | None = None  # Its labels, if it holds a factor's codes.


class RepeatedValue(NamedTuple):
    """A value that is repeated down a column, or down each group's rows. New rows may give another."""

    fitted: FittedValue
    axes: Axes
    extent: int  # How many rows there were.
    written: Tensor | None = None  # For a table with a value for each group, the cells that the rows wrote.


class ConstantColumn(NamedTuple):
    """A column that a call summarises, though it had one value in each group of fitted rows, or in all."""

    operand: int  # Its position among the call's operands.
    values: Tensor  # One for each group.
    groups: Tensor | None  # Their codes, sorted. None if all the rows are one group.


class Ambiguity(NamedTuple):
    """A call that could mean the fitted rows or the new ones. It is refused if the two give different numbers."""

    message: str
    line: Line | None


@dataclass
class FittedCall:
    """What to put back into one call, or in the place of its result, on new rows."""

    operands: dict[int, Any] = field(default_factory=dict)  # Those to freeze, by position.
    result: list[FittedValue] | None = None  # If the call is a summary.
    container: Any = None  # The tuple in which several results came.
    summary: list[FittedValue] | None = None  # The summary that its row formula needs, if it has one.
    fallback: FittedValue | None = None  # The result of a pick, in case the new data lack that row.
    is_by_level: bool = False  # Whether the result would need an element for a new level.
    normalises: bool = False  # A normalising total is computed on the new rows. Only the checks freeze it.
    repeated_value: RepeatedValue | None = None
    constant: ConstantColumn | None = None
    ambiguity: Ambiguity | None = None


FittedCalls = dict[CallSite, dict[int, FittedCall]]
"""By call site, and then by visit."""
