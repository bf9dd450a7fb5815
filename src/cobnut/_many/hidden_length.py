"""Keeps a padded length from the model's own code. A model that asks for it, in any way, is traced for each length.

Of a tensor with padded rows, the model may learn the dtype, the number of axes and the other extents. It may also hand
the whole shape back to torch, as in `torch.zeros(y.shape)`.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves, tensors_in
from cobnut._model.checks.callers import module_of
from cobnut._support.source_lines import is_users
from cobnut._support.torch_internals import unguarded

_TAKE_A_SHAPE = {
    "zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full", "expand", "broadcast_to",
    "reshape", "view",
}  # fmt: skip
_GIVE_ONE_EXTENT = {"size", "__len__", "dim", "ndim", "ndimension", "itemsize", "element_size"}
_RELAYING_MODULES = {"torch.overrides", "torch._tensor"}
_RELAYING_FUNCTIONS = {"__len__", "__torch_function__", "look_up"}  # The last is in _model/log_probs.py.
_HARMLESS = (torch.Tensor, torch.dtype, torch.device, torch.layout, bool, type(None))


class HiddenLength(TorchFunctionMode):
    def __init__(self, length: int, refuse: Callable[[], Exception]) -> None:
        super().__init__()
        self.length, self.refuse, self._stand_in = length, refuse, _StandIn(self)
        self.conversions: set[tuple[FrameType, int]] = set()  # Where the stand-in became an int, for an unknown use.

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        """A distribution keeps its shapes, and gives them with no call that a mode could see."""
        originals = {name: vars(Distribution)[name] for name in ("batch_shape", "event_shape")}
        try:
            for name, original in originals.items():
                setattr(Distribution, name, self._guarded(original))
            with self:
                yield
        finally:
            for name, original in originals.items():
                setattr(Distribution, name, original)
        if self.conversions:
            raise self.refuse()

    def _guarded(self, original: property) -> property:
        thread = threading.get_ident()

        def read(distribution: Distribution) -> Any:
            shape = original.__get__(distribution)
            return self._hidden(shape) if threading.get_ident() == thread and _is_the_models(_asker()) else shape

        return property(read)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, asker = getattr(func, "__name__", ""), kwargs or {}, _asker()
        if name in _TAKE_A_SHAPE:
            self.conversions.discard((asker, asker.f_lasti))  # torch converts an extent just to see that it can.
            args, kwargs = tuple(map(self._shown, args)), {key: self._shown(each) for key, each in kwargs.items()}
        if not self._has_rows([args, kwargs]):
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.refuse()  # The model may catch this error, which its own length might not have raised.
            raise
        if not _is_the_models(asker):
            return result
        if isinstance(result, torch.Size):
            return self._hidden(result)
        is_extent = (func.__self__.__name__ if name == "__get__" else name) in _GIVE_ONE_EXTENT
        if (is_extent and result != self.length) or all(isinstance(each, _HARMLESS) for each in leaves(result)):
            return result
        raise self.refuse()

    def _has_rows(self, arguments: Any) -> bool:
        with unguarded():
            return any(self.length in tensor.shape for tensor in tensors_in(arguments))

    def _hidden(self, shape: torch.Size) -> Any:
        if self.length not in shape:
            return shape
        hidden = _Shape(self._stand_in if extent == self.length else extent for extent in shape)
        hidden.guard, hidden.padded = self, shape
        return hidden

    def _shown(self, argument: Any) -> Any:
        if not isinstance(argument, tuple):
            return argument
        return tuple(self.length if each is self._stand_in else each for each in tuple.__iter__(argument))


def _refusing(self: Any, *_: Any) -> NoReturn:
    raise self.guard.refuse()


class _StandIn:
    """Takes the length's place in a shape. Comparing, hashing or printing a tuple reaches its items directly."""

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __repr__ = __format__ = _refusing

    def __init__(self, guard: HiddenLength) -> None:
        self.guard = guard

    def __index__(self) -> int:
        frame = sys._getframe(1)
        self.guard.conversions.add((frame, frame.f_lasti))
        return self.guard.length


class _Shape(tuple):
    guard: HiddenLength
    padded: torch.Size

    __iter__ = numel = _refusing

    def __getitem__(self, place: Any) -> Any:
        if self.guard.length in leaves(found := self.padded[place]):
            raise self.guard.refuse()
        return found


def _asker() -> FrameType:
    """The frame that wants the result of the calling function, beyond those that only pass the call on."""
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_code.co_name in _RELAYING_FUNCTIONS or module_of(frame) in _RELAYING_MODULES):
        frame = frame.f_back
    return frame


def _is_the_models(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] not in ("torch", "cobnut") or is_users(frame.f_code.co_filename)
