"""Refuses an index from outside torch that is an entry less 1, where the entry counts from 0 already.

Its -1 would silently pick the last element. Within torch, `IndexChecks` knows that an index comes from the data.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data import Entry
from cobnut._model.checks.callers import is_called_by_model
from cobnut._model.checks.index_checks import subtracted_twice
from cobnut._model.checks.one_based.uses import (
    READERS,
    Place,
    counted,
    indices_of,
    less_one,
    numbers_from_outside,
    numbers_in,
)
from cobnut._model.checks.one_based.watched_arrays import watched
from cobnut._model.origins import data_names
from cobnut._support.source_lines import Line, current_line, located


def refusing_subtracted_ones(tracer: Tracer, entries: Mapping[str, Entry]) -> contextlib.AbstractContextManager[Any]:
    """A mode, if the least value of some entry is 0."""
    arrays = {name: numbers_in(each.value) for name, each in entries.items() if isinstance(each.value, Tensor)}
    from_zero = {name: entries[name] for name, each in arrays.items() if each.size and each.min() == 0}
    return _SubtractedOnes(tracer, from_zero) if from_zero else contextlib.nullcontext()


class _SubtractedOnes(TorchFunctionMode):
    def __init__(self, tracer: Tracer, entries: dict[str, Entry]) -> None:
        super().__init__()
        self._tracer, self._entries = tracer, entries
        self._taken: set[str] = set()  # The entries behind any value that has left torch.
        self._arrays: list[tuple[Place, Counter[float]]] = []  # The indices that hold a -1,
        self._scalars: defaultdict[Place, Counter[float]] = defaultdict(Counter)  # and those that loops use in turn.
        self._lowered: dict[str, Line | None] = {}  # The entries of which NumPy has made a -1,
        self._guarded: set[str] = set()  # and those that it has also compared or bounded, as for a lag.
        self._error: ValueError | None = None  # It waits for the end, since NumPy swallows one from `__index__`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if self._taken and (indices := indices_of(name, args, kwargs)) and is_called_by_model():
            self._note_indices(indices)
        result = func(*args, **kwargs)
        if name in READERS and not isinstance(result, Tensor) and is_called_by_model():
            self._taken.update(names := [each for each in data_names(self._tracer, args[0]) if each in self._entries])
            if name == "index" and result == -1 and names and Place.here().is_subscript():  # Of a list, or in NumPy.
                self._error = self._refusal(names[0], current_line())
            if len(names) == 1:
                return watched(result, functools.partial(self._note_call, names[0]))
        return result

    def _note_indices(self, indices: tuple[Any, ...]) -> None:
        for axis, index in enumerate(indices):
            values = numbers_from_outside(self._tracer, index)
            if values.size == 1:
                self._scalars[Place.here(axis)].update(counted(values))
            elif -1 in values:
                self._arrays.append((Place.here(axis), counted(values)))

    def _note_call(self, name: str, func: Any, values: np.ndarray, others: list[Any], result: Any) -> Any:
        """An index into a NumPy array cannot be seen, but the subtraction can."""
        after = numbers_in(result)
        if values.size and values.dtype.kind in "iuf" and values.min() == 0 and np.array_equal(after, values - 1):
            self._lowered[name] = current_line()
            return watched(result, functools.partial(self._note_call, name))
        is_amount_or_bounded = after.dtype.kind == "f" or (after >= 0).all()
        if np.asarray(result).dtype == bool or (-1 in values and is_amount_or_bounded):
            self._guarded.add(name)
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._error and kind is None:
            raise self._error
        for name in sorted(self._taken) if kind is None else ():
            if place := self._place_that_lowers(name):
                raise self._refusal(name, place.line)
            if self._entries[name].one_based and name in self._lowered and name not in self._guarded:
                raise self._refusal(name, self._lowered[name])

    def _place_that_lowers(self, name: str) -> Place | None:
        """The place that indexes with all of the entry less 1, or with some of its rows.

        They are told from `[0, -1]` and from a lag such as `np.arange(n) - 1` by their repeats, by `one_based`, or
        by a subtraction that was seen.
        """
        loops = [(place, values) for place, values in self._scalars.items() if -1 in values and len(values) > 1]
        if not (self._arrays or loops):
            return None
        lowered = less_one(counted(numbers_in(self._entries[name].value)))
        is_known = self._entries[name].one_based or name in self._lowered or len(lowered) < lowered.total()
        wholes = [(place, values) for place, values in (*self._arrays, *loops) if is_known and values == lowered]
        parts = [
            (place, values) for place, values in self._arrays if len(values) < values.total() and _fits(values, lowered)
        ]
        return next((place for place, values in (*wholes, *parts) if not place.spells_out(values)), None)

    def _refusal(self, name: str, line: Line | None) -> ValueError:
        remedy = "It counts from 0, so do not subtract 1. For a lag, or to count from the end, write index % n."
        remedy = subtracted_twice(name) if self._entries[name].one_based else remedy
        message = f"An index (from data {name!r}, less 1) is -1, which would pick the last element. {remedy}"
        return ValueError(located(message, line))


def _fits(part: Counter[float], whole: Counter[float]) -> bool:
    """As `part <= whole`, at a cost that does not grow with `whole`."""
    return all(count <= whole[value] for value, count in part.items())
