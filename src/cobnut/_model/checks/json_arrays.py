"""Handles two things that Stan's JSON leaves open, and that only the model's use of an array shows.

An array that is used as an index may count from 1. An empty array has lost its dtype and its further axes.
"""

import contextlib
import dis
import functools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.callers import caller, is_called_by_model, module_of
from cobnut._model.origins import data_names
from cobnut._support.source_lines import Line, current_line, is_users, located
from cobnut._support.torch_internals import storage_of, transforms_are_active, untraced

# Functions go by their names without the underscores of an operator or of an in-place form.
_PLACE_OF_INDEX = {
    "getitem": 1, "setitem": 1, "take": 1, "take_along_dim": 1, "index_put": 1, "embedding": 0, "one_hot": 0,
    "index_select": 2, "gather": 2, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2, "index_add": 2,
    "index_copy": 2, "index_fill": 2, "index_reduce": 2,
}  # fmt: skip
_KEEPS_VALUES = {
    "getitem", "index_select", "gather", "masked_select", "clone", "to", "int", "long", "contiguous", "reshape",
    "flatten", "flip", "repeat", "repeat_interleave", "cat", "stack", "unique", "unique_consecutive", "cpu",
    "double", "float",
}  # fmt: skip
_READERS = {"tolist", "numpy", "__array__", "item", "__int__", "__index__", "__float__"}
_SHIFTS_IN_PLACE = {"sub_", "add_", "__isub__", "__iadd__"}
_PRODUCTS = {"matmul", "mv", "mm", "linear"}


class _Place(NamedTuple):
    """One axis of one indexing expression, or one comparison."""

    code: CodeType
    offset: int
    axis: int
    line: Line
    is_window: bool

    @classmethod
    def here(cls, axis: int = 0, is_window: bool = False) -> "_Place":
        frame = sys._getframe()
        while frame.f_back and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return cls(frame.f_code, frame.f_lasti, axis, Line(frame.f_code.co_filename, frame.f_lineno), is_window)

    def literals(self) -> list[Any]:
        """The constants that are written within the expression, as the 2 is in `X[:, 2]`."""
        spans = [(each, _span(each)) for each in dis.get_instructions(self.code)]
        start, end = [span for each, span in spans if each.offset <= self.offset][-1]
        return leaves([each.argval for each, at in spans if each.opname == "LOAD_CONST" and start <= at[0] < end])


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


class JsonIndices:
    """Knows which tensors hold the values of an entry that may count from 1.

    Values that leave for Python or NumPy cannot be marked. They are known again when one place in the model's code
    indexes with all of them and with no other. A model that subtracts the 1 uses a value below the least.
    """

    def __init__(self) -> None:
        self._taken: defaultdict[str, Counter[float]] = defaultdict(Counter)  # By entry, its values that have left,
        self._lines: dict[str, Line | None] = {}  # and where the last did.
        self._arrays_taken: dict[frozenset[float], str] = {}
        self._used: defaultdict[_Place, Counter[float]] = defaultdict(Counter)
        self._compared: defaultdict[tuple[_Place, str], set[float]] = defaultdict(set)
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._names)

    def mark(self, tensor: Tensor, name: str) -> None:
        self._names[storage_of(tensor)] = name

    def unmark(self, tensor: Tensor) -> None:
        self._names.pop(storage_of(tensor), None)

    def find(self, tracer: Tracer, tree: Any) -> str | None:
        whole = (tracer.whole_series(torch.func.debug_unwrap(x)) for x in tensors_in(tree) if x.dtype != torch.bool)
        return next(filter(None, (self._names.get(storage_of(each)) for each in whole)), None)

    def refuse(self, tracer: Tracer, indices: Any) -> None:
        self.refuse_marked(tracer, indices)
        self.note_use(tracer, indices)

    def refuse_marked(self, tracer: Tracer, indices: Any) -> None:
        if self and (name := self.find(tracer, indices)):
            raise _question(name, current_line())

    def note_taken(self, tracer: Tracer, tensor: Tensor) -> None:
        if (name := self.find(tracer, tensor)) and (values := _plain_values(tracer, tensor)):
            self._taken[name].update(values)
            self._lines[name] = current_line()
            if tensor.numel() > 1:
                self._arrays_taken[frozenset(values)] = name

    def note_use(self, tracer: Tracer, indices: Any) -> None:
        indices = indices if type(indices) is tuple else (indices,)
        for bound in tensors_in([[each.start, each.stop] for each in indices if isinstance(each, slice)]):
            self.note_taken(tracer, bound)  # torch reads it into Python.
        if not self._taken:
            return
        for axis, index in enumerate(indices):
            is_window = isinstance(index, slice) and index.stop is not None  # As in `y[start[j] : end[j]]`.
            used = self._used[_Place.here(axis, is_window)]
            for each in [index.start] if is_window else leaves(index):
                if is_window or not (isinstance(each, Tensor) and data_names(tracer, each)):  # Data never left torch.
                    used.update(_plain_values(tracer, each))

    def refuse_classes_from_zero(self, tracer: Tracer, column: Any, other: Any) -> None:
        """Refuses `g == j` in a loop over `range(J)`. Counts are compared with 0 too, but not with 1 in that place."""
        is_one_number = not isinstance(other, Tensor) or (other.numel() == 1 and not data_names(tracer, other))
        if is_one_number and (name := self.find(tracer, column)):
            self.note_compared(name, _plain_values(tracer, other))

    def note_compared(self, name: str, numbers: Iterable[float]) -> None:
        (values := self._compared[_Place.here(), name]).update(numbers)
        if {0, 1} <= values:
            raise _question(name, current_line())

    def refuse_taken(self) -> None:
        """Call when the model has ended, since only then are a loop's indices all known."""
        names = self._arrays_taken | {frozenset(values): name for name, values in self._taken.items()}
        for place, values in self._used.items():
            if place.is_window and len(values) < 2:  # One start may be the size of the part before it.
                continue
            if (name := names.get(frozenset(values))) and any(each not in place.literals() for each in values):
                raise _question(name, place.line) from None

    def refuse_unfollowed(self, tracer: Tracer, arguments: dict[str, Any]) -> None:
        """Values from 1 up that leave torch may serve as an index where nothing sees it, so they need an explanation.

        Either they come back as an index less 1, or they are sizes, which add up to the length of an entry.
        """
        lengths = {size for each in tensors_in(arguments) for size in each.shape}
        for name, taken in self._taken.items():
            whole = Counter(_plain_values(tracer, arguments[name]))
            shifted = [Counter({value - 1: count for value, count in each.items()}) for each in (whole, taken)]
            is_explained = sum(whole.elements()) in lengths or any(each in self._used.values() for each in shifted)
            if len(taken) > 1 and min(whole, default=0) == 1 and not is_explained:
                message = (
                    f"{name!r} is from a JSON file and its least value is 1, so it may be an index that counts from 1 "
                    f"as in Stan. It leaves torch here, so cobnut cannot see its use. Pass one_based=[{name!r}] to "
                    "cn.Data if the model needs it to count from 0. If the model already allows for the 1, or these "
                    f"are amounts, pass zero_based=[{name!r}], which leaves the values as they are."
                )
                raise ValueError(located(message, self._lines[name]))


class _WatchedArray(np.ndarray):
    """An entry's values in NumPy, which report what they are compared with. Whatever is computed from them is plain."""

    on_comparison: Callable[[set[float]], None] | None = None

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if self.on_comparison and ufunc in (np.equal, np.not_equal):
            self.on_comparison({each for each in inputs if isinstance(each, int | np.integer)})  # type: ignore[misc]
        if "out" in kwargs:
            self.on_comparison, kwargs["out"] = None, _unwatched(kwargs["out"])
        return getattr(ufunc, method)(*_unwatched(inputs), **kwargs)


def _unwatched(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(np.asarray(each) if isinstance(each, _WatchedArray) else each for each in items)


def _question(name: str, line: Line | None) -> ValueError:
    message = (
        f"{name!r} is an index or a class from a JSON file and has no 0, so it may count from 1 as in Stan. "
        f"Pass one_based=[{name!r}] to cn.Data if it does, or zero_based=[{name!r}] if it does not."
    )
    return ValueError(located(message, line))


def _plain_values(tracer: Tracer, item: Any) -> list[float]:
    """The numbers in a tensor, an array or a scalar, unless it is a mask or has no fixed value."""
    if isinstance(item, Tensor) and not (transforms_are_active() or tracer.is_traced(item)):
        with untraced():
            item = item.numpy(force=True)
    if isinstance(item, int | np.integer | np.ndarray) and np.asarray(item).dtype.kind in "iuf":
        return list(np.ravel(item).tolist())
    return []


def json_arrays(
    tracer: Tracer, indices: JsonIndices, arguments: dict[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """A mode that watches the model's arguments, if any may count from 1 or is empty."""
    is_needed = indices or any(map(_is_empty, arguments.values()))
    return _JsonArrays(tracer, indices, arguments) if is_needed else contextlib.nullcontext()


class _JsonArrays(TorchFunctionMode):
    def __init__(self, tracer: Tracer, indices: JsonIndices, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._tracer, self._indices, self._arguments = tracer, indices, arguments
        self._ranges = weakref.WeakSet[Any]()  # The storages of the results of `torch.arange(n)`.

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind in (None, IndexError):
            self._indices.refuse_taken()
            self._indices.refuse_unfollowed(self._tracer, self._arguments)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(func, "__name__", "").strip("_"), list(args), kwargs or {}
        if (place := _PLACE_OF_INDEX.get(name)) is not None:
            index = args[place] if place < len(args) else kwargs.get("index")
            self._indices.refuse_marked(self._tracer, index)
            if not module_of(caller()).startswith("cobnut."):
                self._indices.note_use(self._tracer, index)
            if place < len(args):
                args[place] = _as_index(args[place])
        if name == "eq" and any(map(self._lists_classes, args)):
            self._indices.refuse(self._tracer, tuple(each for each in args if not self._lists_classes(each)))
        if name in ("eq", "ne") and len(args) == 2 and is_called_by_model():
            for column, other in (args, args[::-1]):
                self._indices.refuse_classes_from_zero(self._tracer, column, other)
        if getattr(func, "__name__", "") in _READERS and is_called_by_model():
            self._indices.note_taken(self._tracer, args[0])
        if getattr(func, "__name__", "") in _SHIFTS_IN_PLACE:
            self._indices.unmark(args[0])
        if any(map(_is_empty, args)):
            return _with_axes(name, func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "numpy" and is_called_by_model() and (entry := self._indices.find(self._tracer, args[0])):
            result = result.view(_WatchedArray)
            result.on_comparison = functools.partial(self._indices.note_compared, entry)
        is_kept = name in _KEEPS_VALUES and isinstance(result, Tensor)
        sources = [self._indices.find(self._tracer, each) for each in tensors_in(args[:1])] if is_kept else []
        if sources and all(sources):
            self._indices.mark(result, str(sources[0]))
        elif name == "arange" and len(args) == 1:
            self._ranges.add(storage_of(result))
        return result

    def _lists_classes(self, item: Any) -> bool:
        """As in `g[:, None] == torch.arange(K)`."""
        return isinstance(item, Tensor) and item.numel() > 1 and storage_of(item) in self._ranges


def _is_empty(item: Any) -> bool:
    """Whether it is what JSON's `[]` becomes, whatever array that stood for."""
    return isinstance(item, Tensor) and item.shape == (0,) and item.is_floating_point()


def _as_index(selector: Any) -> Any:
    if type(selector) is tuple:
        return tuple(map(_as_index, selector))
    return selector.long() if _is_empty(selector) else selector


def _with_axes(name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An array that has no rows takes the further axes that the operation needs."""
    first, other = args[0], args[1] if args[1:] else None
    if name in _PRODUCTS and isinstance(other, Tensor) and _is_empty(first) != _is_empty(other):
        if _is_empty(first) and (inner := other.shape[-1 if name == "linear" or other.dim() == 1 else -2]):
            args[0] = first.reshape(0, inner)
        elif _is_empty(other) and (inner := first.shape[-1]):
            args[1] = other.reshape(inner, 0)
    elif name == "getitem" and _is_empty(first) and isinstance(other, tuple):
        axes = [each for each in other if each is not None and each is not Ellipsis][1:]
        args[0] = first.reshape(0, *(abs(each) + 1 if isinstance(each, int) else 1 for each in axes))
    try:
        return func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        with contextlib.suppress(RuntimeError, IndexError):  # As in `X * b` and `X.sum(1)`.
            return func(*(each[:, None] if _is_empty(each) else each for each in args), **kwargs)
        error.add_note("  If an empty array stands for a matrix, give it its shape, as in X.reshape(0, K).")
        raise
