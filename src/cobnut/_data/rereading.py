"""The same `Data` with other entries or options, and the options that a fit keeps in order to read new rows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cobnut._data.csv_cells import TextColumn
from cobnut._data.csv_files import CsvFile
from cobnut._data.data import Data
from cobnut._data.data_values import convert
from cobnut._data.dates import are_times

_CSV_SPELLING = ("decimal", "thousands", "na_values", "keep_default_na", "true_values", "false_values")


def with_entries(data: Data, entries: Mapping[str, Any]) -> Data:
    """A copy in which these entries are added or replaced."""
    changed = Data(data)
    changed._entries = data._entries | dict(entries)
    return changed


def with_factor(data: Data, name: str) -> Data:
    """A copy in which the values of that entry are labels, even if they count from 1."""
    refuse_blank_marker(data, name)
    changed = Data(data)
    changed._factors, changed._one_based = data._factors | {name}, data._one_based - {name}
    return changed


def refuse_blank_marker(data: Data, name: str, levels: Sequence[Any] = ()) -> None:
    """Asks about a bare NA or the like in a file's column that is about to be read as a factor with these `levels`."""
    if isinstance(column := data._entries[name], TextColumn) and name not in data._coords:
        labels = convert(name, column, True).labels or []
        if not are_times([*labels, *levels]):
            column.refuse_blank_marker(name, labels, name in data._factors, levels)


def has_date_options(data: Data) -> bool:
    return bool(data._dates)


def spelling_of(data: Data) -> dict[str, Any]:
    """The options that say how numbers, blanks, booleans and dates are written, as JSON."""
    csv_options = data._file.options if data._file else {}
    options = {name: value for name, value in csv_options.items() if name in _CSV_SPELLING}
    options |= {name: value for name, value in data._dates.items() if name != "dayfirst"}
    if len(data._orders_used) == 1:
        options["usually_dayfirst"] = min(data._orders_used)
    return dict(json.loads(json.dumps(options, default=_as_list)))


def as_new_rows(data: Data, spelling: dict[str, Any], one_based: Iterable[str]) -> Data:
    """A copy that is read with the `spelling` and `one_based` of a fit's data, unless it has options of its own."""
    changed = Data(data, one_based=[name for name in one_based if name not in data._zero_based])
    changed._dates = {name: value for name, value in spelling.items() if name not in _CSV_SPELLING} | data._dates
    changed._is_new_rows = True
    options = {name: value for name, value in spelling.items() if name in _CSV_SPELLING}
    if (file := data._file) and options and not file.options.keys() & _CSV_SPELLING:
        changed._entries = data._entries | CsvFile(file.path, file.text, file.options | options, file.totals).columns()
    return changed


def _as_list(value: Any) -> Any:
    return np.asarray(list(value) if isinstance(value, set) else value).tolist()
