"""Stan's JSON format."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cobnut._data.data_frames import by_name
from cobnut._data.data_values import MAX_DIGITS, Unparsed, Values, convert

MAX_DEPTH = 32

_NON_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'


@dataclass(frozen=True)
class _JsonValue(Unparsed):
    """A value in which Stan may have spelled NaN or infinity as a string."""

    value: Any

    def parse(self, name: str, factor: bool) -> Values:
        value, cells = self.value, np.array(self.value, dtype=object)
        words = [cell for cell in cells.flat if isinstance(cell, str)]
        if words and all(map(_NON_FINITE.fullmatch, words)):
            value = np.frompyfunc(lambda cell: float(cell) if isinstance(cell, str) else cell, 1, 1)(cells)
        values = convert(name, value, factor)
        array, holds_numbers = values.array, values.labels is None and values.array.dtype != bool
        lacks_zero = holds_numbers and array.size > 0 and bool(((array > 0) & (array == array.round())).all())
        return replace(values, may_count_from_one=lacks_zero)


def read_json(path: str, text: bytes) -> dict[str, Any]:
    _check_limits(path, re.sub(_STRING, b"", text))
    if b"Inf" in text:  # Strings are matched too, so that an Inf inside one is stepped over.
        text = re.sub(rb"(%s)|\bInf\b" % _STRING, lambda match: match[1] or b"Infinity", text)
    try:
        entries = json.loads(text, object_pairs_hook=by_name)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct the file there.") from None
    if not isinstance(entries, dict):
        raise ValueError(f'{path} must hold one JSON object, such as {{"N": 2, "y": [0.5, 1.5]}}.')
    return {name: _JsonValue(x) if isinstance(x, list | str) else x for name, x in entries.items()}


def _check_limits(path: str, without_strings: bytes) -> None:
    brackets = np.frombuffer(without_strings.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    depth = np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0)
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is nested {depth:,} deep, and the limit is {MAX_DEPTH}. Give plain arrays.")
    if b"0" * (MAX_DIGITS + 1) in without_strings.translate(bytes.maketrans(b"123456789", b"0" * 9)):
        raise ValueError(f"{path} has a number of more than {MAX_DIGITS} digits, which is the limit. Correct it.")


def member_of(name: str, value: Any) -> Any:
    """A member of a tuple, or of each in an array. JSON has a tuple as an object with the keys "1", "2" and so on."""

    def inside(item: Any, keys: list[str]) -> Any:
        if not keys:
            return item
        if isinstance(item, list):
            return [inside(each, keys) for each in item]
        named = {str(at): each for at, each in enumerate(item, 1)} if isinstance(item, tuple) else item
        if not (isinstance(named, dict) and keys[0] in named):
            raise ValueError(f'The data have no {name!r}. Give a tuple as {{"1": ..., "2": ...}}.')
        return inside(named[keys[0]], keys[1:])

    found = inside(value.value if isinstance(value, _JsonValue) else value, re.findall(r":(\w+)", name))
    return _JsonValue(found) if isinstance(found, list | str) else found


def member_names(name: str, value: Any) -> list[str]:
    """Those of a tuple's members, such as "pair:1", or "pairs[]:1" in an array. Any other value has only its own."""
    item, rank = value.value if isinstance(value, _JsonValue) else value, 0
    while isinstance(item, list) and item:
        item, rank = item[0], rank + 1
    if not isinstance(item, dict):
        return [name]
    axes = f"[{',' * (rank - 1)}]" if rank else ""
    return [each for key in item for each in member_names(f"{name}{axes}:{key}", item[key])]
