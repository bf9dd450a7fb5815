"""The layout of a CSV file: its separator, its header, and whether its rows fit that."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile
from statistics import mode

import numpy as np
import pandas as pd

from cobnut._data.csv_cells import looks_numeric
from cobnut._data.data_values import MISSING

QUOTED = rb'"(?:[^"]++|"")*+"'
_MOST_DOUBTED_SHARE = 0.1  # Beyond it, to pick rows out is slower than to check them all.

Row = tuple[int, int, list[str]]  # Its position in the file, from 0; the offset of its end; and its cells.


def _patterns(sep: str) -> tuple[bytes, bytes]:
    """Patterns for the separator and for a cell. As in pandas, a quote counts only at the start of a cell."""
    mark = re.escape(sep.encode())
    return mark, rb"%s(?:%s)?+[^%s\n]*+" % (b"" if sep == " " else b" *+", QUOTED, mark)


def _rows(text: bytes, sep: str, start: int = 0) -> Iterator[Row]:
    mark, cell = _patterns(sep)
    cells = re.compile(rb"(%s)[%s\n]" % (cell, mark))
    for line, row in enumerate(re.compile(rb"%s(?:%s%s)*+\n" % (cell, mark, cell)).finditer(text, start)):
        found = [] if row[0].isspace() else cells.findall(row[0])
        yield line, row.end(), [each.decode().strip().strip('"').strip() for each in found]


def first_rows(text: bytes, sep: str, skip: int) -> list[Row]:
    """Up to 200 rows that have any content; fewer if they are very long."""
    rows = islice((row for row in islice(_rows(text, sep), skip, None) if any(row[2])), 200)
    return [*islice(rows, 10), *takewhile(lambda row: row[1] < 2**20, rows)]


def separator(text: bytes, skip: int) -> str:
    """The mark that splits the most rows. The comma loses a tie, because it is also a decimal mark."""
    marks = [sep for sep in "\t;|" if sep.encode() in text[: 2**20]]
    samples = {sep: first_rows(text, sep, skip) for sep in [*marks, ","]}
    counts = {sep: sum(len(cells) > 1 for _, _, cells in sample) for sep, sample in samples.items()}
    best = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    name, *rows = [",".join(cells) for _, _, cells in samples[best]] or [""]
    # A single column may have decimal commas. A tab splits nothing, and implies no decimal mark.
    is_one_column = best == "," and "," not in name and any("," in row for row in rows)
    return "\t" if is_one_column and all(looks_numeric(row) or row.lower() in MISSING for row in rows) else best


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def header_position(path: str, sample: list[Row]) -> int:
    """Where in the sample the header is: the first row as wide as the table, so below any title."""
    extents = [_extent(cells) for _, _, cells in sample]
    width = max(mode(reversed(extents)), min(2, max(extents), mode(len(cells) for _, _, cells in sample)))
    start = next(i for i, extent in enumerate(extents) if extent >= width)
    line, _, cells = sample[start]
    numeric = [looks_numeric(cell) for cell in cells if cell]
    if start and any(numeric) and extents[start - 1] > 1:
        return start - 1  # This row is data, under a header that is too short.
    if all(numeric):
        raise ValueError(
            f"Line {line + 1} of {path} holds numbers where the column names should be. Pass names=[...] "
            f"if the file has no header, or skiprows={line} if these are the names."
        )
    return start


def is_full(text: bytes, sep: str, header: Row, frame: pd.DataFrame) -> bool:
    """The quickest proof that every row is as wide as the header, once pandas has read them as `frame`.

    pandas pads a short row with a blank, so only the rows that end in one can be short. If they are not, and no
    separator is left over, none is long.
    """
    _, start, names = header
    doubted = np.flatnonzero(frame.iloc[:, -1].isna())
    if frame.shape[1] != len(names) or len(doubted) > _MOST_DOUBTED_SHARE * len(frame):
        return False
    characters, step = np.frombuffer(text, np.uint8), 2**16  # A piece of that size stays in the processor's cache.
    marks, ends = 0, [np.array([start])]
    for at in range(start, len(text), step):
        piece = characters[at : at + step]
        marks += int(np.count_nonzero(piece == ord(sep)))
        ends += [at + 1 + np.flatnonzero(piece == ord("\n"))] if len(doubted) else []
    if marks != (len(names) - 1) * len(frame):
        return False
    if not len(doubted):
        return True
    bounds = np.concatenate(ends)
    if len(bounds) != len(frame) + 1:  # Each row must be one line, for its number to find it.
        return False
    lines = (text[first:end] for first, end in zip(bounds[doubted].tolist(), bounds[doubted + 1].tolist(), strict=True))
    return is_regular(b"".join([text[:start], *lines]), sep, header)


def is_regular(text: bytes, sep: str, header: Row) -> bool:
    """A quick proof that every row is as wide as the header, from the separators, quotes and line ends alone."""
    (_, start, names), others = header, bytes(set(range(256)) - set(b'"\n' + sep.encode()))
    marks = text.translate(None, others)[len(text[:start].translate(None, others)) :].replace(b'""', b"")
    marks, tail = re.sub(rb'"[^"\n]*+"', b"", marks), text[-1000:]
    # A footnote leaves the same marks as an empty line, so the empty lines at the end are counted in the text.
    marks = marks.removesuffix(b"\n" * (tail[len(tail.rstrip(b" \r\n")) :].count(b"\n") - 1))
    row = sep.encode() * (len(names) - 1) + b"\n"
    return marks == row * (len(marks) // len(row))


def checked_rows(path: str, text: bytes, sep: str, header: Row | None) -> bytes:
    """Refuses rows that do not fit the header, and turns rows of bare separators into blank lines, which pandas skips.

    pandas would pad a short row at its end, though any of its cells may be the one that is missing.
    """
    (mark, cell), (_, start, names) = _patterns(sep), header or (0, 0, [])
    least, most = (_extent(names), len(names)) if header else (1, 2**31)
    empty = rb'(?:[ \t\r]|"")*?%s(?:[ \t\r%s]|"")*+\n' % (mark, mark)
    filled = rb"%s(?:%s%s){%d,%d}+[ \t\r%s]*+" % (cell, mark, cell, least - 1, most - 1, mark)
    sound_rows, kept, done = re.compile(rb"(?:(?!%s)(?:%s|[ \r]*+)\n)*+" % (empty, filled)), [], 0
    while (sound := sound_rows.match(text, start)) and sound.end() < len(text):
        _, start, cells = next(_rows(text, sep, sound.end()))
        if not any(cells):
            kept.append(text[done : sound.end()])
            done = start - 1
        elif len(cells) < least or _extent(cells) > most:
            line, remedy = text.count(b"\n", 0, sound.end()) + 1, f"quote any cell that contains {sep!r}"
            if len(cells) < least:
                remedy = "pass on_bad_lines='error' if only its last cells are blank, skipfooter= for a footnote"
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {most}: {sep.join(cells)!r:.80}. "
                f"Correct the row, {remedy}, or pass sep= or skiprows= if the header is not {sep.join(names)!r:.80}."
            )
    return b"".join([*kept, text[done:]])
