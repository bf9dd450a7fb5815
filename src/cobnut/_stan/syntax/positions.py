"""Places in a program's text, and the error that shows one."""

from typing import NamedTuple

_SHOWN = 60  # Characters on each side of the column, since a generated program may be one long line.


class Source(NamedTuple):
    name: str
    text: str


class Position(NamedTuple):
    source: Source
    line: int  # Both count from 1.
    column: int

    def __repr__(self) -> str:
        return f"{self.source.name}, line {self.line}, column {self.column}"

    def excerpt(self) -> str:
        """The line, with a caret under the column. Control characters would reach the terminal, so they are blanked."""
        first = max(0, self.column - 1 - _SHOWN)
        line = self.source.text.split("\n")[self.line - 1][first : self.column + _SHOWN]
        shown = "".join(each if each.isprintable() else " " for each in line).rstrip()
        return f"    {shown}\n    {' ' * (self.column - 1 - first)}^"


class StanError(ValueError):
    """A mistake in a Stan program, or a part of the language that cobnut does not support."""


def error_at(position: Position, message: str) -> StanError:
    return StanError(f"{message}\n  at {position}:\n{position.excerpt()}")
