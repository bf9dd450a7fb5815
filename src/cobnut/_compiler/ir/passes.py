"""The hook through which the verifier and the printer see what each pass has made. By default nothing observes it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

Pass = Literal[
    "trace", "call", "least_squares", "logarithms", "lookahead", "lower", "segments", "schedule", "tiles", "stages"
]
"""A "call" is the lowering of one call of the graph, and "lower" that of the whole."""

Observer = Callable[..., None]
"""Takes a pass's name, then what it made. It must make no expression, since their number affects the generated C."""

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """The observer that is added last is called first."""
    token = _observers.set((observer, *_observers.get()))
    try:
        yield
    finally:
        _observers.reset(token)


def after_pass(name: Pass, *made: Any) -> None:
    for observer in _observers.get():
        observer(name, *made)
