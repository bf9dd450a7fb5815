"""The kinds of rule by which the tables say what types a built-in function takes and gives."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from cobnut._stan.value_types import INT, MATRIX, REAL, ROW_VECTOR, VECTOR, Type, promotions, tuple_of

_GROUPS = {
    "ints": "int|int[]",
    "reals": "real|real[]|vector|row_vector",
    "sequence": "real[]|vector|row_vector",
    "vectors": "vector|row_vector|vector[]|row_vector[]",
    "either_vector": "vector|row_vector",
}


class Match(NamedTuple):
    promotions: int
    result: Type


class Rule(NamedTuple):
    text: str  # For an error.
    match: Callable[[tuple[Type, ...]], Match | None]


def parse_type(word: str) -> Type:
    """As in `real[,]`, which stands for `array[,] real`."""
    base, brackets = re.fullmatch(r"(\w+)(\[,*\])?", word).groups("[")  # type: ignore[union-attr]
    return Type(base, len(brackets) - 1)


def _options(word: str) -> list[Type]:
    return [parse_type(each) for part in word.split("|") for each in _GROUPS.get(part, part).split("|")]


def _match_arguments(given: tuple[Type, ...], wanted: list[list[Type]]) -> int | None:
    if len(given) != len(wanted):
        return None
    least = [
        min((count for option in options if (count := promotions(each, option)) is not None), default=-1)
        for each, options in zip(given, wanted, strict=True)
    ]
    return None if -1 in least else sum(least)


def signatures(*texts: str) -> list[Rule]:
    """Each is like `matrix real|vector -> matrix`. Several results make a tuple."""
    return [_signature(*(side.split() for side in text.split("->"))) for text in texts]


def _signature(arguments: list[str], results: list[str]) -> Rule:
    wanted, members = list(map(_options, arguments)), list(map(parse_type, results))
    result = tuple_of(*members) if members[1:] else members[0]

    def match(given: tuple[Type, ...]) -> Match | None:
        return None if (count := _match_arguments(given, wanted)) is None else Match(count, result)

    return Rule(f"({', '.join(arguments).replace('either_vector', _GROUPS['either_vector'])})", match)


def for_each(bases: str, *texts: str) -> list[Rule]:
    """Those signatures, with each of the `bases` in the place of T."""
    return signatures(*(text.replace("T", base) for base in bases.split() for text in texts))


def over_arrays(*texts: str) -> list[Rule]:
    """Signatures in which each type with a * may be an array, of as many dimensions as the first argument has."""

    def rule(text: str) -> Rule:
        least = min(each.array_dims for each in _options(text.split()[0].replace("*", "")))

        def match(given: tuple[Type, ...]) -> Match | None:
            if not given or (more := given[0].array_dims - least) < 0:
                return None
            deeper = re.sub(r"([\w\[\],]+)\*", lambda word: _spelled(parse_type(word[1]).array(more)), text)
            return signatures(deeper)[0].match(given)

        return Rule(f"({', '.join(text.partition('->')[0].replace('*', '').split())}), or arrays", match)

    return list(map(rule, texts))


def _spelled(type_: Type) -> str:
    return f"{type_.base}[{',' * (type_.array_dims - 1)}]" if type_.array_dims else type_.base


def of_any(*texts: str) -> list[Rule]:
    """`over_arrays`, with each base in the place of T."""
    bases = (INT, REAL, VECTOR, ROW_VECTOR, MATRIX)
    return over_arrays(*(text.replace("T", each.base) for each, text in itertools.product(bases, texts)))


def elementwise(*scalars: Type, keeps_integers: bool = False) -> list[Rule]:
    """A function of those `scalars`, any of which may be a container instead. All containers have one shape."""

    def match(given: tuple[Type, ...]) -> Match | None:
        if len(given) != len(scalars) or not all(each.is_numeric for each in given):
            return None
        pairs = list(zip(given, scalars, strict=True))
        if any(wanted == INT and each.base != "int" for each, wanted in pairs):
            return None
        reals = {each.as_real() for each, wanted in pairs if wanted == REAL and each.axes}
        axes = {each.axes for each in given} - {0}
        if len(reals) > 1 or len(axes) > 1:
            return None
        result = reals.pop() if reals else REAL.array(max(axes, default=0))
        is_integer = keeps_integers and all(each.base == "int" for each in given)
        return Match(0, result._replace(base="int") if is_integer else result)

    return [Rule(f"({', '.join(map(str, scalars))}), or containers of one shape", match)]


def draws(arguments: str, result: Type) -> list[Rule]:
    """A random number generator, which gives an array unless every argument is a scalar."""
    (rule,) = signatures(f"{arguments} -> {result}")

    def match(given: tuple[Type, ...]) -> Match | None:
        found = rule.match(given)
        return found and Match(found.promotions, result.array(not all(each.is_scalar for each in given)))

    return [Rule(rule.text, match)]


def table(*rows: tuple[str, list[Rule]]) -> dict[str, list[Rule]]:
    """Each row has names, and rules that they all have."""
    found: dict[str, list[Rule]] = {}
    for names, rules in rows:
        for name in names.split():
            found[name] = [*found.get(name, ()), *rules]
    return found
