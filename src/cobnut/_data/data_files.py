"""Opens a local data file: unpacks it, and turns it into UTF-8 text for the reader of its format."""

import bz2
import csv
import gzip
import io
import lzma
import math
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from cobnut._data.csv_files import CsvFile
from cobnut._data.data_frames import frame_entries
from cobnut._data.data_values import brief
from cobnut._data.json_files import read_json
from cobnut._data.threads import map_in_threads

_MIB = 2**20
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


def read_file(source: str | os.PathLike[str], options: dict[str, Any], totals: str) -> tuple[dict[str, Any], bool]:
    """A file's unconverted entries, and whether it is a table. A name that tells no other format means CSV."""
    if re.match(r"[A-Za-z][\w+.-]+://", os.fspath(source)):
        raise ValueError(f"{source} is a URL, but only local files are read. Download it first.")
    path, options = Path(source).expanduser(), dict(options)
    if path.suffix.lower() in (".parquet", ".pq"):
        _refuse_options(path, options)
        return frame_entries(str(path), _read_parquet(path), totals), True
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        text = _sheet_as_csv(path, options.pop("sheet_name", None))
        return CsvFile(str(path), text, options | {"sep": ","}, totals).columns(), True
    raw, suffix = _unpack(path)
    encoding, errors = options.pop("encoding", None), options.pop("encoding_errors", None)
    if suffix == ".json":
        _refuse_options(path, options)
        return read_json(str(path), _content(path, _as_utf8(path, raw, encoding, errors))), False
    on_disk = raw if path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file() else None
    if not (encoding or errors or b"\0" in raw):
        # pandas refuses a cell that is not UTF-8, so the usual file need not be decoded beforehand.
        try:
            return CsvFile(str(path), _content(path, raw), options, totals).columns(on_disk), True
        except ValueError:
            if _is_utf8(raw):
                raise
    text = _content(path, _as_utf8(path, raw, encoding, errors))
    return CsvFile(str(path), text, options, totals).columns(on_disk), True


def _content(path: Path, text: bytes) -> bytes:
    """The text without a byte order mark. It must not be empty."""
    if not (text := text.removeprefix(b"\xef\xbb\xbf")) or text.isspace():
        raise ValueError(f"{path} is empty. Give a CSV file with a header row, or a JSON object.")
    return text


def _refuse_options(path: Path, options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"Data got {brief(list(options))}, which apply to CSV files, not to {path}.")


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, engine="pyarrow")
    except ImportError:
        raise ValueError(f"Reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a sound Parquet file ({error}). Save or copy it again.") from None


def _size_limit(packed: bytes) -> int:
    """How large the content of a packed file may be."""
    return min(max(100 * len(packed), 64 * _MIB), 1024 * _MIB)


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{path} unpacks to more than {limit // _MIB} MiB. The limit is 100 times its own size, at least 64 MiB "
            "and at most 1 GiB. If it is sound, save it as a plain CSV or JSON file."
        )


def _read_bytes(path: Path) -> bytes:
    """Reads a long file in pieces, on several cores, since most of the cost is the first touch of new memory."""
    size, step = path.stat().st_size, 4 * _MIB
    if size <= step:  # A pipe has no size.
        return path.read_bytes()
    content = io.BytesIO(bytes(size))

    def read_piece(start: int) -> int:
        with path.open("rb") as file:
            file.seek(start)
            return file.readinto(view[start : start + step])

    with content.getbuffer() as view:
        count = sum(map_in_threads(read_piece, range(0, size, step)))
    return content.getvalue()[:count]


def _unpack(path: Path) -> tuple[bytes, str]:
    """The content, and the suffix that tells its format."""
    raw, suffix, name = _read_bytes(path), path.suffix.lower(), path.stem
    openers: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    if suffix not in (*openers, ".zip"):
        return raw, suffix
    try:
        if suffix == ".zip":
            archive = zipfile.ZipFile(io.BytesIO(raw))
            names = [each for each in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", each)]
            if len(names) != 1:
                raise ValueError(f"{path} holds the files {brief(names)}. Unpack it, and give one of them.")
            name = names[0]
        with archive.open(name) if suffix == ".zip" else openers[suffix](io.BytesIO(raw)) as file:
            content = file.read(_size_limit(raw) + 1)
    except _DAMAGE as error:
        raise ValueError(f"Cannot unpack {path}: {error}. Save or copy it again.") from None
    _check_size(path, len(content), _size_limit(raw))
    return content, Path(name).suffix.lower()


def _as_utf8(path: Path, raw: bytes, encoding: str | None, errors: str | None) -> bytes:
    if encoding or errors:
        try:
            raw = raw.decode(encoding or "utf-8", errors or "strict").encode()
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"Cannot read {path}: {error}. Give another encoding=, or leave it out.") from None
    elif not _is_utf8(raw):
        readings = charset_normalizer.from_bytes(raw, cp_isolation=["utf_16", "cp1252"], threshold=math.inf)
        raw = next((str(each).encode() for each in readings if each.bom or each.chaos < 0.2), b"\0")
    if b"\0" in raw:
        raise ValueError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Give its encoding, such as encoding='cp1251', "
            "or save it as UTF-8 CSV or as xlsx."
        )
    return raw


def _is_utf8(raw: bytes) -> bool:
    try:
        raw.decode()
    except UnicodeDecodeError:
        return False
    return True


def _sheet_as_csv(path: Path, sheet_name: str | int | None) -> bytes:
    """As CSV, a sheet is read by the same rules as any other table."""
    import openpyxl  # It takes a quarter of a second to import.

    raw = path.read_bytes()
    try:
        _check_size(path, sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(raw)).infolist()), _size_limit(raw))
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which are no data.
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True, keep_links=False)
            rows = _filled_rows(path, _choose_sheet(path, book.worksheets, sheet_name), _size_limit(raw))
    except (*_DAMAGE, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is not a sound workbook ({error}). Save or copy it again.") from None
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text).writerows(row + [None] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def _choose_sheet(path: Path, sheets: list[Any], wanted: str | int | None) -> Any:
    """By default the first that holds numbers, unless another has the same header and may hold more of the rows."""
    headers, has_numbers = {}, {}
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state a wrong size.
        rows = [[cell for cell in row if cell is not None] for row in sheet.iter_rows(max_row=20, values_only=True)]
        headers[sheet] = max(rows, key=len, default=[])
        has_numbers[sheet] = any(isinstance(cell, int | float) for row in rows for cell in row)
    first = max(sheets, key=lambda sheet: (has_numbers[sheet], bool(headers[sheet])))
    chosen = [
        sheet
        for number, sheet in enumerate(sheets)
        if (headers[sheet] == headers[first] if wanted is None else wanted in (number, sheet.title))
    ]
    if len(chosen) != 1:
        raise ValueError(f"{path} has the sheets {brief([each.title for each in sheets])}. Choose with sheet_name=.")
    return chosen[0]


def _filled_rows(path: Path, sheet: Any, limit: int) -> list[list[Any]]:
    rows: list[list[Any]] = []
    characters = width = 0
    for row in sheet.iter_rows(values_only=True):
        rows.append(list(row))
        characters, width = characters + sum(len(cell) for cell in row if isinstance(cell, str)), max(width, len(row))
        # An empty cell takes no room in the file, but a pointer in memory.
        _check_size(path, characters + 8 * len(rows) * (width + 8), limit)
    return rows
