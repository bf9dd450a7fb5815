"""C source with its numbers held apart from its text, so that programs that differ only in numbers can share a kernel.

The emitter passes a number through `hole` if C would take a variable in its place: an extent, an offset or a literal.
One that must be known when compiling, such as the size of an array, it writes as plain text.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

_EDGE = "\0"  # Stands on each side of a hole while a source is put together. No C contains it.


def hole(value: float) -> str:
    """C for the number, to be joined with other text and given to `Template.of`. Its sign belongs to the text."""
    if math.isnan(value):
        return "NAN"
    sign = "-" if math.copysign(1, value) < 0 else ""
    return sign + ("INFINITY" if math.isinf(value) else f"{_EDGE}{abs(value)!r}{_EDGE}")


def holes(values: Iterable[float]) -> str:
    """As the arguments of a call."""
    return ", ".join(map(hole, values))


class Template(NamedTuple):
    """`numbers[k]` lies between `texts[k]` and `texts[k + 1]`. An `int` is one in C too, and a `float` is `wide`."""

    texts: tuple[str, ...]
    numbers: tuple[float, ...] = ()

    @classmethod
    def of(cls, source: str) -> "Template":
        pieces = source.split(_EDGE)
        return cls(tuple(pieces[::2]), tuple(int(each) if each.isdigit() else float(each) for each in pieces[1::2]))

    @property
    def structure(self) -> tuple[tuple[str, ...], tuple[type, ...]]:
        """All but the values of the numbers."""
        return self.texts, tuple(map(type, self.numbers))

    @property
    def source(self) -> str:
        return self.filled(map(repr, self.numbers))

    def filled(self, expressions: Iterable[str]) -> str:
        """The source, with one C expression in each hole."""
        return "".join(text + each for text, each in zip(self.texts, [*expressions, ""], strict=True))
