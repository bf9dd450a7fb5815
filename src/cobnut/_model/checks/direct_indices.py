"""Sees an index as the model wrote it, since torch makes a Python number of a scalar before any operation shows it."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.checks.callers import is_called_by_model
from cobnut._model.checks.index_checks import IndexChecks
from cobnut._model.checks.one_based.uses import indices_of, numbers_in
from cobnut._support.torch_internals import untraced


class DirectIndices(TorchFunctionMode):
    def __init__(self, checks: IndexChecks) -> None:
        super().__init__()
        self._checks = checks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name in ("getitem", "setitem", "select"):
            for index in tensors_in([_position(each) for each in indices_of(name, args, kwargs)]):
                if _is_negative(index) and is_called_by_model():
                    with untraced():
                        self._checks.check_index(index)
        if name in ("getitem", "setitem"):
            args = (args[0], _as_tensors(args[1]), *args[2:])
        return func(*args, **kwargs)


def _as_tensors(index: Any) -> Any:
    """For each mode that is active, torch searches a NumPy index for tensors, one element at a time."""
    if type(index) is tuple:
        return tuple(map(_as_tensors, index))
    if isinstance(index, np.ndarray) and index.ndim and index.dtype.kind in "bi":
        return torch.from_numpy(np.array(index, bool if index.dtype == bool else np.int64, order="C"))
    return index


def _position(index: Any) -> Any:
    """A slice may start from the end, as `y[-k:]` does, unless its stop counts from the front."""
    if not isinstance(index, slice):
        return index
    return None if index.stop is None or _is_negative(index.stop) else index.start


def _is_negative(item: Any) -> bool:
    value = numbers_in(item)
    return value.ndim == 0 and value.dtype.kind == "i" and bool(value < 0)
