"""The layout of a CSV file: its separator, its header and its rows. pandas splits it into text columns."""

import csv
import io
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import mode
from typing import Any

import pandas as pd

from cobnut._model.csv_cells import MISSING, Spelling, TextColumn, decimal_marks, looks_numeric
from cobnut._model.data_values import Repeated

_SAMPLE_ROWS = 200
# With any of these the user has described the rows, and pandas alone decides where they are.
_LAYOUT_OPTIONS = {"header", "names", "comment", "quotechar", "quoting", "escapechar", "dialect"}
# With any of these the user has said what to do about rows that do not fit.
_ROW_OPTIONS = {"on_bad_lines", "skipfooter", "nrows"}
_UNSUPPORTED = {"chunksize", "iterator", "compression"}

Row = tuple[int, list[str]]  # a row's position in the file, from 0, and its cells


def read_table(path: str, text: str, options: dict[str, Any]) -> dict[str, Any]:
    """The columns of a CSV file by name, not yet interpreted. `options` override whatever is inferred."""
    options = {("sep" if key == "delimiter" else key): value for key, value in options.items()}
    if unsupported := sorted(_UNSUPPORTED & options.keys()):
        raise TypeError(f"Data does not take {unsupported[0]}=. Read {path} with pandas and pass the frame.")
    try:
        inferred, sample = _infer_layout(path, text, options)
    except csv.Error as error:
        raise ValueError(f"Cannot split {path}: {error}. Look for an unclosed quote.") from None
    if "skiprows" in inferred:
        options.pop("skiprows", None)  # The inferred count is the user's plus the empty rows that follow.
    frame = _split(path, text, inferred | options)
    if not _ROW_OPTIONS & options.keys():
        _warn_of_totals(path, frame)
    spelling = _spelling(sample, inferred["sep"], options)
    typed = _typed_columns(frame, options)
    columns: dict[str, Any] = {
        str(name): column if name in typed else TextColumn(column.to_numpy(), spelling)
        for name, column in frame.items()
    }
    if "names" not in options:
        _mark_repeats(columns, {cell for _, cells in sample for cell in cells})
    stripped = Counter(name.strip() for name in columns)
    return {name.strip() if stripped[name.strip()] == 1 else name: x for name, x in columns.items()}


def _rows(text: str, sep: str, skip: int = 0) -> Iterator[Row]:
    """The rows that have any content."""
    lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    rows = enumerate(csv.reader(lines, delimiter=sep, skipinitialspace=True))
    return ((i, cells) for i, cells in islice(rows, skip, None) if "".join(cells).strip())


def _extent(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max(i + 1 for i, cell in enumerate(cells) if cell.strip())


def _infer_layout(path: str, text: str, options: dict[str, Any]) -> tuple[dict[str, Any], list[Row]]:
    """Options for pandas that the file itself suggests, and its first rows."""
    skiprows = options.get("skiprows", 0)
    skip = skiprows if isinstance(skiprows, int) else 0
    given = options.get("sep")
    sep = given if isinstance(given, str) and len(given) == 1 else _separator(text, skip)
    sample = list(islice(_rows(text, sep, skip), _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{path} has no rows with any content. Check the file, and skiprows= if given.")
    inferred: dict[str, Any] = {"sep": sep}
    if given in (None, sep) and mode(len(cells) for _, cells in sample) == 1:
        inferred["skip_blank_lines"] = False
    if _LAYOUT_OPTIONS & options.keys() or given not in (None, sep) or not isinstance(skiprows, int):
        return inferred, sample
    start = 0 if "skiprows" in options else _header_position(path, sample)
    line, header = sample[start]
    inferred["skiprows"] = line
    if not _ROW_OPTIONS & options.keys():
        _check_widths(path, _rows(text, sep, line + 1), header, sep)
        # The check has shown that whatever lies beyond the header is empty.
        inferred["usecols"] = range(len(header))
    return inferred, sample[start:]


def _separator(text: str, skip: int) -> str:
    """The mark that splits the most rows. The comma loses a tie, because it is also a decimal mark."""

    def rows_split(sep: str) -> int:
        try:
            return sum(len(cells) > 1 for _, cells in islice(_rows(text, sep, skip), _SAMPLE_ROWS))
        except csv.Error:
            return 0

    counts = {sep: rows_split(sep) for sep in "\t;,"}
    best = max(counts, key=counts.__getitem__)
    if counts[best] and best != ",":
        return best
    rows = [",".join(cells).strip() for _, cells in islice(_rows(text, ",", skip), _SAMPLE_ROWS)]
    lone_name = bool(counts[best]) and "," not in rows[0]
    decimal_commas = lone_name and all(looks_numeric(row) or row.lower() in MISSING for row in rows[1:])
    # A single column has no separator; a tab splits nothing, and implies no decimal mark.
    return "\t" if decimal_commas else ","


def _header_position(path: str, sample: list[Row]) -> int:
    """Where in the sample the header is: the first row as wide as the table, so below any title."""
    extents = [_extent(cells) for _, cells in sample]
    width = max(mode(reversed(extents)), min(2, max(extents), mode(len(cells) for _, cells in sample)))
    start = next(i for i, extent in enumerate(extents) if extent >= width)
    line, cells = sample[start]
    numeric = [looks_numeric(cell.strip()) for cell in cells if cell.strip()]
    if start and any(numeric) and extents[start - 1] > 1:
        return start - 1  # This row is data, under a header that is too short.
    if all(numeric):
        raise ValueError(
            f"Line {line + 1} of {path} holds numbers where the column names should be. Pass names=[...] "
            f"if the file has no header, or skiprows={line} if these are the names."
        )
    return start


def _check_widths(path: str, rows: Iterator[Row], header: list[str], sep: str) -> None:
    """Refuse ragged rows. pandas would pad a short one, though any of its cells may be the lost one."""
    least, most = _extent(header), len(header)
    for line, cells in rows:
        if len(cells) < least:
            remedy = "pass on_bad_lines='error' if only its last cells are blank, skipfooter= for a footnote"
        elif len(cells) > most and _extent(cells) > most:
            remedy = f"quote any cell that contains {sep!r}, pass on_bad_lines='skip' to leave such rows out"
        else:
            continue
        raise ValueError(
            f"Line {line + 1} of {path} has {len(cells)} cells, but the header has {most}: "
            f"{sep.join(cells)!r:.80}. Correct the row, {remedy}, or sep= or skiprows= "
            f"if the header is not {sep.join(header)!r:.80}."
        )


def _split(path: str, text: str, options: dict[str, Any]) -> pd.DataFrame:
    """The file as a frame of text, without its empty rows."""
    defaults: dict[str, Any] = {"keep_default_na": False, "index_col": False}
    defaults["skipinitialspace"] = options["sep"] != " "
    if options.get("skipfooter") or options["sep"] is None or callable(options.get("on_bad_lines")):
        defaults["engine"] = "python"
    dtype = options.get("dtype") or {}
    options = defaults | options
    markers = options.get("na_values", [])
    if not isinstance(markers, Mapping):
        options["na_values"] = ["", *markers] if pd.api.types.is_list_like(markers) else ["", markers]
    if isinstance(dtype, Mapping):
        options["dtype"] = defaultdict(lambda: object, dtype) if dtype else object
    if options.get("skip_blank_lines") is False:
        text = text.rstrip() + "\n"
    elif len(options["sep"] or "") == 1:
        text = _clear_empty_rows(text, options["sep"])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header", pd.errors.ParserWarning)
            warnings.filterwarnings("ignore", "Both a converter and dtype", pd.errors.ParserWarning)
            frame = pd.read_csv(io.StringIO(text), **options)
    except (ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"Cannot read {path} with sep={options['sep']!r}: {str(error).strip()}. Look for an unclosed "
            "quote or a ragged row, or set sep=, skiprows=, decimal= or on_bad_lines=."
        ) from None
    return frame.reset_index() if any(name is not None for name in frame.index.names) else frame


def _clear_empty_rows(text: str, sep: str) -> str:
    """Turn rows of bare separators into blank lines, which pandas skips. Line numbers do not change."""
    mark = re.escape(sep)
    return re.sub(rf'(?m)^(?:[ \t{mark}]|""(?={mark}|$))+$', "", text)


def _warn_of_totals(path: str, frame: pd.DataFrame) -> None:
    label = str(frame.iat[-1, 0]) if frame.size else ""
    if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", label.strip()) and (frame.iloc[:, 0] == label).sum() == 1:
        warnings.warn(
            f"The last row of {path} starts with {label!r} and is read as data. "
            "Pass skipfooter=1 to leave it out, or skipfooter=0 to keep it.",
            stacklevel=2,
        )


def _spelling(sample: list[Row], sep: str, options: dict[str, Any]) -> Spelling:
    thousands = options.get("thousands")
    decimal = options.get("decimal", {".": ",", ",": "."}.get(thousands or ""))
    marks = decimal_marks(cell.strip() for _, cells in sample for cell in cells)
    if len(marks) == 1:
        usual = marks.pop()
    elif sep == "," or not marks:
        usual = "," if sep == ";" else "."
    else:
        usual = None
    truth = {"true": True, "false": False}
    truth |= {word.lower(): True for word in options.get("true_values") or ()}
    truth |= {word.lower(): False for word in options.get("false_values") or ()}
    use_missing = options.get("keep_default_na", True) and options.get("na_filter", True)
    return Spelling(decimal, usual, thousands, MISSING if use_missing else frozenset(), truth)


def _typed_columns(frame: pd.DataFrame, options: dict[str, Any]) -> set[Any]:
    """The columns whose type the user chose, which are taken as pandas read them."""
    dtype = options.get("dtype") or {}
    if not isinstance(dtype, Mapping):
        return set(frame.columns)
    chosen = {*dtype, *(options.get("converters") or ())}
    return {
        name
        for i, (name, column) in enumerate(frame.items())
        if name in chosen or i in chosen or not pd.api.types.is_string_dtype(column.dtype)
    }


def _mark_repeats(columns: dict[str, Any], spelled: set[str]) -> None:
    """pandas calls a second `y` column `y.1`, and a model would silently get the first."""
    for name in list(columns):
        first, _, count = name.rpartition(".")
        if count.isdigit() and first in columns and name not in spelled:
            columns[first] = Repeated()
            del columns[name]
