"""The layout of a CSV file: its separator, its header and its rows. pandas splits it and converts the numbers."""

import functools
import io
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from cobnut._model.csv_cells import Spelling, TextColumn, file_spelling, looks_numeric
from cobnut._model.data_values import MISSING, Repeated
from cobnut._model.total_rows import observed_rows

_SAMPLE_ROWS = 200
# With any of these the user has described the rows, and pandas alone decides where they are.
_QUOTING_OPTIONS = {"quotechar", "quoting", "escapechar", "doublequote", "dialect", "lineterminator"}
_LAYOUT_OPTIONS = {"header", "names", "comment", *_QUOTING_OPTIONS}
# With any of these the user has said what to do about rows that do not fit.
_ROW_OPTIONS = {"on_bad_lines", "skipfooter", "nrows"}
_QUOTED = rb'"(?:[^"]++|"")*+"'
# Before 3.1, pandas' default converter could miss the last digit.
_EXACT = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}

Row = tuple[int, int, list[str]]  # Its position in the file, from 0; the offset of its end; and its cells.


def read_table(path: str, text: bytes, options: dict[str, Any], totals: str) -> dict[str, Any]:
    """The columns of a UTF-8 file by name, not yet interpreted. `options` override whatever is inferred."""
    options = {("sep" if key == "delimiter" else key): value for key, value in options.items()}
    if unsupported := sorted({"chunksize", "iterator", "compression"} & options.keys()):
        raise TypeError(f"Data does not take {unsupported[0]}=. Read {path} with pandas and pass the frame.")
    text = text if b"\n" in text else text.replace(b"\r", b"\n")
    text, options, sample = _infer_layout(path, text if text.endswith(b"\n") else text + b"\n", options)
    cells = {cell for _, _, row in sample for cell in row}
    file = CsvFile(path, text, options, file_spelling(cells, options["sep"], options), totals)
    frame = file.split()
    if not len(frame):
        raise ValueError(f"{path} has a header, {list(frame)!r:.80}, but no rows. Check the file.")
    file.rows = observed_rows(path, frame, "keep" if options.get("skipfooter") == 0 else totals)
    columns: dict[str, Any] = {
        str(name): column if file.is_typed(name, place) else TextColumn(file, name, column.to_numpy(), file.spelling)
        for place, (name, column) in enumerate(frame.iloc[file.rows].items())
    }
    for name in list(columns):  # pandas calls a second `y` column `y.1`, and a model would silently get the first.
        first, _, count = name.rpartition(".")
        if count.isdigit() and first in columns and name not in cells and "names" not in options:
            columns[first] = Repeated()
            del columns[name]
    stripped = Counter(name.strip() for name in columns)
    return {name.strip() if stripped[name.strip()] == 1 else name: x for name, x in columns.items()}


class CsvFile:
    """Keeps the text, since a column that pandas took for numbers may yet be wanted as it was spelled."""

    def __init__(self, path: str, text: bytes, options: dict[str, Any], spelling: Spelling, totals: str) -> None:
        self.path, self.text, self.options, self.spelling, self.totals = path, text, options, spelling, totals
        self.rows: np.ndarray | slice = slice(None)
        head = self._read(text, dtype=object, converters=None, nrows=_SAMPLE_ROWS, skipfooter=0, on_bad_lines="skip")
        self.is_text = {name: not spelling.are_numbers(cells.dropna()) for name, cells in head.items()}
        # pandas drops the mark wherever it stands, and would read 1.5 as 15.
        if spelling.thousands and re.search(rb"%s(?<=\d.)(?!\d{3}(?!\d))\d" % _escape(spelling.thousands), text):
            self.is_text = dict.fromkeys(head, True)

    def is_typed(self, name: Any, place: int) -> bool:
        """Whether the user chose the column's type, so that it is taken as pandas read it."""
        dtype = self.options.get("dtype") or {}
        return not isinstance(dtype, Mapping) or bool({name, place} & {*dtype, *(self.options.get("converters") or ())})

    def split(self, text: bytes | None = None, as_text: Any = None) -> pd.DataFrame:
        """Columns that start with numbers are converted, but for the one called `as_text`. The others stay text."""
        markers, dtype, blanks = self.options.get("na_values", []), self.options.get("dtype") or {}, {}
        text_types = {}
        words = [spelled for word in self.spelling.missing for spelled in (word, word.upper(), word.title())]
        for place, (name, is_text) in enumerate(self.is_text.items()):
            own = markers.get(name, markers.get(place, [])) if isinstance(markers, Mapping) else markers
            blanks[name] = ["", *(own if pd.api.types.is_list_like(own) else [own])]
            if not (is_text or name == as_text):
                blanks[name] += [*words, "NaN"] if words else []
            elif not self.is_typed(name, place):
                text_types[name] = object
        return self._read(text or self.text, dtype={**dtype, **text_types} if text_types else dtype, na_values=blanks)

    def cells(self, name: Any) -> np.ndarray:
        return self.split(as_text=name)[name].to_numpy()[self.rows]

    def quotes(self, word: str) -> bool:
        return b'"%s"' % word.encode() in self.text

    def cells_without_bare(self, name: Any, words: list[str]) -> np.ndarray:
        """With a blank wherever one of the words fills a cell without quotes."""
        sep, bare = _escape(self.options["sep"]), b"|".join(map(_escape, words))
        cell = rb"(?<![^%s\n]) *+(?:(%s)|(?:%s) *(?=[%s\r\n]))" % (sep, _QUOTED, bare, sep)
        text = re.sub(cell, lambda match: match[0] if match[1] else b'""', self.text)
        return self.split(text, name)[name].to_numpy()[self.rows]

    def _read(self, text: bytes, **changes: Any) -> pd.DataFrame:
        sep = self.options["sep"]
        defaults = {"keep_default_na": False, "index_col": False, "skipinitialspace": sep != " "}
        is_slow = self.options.get("skipfooter") or callable(self.options.get("on_bad_lines"))
        defaults |= {"engine": "python"} if is_slow or len((sep or "").encode()) != 1 else _EXACT
        # Where the mark is in doubt, no fraction is converted, so its column is left for a closer look.
        changes["decimal"] = self.spelling.decimal or self.spelling.usual_decimal or "\x01"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Length of header", pd.errors.ParserWarning)
                warnings.filterwarnings("ignore", category=pd.errors.DtypeWarning)
                frame = pd.read_csv(io.BytesIO(text), **defaults | self.options | changes)
        except (ValueError, OverflowError, pd.errors.ParserWarning) as error:
            raise ValueError(
                f"Cannot read {self.path} with sep={sep!r}: {str(error).strip():.200}. Look for an unclosed "
                "quote or a ragged row, or set sep=, skiprows=, decimal= or on_bad_lines=."
            ) from None
        return frame.reset_index() if any(name is not None for name in frame.index.names) else frame


def _escape(word: str) -> bytes:
    return re.escape(word.encode())


@functools.cache
def _cell(sep: str) -> bytes:
    """The pattern of one cell. As for pandas, a quote counts only at the start."""
    return rb"%s(?:%s)?+[^%s\n]*+" % (b"" if sep == " " else b" *+", _QUOTED, _escape(sep))


def _row(text: bytes, sep: str, start: int) -> tuple[int, list[str]]:
    """The end of the row that begins at `start`, and its cells."""
    cells = []
    for match in re.compile(rb"(%s)(?:%s|(\n))" % (_cell(sep), _escape(sep))).finditer(text, start):
        cells.append(match[1].decode().strip().strip('"').strip())
        if match[2]:
            return match.end(), cells
    return len(text), cells


def _sample(text: bytes, sep: str, skip: int) -> list[Row]:
    """The first rows that have any content."""
    rows: list[Row] = []
    whole = re.compile(rb"%s(?:%s%s)*+\n" % (_cell(sep), _escape(sep), _cell(sep)))
    for line, match in islice(enumerate(whole.finditer(text)), skip, None):
        if match[0].strip(b'" \t\r\n' + sep.encode()) and any(cells := _row(text, sep, match.start())[1]):
            rows.append((line, match.end(), cells))
        if len(rows) == _SAMPLE_ROWS or (len(rows) > 10 and match.end() - rows[0][1] > 2**20):
            break
    return rows


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _infer_layout(path: str, text: bytes, options: dict[str, Any]) -> tuple[bytes, dict[str, Any], list[Row]]:
    """The text without its empty rows, the options with those that the file suggests, and its first rows."""
    skiprows, given = options.get("skiprows", 0), options.get("sep")
    skip = skiprows if isinstance(skiprows, int) else 0
    sep = given if isinstance(given, str) and len(given.encode()) == 1 else _separator(text, skip)
    if not (sample := _sample(text, sep, skip)):
        raise ValueError(f"{path} has no rows with any content. Check the file, and skiprows= if given.")
    inferred: dict[str, Any] = {"sep": sep}
    if given not in (None, sep) or _QUOTING_OPTIONS & options.keys():
        return text, inferred | options, sample
    start, header = 0, None
    if isinstance(skiprows, int) and not _LAYOUT_OPTIONS & options.keys():
        sample = sample[0 if "skiprows" in options else _header_position(path, sample) :]
        options = options | {"skiprows": sample[0][0]}
        if not _ROW_OPTIONS & options.keys():
            _, start, header = sample[0]
            inferred["usecols"] = range(len(header))  # Whatever lies beyond the header will prove to be empty.
    text = _check_rows(path, text, sep, start, header)
    if mode(len(cells) for _, _, cells in sample) == 1:
        text, inferred["skip_blank_lines"] = text.rstrip() + b"\n", False
    return text, inferred | options, sample


def _separator(text: bytes, skip: int) -> str:
    """The mark that splits the most rows. The comma loses a tie, because it is also a decimal mark."""
    counts = {sep: sum(len(cells) > 1 for _, _, cells in _sample(text, sep, skip)) for sep in "\t;|,"}
    best = max(counts, key=counts.__getitem__)
    if counts[best] and best != ",":
        return best
    rows = [",".join(cells) for _, _, cells in _sample(text, ",", skip)]
    lone_name = bool(counts[best]) and "," not in rows[0]
    decimal_commas = lone_name and all(looks_numeric(row) or row.lower() in MISSING for row in rows[1:])
    # A single column has no separator; a tab splits nothing, and implies no decimal mark.
    return "\t" if decimal_commas else ","


def _header_position(path: str, sample: list[Row]) -> int:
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


def _check_rows(path: str, text: bytes, sep: str, start: int, header: list[str] | None) -> bytes:
    """Refuses rows that do not fit the header, since pandas would pad a short one though any of its cells may be the
    lost one. Rows of bare separators become blank lines, which pandas skips."""
    mark, cell = _escape(sep), _cell(sep)
    empty = rb'(?:[ \t\r]|"")*?%s(?:[ \t\r%s]|"")*+\n' % (mark, mark)
    if header and not re.search(rb"\n(?=[ \t%s\"])%s" % (mark, empty), text) and _is_regular(text, sep, start, header):
        return text
    least, most = (_extent(header), len(header)) if header else (1, 2**31)
    filled = rb"%s(?:%s%s){%d,%d}+[ \t\r%s]*+" % (cell, mark, cell, least - 1, most - 1, mark)
    sound_rows = re.compile(rb"(?:(?!%s)(?:%s|[ \r]*+)\n)*+" % (empty, filled))
    kept, done = [], 0
    while (start := sound_rows.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        end, cells = _row(text, sep, start)
        if not any(cells):
            kept.append(memoryview(text)[done:start])
            done = end - 1
        elif len(cells) < least or _extent(cells) > most:
            remedy = (
                "pass on_bad_lines='error' if only its last cells are blank, skipfooter= for a footnote"
                if len(cells) < least
                else f"quote any cell that contains {sep!r}, pass on_bad_lines='skip' to leave such rows out"
            )
            line = text.count(b"\n", 0, start) + 1
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {most}: {sep.join(cells)!r:.80}. "
                f"Correct the row, {remedy}, or sep= or skiprows= if the header is not {sep.join(header or [])!r:.80}."
            )
        start = end
    return b"".join([*kept, memoryview(text)[done:]]) if kept else text


def _is_regular(text: bytes, sep: str, start: int, header: list[str]) -> bool:
    """A quick proof that every row is as wide as the header, from the separators, quotes and line ends alone."""
    others = bytes(set(range(256)) - set(b'"\n' + sep.encode()))
    marks = text.translate(None, others)[len(text[:start].translate(None, others)) :].replace(b'""', b"").rstrip(b"\n")
    return marks + b"\n" == (sep.encode() * (len(header) - 1) + b"\n") * (marks.count(b"\n") + 1)
