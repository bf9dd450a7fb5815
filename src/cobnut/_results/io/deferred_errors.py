"""A file for HDF5, which can crash the process when a write fails, as on a full disk or at Ctrl-C."""

import contextlib
import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO


class Unfailing(io.RawIOBase):
    """Every write succeeds: once the disk has refused one, they go to memory. Call `check` to stop early."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._place, self._size = descriptor, 0, 0
        self._held: list[tuple[int, bytes]] = []
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raises what has been put off."""
        if self._failure:
            raise self._failure

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except BaseException as error:
            self._failure = self._failure or error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}[whence]
        return self._place

    def truncate(self, size: int | None = None) -> int:
        self._size = self._place if size is None else size
        self.attempt(os.ftruncate, self._descriptor, self._size)
        return self._size

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        if not self._failure:
            self.attempt(self._write_all, data, self._place)
        if self._failure:
            self._held.append((self._place, bytes(data)))
        self._place += len(data)
        self._size = max(self._size, self._place)
        return len(data)

    def _write_all(self, data: memoryview, place: int) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, place)
            data, place = data[count:], place + count

    def readinto(self, buffer: Any) -> int:
        into, start = memoryview(buffer).cast("B"), self._place
        into[:] = os.pread(self._descriptor, len(into), start).ljust(len(into), b"\0")
        for place, data in self._held:
            first, end = max(start, place), min(start + len(into), place + len(data))
            if first < end:
                into[first - start : end - start] = data[first - place : end - place]
        self._place += len(into)
        return len(into)


@contextlib.contextmanager
def unfailing(file: BinaryIO) -> Iterator[Unfailing]:
    """For an empty `file` that can also be read. An error, or Ctrl-C, waits for `check` or for the end of the block."""
    image, handler = Unfailing(file.fileno()), signal.getsignal(signal.SIGINT)
    with contextlib.ExitStack() as stack:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda *arguments: image.attempt(handler, *arguments))
        yield image
    image.check()
