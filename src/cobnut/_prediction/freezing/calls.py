"""Intercepts each torch call that a model's own code makes, and gives it a key that is the same in another run."""

import copy
import functools
import inspect
import itertools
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
from cobnut._compiler.tracing.readable import active_tracer
from cobnut._loops.odeint import odeint
from cobnut._model.model import Model, run_of
from cobnut._model.run import Run
from cobnut._model.running import BoundModel
from cobnut._support.source_lines import is_users
from cobnut._support.torch_internals import guarded_only_by, transforms_are_active

CallSite = tuple[Any, ...]
"""A torch function's name, and then the file and position of each of the user's frames that led to the call."""

Axes = list[list[int]]
"""The row axes of each of a call's operands."""

ODE_ARGUMENT = "ode argument"
"""The name of the calls in which `cn.odeint` takes in `y0`, and then its times and `t0`, or finds the first time."""

_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, np))
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class Call(NamedTuple):
    site: CallSite
    visit: int  # How many calls this site has made before, as in a loop.
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def key(self) -> tuple[CallSite, int]:
        return self.site, self.visit

    @property
    def name(self) -> str:
        """The function's name, without the underscores of an operator or of a change in place."""
        return str(self.site[0]).strip("_")

    @property
    def operands(self) -> list[Any]:
        return leaves([self.args, self.kwargs])

    @property
    def target(self) -> Tensor | None:
        """The tensor that the call changes in place, if any."""
        name = self.site[0]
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
    """Hands the model's calls to `see`. cobnut's own calls, and those under `vmap`, are not intercepted."""

    run: Run
    bound: BoundModel

    def __init__(self) -> None:
        super().__init__()
        self.visits: Counter[CallSite] = Counter()
        self._repeats: dict[CallSite, tuple[int, Iterator[int]]] = {}

    def see(self, call: Call) -> Any:
        """Returns what the model is to get as the result of the call."""
        raise NotImplementedError

    def watching(self, bound: BoundModel) -> BoundModel:
        """A copy of `bound` that runs under this watcher. It is good for one run."""

        @functools.wraps(bound.function)
        def watched(m: Model, /, **data: Any) -> None:
            self.run, self.bound = run_of(m), bound
            self.run.tracer.around_steps = functools.partial(guarded_only_by, self)
            self.run.tracer.traces_every_ode = True
            with self:
                bound.function(m, **data)

        watched_model = copy.copy(bound)
        watched_model.function = watched
        return watched_model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if transforms_are_active() or not (call_site := _call_site(getattr(func, "__name__", ""))):
            return func(*args, **(kwargs or {}))
        return self.see(Call(call_site, self._visit(call_site), func, args, kwargs or {}))

    def _visit(self, call_site: CallSite) -> int:
        """An exact run traces a scan's step, and then takes every step untraced. Those repeat the traced visits."""
        count = self.visits[call_site]
        if not self.run.tracer.exact or active_tracer():
            self.visits[call_site] += 1
            return count
        start, visits = self._repeats.get(call_site, (0, iter(())))
        if start < count:
            self._repeats[call_site] = count, (visits := itertools.cycle(range(start, count)))
        return next(visits, count)


def _call_site(name: str) -> CallSite | None:
    """The site of the call that is being intercepted. None unless the user's code made it."""
    frame: FrameType | None = sys._getframe(2)
    # A mode that the model enters, as a Pyro model does, only hands the call on.
    while frame and (frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_name == "__torch_function__"):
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
    """Whether the call converts or broadcasts the arguments of a distribution that the model is constructing."""
    outermost = None
    while name in ("full", "expand", "broadcast_tensors") and frame and not is_users(frame.f_code.co_filename):
        outermost, frame = frame, frame.f_back
    return bool(outermost and outermost.f_code.co_name == "__init__")


@functools.lru_cache(256)
def _spans(code: CodeType) -> list[tuple[int | None, ...]]:
    """The lines and columns of each instruction. Its offset is no key: that changes when Python specialises it."""
    return list(code.co_positions())
