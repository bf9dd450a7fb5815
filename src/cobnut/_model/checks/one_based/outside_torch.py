"""Decides whether to ask about an entry that may count from 1, when its values have left for Python or NumPy.

They cannot be marked there. They are known again when one place in the model's code indexes with all of them and with
no other. If they never come back, they may serve as an index where nothing sees it, and so need an explanation.
"""

import functools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from cobnut._model.checks.one_based.uses import Place, counted, less_one, numbers_in
from cobnut._model.checks.one_based.watched_arrays import watched
from cobnut._support.source_lines import Line, current_line, located

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_WHOLE_ARITHMETIC = (np.add, np.subtract, np.multiply, np.negative, np.square, np.power)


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


class Taking(NamedTuple):
    """One place where the model takes an entry's values out of torch. Each needs an explanation of its own."""

    name: str
    place: Place


class Evidence:
    """What one run of a model has shown about those entries."""

    def __init__(self) -> None:
        self.taken: defaultdict[str, defaultdict[Place, Counter[float]]] = defaultdict(lambda: defaultdict(Counter))
        self.used: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # The indices from outside torch.
        self.stops: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # Of slices, whose starts are in `used`.
        # The entries that the model shifts to 0, makes floats of, or observes as counts. A test for 0 is then a guard.
        self.understood: set[str] = set()
        self.tested_for_zero: dict[str, Line | None] = {}
        self._arrays_taken: dict[frozenset[float], str] = {}
        self._compared: defaultdict[tuple[Place, str], set[float]] = defaultdict(set)
        self._explained: set[Taking] = set()

    def note_taken(self, name: str, numbers: np.ndarray) -> Taking:
        self.taken[name][place := Place.here()].update(values := counted(numbers))
        if numbers.size > 1:
            self._arrays_taken[frozenset(values)] = name
        return Taking(name, place)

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

    def note_computed(self, taking: Taking, before: np.ndarray, after: np.ndarray) -> None:
        """For a result from NumPy. A floating one shows an amount, unless it only picks from floats, as `max` does."""
        if taking in self._explained or not after.size:
            return
        is_amount = after.dtype.kind == "f" and (before.dtype.kind != "f" or not np.isin(after, before).all())
        if is_amount or _is_shifted_to_zero(before, after):
            self.understood.add(taking.name)
            self._explained.add(taking)

    def note_call(self, taking: Taking, func: Any, values: np.ndarray, others: list[Any], result: Any) -> Any:
        """The `Report` of a watched array."""
        if not (values.size and values.dtype.kind in "iuf" and values.min() >= 1):
            return result  # It holds positions, as from `argsort`, or was changed in place.
        other = numbers_in(others[0] if others else None)
        is_fixed = other.size == 1 or other.shape != values.shape  # It is no other column.
        if func is np.isin or (func in (np.equal, np.not_equal, *_ORDERINGS) and is_fixed):
            if func not in _ORDERINGS or not other.any():
                self.note_compared(taking.name, other)
            if other.all() and not (func in _ORDERINGS and np.all(result)):  # The latter is an assertion.
                self._explained.add(taking)
        self.note_computed(taking, values, numbers_in(result))
        if func is np.add and others and not is_fixed:  # The 1 may yet be subtracted, as in `K * (a - 1) + b - 1`.
            return watched(result, functools.partial(self.note_call, taking))
        return self._note_later_call(taking, func, values, others, result) if func in _WHOLE_ARITHMETIC else result

    def _note_later_call(self, taking: Taking, func: Any, values: np.ndarray, others: list[Any], result: Any) -> Any:
        """The `Report` of whole numbers that were computed from the values, as in `(year - 2000) / 10`."""
        if values.dtype.kind != "f" and numbers_in(result).dtype.kind == "f":
            self.note_computed(taking, values, numbers_in(result))
        elif func in _WHOLE_ARITHMETIC and taking not in self._explained:
            return watched(result, functools.partial(self._note_later_call, taking))
        return result

    def conclude(self, entries: dict[str, np.ndarray], lengths: set[int]) -> None:
        """Call when the model has ended, since only then are a loop's indices all known.

        `lengths` are those of the data's axes.
        """
        self._refuse_known_again()
        for name, values in entries.items():
            if values.sum() in lengths:  # They are the sizes of parts, or flags that are all 1.
                continue
            if name in self.tested_for_zero and name not in self.understood and values.max() > 1:
                raise _doubt(name, "The model tests it for 0 here.", self.tested_for_zero[name])
            if name in self.taken and (place := self._unexplained_place(name, counted(values))):
                raise _doubt(name, "It leaves torch here, so cobnut cannot see its use.", place.line)

    def _unexplained_place(self, name: str, whole: Counter[float]) -> Place | None:
        """Each place that indexes with the values less 1, or stops slices at them, accounts for one taking.

        So does each that compares them with classes from 1 up, as in `g == j for j in g.unique().tolist()`.
        """
        returns = [*self.used.items(), *((place, self.used[place] | stops) for place, stops in self.stops.items())]
        classes = [(place, seen) for (place, entry), seen in self._compared.items() if entry == name]
        spent: set[Place] = set()
        for place, values in self.taken[name].items():
            if len(values) < 2 or Taking(name, place) in self._explained:  # A single number is no column.
                continue
            lowered = less_one(values), less_one(whole)
            uses = {use for use, seen in returns if seen in lowered}
            uses |= {use for use, seen in self.stops.items() if seen in (values, whole)}
            uses |= {use for use, seen in classes if seen == set(values)}
            if not uses - spent:
                return place
            spent.add(min(uses - spent, key=lambda use: use.offset))
        return None

    def _refuse_known_again(self) -> None:
        names = dict(self._arrays_taken)
        for name, places in self.taken.items():
            names |= dict.fromkeys([*map(frozenset, places.values()), frozenset[float]().union(*places.values())], name)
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
