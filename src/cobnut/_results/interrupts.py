"""Keeps Ctrl-C out of work that would lose draws if it were cut short."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferring_interrupt() -> Iterator[None]:
    """The first Ctrl-C takes effect at the end of the block. A second one does at once."""
    handler, deferred = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(*arguments: Any) -> None:
        deferred.append(arguments)
        if len(deferred) > 1:
            handler(*arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if deferred:
        handler(*deferred[0])
