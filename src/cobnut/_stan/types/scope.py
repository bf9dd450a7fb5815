"""Where in a program the checker is, and the variables that it can see from there."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cobnut._stan.syntax.nodes import Function
from cobnut._stan.syntax.positions import Position, error_at
from cobnut._stan.value_types import Type

_RESERVED = {
    "true",
    "false",
    "repeat",
    "until",
    "then",
    "var",
    "struct",
    "typedef",
    "export",
    "auto",
    "extern",
    "static",
}
UNNORMALISED = ("_lupdf", "_lupmf")
DATA_BLOCKS = ("data", "transformed data")


class Binding(NamedTuple):
    type: Type
    block: str  # Where it was declared; "functions" for a function's own.
    is_data: bool
    is_constant: bool  # As the arguments of a function and the variables of loops are.


class Scope:
    def __init__(self, functions: dict[str, list[Function]]) -> None:
        self.functions = functions
        self.block = "functions"
        self.function: Function | None = None
        self.loops = 0
        self.is_in_size = False  # Of a block's own variable. That must be the same at every draw.
        self._variables: dict[str, Binding] = {}

    @contextlib.contextmanager
    def inner(self) -> Iterator[None]:
        """Forgets the variables that are declared within it."""
        count = len(self._variables)
        yield
        while len(self._variables) > count:
            self._variables.popitem()

    def declare(self, name: str, position: Position, type_: Type, *, is_constant: bool, is_data: bool = False) -> None:
        check_name(name, position)
        if name.endswith(UNNORMALISED):
            raise error_at(position, f"A variable's name cannot end in {name[-6:]}. Choose another.")
        if name in self._variables:
            raise error_at(
                position, f"{name!r} is already declared, and Stan lets no variable hide another. Rename one."
            )
        is_data = is_data or type_.is_discrete or self.block in (*DATA_BLOCKS, "generated quantities")
        self._variables[name] = Binding(type_, self.block, is_data, is_constant)

    def has_variable(self, name: str) -> bool:
        return name in self._variables

    def find(self, name: str, position: Position) -> Binding:
        if name not in self._variables:
            remedy = suggestion(name, self._variables) or "Declare it above its use."
            raise error_at(position, f"No variable {name!r} is in scope. {remedy}")
        return self._variables[name]

    def is_in(self, blocks: tuple[str, ...], suffixes: tuple[str, ...]) -> bool:
        """Whether this is one of those blocks, or a function whose name has one of those suffixes."""
        return self.function.name.endswith(suffixes) if self.function else self.block in blocks

    def require(self, position: Position, what: str, blocks: tuple[str, ...], suffixes: tuple[str, ...]) -> None:
        if not self.is_in(blocks, suffixes):
            places = f"the {' or '.join(blocks)} block, or a function whose name ends in {' or '.join(suffixes)}"
            raise error_at(position, f"{what} may not stand here. Move it to {places}.")


def check_name(name: str, position: Position) -> None:
    if name in _RESERVED or name.endswith("__"):
        raise error_at(position, f"The name {name!r} is reserved. Choose another.")


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {each!r}?" for each in difflib.get_close_matches(name[:100], list(known), 1, 0.7))
