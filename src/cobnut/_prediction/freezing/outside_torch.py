"""Handles a model that reads its data into NumPy or Python. No call can be followed there, only what comes back."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.calls import Call
from cobnut._prediction.freezing.fitted_calls import FittedCalls, FittedValue
from cobnut._prediction.freezing.fitted_rows import FittedRows, twice
from cobnut._prediction.freezing.freezer import Freezer
from cobnut._prediction.freezing.row_independence import ADVICE, FrozenRun, differences, tensors_at
from cobnut._prediction.freezing.shapes import ShapeRecorder, are_equal, copied, is_external, results_of
from cobnut._prediction.freezing.summaries.finder import SummaryFinder
from cobnut._prediction.replay.dry_run import DryRun
from cobnut._support.source_lines import Line, current_line, located


class _Column(NamedTuple):
    values: Tensor
    line: Line | None


class _ExternalColumns(Freezer):
    """Makes a frozen dry run, and records the arrays that come into it from outside torch."""

    def __init__(self, fitted_calls: FittedCalls, bound: BoundModel) -> None:
        super().__init__(fitted_calls)
        self.columns: dict[Any, _Column] = {}
        DryRun(self.watching(bound))

    def see(self, call: Call) -> Any:
        result = super().see(call)
        for number, each in enumerate([*results_of(call, result), *call.operands]):
            if isinstance(each, Tensor | np.ndarray) and each.ndim and is_external(self, each):
                self.columns[call.key, number] = _Column(torch.as_tensor(copied(each)), current_line())
        return result


def check_external_columns(rows: FittedRows, fitted_calls: FittedCalls) -> None:
    """Refuses a column from outside torch in which a row's value depends on the other rows.

    A column that gives a row and its copy the same value is no lag or recurrence. It must then give that value to the
    row alone too. Codes in the order of appearance, for one, do not.
    """
    whole, doubled = (_ExternalColumns(fitted_calls, bound).columns for bound in (rows.fitted, rows.with_rows(twice)))
    to_try: dict[int, list[Any]] = {}
    for key in (key for key in whole if key in doubled and len(whole[key].values) in rows.observed):
        values, copies = whole[key].values, doubled[key].values
        if copies.shape == (2 * len(values), *values.shape[1:]) and not differences(copies[::2], copies[1::2]).any():
            unlike_the_first = differences(values, values[:1].expand_as(values)).reshape(len(values), -1).any(1)
            for row in {0, int(unlike_the_first.byte().argmax())}:
                to_try.setdefault(row, []).append(key)
    for row, keys in to_try.items():
        choice = lambda count, row=row: torch.tensor([min(row, count - 1)])  # noqa: E731
        alone = _ExternalColumns(fitted_calls, rows.with_outcome_rows(choice)).columns
        for key in (key for key in keys if key in alone):
            before, now = whole[key].values[row : row + 1], alone[key].values
            if before.shape != now.shape or differences(before, now).any():
                message = (
                    "The model makes a column outside torch in which a row's value depends on the other rows, and "
                    f"that cannot keep its fitted value. {ADVICE}"
                )
                raise ValueError(located(message, whole[key].line))


def without_loop_variables(rows: FittedRows, fitted_calls: FittedCalls) -> FittedCalls:
    """Unfreezes the variable of a loop such as `for level in set(g.tolist())`, whose order new rows may change."""
    recorder, result = ShapeRecorder(rows.new, with_values=True), dict(fitted_calls)
    for call_site, by_visit in fitted_calls.items():
        for number in {number for saved in by_visit.values() for number in saved.operands}:
            old = [saved.operands.get(number) for saved in by_visit.values()]
            new = [
                (recorder.values[call_site, visit] + [None] * (number + 1))[number]
                for visit in range(recorder.visits[call_site])
            ]
            are_numbers = all(isinstance(each, int | float | np.number) for each in (*old, *new))
            if are_numbers and len(set(old)) == len(old) > 1 and len(set(new)) == len(new) and set(new) <= set(old):
                result[call_site] = {
                    visit: dataclasses.replace(saved, operands={k: v for k, v in saved.operands.items() if k != number})
                    for visit, saved in result[call_site].items()
                }
    return result


def unfreeze_repeated_values(rows: FittedRows, fitted_calls: FittedCalls) -> None:
    """Unfreezes the external numbers that are computed from a repeated value, as `float(dose[0]) / 2` is."""
    DryRun((new := Freezer(fitted_calls)).watching(rows.new))
    if new.repeated_values:
        for (call_site, visit), values in ShapeRecorder(rows.fitted, True, new.repeated_values).values.items():
            operands = saved.operands if (saved := fitted_calls.get(call_site, {}).get(visit)) else {}
            for number, old in list(operands.items()):
                if not isinstance(old, FittedValue) and number < len(values) and not are_equal(old, values[number]):
                    del operands[number]


def check_path(rows: FittedRows, finder: SummaryFinder, new: Freezer) -> None:
    """A branch on values that have left torch must go the way that it went on the fitted rows."""
    if not rows.changed_context and finder.visits.keys() != new.visits.keys():
        message = (
            "The model reads its rows outside torch, and takes another path on the new ones than on the fitted ones. "
            f"What it branches on cannot keep its fitted value. {ADVICE}"
        )
        raise ValueError(located(message, finder.opaque[0]))


def without_external_operands(fitted_calls: FittedCalls) -> FittedCalls:
    """Lets the numbers from outside torch follow whatever data a check tries."""
    result = {call_site: copy.copy(by_visit) for call_site, by_visit in fitted_calls.items()}
    for by_visit in result.values():
        for visit, saved in list(by_visit.items()):
            kept = {number: each for number, each in saved.operands.items() if isinstance(each, FittedValue)}
            by_visit[visit] = dataclasses.replace(saved, operands=kept)
    return result


def first_to_combine_levels(rows: FittedRows, entry: str, run_frozen: FrozenRun, names: Collection[str]) -> str | None:
    """The first statement in which one element depends on the predictor `entry` at two of its levels.

    The levels are split in two by each bit of their codes, which parts every pair of them at least once. Each element
    must then follow one part and ignore the other.
    """
    old, new = rows.two_versions(entry)
    codes = torch.arange(len(new)).view(-1, *[1] * (new.dim() - 1))
    before, after = (run_frozen(rows.in_context_with(entry, each)) for each in (old, new))
    for bit in range((len(new) - 1).bit_length()):
        part = (codes >> bit & 1).bool()
        one, other = (run_frozen(rows.in_context_with(entry, new.where(each, old))) for each in (part, ~part))
        for name in names:
            versions = zip(*(tensors_at(each, name) for each in (before, one, other, after)), strict=False)
            if any(_follows_both(*each) for each in versions):
                return name
    return None


def _follows_both(before: Tensor, one: Tensor, other: Tensor, after: Tensor) -> bool:
    """Whether an element depends on both of two changes, given its value with neither, with each, and with both."""
    if not before.shape == one.shape == other.shape == after.shape:
        return True
    on_one = differences(before, one) | differences(other, after)
    return bool((on_one & (differences(before, other) | differences(one, after))).any())
