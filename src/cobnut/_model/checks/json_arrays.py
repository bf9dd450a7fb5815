"""Handles two things that Stan's JSON leaves open, and that only the model's use of an array shows.

An array that is used as an index may count from 1. An empty array has lost its dtype and its further axes.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import storage_of

# Functions go by their names without the underscores of an operator or of an in-place form.
_PLACE_OF_INDEX = {
    "getitem": 1, "setitem": 1, "take": 1, "take_along_dim": 1, "index_put": 1, "embedding": 0, "one_hot": 0,
    "index_select": 2, "gather": 2, "scatter": 2, "scatter_add": 2, "scatter_reduce": 2, "index_add": 2,
    "index_copy": 2, "index_fill": 2, "index_reduce": 2,
}  # fmt: skip
_KEEPS_VALUES = {
    "getitem", "index_select", "gather", "masked_select", "clone", "to", "int", "long", "contiguous", "reshape",
    "flatten", "flip", "repeat", "repeat_interleave", "cat", "stack",
}  # fmt: skip
_SHIFTS_IN_PLACE = {"sub_", "add_", "__isub__", "__iadd__"}
_PRODUCTS = {"matmul", "mv", "mm", "linear"}


class JsonIndices:
    """Knows which tensors hold the values of an entry that may count from 1."""

    def __init__(self) -> None:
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
        if self and (name := self.find(tracer, indices)):
            raise error_here(
                f"{name!r} is an index or a class from a JSON file and has no 0, so it may count from 1 as in Stan. "
                f"Pass one_based=[{name!r}] to cn.Data if it does, or zero_based=[{name!r}] if it does not."
            )


def json_arrays(
    tracer: Tracer, indices: JsonIndices, arguments: dict[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """A mode that watches the model's arguments, if any may count from 1 or is empty."""
    is_needed = indices or any(map(_is_empty, arguments.values()))
    return _JsonArrays(tracer, indices) if is_needed else contextlib.nullcontext()


class _JsonArrays(TorchFunctionMode):
    def __init__(self, tracer: Tracer, indices: JsonIndices) -> None:
        super().__init__()
        self._tracer, self._indices = tracer, indices
        self._ranges = weakref.WeakSet[Any]()  # The storages of the results of `torch.arange(n)`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(func, "__name__", "").strip("_"), list(args), kwargs or {}
        if (place := _PLACE_OF_INDEX.get(name)) is not None:
            self._indices.refuse(self._tracer, [args[place : place + 1], kwargs.get("index")])
            if place < len(args):
                args[place] = _as_index(args[place])
        if name == "eq" and any(map(self._lists_classes, args)):
            self._indices.refuse(self._tracer, args)
        if getattr(func, "__name__", "") in _SHIFTS_IN_PLACE:
            self._indices.unmark(args[0])
        if any(map(_is_empty, args)):
            return _with_axes(name, func, args, kwargs)
        result = func(*args, **kwargs)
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
