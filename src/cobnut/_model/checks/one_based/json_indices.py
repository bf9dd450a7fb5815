"""Watches a model's use of the entries of Stan's JSON that have no 0, and asks about one that serves as an index."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.callers import caller, is_called_by_model, module_of
from cobnut._model.checks.one_based.marks import Marks
from cobnut._model.checks.one_based.outside_torch import Evidence, question
from cobnut._model.checks.one_based.uses import READERS, Place, counted, indices_of, numbers_from_outside, numbers_in
from cobnut._support.source_lines import current_line
from cobnut._support.torch_internals import storage_of
from cobnut.distributions._discrete import count_masses

_WRITING_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__ifloordiv__", "__itruediv__", "__imod__", "__ipow__"}
# With these thresholds, an ordering of whole numbers that are not negative tests them for 0.
_THRESHOLDS = dict.fromkeys(("gt", "le", "greater", "less_equal"), 0) | dict.fromkeys(
    ("lt", "ge", "less", "greater_equal"), 1
)
# The operand that would count from 0. In `torch.arange(T) < n`, the usual mask of lengths, none does.
_AGAINST_POSITIONS = {"le": (1,), "gt": (1,), "ge": (0,), "lt": (0,), "sub": (0, 1)}
_TRUTH_TESTS = {"bool", "logical_not", "nonzero", "count_nonzero"}
_CASTS = {"to", "type", "tensor", "as_tensor", "asarray"}


class JsonIndices(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer, self._marks, self._evidence = tracer, Marks(tracer), Evidence()
        self._entries: dict[str, np.ndarray] = {}

    def watching(self, arguments: dict[str, Any], names: list[str]) -> contextlib.AbstractContextManager[Any]:
        """This mode, if there are `names` of arguments that may count from 1."""
        for name in names:
            self._marks.mark(arguments[name], name)
            self._entries[name] = numbers_in(arguments[name]).copy()
        return self if names else contextlib.nullcontext()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind in (None, IndexError):
            self._evidence.conclude(self._entries)

    def check_classes(self, value: Tensor) -> None:
        """For the value of an outcome whose classes count from 0."""
        if self._entries:
            self._refuse_marked(value)
            self._note_indices((value,))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelled, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if indices := indices_of(name := spelled.strip("_"), args, kwargs):
            if (module := module_of(caller())) != count_masses.__name__:
                self._refuse_marked(indices)
            elif counts := self._marks.find(indices):  # It looks counts up in tables of its own.
                self._evidence.understood.add(counts)
            if not module.startswith("cobnut."):
                self._note_indices(indices)
        if name in ("eq", "ne", "not_equal", "isin") and len(args) == 2 and is_called_by_model():
            self._note_comparison(*args)
            self._note_comparison(*reversed(args))
        if not self._marks.find([args, kwargs]):
            return func(*args, **kwargs)
        if len(args) == 2 and is_called_by_model():
            for place in _AGAINST_POSITIONS.get(name, ()):
                self._note_positions(args[place], args[1 - place])
        if _tests_for_zero(name, args, kwargs) and (entry := self._marks.find(args[:1])) and is_called_by_model():
            self._evidence.tested_for_zero[entry] = current_line()
        if name == "setitem":
            func(*args)
            return self._marks.follow_assignment(args[0], args[2])
        writes = spelled == f"{name}_" or spelled in _WRITING_OPERATORS or "out" in kwargs
        sources = self._marks.among([args, kwargs], copy=writes)
        result = func(*args, **kwargs)
        if name in READERS and not isinstance(result, Tensor):
            if is_called_by_model():
                self._evidence.note_taken(sources[0].name, sources[0].values)
        elif name == "array_wrap":  # It ends a call such as `np.log(tensor)`.
            after = numbers_in(result)
            if after.dtype.kind == "f" and not np.isin(after, sources[0].values).all():
                self._evidence.note_floats_made(sources[0].name)
        elif writes or not _is_view(result, args):
            self._marks.follow(name, [args, kwargs], sources, result)
            if isinstance(result, Tensor) and not (self._marks.find(result) or name.endswith("_like")):
                for source in sources:
                    self._evidence.note_arithmetic(source.name, source.values, numbers_in(result))
        return result

    def _refuse_marked(self, indices: Any) -> None:
        if name := self._marks.find(indices):
            raise question(name, current_line())

    def _note_indices(self, indices: tuple[Any, ...]) -> None:
        # A slice leaves its stop out where Stan's takes it in, so only its start needs a shift.
        for start in self._marks.among([each.start for each in indices if isinstance(each, slice)], copy=False):
            self._evidence.note_taken(start.name, start.values)  # torch reads it into Python.
        for axis, index in enumerate(indices) if self._evidence.taken else ():
            if isinstance(index, slice) and index.stop is not None:  # As in `y[start[j] : end[j]]`.
                first = None if self._tracer.is_traced(index.start) else index.start
                self._evidence.used[Place.here(axis, is_window=True)].update(counted(numbers_in(first)))
            else:
                self._evidence.used[Place.here(axis)].update(counted(numbers_from_outside(self._tracer, index)))

    def _note_positions(self, column: Any, other: Any) -> None:
        """As in `torch.arange(J) <= g[:, None]`, which sets each value against each position."""
        is_outer = isinstance(other, Tensor) and isinstance(column, Tensor) and column.shape != other.shape
        if is_outer and (name := self._marks.find(column)):
            positions = numbers_from_outside(self._tracer, other).ravel()
            if positions.size > 1 and np.array_equal(positions, np.arange(positions.size)):
                raise question(name, current_line())

    def _note_comparison(self, column: Any, other: Any) -> None:
        """As in `g == j`, `g[:, None] == torch.arange(J)` and `torch.isin(torch.arange(N), rows)`."""
        if name := self._marks.find(column):
            self._evidence.note_compared(name, numbers_from_outside(self._tracer, other))
        elif self._evidence.taken and np.isin([0, 1], numbers_from_outside(self._tracer, other)).all():
            self._note_indices((column,))


def _tests_for_zero(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """As `arm > 0` and `arm.bool()` do."""
    if name in _THRESHOLDS:
        return len(args) == 2 and isinstance(args[1], int | float) and args[1] == _THRESHOLDS[name]
    return name in _TRUTH_TESTS or (name in _CASTS and any(each is torch.bool for each in (*args, *kwargs.values())))


def _is_view(result: Any, args: Any) -> bool:
    """A view has its storage's mark already."""
    return any(storage_of(one) is storage_of(other) for one in tensors_in(result)[:1] for other in tensors_in(args))
