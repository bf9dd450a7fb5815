"""Decides whether to ask about an entry that may count from 1, when its values have left for Python or NumPy.

They cannot be marked there. They are known again when one place in the model's code indexes with all of them and with
no other. If they never come back, they may serve as an index where nothing sees it, and so need an explanation.
"""

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cobnut._model.checks.one_based.uses import Place, counted, less_one, numbers_in
from cobnut._model.checks.one_based.watched_arrays import watched
from cobnut._support.source_lines import Line, current_line, located

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def question(name: str, line: Line | None) -> ValueError:
    message = (
        f"{name!r} is an index or a class from a JSON file and has no 0, so it may count from 1 as in Stan. "
        f"Pass one_based=[{name!r}] to cn.Data if it does, or zero_based=[{name!r}] if it does not."
    )
    return ValueError(located(message, line))


class Evidence:
    """What one run of a model has shown about those entries."""

    def __init__(self) -> None:
        self.taken: defaultdict[str, defaultdict[Place, Counter[float]]] = defaultdict(lambda: defaultdict(Counter))
        self.used: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # The indices from outside torch.
        self.stops: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # Of slices, whose starts are in `used`.
        self._arrays_taken: dict[frozenset[float], str] = {}
        self._compared: defaultdict[tuple[Place, str], set[float]] = defaultdict(set)
        self._explained: set[str] = set()

    def note_taken(self, name: str, numbers: np.ndarray) -> None:
        self.taken[name][Place.here()].update(values := counted(numbers))
        if numbers.size > 1:
            self._arrays_taken[frozenset(values)] = name

    def note_compared(self, name: str, numbers: np.ndarray) -> None:
        """Refuses `g == j` for j in `range(J)`. Counts are compared with 0 too, but not with 1 in that place."""
        (values := self._compared[Place.here(), name]).update(numbers.ravel().tolist())
        if {0, 1} <= values:
            raise question(name, current_line())

    def note_shift(self, name: str, before: np.ndarray, after: np.ndarray) -> None:
        """A model that subtracts 1, or the least value, knows where the entry counts from."""
        if name not in self._explained and before.shape == after.shape and before.size:
            shift = before.flat[0] - after.flat[0]
            is_origin = shift == 1 or (before.size > 1 and shift == before.min())
            if is_origin and (before - shift == after).all():
                self._explained.add(name)

    def note_computed(self, name: str, before: np.ndarray, after: np.ndarray) -> None:
        """For a result from NumPy. A floating one shows an amount, unless it only picks from floats, as `max` does."""
        self.note_shift(name, before, after)
        is_floating = name not in self._explained and after.dtype.kind == "f" and after.size
        if is_floating and (before.dtype.kind != "f" or not np.isin(after, before).all()):
            self._explained.add(name)

    def note_call(self, name: str, func: Any, values: np.ndarray, others: list[Any], result: Any) -> Any:
        """The `Report` of a watched array."""
        if not (values.size and values.dtype.kind in "iuf" and values.min() >= 1):
            return result  # It holds positions, as from `argsort`, or was changed in place.
        other = numbers_in(others[0] if others else None)
        is_fixed = other.size == 1 or other.shape != values.shape  # It is no other column.
        if func is np.isin or (func in (np.equal, np.not_equal) and is_fixed):
            self.note_compared(name, other)
        elif func in _ORDERINGS and is_fixed:
            self._explained.add(name)
        self.note_computed(name, values, numbers_in(result))
        if func is np.add and others and not is_fixed:  # The 1 may yet be subtracted, as in `K * (a - 1) + b - 1`.
            return watched(result, functools.partial(self.note_call, name))
        return result

    def conclude(self, entries: dict[str, np.ndarray], lengths: set[int], sizes: set[int]) -> None:
        """Call when the model has ended, since only then are a loop's indices all known.

        `lengths` are those of the data's axes, and `sizes` the whole numbers among the data.
        """
        self._refuse_known_again()
        self._explained |= {name for (_, name), values in self._compared.items() if min(values, default=0) >= 1}
        indices = [*self.used.values(), *(self.used[place] | stops for place, stops in self.stops.items())]
        for name in (name for name in self.taken if name not in self._explained):
            # A single number, such as the largest, is no column.
            columns = {place: values for place, values in self.taken[name].items() if len(values) > 1}
            whole = counted(entries[name])
            comes_back = any(
                less_one(each) in indices or each in self.stops.values() for each in (whole, *columns.values())
            )
            are_sizes = entries[name].sum() in lengths
            if columns and not (comes_back or are_sizes) and (sign := _sign_of_index(whole, lengths | sizes)):
                message = (
                    f"{name!r} is from a JSON file and {sign}, so it may be an index that counts from 1 as in Stan. "
                    f"It leaves torch here, so cobnut cannot see its use. Pass one_based=[{name!r}] to cn.Data if the "
                    "model needs it to count from 0. If the model already allows for the 1, or these are amounts, "
                    f"pass zero_based=[{name!r}], which leaves the values as they are."
                )
                raise ValueError(located(message, list(columns)[-1].line))

    def _refuse_known_again(self) -> None:
        names = dict(self._arrays_taken)
        for name, places in self.taken.items():
            names |= dict.fromkeys([*map(frozenset, places.values()), frozenset[float]().union(*places.values())], name)
        for place, values in self.used.items():
            if not values or (place.is_window and len(values) < 2):  # One start may be the size of the part before it.
                continue
            if (entry := names.get(frozenset(values))) and not place.spells_out(values):
                raise question(entry, place.line) from None


def _sign_of_index(values: Counter[float], sizes: set[int]) -> str | None:
    if min(values) == 1:
        return "its least value is 1"
    is_list_of_rows = len(values) == values.total() and max(values) <= max(sizes)
    return "looks like a list of rows" if is_list_of_rows else None
