"""Decides whether to ask about an entry that may count from 1, from what a whole run of the model has shown.

Values that leave for Python or NumPy cannot be marked there, and may serve as an index where nothing sees it. So a
column that leaves is asked about. A single number, such as the largest, is asked about if it comes back as an index.
"""

from collections import Counter, defaultdict

import numpy as np

from cobnut._model.checks.one_based.uses import Place, counted
from cobnut._support.source_lines import Line, current_line, located


def question(name: str, line: Line | None) -> ValueError:
    message = (
        f"{name!r} is an index or a class from a JSON file and has no 0, so it may count from 1 as in Stan. "
        f"Pass one_based=[{name!r}] to cn.Data if it does, or zero_based=[{name!r}] if it does not."
    )
    return ValueError(located(message, line))


def _doubt(name: str, reason: str, line: Line | None) -> ValueError:
    message = (
        f"{name!r} is from a JSON file and has no 0, so it may be an index or a class that counts from 1 as in Stan. "
        f"{reason} Pass one_based=[{name!r}] to cn.Data if the model needs it to count from 0. If the model already "
        f"allows for the 1, or these are amounts, pass zero_based=[{name!r}], which leaves the values as they are."
    )
    return ValueError(located(message, line))


class Evidence:
    """What one run of a model has shown about those entries."""

    def __init__(self) -> None:
        # The values that each place in the model's code takes out of torch, by the entry's name and the place.
        self.taken: defaultdict[tuple[str, Place], Counter[float]] = defaultdict(Counter)
        self.used: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # The indices from outside torch.
        # The entries that the model shifts to 0, makes floats of, or observes as counts. A test for 0 is then a guard.
        self.understood: set[str] = set()
        self.tested_for_zero: dict[str, Line | None] = {}
        self._columns: set[tuple[str, Place]] = set()
        self._compared: defaultdict[tuple[Place, str], set[float]] = defaultdict(set)

    def note_taken(self, name: str, numbers: np.ndarray) -> None:
        self.taken[key := (name, Place.here())].update(counted(numbers))
        if (numbers.size > 1 and numbers.max() > 1) or len(self.taken[key]) > 1:
            self._columns.add(key)

    def note_floats_made(self, name: str) -> None:
        """The values went straight into a NumPy function that gave floats, so the model never held them."""
        self.understood.add(name)
        self.taken.pop(key := (name, Place.here()), None)
        self._columns.discard(key)

    def note_compared(self, name: str, numbers: np.ndarray) -> None:
        """Refuses `g == j` for j in `range(J)`. Counts are compared with 0 too, but not with 1 in that place."""
        (values := self._compared[Place.here(), name]).update(numbers.ravel().tolist())
        if {0, 1} <= values:
            raise question(name, current_line())
        if 0 in values:
            self.tested_for_zero[name] = current_line()

    def note_arithmetic(self, name: str, before: np.ndarray, after: np.ndarray) -> None:
        """For a result from torch that does not hold the entry's values."""
        if (
            name not in self.understood
            and after.size
            and (after.dtype.kind == "f" or _is_shifted_to_zero(before, after))
        ):
            self.understood.add(name)

    def conclude(self, entries: dict[str, np.ndarray]) -> None:
        """Call when the model has ended, since only then are a loop's indices all known."""
        self._refuse_known_again()
        for name, line in self.tested_for_zero.items():
            if name not in self.understood and entries[name].max() > 1:
                raise _doubt(name, "The model tests it for 0 here.", line)
        for name, place in self.taken:
            if (name, place) in self._columns:
                raise _doubt(name, "It leaves torch here, so cobnut cannot see its use.", place.line)

    def _refuse_known_again(self) -> None:
        names = {frozenset(values): name for (name, _), values in self.taken.items()}
        for place, values in self.used.items():
            if not values or (place.is_window and len(values) < 2):  # One start may be the size of the part before it.
                continue
            if (entry := names.get(frozenset(values))) and not place.spells_out(values):
                raise question(entry, place.line) from None


def _is_shifted_to_zero(before: np.ndarray, after: np.ndarray) -> bool:
    """A model that subtracts 1, or the least value, knows where the entry counts from."""
    if before.shape != after.shape or not before.size:
        return False
    shift = before.flat[0] - after.flat[0]
    return bool((shift == 1 or (before.size > 1 and shift == before.min())) and (before - shift == after).all())
