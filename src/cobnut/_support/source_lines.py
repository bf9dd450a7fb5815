"""Finds the line of the user's code that an operation or an error came from."""

import contextlib
import contextvars
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy
import torch

_LIBRARIES = [os.path.dirname(path) + os.sep for path in (torch.__file__, numpy.__file__, os.path.dirname(__file__))]
_LIBRARIES.append(contextlib.__file__)  # Its frames lie between a `with` statement and a library's context manager.
_FORMULAS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), package, "")
    for package in ("distributions", "constraints", "_special", "_loops")
)


class Line(NamedTuple):
    path: str
    number: int
    text: str = ""  # Of a line that is not Python's.

    def __str__(self) -> str:
        text = self.text or linecache.getline(self.path, self.number).strip()
        return f"{self.path}, line {self.number}" + (f": {text}" if text else "")


_foreign_line = contextvars.ContextVar[Line | None]("foreign_line", default=None)


@contextlib.contextmanager
def at_line(line: Line | None) -> Iterator[None]:
    """What happens within is the work of that line, of a program in another language."""
    token = _foreign_line.set(line)
    try:
        yield
    finally:
        _foreign_line.reset(token)


def add_library(package: ModuleType) -> None:
    """From now on, errors name the line that called into `package`, and none within it."""
    _LIBRARIES.extend(folder + os.sep for folder in package.__path__)


def is_users(path: str) -> bool:
    return not path.startswith(tuple(_LIBRARIES))


def current_line(frame: FrameType | None = None) -> Line | None:
    if line := _foreign_line.get():
        return line
    frame = frame or sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else None


def is_in_own_formula() -> bool:
    """Whether the user's line reaches the present operation through a distribution, a transform or a solver of ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        # A mode only hands the user's operation on.
        if frame.f_code.co_filename.startswith(_FORMULAS) and frame.f_code.co_name != "__torch_function__":
            return True
        frame = frame.f_back
    return False


def located(message: str, line: Line | None) -> str:
    return f"{message}\n  at {line}" if line else message


def with_notes(error: BaseException) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def error_here(message: str) -> ValueError:
    return ValueError(located(message, current_line()))


def warn_here(message: str) -> None:
    """Warns at the user's line, however deep in the library the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
