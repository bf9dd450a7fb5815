"""Shows each call of torch that a model's own code makes, under a key that is the same in another run."""

import copy
import functools
import inspect
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import leaves
from cobnut._loops.odeint import odeint
from cobnut._model.model import Model, run_of
from cobnut._model.run import Run
from cobnut._model.running import BoundModel
from cobnut._support.source_lines import is_users
from cobnut._support.torch_internals import transforms_are_active

Place = tuple[Any, ...]
"""A function's name, and where in the source it is called, through every caller."""

ODE_ARGUMENT = "ode argument"
"""The name of the calls in which `cn.odeint` takes in `y0`, and then its times and `t0`, or finds the first time."""

_BETWEEN = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, np))
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class Call(NamedTuple):
    place: Place
    turn: int  # How many calls that place has made before.
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def key(self) -> tuple[Place, int]:
        return self.place, self.turn

    @property
    def name(self) -> str:
        """Without the marks of an operator or of a change in place."""
        return str(self.place[0]).strip("_")

    @property
    def operands(self) -> list[Any]:
        return leaves([self.args, self.kwargs])

    @property
    def target(self) -> Tensor | None:
        """The tensor that it changes."""
        name = self.place[0]
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            return self.args[0] if self.args and isinstance(self.args[0], Tensor) else None
        return None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_operands(self, replaced: Mapping[int, Any]) -> "Call":
        items = (replaced.get(number, each) for number, each in enumerate(self.operands))
        args, kwargs = refilled([self.args, self.kwargs], items)
        return self._replace(args=args, kwargs=kwargs)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


def refilled(tree: Any, items: Iterator[Any]) -> Any:
    """`tree` with `items` for its leaves."""
    if isinstance(tree, dict):
        return {key: refilled(each, items) for key, each in tree.items()}
    return type(tree)([refilled(each, items) for each in tree]) if isinstance(tree, list | tuple) else next(items)


class CallWatcher(TorchFunctionMode):
    """Calls that cobnut makes, to check an argument or to compute a density, pass unseen. So do those under `vmap`."""

    run: Run

    def __init__(self) -> None:
        super().__init__()
        self.turns: Counter[Place] = Counter()

    def see(self, call: Call) -> Any:
        raise NotImplementedError

    def watching(self, bound: BoundModel) -> BoundModel:
        """The same model and data, for one run."""

        @functools.wraps(bound.function)
        def watched(m: Model, /, **data: Any) -> None:
            self.run = run_of(m)
            with self:
                bound.function(m, **data)

        twin = copy.copy(bound)
        twin.function = watched
        return twin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if transforms_are_active() or not (place := _place(getattr(func, "__name__", ""))):
            return func(*args, **(kwargs or {}))
        self.turns[place] += 1
        return self.see(Call(place, self.turns[place] - 1, func, args, kwargs or {}))


def _place(name: str) -> Place | None:
    frame: FrameType | None = sys._getframe(2)
    # A mode that the model enters, as a Pyro model does, only hands the call on.
    while frame and (frame.f_code.co_filename.startswith(_BETWEEN) or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    if frame and frame.f_code.co_filename == odeint.__code__.co_filename and name in ("as_tensor", "min"):
        name = ODE_ARGUMENT
    elif not (frame and (is_users(frame.f_code.co_filename) or _makes_a_distribution(name, frame))):
        return None
    callers = []
    while frame and frame.f_code.co_filename != __file__:
        if is_users(frame.f_code.co_filename):
            callers.append((frame.f_code.co_filename, _spans(frame.f_code)[frame.f_lasti // 2]))
        frame = frame.f_back
    return (name, *callers)


def is_in_an_ode() -> bool:
    return any(frame.f_code is inspect.unwrap(odeint).__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


def _makes_a_distribution(name: str, frame: FrameType | None) -> bool:
    """Whether the call takes in the arguments of one that the model is making."""
    outermost = None
    while name in ("full", "expand", "broadcast_tensors") and frame and not is_users(frame.f_code.co_filename):
        outermost, frame = frame, frame.f_back
    return bool(outermost and outermost.f_code.co_name == "__init__")


@functools.lru_cache(256)
def _spans(code: CodeType) -> list[tuple[int | None, ...]]:
    """Lines and columns. The offset of a call's instruction would not do: it changes once Python has specialised it."""
    return list(code.co_positions())
