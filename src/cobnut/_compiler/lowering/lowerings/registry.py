"""The table of lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
"""Takes the first result's `Value`, then the operation's arguments with tensors as `Array`s. Returns an `Array`
of the result's shape, or a tuple of them."""

LOWERINGS: dict[str, Lowering] = {}

COMPARES_WITH_RESULT = {"amax", "amin", "max", "min", "argmax", "argmin", "linalg_vector_norm"}
"""Operations whose gradient looks for the element that equals the result. Their operand is kept in memory,
because a second computation of it may round differently."""

_Function = TypeVar("_Function", bound=Lowering)


class Unsupported(Exception):
    """Raised by a lowering for a use that it does not cover; the message completes "cannot compile ..."."""


def lowers(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register
