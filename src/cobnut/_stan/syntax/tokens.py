"""A program's tokens, with those of each included file in its place. Each token's `value` is its `Position`."""

from collections.abc import Iterator
from pathlib import Path

from lark import Lark, Token, UnexpectedCharacters

from cobnut._stan.syntax.mistakes import explain_character
from cobnut._stan.syntax.positions import Position, Source, StanError, error_at

MOST_CHARACTERS, MOST_NESTED_INCLUDES, MOST_INCLUDES = 1_000_000, 32, 1_000

_COMPLEX = {"complex", "complex_vector", "complex_row_vector", "complex_matrix"}
_TOO_LONG = f"The program has over {MOST_CHARACTERS:,} characters, with what it includes. Pass long tables as data."


def read(path: Path) -> Source:
    """Only comments and strings may be other than ASCII, so a character that is not UTF-8 does no harm."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return Source(str(path), file.read(MOST_CHARACTERS + 1))


class Tokens:
    def __init__(self, grammar: Lark, folder: Path) -> None:
        """An included file is looked for in `folder`, and then beside the file that names it."""
        self._grammar, self._folder, self._characters, self._includes = grammar, folder, 0, 0

    def of(self, source: Source, open_files: tuple[Path, ...]) -> Iterator[Token]:
        self._characters += len(source.text)
        if self._characters > MOST_CHARACTERS:
            raise StanError(f"{source.name}: {_TOO_LONG}")
        try:
            for token in self._grammar.lex(source.text):
                token.value = position = Position(source, token.line or 1, token.column or 1)
                if token.type == "INCLUDE":
                    path = self._find(token.removeprefix("#include").strip().strip('"<>'), position, open_files)
                    yield from self.of(read(path), (*open_files, path))
                elif token.type == "UNCLOSED_COMMENT":
                    raise error_at(position, "This comment never ends. Close it with */.")
                elif token.type == "IMAGINARY" or token in _COMPLEX:
                    raise error_at(position, "cobnut does not support complex numbers. Use a real for each part.")
                else:
                    yield token
        except UnexpectedCharacters as error:
            raise error_at(Position(source, error.line, error.column), explain_character(error.char)) from None

    def _find(self, name: str, position: Position, open_files: tuple[Path, ...]) -> Path:
        folders = dict.fromkeys([self._folder, *(each.parent for each in open_files[-1:])])
        path = next((folder / name for folder in folders if _is_file(folder / name)), None)
        if path is None:
            raise error_at(position, f"There is no file {name!r} to include. Put it in {str(self._folder)!r}.")
        if any(map(path.samefile, open_files)):
            raise error_at(position, f"{name!r} includes itself. Remove this #include.")
        self._includes += 1
        if len(open_files) > MOST_NESTED_INCLUDES or self._includes > MOST_INCLUDES:
            message = f"A program may have {MOST_INCLUDES:,} includes, {MOST_NESTED_INCLUDES} deep. Join some files."
            raise error_at(position, message)
        return path


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # The name is too long for one.
        return False
