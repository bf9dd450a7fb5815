"""Opening a local data file, and reading Stan's JSON format."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cobnut._model.csv_files import read_table
from cobnut._model.data_values import Repeated, Unparsed, brief

_NON_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
# Strings are matched too, so that an Inf inside one is stepped over.
_STRING_OR_INF = re.compile(r'("(?:[^"\\]|\\.)*")|\bInf\b')


def read_file(source: str | os.PathLike[str], options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """A file's unconverted entries, and whether it is a table. Any name but JSON's or Parquet's means CSV."""
    if re.match(r"[A-Za-z][\w+.-]+://", os.fspath(source)):
        raise ValueError(f"{source} is a URL, but only local files are read. Download it first.")
    path = Path(source).expanduser()
    options = dict(options)
    if path.suffix.lower() in (".parquet", ".pq"):
        _refuse_options(path, options)
        return _read_parquet(path), True
    text = _read_text(path, options.pop("encoding", None) or "utf-8", options.pop("encoding_errors", None))
    if not text or text.isspace():
        raise ValueError(f"{path} is empty. Give a CSV file with a header row, or a JSON object.")
    if path.suffix.lower() != ".json":
        return read_table(str(path), text, options), True
    _refuse_options(path, options)
    return _read_json(path, text), False


def _refuse_options(path: Path, options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"Data got {brief(list(options))}, which apply to CSV files, not to {path}.")


def _read_parquet(path: Path) -> dict[str, Any]:
    try:
        frame = pd.read_parquet(path, engine="pyarrow")
    except ImportError:
        raise ValueError(f"Reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a sound Parquet file ({error}). Save or copy it again.") from None
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return {str(name): column for name, column in (frame.reset_index(named) if named else frame).items()}


def _read_text(path: Path, encoding: str, errors: str | None) -> str:
    problem = (
        f"{path} is not {encoding} text. Save it as UTF-8 CSV or JSON, or give its encoding, such as "
        "encoding='cp1252' or encoding='utf-16'. Read a workbook or an archive with pandas first."
    )
    try:
        text = path.read_text(encoding=encoding, errors=errors)
    except UnicodeError as error:
        raise ValueError(problem + _first_undecodable(error)) from error
    except LookupError as error:
        raise ValueError(f"Cannot read {path}: {error}. Try encoding='utf-8' or 'cp1252'.") from None
    if "\0" in text:
        raise ValueError(problem)
    return text.removeprefix("\ufeff")


def _first_undecodable(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    lines = error.object[: error.start].split(b"\n")
    sep = max((b"\t", b";", b","), key=lines[0].count)
    names, column = lines[0].decode(errors="replace").split(sep.decode()), lines[-1].count(sep)
    where = f", in column {names[column].strip()!r:.60}" if lines[1:] and column < len(names) else ""
    return f" The first such byte is {error.object[error.start]:#x}, on line {len(lines)}{where}."


@dataclass(frozen=True)
class _JsonValue(Unparsed):
    """A value in which Stan may have spelled NaN or infinity as a string."""

    value: Any

    def parse(self, name: str, factor: bool) -> Any:
        cells = np.array(self.value, dtype=object)
        words = [cell for cell in cells.flat if isinstance(cell, str)]
        if not words or not all(map(_NON_FINITE.fullmatch, words)):
            return self.value
        return np.frompyfunc(lambda cell: float(cell) if isinstance(cell, str) else cell, 1, 1)(cells)


def _read_json(path: Path, text: str) -> dict[str, Any]:
    if "Inf" in text:
        text = _STRING_OR_INF.sub(lambda match: match[1] or "Infinity", text)
    try:
        entries = json.loads(text, object_pairs_hook=_mark_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct the file there.") from None
    if not isinstance(entries, dict):
        raise ValueError(f'{path} must hold one JSON object, such as {{"N": 2, "y": [0.5, 1.5]}}.')
    return {name: _JsonValue(x) if isinstance(x, list | str) else x for name, x in entries.items()}


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in pairs:
        entries[name] = Repeated() if name in entries else value
    return entries
