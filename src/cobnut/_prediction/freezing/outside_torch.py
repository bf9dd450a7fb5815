"""Checks a model that reads its rows into NumPy or Python, where no call can be followed, by what comes back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.calls import Call
from cobnut._prediction.freezing.fitted_rows import FittedRows, twice
from cobnut._prediction.freezing.freezer import Freezer
from cobnut._prediction.freezing.guard import ADVICE, differences
from cobnut._prediction.freezing.notes import Kept, Notes
from cobnut._prediction.freezing.shapes import Survey, are_equal, copied, is_foreign, results_of
from cobnut._prediction.freezing.summaries import Summaries
from cobnut._prediction.replay.rehearsal import Rehearsal
from cobnut._support.source_lines import Line, current_line, located


class _Column(NamedTuple):
    values: Tensor
    line: Line | None


class _Imports(Freezer):
    """The arrays that come from outside torch, in one run."""

    def __init__(self, notes: Notes, bound: BoundModel) -> None:
        super().__init__(notes)
        self.columns: dict[Any, _Column] = {}
        Rehearsal(self.watching(bound))

    def see(self, call: Call) -> Any:
        result = super().see(call)
        for number, each in enumerate([*results_of(call, result), *call.operands]):
            if isinstance(each, Tensor | np.ndarray) and each.ndim and is_foreign(self, each):
                self.columns[call.key, number] = _Column(torch.as_tensor(copied(each)), current_line())
        return result


def check_imports(rows: FittedRows, notes: Notes) -> None:
    """A column that gives a row and its copy the same value is no lag or recurrence. Then it must give that value to
    the row alone, which codes in the order of appearance do not."""
    whole, doubled = (_Imports(notes, bound).columns for bound in (rows.fitted, rows.taken(twice)))
    to_try: dict[int, list[Any]] = {}
    for key in (key for key in whole if key in doubled and len(whole[key].values) in rows.observed):
        values, copies = whole[key].values, doubled[key].values
        if copies.shape == (2 * len(values), *values.shape[1:]) and not differences(copies[::2], copies[1::2]).any():
            unlike_the_first = differences(values, values[:1].expand_as(values)).reshape(len(values), -1).any(1)
            for row in {0, int(unlike_the_first.byte().argmax())}:
                to_try.setdefault(row, []).append(key)
    for row, keys in to_try.items():
        choice = lambda count, row=row: torch.tensor([min(row, count - 1)])  # noqa: E731
        alone = _Imports(notes, rows.of_the_outcomes(choice)).columns
        for key in (key for key in keys if key in alone):
            before, now = whole[key].values[row : row + 1], alone[key].values
            if before.shape != now.shape or differences(before, now).any():
                message = (
                    "The model makes a column outside torch in which a row's value depends on the other rows, and "
                    f"that cannot keep its fitted value. {ADVICE}"
                )
                raise ValueError(located(message, whole[key].line))


def without_loop_variables(rows: FittedRows, notes: Notes) -> Notes:
    """In a loop such as `for level in set(g.tolist())`, new rows may give the same numbers at other turns."""
    survey, kept = Survey(rows.new, with_values=True), dict(notes)
    for place, by_turn in notes.items():
        for number in {number for note in by_turn.values() for number in note.operands}:
            old = [note.operands.get(number) for note in by_turn.values()]
            new = [(survey.values[place, turn] + [None] * (number + 1))[number] for turn in range(survey.turns[place])]
            are_numbers = all(isinstance(each, int | float | np.number) for each in (*old, *new))
            if are_numbers and len(set(old)) == len(old) > 1 and len(set(new)) == len(new) and set(new) <= set(old):
                kept[place] = {
                    turn: dataclasses.replace(note, operands={k: v for k, v in note.operands.items() if k != number})
                    for turn, note in kept[place].items()
                }
    return kept


def release_settings(rows: FittedRows, notes: Notes) -> None:
    """Lets go of the numbers that come back from outside torch with a setting in them, as in `float(dose[0]) / 2`."""
    Rehearsal((new := Freezer(notes)).watching(rows.new))
    if new.settings:
        for (place, turn), values in Survey(rows.fitted, True, new.settings).values.items():
            operands = note.operands if (note := notes.get(place, {}).get(turn)) else {}
            for number, old in list(operands.items()):
                if not isinstance(old, Kept) and number < len(values) and not are_equal(old, values[number]):
                    del operands[number]


def check_path(rows: FittedRows, summaries: Summaries, new: Freezer) -> None:
    """A branch on values that have left torch must go the way that it went on the fitted rows."""
    if not rows.changed_settings and summaries.turns.keys() != new.turns.keys():
        message = (
            "The model reads its rows outside torch, and takes another path on the new ones than on the fitted ones. "
            f"What it branches on cannot keep its fitted value. {ADVICE}"
        )
        raise ValueError(located(message, summaries.opaque[0]))
