"""The number of rows, as a model sees it while one trace stands for data sets of several lengths.

The tensors of such a trace all have as many rows as the *capacity*, but their shapes show a `RowCount` in its place.
That is a symbolic integer, which a `torch.Size` can hold. It treats the model's code, cobnut's and torch's alike:

- Handed back to torch in a shape, as in `torch.zeros(y.shape)`, it stands for the capacity.
- A comparison gets the capacity's answer, and each data set whose own answer differs drops out of the trace.
- Any other use, such as `len(y)`, needs a number that the data sets do not share, so they all drop out.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._compiler.tracing.escapes import READERS
from cobnut._support.torch_internals import unguarded

_TAKE_EXTENTS = {
    "zeros", "ones", "empty", "new_zeros", "new_ones", "new_empty", "expand", "broadcast_to", "reshape", "view",
}  # fmt: skip
_TAKE_A_SHAPE = _TAKE_EXTENTS | {"full", "new_full"}  # In these two, a lone number is the value to fill with.
_GIVE_AN_EXTENT = {"size", "__len__"}
_IGNORE_EXTENTS = {"dim", "ndim", "ndimension", "itemsize", "element_size"}
_HARMLESS = (Tensor, torch.dtype, torch.device, torch.layout, bool, type(None))


class Unpaddable(Exception):
    """The model must be traced for each length."""


class Lengths:
    """The numbers of rows of the data sets in one trace, and which of those the trace is still right for."""

    def __init__(self, counts: np.ndarray, capacity: int) -> None:
        self.capacity, self._counts = capacity, counts
        self.alike, self.is_refused = np.ones(len(counts), bool), False

    def decide(self, question: Callable[[Any], Any]) -> bool:
        """The answer for the capacity. `question` takes a number of rows, or an array of them."""
        answer = bool(question(self.capacity))
        self.alike &= question(self._counts) == answer
        return answer

    def refuse(self) -> Unpaddable:
        """The error to raise. The model may catch it, so the data sets drop out here."""
        self.alike[:], self.is_refused = False, True
        return Unpaddable()


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "RowCount", other: Any) -> Any:
        if isinstance(other, RowCount):
            return compare(self.factor, other.factor)
        if isinstance(other, int | float):
            return self.lengths.decide(lambda rows: compare(self.factor * rows, other))
        if other is None or isinstance(other, str | tuple | list):
            return NotImplemented
        raise self.lengths.refuse()

    return method


class RowCount(torch.SymInt):
    """`factor` times the number of rows. The factor serves `numel` and the product of a shape."""

    def __init__(self, lengths: Lengths, factor: int = 1) -> None:
        self.lengths, self.factor, self.node = lengths, factor, _Node(lengths)

    __class__ = property(lambda self: int)  # `isinstance` then answers as it does for a plain extent.
    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))

    def __bool__(self) -> bool:
        return True  # No data set is empty.

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int:
            raise self.lengths.refuse()
        return RowCount(self.lengths, self.factor * other) if other else 0

    __rmul__ = __mul__

    def _read(self, *_: Any) -> NoReturn:
        raise self.lengths.refuse()


def _refuse_all_other_uses() -> None:
    """Every method and attribute of an integer that `RowCount` does not define reads the value, and so does a copy."""
    kept = vars(RowCount).keys() - {"__hash__"} | {"__new__", "__getattribute__"}
    for name, member in (vars(torch.SymInt) | vars(int) | {"__reduce_ex__": int.__reduce_ex__}).items():
        if name not in kept and callable(member):
            setattr(RowCount, name, RowCount._read)
        elif name not in kept and not name.startswith("_"):
            setattr(RowCount, name, property(RowCount._read))


_refuse_all_other_uses()


class _Node:
    """Where torch looks for the value of a symbolic integer."""

    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths

    def is_int(self) -> bool:
        return True  # `torch.vmap` asks, and then only keeps the number.

    def is_nested_int(self) -> bool:
        return False  # `torch.broadcast_shapes` asks.

    def __getattr__(self, name: str) -> NoReturn:
        raise self._lengths.refuse()


class SymbolicRows(TorchFunctionMode):
    """Puts a `RowCount` into each shape that leaves torch, and the capacity into each that goes back."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__()
        self._lengths, self._capacity, self._rows = lengths, lengths.capacity, RowCount(lengths)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _TAKE_A_SHAPE:
            args, kwargs = self._with_capacity(name, args, kwargs)
        given = leaves([args, kwargs])
        if any(isinstance(each, RowCount) for each in given):
            raise self._lengths.refuse()
        with unguarded():
            shapes = [tensor.shape for tensor in tensors_in(given)]
        if not any(self._capacity in shape for shape in shapes):
            return func(*args, **kwargs)
        if name in READERS:
            raise self._lengths.refuse()
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._lengths.refuse()  # The model may catch this error, which its own length might not have raised.
            raise
        if name in ("squeeze", "squeeze_") and self._names_the_rows(shapes[0], given[1:]):
            self._lengths.decide(lambda rows: rows == 1)  # A single row would lose its axis.
        return self._with_row_count(name, result)

    def _with_capacity(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        def extent(item: Any) -> Any:
            return self._capacity if isinstance(item, RowCount) and item.factor == 1 else item

        def argument(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return tuple(map(extent, item))
            return extent(item) if name in _TAKE_EXTENTS else item

        return tuple(map(argument, args)), {key: argument(each) for key, each in kwargs.items()}

    def _names_the_rows(self, shape: torch.Size, dims: list[Any]) -> bool:
        return not dims or any(shape[dim] == self._capacity for dim in dims)

    def _with_row_count(self, name: str, result: Any) -> Any:
        """What the caller may have of the result of a function whose argument has rows."""
        if isinstance(result, torch.Size):
            extents: list[Any] = [self._rows if extent == self._capacity else extent for extent in result]
            return torch.Size(extents)
        if name in _GIVE_AN_EXTENT:
            return self._rows if result == self._capacity else result
        if name in ("numel", "nelement"):
            return self._rows * (result // self._capacity)
        if name in _IGNORE_EXTENTS or all(isinstance(each, _HARMLESS) for each in leaves(result)):
            return result
        raise self._lengths.refuse()  # Strides, memory and text all show the length.
