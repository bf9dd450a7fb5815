"""Says what is wrong where the parser stops, and how to mend it."""

from collections.abc import Mapping, Sequence

from lark import Token

from cobnut._stan.syntax.nodes import BASES, BLOCKS

_BLOCK_WORDS = {"functions", *" ".join(BLOCKS).split()}
_KINDS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end of the program"}
_CLOSERS = (")", "]", ";", ">", ",")  # Where an expression may end, its operators are no help.


def explain_character(character: str) -> str:
    if character == "#":
        return "A comment begins with //, and # only begins #include."
    if character == '"':
        return 'This string does not end on its line. Close it with ".'
    return f"Stan has no character {character!a} outside comments and strings. Remove it, or type its ASCII form."


def explain_token(found: Token, before: Sequence[Token], expected: Mapping[str, str]) -> str:
    """`expected` maps each terminal that could have stood there to its spelling."""
    spellings, previous = set(expected.values()), before[-1] if before else ""
    if found.type == "$END":
        return "The program ends too soon. Look for a { with no }."
    if found == "[" and len(before) > 1 and before[-1].type == "NAME" and {";", "="} <= spellings:
        return f"Stan no longer puts an array's sizes after its name. Write array[N] real {previous}, for example."
    if found == "[" and previous in BASES and "NAME" in expected:
        return f"An array's sizes go before its type. Write array[N] {previous}, or array[] {previous} for a function."
    if found.type != "NAME" and found.isidentifier() and "NAME" in expected and "NUMBER" not in expected:
        return f"{str(found)!r} is a reserved word. Choose another name."
    if found in _BLOCK_WORDS and "}" in spellings:
        return "A block cannot begin inside another. Look for a { with no } above."
    if found in _BLOCK_WORDS and previous in ("}", "transformed"):
        return f"The blocks must come in this order, each at most once: functions, {', '.join(BLOCKS)}."
    if "NUMBER" in expected:
        wanted = "a declaration or a statement" if "if" in spellings else "an expression"
    elif "^" in spellings or "'" in spellings:
        wanted = _either([*(repr(each) for each in _CLOSERS if each in spellings), "an operator"])
    else:
        wanted = _either(sorted(_KINDS.get(name, repr(spelling)) for name, spelling in expected.items()))
    return f"Stan expects {wanted} here, and not {str(found)[:40]!r}."


def _either(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
