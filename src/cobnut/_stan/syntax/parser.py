"""Parses a Stan program."""

import functools
from collections import deque
from pathlib import Path

from lark import Lark, Token, UnexpectedToken

from cobnut._stan.syntax.builder import Builder
from cobnut._stan.syntax.mistakes import explain_token
from cobnut._stan.syntax.nodes import Program
from cobnut._stan.syntax.positions import Position, Source, error_at
from cobnut._stan.syntax.tokens import Tokens, read


@functools.cache
def grammar() -> Lark:
    text = Path(__file__).with_name("stan.lark").read_text()
    options = {"start": ["program", "outside"], "keep_all_tokens": True}
    return Lark(text, parser="lalr", lexer="basic", transformer=Builder(), **options)


def parse_file(path: Path) -> Program:
    return _parse(read(path), path.parent, (path,))


def parse_text(text: str) -> Program:
    """It includes files from the working directory."""
    return _parse(Source("the program", text.removeprefix("\ufeff").replace("\r\n", "\n")), Path(), ())


def _parse(source: Source, folder: Path, open_files: tuple[Path, ...]) -> Program:
    parser, before = grammar().parse_interactive("", "program"), deque[Token](maxlen=2)
    try:
        for token in Tokens(grammar(), folder).of(source, open_files):
            parser.feed_token(token)
            before.append(token)
        program: Program = parser.feed_token(Token("$END", ""))
    except UnexpectedToken as error:
        spellings = {each.name: each.pattern.value for each in grammar().terminals}
        expected = {name: spellings.get(name, name) for name in error.expected}
        position = error.token.value if isinstance(error.token.value, Position) else before[-1].value
        raise error_at(position, explain_token(error.token, before, expected)) from None
    return program
