"""Places in a program's text, and the error that shows one."""

import functools
from typing import NamedTuple

from cobnut._support.source_lines import Line

_SHOWN = 60  # Characters on each side of the column, since a generated program may be one long line.


class Source(NamedTuple):
    name: str
    text: str


@functools.lru_cache(8)
def _lines(text: str) -> list[str]:
    return text.split("\n")


class Position(NamedTuple):
    source: Source
    line: int  # Both count from 1.
    column: int

    def __repr__(self) -> str:
        return f"{self.source.name}, line {self.line}, column {self.column}"

    def excerpt(self) -> str:
        """The line, with a caret under the column."""
        return f"    {self._shown()}\n    {' ' * min(self.column - 1, _SHOWN)}^"

    def as_line(self) -> Line:
        return Line(self.source.name, self.line, self._shown().strip())

    def _shown(self) -> str:
        line = _lines(self.source.text)[self.line - 1]
        return printable(line[max(0, self.column - 1 - _SHOWN) : self.column + _SHOWN]).rstrip()


def printable(text: str) -> str:
    """Control characters would reach the terminal, so they are blanked."""
    return "".join(each if each.isprintable() else " " for each in text)


class StanError(ValueError):
    """A mistake in a Stan program, or a part of the language that cobnut does not support."""


def error_at(position: Position, message: str) -> StanError:
    return StanError(f"{message}\n  at {position}:\n{position.excerpt()}")
