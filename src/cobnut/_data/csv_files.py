"""A CSV file as columns. pandas splits it and converts the plain numbers, in one pass."""

import contextlib
import io
import re
import warnings
from collections.abc import Mapping
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from cobnut._data import csv_layout as layout
from cobnut._data.csv_cells import Spelling, TextColumn, looks_numeric
from cobnut._data.data_frames import by_name
from cobnut._data.data_values import Repeated
from cobnut._data.total_rows import rows_without_totals, text_columns

_QUOTING_OPTIONS = {"quotechar", "quoting", "escapechar", "doublequote", "dialect", "lineterminator"}
# With no other option than these, pandas returns every cell of a row, and a blank for each that the row lacks.
_WHOLE_ROW_OPTIONS = {"sep", "skiprows", "decimal", "thousands", "na_values", "true_values", "false_values"}
_EXACT: dict[str, Any] = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}  # Later, the default.


class CsvFile:
    """`options` override whatever is inferred. The text is kept, since a numeric column may be asked for as labels."""

    def __init__(self, path: str, text: bytes, options: dict[str, Any], totals: str) -> None:
        if unsupported := sorted({"chunksize", "iterator", "compression"} & options.keys()):
            raise TypeError(f"Data does not take {unsupported[0]}=. Read {path} with pandas and pass the frame.")
        self.path, self.totals = path, "keep" if options.get("skipfooter") == 0 else totals
        self.options = {("sep" if key == "delimiter" else key): value for key, value in options.items()}
        last_newline = b"" if text.endswith(b"\n") else b"\n"
        text = (text if b"\n" in text else text.replace(b"\r", b"\n")) + last_newline
        footer_lines = self.options.pop("skipfooter", 0)
        self.text = text.rsplit(b"\n", footer_lines + 1)[0] + b"\n" if footer_lines else text
        self._is_checked_later = False
        self._header, self._first_cells = self._find_layout()
        self.spelling = Spelling(self.options, self._first_cells)
        if callable(options.get("on_bad_lines")) or len((self.options["sep"] or "").encode()) != 1:
            self.options["engine"] = "python"
        # pandas drops a thousands mark wherever it stands, and its Python engine always reads 1.2 as a fraction.
        stray, self._is_c = self.spelling.stray_mark, self.options.get("engine") != "python"
        self.trusts_numbers = self._is_c and not (stray and re.search(stray.encode(), text))
        head = self._read(self.text, dtype=object, converters=None, nrows=200, on_bad_lines="skip")
        words = {name: filter(self.spelling.is_filled, map(str.strip, x.dropna())) for name, x in head.items()}
        self.is_text = {name: not all(map(looks_numeric, each)) for name, each in words.items()}
        numeric = [cells.dropna().tolist() for name, cells in head.items() if not self.is_text[name]]
        self.blanks_of_numbers = {cell for cells in numeric for cell in cells}
        self._first_numbers = [cell for cells in numeric for cell in [*filter(looks_numeric, cells)][:1]]

    def _find_layout(self) -> tuple[layout.Row | None, set[str]]:
        """Completes the options. Returns the header, if every row must fit it, and the cells of the first rows."""
        options, skiprows, given = self.options, self.options.get("skiprows", 0), self.options.get("sep")
        skip = skiprows if isinstance(skiprows, int) else 0
        sep = given if isinstance(given, str) and len(given.encode()) == 1 else layout.separator(self.text, skip)
        if not (sample := layout.first_rows(self.text, sep, skip)):
            raise ValueError(f"{self.path} has no rows with any content. Check the file, and skiprows= if given.")
        header, is_plain = None, options.setdefault("sep", sep) == sep and not _QUOTING_OPTIONS & options.keys()
        if is_plain and isinstance(skiprows, int) and not {"header", "names", "comment"} & options.keys():
            sample = sample[0 if "skiprows" in options else layout.header_position(self.path, sample) :]
            options["skiprows"] = sample[0][0]
            if not {"on_bad_lines", "nrows"} & options.keys():
                header = sample[0]
        if header and len(header[2]) > 1 and options.keys() <= _WHOLE_ROW_OPTIONS:
            self._is_checked_later = layout.is_regular(self.text[: sample[-1][1]], sep, header)
        if is_plain and not self._is_checked_later and not (header and layout.is_regular(self.text, sep, header)):
            self._check_rows(header)
        if options["sep"] == sep and mode(len(cells) for _, _, cells in sample) == 1:
            self.text, self.options = self.text.rstrip() + b"\n", {"skip_blank_lines": False} | options
        return header, {cell for _, _, cells in sample for cell in cells}

    def _check_rows(self, header: layout.Row | None) -> None:
        self.text = layout.checked_rows(self.path, self.text, self.options["sep"], header)
        self.options.setdefault("usecols", header and range(len(header[2])))  # Any further cells are empty.

    def _checked_frame(self, source: bytes | str) -> pd.DataFrame:
        """If the first rows fit the header, the rest are checked after the split, when that costs least."""
        if not (self._is_checked_later and self._header):
            return self.split(source)
        with contextlib.suppress(ValueError):  # The check of each row names the fault better than pandas does.
            frame, file = self.split(source), (self.text, self.options["sep"], self._header)
            if layout.is_full(*file, frame) or layout.is_regular(*file):
                return frame
        self._check_rows(self._header)
        return self.split(self.text)

    def columns(self, on_disk: bytes | None = None) -> dict[str, Any]:
        """The columns by name, not yet interpreted.

        If the text is unchanged from `on_disk`, pandas is given the path, which it can read on several cores.
        """
        frame = self._checked_frame(self.path if self.text is on_disk else self.text)
        blank = np.ones(len(frame), dtype=bool)  # Such a row may be bare separators, which `is_regular` lets pass.
        if self._header and all((blank := blank & column.isna().to_numpy()).any() for _, column in frame.items()):
            self.text = layout.checked_rows(self.path, self.text, self.options["sep"], self._header)
            frame = self.split(self.text)
        if not len(frame):
            raise ValueError(f"{self.path} has a header, {list(frame)!r:.80}, but no rows. Check the file.")
        texts = text_columns(frame)
        self.rows = rows_without_totals(self.path, frame, self.totals, texts)
        texts = texts if isinstance(self.rows, slice) else {}  # They have the labels of the rows that were dropped.
        columns: dict[str, Any] = {
            str(name): column if self._is_typed(name, place) else TextColumn(self, column, texts.get(place))
            for place, (name, column) in enumerate(frame.iloc[self.rows].items())
        }
        # pandas calls a second `y` column `y.1`, and a model would silently get the first.
        for name in columns.keys() - {*self._first_cells, *self.options.get("names", ())}:
            if (renamed := re.fullmatch(r"(.+)\.\d+", name)) and renamed[1] in columns:
                columns[renamed[1]] = Repeated()
                del columns[name]
        return by_name((name if name.strip() in columns else name.strip(), x) for name, x in columns.items())

    def _is_typed(self, name: Any, place: int) -> bool:
        """Whether the user chose the column's type, so that it is taken as pandas read it."""
        dtype = self.options.get("dtype") or {}
        return not isinstance(dtype, Mapping) or bool({name, place} & {*dtype, *(self.options.get("converters") or ())})

    def split(self, text: bytes | str, as_text: Any = None) -> pd.DataFrame:
        """Splits the text into cells. NA and the like count as blanks only in a column that starts with numbers."""
        dtype, blanks = self.options.get("dtype") or {}, {}
        for name, is_text in self.is_text.items():
            blanks[name] = self.given_blanks(name)
            if name == as_text:
                dtype = dtype | {name: object}
            elif not is_text:
                blanks[name].update(self.spelling.markers)
        return self._read(text, dtype=dtype or None, na_values=blanks)

    def given_blanks(self, name: Any) -> set[Any]:
        """The empty cell, and what `na_values` lists for the column."""
        own = self.options.get("na_values", [])
        if isinstance(own, Mapping):
            own = own.get(name, own.get(list(self.is_text).index(name), []))
        return {"", *(own if pd.api.types.is_list_like(own) else [own])}

    def without_bare(self, words: list[str]) -> bytes:
        """The text with a blank wherever one of the words fills a cell without quotes."""
        mark, bare = re.escape(self.options["sep"]).encode(), "|".join(map(re.escape, words)).encode()
        cell = rb"(?<![^%s\n]) *+(?:(%s)|(?:%s) *(?=[%s\r\n]))" % (mark, layout.QUOTED, bare, mark)
        return re.sub(cell, lambda match: match[0] if match[1] else b'""', self.text)

    def quotes_blanks(self, word: str) -> bool:
        """Whether the word has quotes even where it is a blank among numbers, or else whether the numbers have."""
        cells = [word] if word in self.blanks_of_numbers else self._first_numbers
        return bool(cells) and self.without_bare(cells) == self.text

    def _read(self, text: bytes | str, **changes: Any) -> pd.DataFrame:
        sep, source = self.options["sep"], io.BytesIO(text) if isinstance(text, bytes) else text
        defaults: dict[str, Any] = {"keep_default_na": False, "index_col": False, "skipinitialspace": sep != " "}
        changes["decimal"] = self.spelling.decimal or "\x01"  # With the mark in doubt, fractions are left as text.
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                warnings.filterwarnings("error", "Length of header", pd.errors.ParserWarning)
                frame = pd.read_csv(source, **defaults | (_EXACT if self._is_c else {}) | self.options | changes)
        except (ValueError, OverflowError, pd.errors.ParserWarning) as error:
            raise ValueError(
                f"Cannot read {self.path} with sep={sep!r}: {str(error).strip():.200}. Look for an unclosed "
                "quote or a ragged row, or set sep=, skiprows=, decimal= or on_bad_lines=."
            ) from None
        return frame.reset_index() if any(name is not None for name in frame.index.names) else frame
