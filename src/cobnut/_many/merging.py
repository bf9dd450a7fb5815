"""Makes one program of several that differ only in their numbers, which it then reads from its tables."""

import re
from collections.abc import Sequence

# Names are matched too, so that the digits inside them are stepped over.
_TOKEN = re.compile(
    r"[A-Za-z_]\w*|(?P<scalars>\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+))(?!\w)|(?P<indices>\d+)(?![\w.])|[\w.]+"
)


def skeleton(source: str) -> str:
    return _TOKEN.sub(lambda token: f"#{token.lastgroup}" if token.lastgroup else token[0], source)


def merge(sources: Sequence[str]) -> tuple[str, list[dict[str, list[float]]]]:
    """For sources with one skeleton: the common source, and for each the numbers to put just before each table."""
    numbers = ([float(token[0]) for token in _TOKEN.finditer(source) if token.lastgroup] for source in sources)
    columns = zip(*numbers, strict=True)
    slots: dict[str, dict[tuple[float, ...], int]] = {"scalars": {}, "reals": {}, "indices": {}}

    def spelled(token: re.Match[str]) -> str:
        if not (table := token.lastgroup) or len(set(column := next(columns))) == 1:
            return token[0]
        return f"{table}[-{slots[table].setdefault(column, len(slots[table]) + 1)}]"

    source = _TOKEN.sub(spelled, sources[0])
    return source, [
        {table: [column[number] for column in reversed(own)] for table, own in slots.items()}
        for number in range(len(sources))
    ]
