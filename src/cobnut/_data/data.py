"""`Data`: the named entries that a model receives, and the labels of its dimensions."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import torch

from cobnut._data.csv_cells import TextColumn
from cobnut._data.csv_files import CsvFile
from cobnut._data.data_files import read_file
from cobnut._data.data_frames import by_name, dataset_entries, frame_entries
from cobnut._data.data_values import Values, as_pandas, brief, convert, plain_labels, shift_down
from cobnut._data.dates import DateSpelling, in_time_order, iso_labels, orders_shown, read_dates
from cobnut._data.label_matching import find_by_spelling, find_labels, reorder

ROWS = "_row"
"""Ends the name of a dimension that has one label of a factor for each row."""


@dataclass(frozen=True)
class Entry:
    """One entry as a model receives it. A tensor is detached and on the CPU."""

    value: torch.Tensor | int | bool | None
    is_codes: bool = False
    one_based: bool = False
    columns: tuple[str, ...] | None = None  # The names along the last axis of a matrix that came as a data frame.
    may_count_from_one: bool = False  # It is from Stan's JSON, has no 0, and nothing says where it counts from.


class Data:
    """Named data for a model. An entry is converted when a model names it, so unused ones cannot fail.

    Args:
        source: A mapping, a pandas, Polars or Arrow table, an xarray Dataset, another `Data`, or the path of a CSV,
            xlsx, Stan JSON or Parquet file.
        factors: Entries to treat as labels. Like strings, dates and categoricals, they become 0-based codes
            (category order, the order of time, else sorted; -1 for a blank) and a labelled dimension of the same name.
        one_based: Entries whose indices count from 1. They are shifted down by one.
        zero_based: Indices that count from 0, though they have no 0 in a JSON file, or a fit's counted from 1.
        coords: Labels by dimension name. For a factor they fix the levels and their order.
        totals: What to do with a table's rows that total other rows: "error", "drop" or "keep".
        parse_dates: Entries that must be dates, or `False` to take no label for a date.
        dayfirst: Whether 1/2/2024 is the first of February. By default the data must show it.
        date_format: A `strftime` format for dates in an unusual spelling, or one for each entry by name.
        **read_csv: Options of `pandas.read_csv`, which override what is inferred; `sheet_name` for a workbook.
    """

    def __init__(
        self,
        source: Any,
        *,
        factors: str | Iterable[str] = (),
        one_based: str | Iterable[str] = (),
        zero_based: str | Iterable[str] = (),
        coords: Mapping[str, Iterable[Any]] | None = None,
        totals: str = "error",
        parse_dates: bool | str | Iterable[str | int] | None = None,
        dayfirst: bool | None = None,
        date_format: str | Mapping[str, str] | None = None,
        **read_csv: Any,
    ) -> None:
        self._entries: dict[str, Any]
        self._is_table: bool
        self._entries, self._is_table, own_coords = _open(source, read_csv, totals)
        columns = (each for each in self._entries.values() if isinstance(each, TextColumn))
        self._file: CsvFile | None = next((column.file for column in columns), None)
        self._factors: set[str] = self._resolve_all("factors", factors)
        self._one_based: set[str] = self._resolve_all("one_based", one_based)
        self._zero_based: set[str] = self._resolve_all("zero_based", zero_based)
        self._dates: dict[str, Any] = self._date_options(parse_dates, dayfirst, date_format)
        self._last_dates: dict[str, tuple[Values, Values]] = {}
        self._orders_used: set[bool] = set()  # The values of `dayfirst` with which entries have been read.
        self._is_new_rows: bool = (
            isinstance(source, Data) and source._is_new_rows
        )  # Their indices count as the fit's did.
        self._coords: dict[str, list[Any]] = {}
        self._coords_as_given: dict[str, dict[Any, Any]] = {}
        if isinstance(source, Data):
            self._file, self._dates = source._file, source._dates | self._dates
            self._factors |= source._factors
            self._one_based |= source._one_based
            self._zero_based |= source._zero_based
            self._coords |= source._coords
            self._coords_as_given |= source._coords_as_given
        if both := sorted(self._factors & self._one_based):
            raise ValueError(
                f"{both[0]!r} is in both factors and one_based. Keep it in factors to number its "
                "distinct values from 0, or in one_based to subtract one from each."
            )
        if both := sorted(self._zero_based & self._one_based):
            raise ValueError(f"{both[0]!r} is in both zero_based and one_based. Keep it in one of them.")
        if not isinstance(coords, Mapping | None):
            raise TypeError(f"coords is {coords!r:.60}; give a mapping from dimension name to labels.")
        for dim, labels in (own_coords | dict(coords or {})).items():
            name, given = self._match(dim, self._entries) or dim, _checked_labels(dim, labels)
            self._coords[name], self._coords_as_given[name] = list(given), given

    @property
    def coords(self) -> dict[str, list[Any]]:
        """Labels by dimension name: those of every factor, and those that were given."""
        found = {}
        for name in self._entries:
            try:
                labels = self._labels(name)
            except ValueError:
                if name in self._factors or name in self._coords:
                    raise
                continue
            if labels is not None:
                found[name] = labels
        return found | {dim: list(labels) for dim, labels in self._coords.items()}

    def __repr__(self) -> str:
        parts = {"factors": self._factors, "one_based": self._one_based, "coords": set(self._coords)}
        options = "".join(f", {option}={brief(sorted(names))}" for option, names in parts.items() if names)
        return f"Data({brief(list(self._entries))}{options})"

    def _date_options(self, parse_dates: Any, dayfirst: bool | None, date_format: Any) -> dict[str, Any]:
        """The options for dates that the user gave, as JSON."""
        if not isinstance(parse_dates, bool | None):
            names = dict(enumerate(self._entries))  # pandas also takes a column's position.
            listed = [parse_dates] if isinstance(parse_dates, str) else [names.get(x, x) for x in parse_dates]
            parse_dates = sorted(self._resolve_all("parse_dates", listed))
        if isinstance(date_format, Mapping):
            date_format = {self._resolve_all("date_format", name).pop(): each for name, each in date_format.items()}
        options = {"parse_dates": parse_dates, "dayfirst": dayfirst, "date_format": date_format}
        return {name: value for name, value in options.items() if value is not None}

    def _match(self, name: str, known: Iterable[str]) -> str | None:
        """The known name that `name` means. Only tables are matched loosely: elsewhere N and n differ."""
        names = list(known)
        if name in names:
            return name
        close = [other for other in names if self._is_table and _loose(other) == _loose(name)]
        if len(close) > 1:
            raise ValueError(f"{name!r} could mean any of {brief(close)}. Use one exactly, or rename them.")
        return close[0] if close else None

    def _resolve_all(self, option: str, names: str | Iterable[str]) -> set[str]:
        resolved = set()
        for name in [names] if isinstance(names, str) else names:
            match = self._match(str(name), self._entries)
            if match is None:
                raise ValueError(
                    f"{option} names {name!r}, which is not in the data. "
                    f"Choose from {brief(list(self._entries), limit=100)}."
                )
            resolved.add(match)
        return resolved

    def _values(self, name: str) -> Values:
        values = self._own_values(name, self._coords.get(name))
        if name in self._one_based:
            return shift_down(name, values)
        if values.labels is not None and name in self._coords:
            return reorder(name, values, list(self._coords[name]))
        return values

    def _own_values(self, name: str, levels: list[Any] | None = None) -> Values:
        """The entry with its own labels, before `coords` reorders them.

        Labels that all match `levels` as they are spelled are not parsed as dates.
        """
        named = self._dates.get("parse_dates", True)
        required = isinstance(named, list) and name in named
        values = convert(name, self._entries[name], required or name in self._factors)
        is_settled = levels is not None and None not in find_by_spelling(values.labels or [], levels)
        if (required or values.alphabetical) and named is not False and not is_settled:
            values = self._as_dates(name, values, required)
        is_declared = levels is not None or self._is_new_rows
        if values.labels and not is_declared and isinstance(column := self._entries[name], TextColumn):
            column.refuse_blank_marker(name, values.labels, name in self._factors)
        if values.dayfirst is not None:
            self._orders_used.add(values.dayfirst)
        return values

    def _as_dates(self, name: str, values: Values, required: bool) -> Values:
        """The factor in the order of time. This is cached, since it is asked for often and dates are slow to parse."""
        text, dates = self._last_dates.get(name, (None, values))
        if text is None or text.labels != values.labels or not np.array_equal(text.array, values.array):
            formats = self._dates.get("date_format")
            date_format = formats.get(name) if isinstance(formats, dict) else formats
            spelling = DateSpelling(self._dates.get("dayfirst"), self._usually_dayfirst, date_format, required)
            dates = in_time_order(name, values, spelling)
            self._last_dates[name] = values, dates
        return dates

    def _usually_dayfirst(self) -> bool | None:
        """Whether the day comes first in the other entries; or, if none shows that, in the data that were fitted."""
        shown: set[bool] = set()
        for name, raw in self._entries.items():
            with contextlib.suppress(ValueError):
                if not isinstance(raw, torch.Tensor | None):
                    shown |= orders_shown(convert(name, raw, name in self._factors).labels or []).keys()
        if not shown:
            return self._dates.get("usually_dayfirst")
        return shown.pop() if len(shown) == 1 else None

    def _factor(self, name: str) -> Values | None:
        """The entry, if it holds codes."""
        raw = self._entries.get(name)
        # A tensor has no labels of its own, and finding that out should not copy it from its device.
        if raw is None or (isinstance(raw, torch.Tensor) and name not in self._factors):
            return None
        values = self._values(name)
        return None if values.labels is None else values

    def _labels(self, name: str) -> list[Any] | None:
        factor = self._factor(name)
        if name in self._coords:
            return list(self._coords[name])
        return factor.labels if factor else None


def entry_names(data: Data) -> list[str]:
    """The names of all entries, in the source's order."""
    return list(data._entries)


def find_entry(data: Data, name: str) -> str | None:
    """The source's own name for the entry called `name`, which a table may spell loosely; `None` if there is none."""
    return data._match(name, data._entries)


def raw_entry(data: Data, own_name: str) -> Any:
    """An entry as the source holds it, before conversion. `own_name` is from `find_entry`."""
    return data._entries[own_name]


def read_values(data: Data, own_name: str) -> Values:
    """An entry as a NumPy array, with its labels if it has any. `own_name` is from `find_entry`."""
    return data._values(own_name)


def column_lengths(data: Data) -> list[int]:
    """The length of each column, if the source is a table."""
    columns = data._entries.values() if data._is_table else ()
    return [len(column) for column in columns if isinstance(column, Sized)]


def read_entry(data: Data, name: str, dtype: torch.dtype) -> Entry | None:
    """The entry called `name`, or `None` if there is none.

    Floats arrive in `dtype`, integers and codes as int64, and booleans as bool. An integer or boolean
    scalar is a Python value; a float scalar is a tensor of no dimensions.
    """
    match = data._match(name, data._entries)
    if match is None:
        return None
    if data._entries[match] is None:
        return Entry(None)
    values = data._values(match)
    # A copy, because torch takes neither negative strides nor read-only memory.
    tensor = torch.from_numpy(np.array(values.array, order="C"))
    value: torch.Tensor | int = tensor
    if tensor.is_floating_point():
        value = tensor.to(dtype)
    elif tensor.ndim == 0:
        value = values.array.item()
    in_doubt = values.may_count_from_one and match not in data._zero_based and not data._is_new_rows
    is_codes, one_based = values.labels is not None, match in data._one_based
    return Entry(value, is_codes, one_based, values.columns, in_doubt)


def read_factor(data: Data, name: str) -> Values | None:
    """The codes and labels of the entry called `name`; `None` if there is none, or it holds numbers."""
    match = data._match(name, data._entries)
    return None if match is None else data._factor(match)


def dimension_labels(data: Data, dim: str) -> list[Any] | None:
    """The labels of dimension `dim`, from `coords` or the factor of that name; `None` if it has none."""
    match = data._match(dim, data._entries | data._coords)
    return None if match is None else data._labels(match)


def listed_labels(data: Data, dim: str) -> list[Any] | None:
    """The labels that `coords` lists for dimension `dim`; `None` if it lists none."""
    match = data._match(dim, data._coords)
    return None if match is None else data._coords[match]


def was_named_a_factor(data: Data, own_name: str) -> bool:
    return own_name in data._factors or own_name in data._coords


def was_given_coords(data: Data, dim: str) -> bool:
    """Whether `coords` named `dim`, for these data or for the table that they are a part of."""
    return data._match(dim, data._coords_as_given) is not None


def row_labels(data: Data, dim: str, rows: int) -> list[Any] | None:
    """The label in each row of the factor `dim`, if there is one of that length."""
    values = read_factor(data, dim)
    if not (values and values.labels and values.array.shape == (rows,)):
        return None
    return [values.labels[code] if code >= 0 else None for code in values.array.tolist()]


def unknown_labels(data: Data, dim: str, levels: list[Any]) -> list[Any] | None:
    """The labels that occur in the factor `dim` but not in `levels`. `None` if there is no such factor."""
    if (name := data._match(dim, data._entries)) is None or data._entries[name] is None:
        return None
    values = data._values(name) if name in data._coords else data._own_values(name, levels)
    if values.labels is None:
        return None
    found = find_labels(values.labels, levels, values.dayfirst)
    return [values.labels[code] for code in np.unique(values.array).tolist() if code >= 0 and found[code] is None]


def as_given(data: Data, dim: str, labels: list[Any]) -> list[Any]:
    """Labels of dimension `dim` as the source spelled them. A store's digest of its data uses these."""
    name = data._match(dim.removesuffix(ROWS), data._entries | data._coords) or dim
    factor = None if name in data._coords else data._factor(name)
    given = factor.given if factor else data._coords_as_given.get(name, {})
    return [given.get(label, label) for label in labels]


def _open(source: Any, read_csv: dict[str, Any], totals: str) -> tuple[dict[str, Any], bool, dict[str, list[Any]]]:
    """The source's unconverted entries, whether they are the columns of a table, and the labels of its dimensions."""
    if isinstance(source, str | os.PathLike):
        return *read_file(source, read_csv, totals), {}
    if read_csv:
        raise TypeError(f"Data got {brief(list(read_csv))}, but the source is not a CSV file. Leave that out.")
    if isinstance(source, Data):
        return source._entries, source._is_table, {}
    if (xarray := sys.modules.get("xarray")) and isinstance(source, xarray.Dataset):  # It is slow to import.
        entries, coords = dataset_entries(source)
        return entries, False, coords
    if isinstance(source, Mapping | None):
        return by_name((source or {}).items()), False, {}
    if isinstance(frame := as_pandas(source), pd.DataFrame):
        return frame_entries("the data frame", frame, totals), True, {}
    raise TypeError(
        f"The data are of type {type(source).__name__}. Give a mapping such as {{'y': values}}, a data frame, "
        "an xarray Dataset, or the path of a CSV, xlsx, JSON or Parquet file."
    )


def _loose(name: str) -> str:
    unbracketed = re.sub(r"[()\[\]]", " ", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_.-]+", "_", unbracketed.strip().casefold())


def _checked_labels(dim: str, labels: Iterable[Any]) -> dict[Any, Any]:
    """The labels in order, each with its spelling as given. Only dates that are not text change."""
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"coords[{dim!r}] is {labels!r:.60}; give a list of labels in order, or a range.")
    items = labels.tolist() if isinstance(labels, torch.Tensor) else list(labels)
    plain = given = plain_labels(items)
    if all(isinstance(x, date | np.datetime64) for x in items):
        moments, _ = read_dates(dim, given, DateSpelling())
        plain = iso_labels(moments) if moments and all(moments) else given
    repeats = pd.Index(plain, dtype=object).duplicated()
    if repeats.any():
        raise ValueError(f"coords[{dim!r}] repeats {plain[repeats.argmax()]!r}; give each label once.")
    return dict(zip(plain, given, strict=True))
