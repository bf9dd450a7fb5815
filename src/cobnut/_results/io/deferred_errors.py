"""A file whose errors are deferred until HDF5 has finished with it.

HDF5 can crash the process when a write fails, as on a full disk or at Ctrl-C.
"""

import contextlib
import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO


class DeferredErrorFile(io.RawIOBase):
    """Every write succeeds: once the disk has refused one, they go to memory. Call `check` to stop early."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position, self._size = descriptor, 0, 0
        self._unwritten: list[tuple[int, bytes]] = []
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raises the first error that has been deferred, if there is one."""
        if self._failure:
            raise self._failure

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Calls `action`, and defers whatever it raises."""
        try:
            action(*arguments)
        except BaseException as error:
            self._failure = self._failure or error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        self.attempt(os.ftruncate, self._descriptor, self._size)
        return self._size

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        if not self._failure:
            self.attempt(self._write_all, data, self._position)
        if self._failure:
            self._unwritten.append((self._position, bytes(data)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def _write_all(self, data: memoryview, position: int) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, position)
            data, position = data[count:], position + count

    def readinto(self, buffer: Any) -> int:
        into, start = memoryview(buffer).cast("B"), self._position
        into[:] = os.pread(self._descriptor, len(into), start).ljust(len(into), b"\0")
        for position, data in self._unwritten:
            first, end = max(start, position), min(start + len(into), position + len(data))
            if first < end:
                into[first - start : end - start] = data[first - position : end - position]
        self._position += len(into)
        return len(into)


@contextlib.contextmanager
def deferring_errors(file: BinaryIO) -> Iterator[DeferredErrorFile]:
    """For an empty `file` that can also be read. An error, or Ctrl-C, waits for `check` or for the end of the block."""
    deferred, handler = DeferredErrorFile(file.fileno()), signal.getsignal(signal.SIGINT)
    with contextlib.ExitStack() as stack:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda *arguments: deferred.attempt(handler, *arguments))
        yield deferred
    deferred.check()
