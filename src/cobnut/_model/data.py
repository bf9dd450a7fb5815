"""`Data`: the named entries that a model receives, and the labels of its dimensions."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from cobnut._model.csv_cells import TextColumn
from cobnut._model.data_files import read_file
from cobnut._model.data_values import Repeated, Values, brief, convert, plain_labels, reorder, shift_down

_SPELLING = ("decimal", "thousands", "na_values", "keep_default_na", "true_values", "false_values")

ROWS = "_row"
"""Ends the name of a dimension that has one label of a factor for each row."""


@dataclass(frozen=True)
class Entry:
    """One entry as a model receives it. A tensor is detached and on the CPU."""

    value: torch.Tensor | int | bool | None
    is_codes: bool = False
    one_based: bool = False
    columns: tuple[str, ...] | None = None  # The names along the last axis of a matrix that came as a data frame.


class Data:
    """Named data for a model. An entry is converted when a model names it, so unused ones cannot fail.

    Args:
        source: A mapping, a data frame, another `Data`, or the path of a CSV, Stan JSON or Parquet file.
        factors: Entries to treat as labels. Like strings and categoricals, they become 0-based codes
            (category order, else sorted; -1 for a blank) and a labelled dimension of the same name.
        one_based: Entries whose indices count from 1. They are shifted down by one.
        coords: Labels by dimension name. For a factor they fix the levels and their order.
        **read_csv: Options of `pandas.read_csv`, which override what is inferred from a CSV file.
    """

    def __init__(
        self,
        source: "Mapping[str, Any] | pd.DataFrame | Data | str | os.PathLike[str] | None",
        *,
        factors: str | Iterable[str] = (),
        one_based: str | Iterable[str] = (),
        coords: Mapping[str, Iterable[Any]] | None = None,
        **read_csv: Any,
    ) -> None:
        self._entries: dict[str, Any]
        self._is_table: bool
        self._entries, self._is_table = _open(source, read_csv)
        self._file: tuple[Any, dict[str, Any]] | None = source._file if isinstance(source, Data) else None
        if isinstance(source, str | os.PathLike) and any(
            isinstance(each, TextColumn) for each in self._entries.values()
        ):
            self._file = source, read_csv
        self._factors: set[str] = self._resolve_all("factors", factors)
        self._one_based: set[str] = self._resolve_all("one_based", one_based)
        self._coords: dict[str, list[Any]] = {}
        if isinstance(source, Data):
            self._factors |= source._factors
            self._one_based |= source._one_based
            self._coords |= source._coords
        if both := sorted(self._factors & self._one_based):
            raise ValueError(
                f"{both[0]!r} is in both factors and one_based. Keep it in factors to number its "
                "distinct values from 0, or in one_based to subtract one from each."
            )
        if not isinstance(coords, Mapping | None):
            raise TypeError(f"coords is {coords!r:.60}; give a mapping from dimension name to labels.")
        for dim, labels in (coords or {}).items():
            self._coords[self._match(dim, self._entries) or dim] = _checked_labels(dim, labels)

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

    def _with_entries(self, entries: Mapping[str, Any]) -> "Data":
        changed = Data(self)
        changed._entries = self._entries | dict(entries)
        return changed

    def _spelling(self) -> dict[str, Any]:
        """The options that say what a CSV file's cells mean, as JSON."""
        options = {name: value for name, value in (self._file[1] if self._file else {}).items() if name in _SPELLING}
        return dict(json.loads(json.dumps(options, default=_as_list)))

    def _read_again(self, spelling: dict[str, Any]) -> "Data":
        """With another file's spelling, if this is a CSV file that was given none of its own."""
        if not (self._file and spelling) or self._spelling():
            return self
        return self._with_entries(read_file(self._file[0], self._file[1] | spelling)[0])

    def _only(self, name: str) -> "Data":
        """That entry as it was given, in the order of its `coords`."""
        return Data({name: self._entries[name]}, coords={name: self._coords[name]} if name in self._coords else None)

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
        values = convert(name, self._entries[name], name in self._factors)
        if name in self._one_based:
            return shift_down(name, values)
        if values.labels is not None and name in self._coords:
            return reorder(name, values, list(self._coords[name]))
        return values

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
        return list(self._coords[name]) if name in self._coords else factor.labels if factor else None


def entry_names(data: Data) -> list[str]:
    """The names of all entries, in the source's order."""
    return list(data._entries)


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
    return Entry(value, values.labels is not None, match in data._one_based, values.columns)


def read_factor(data: Data, name: str) -> Values | None:
    """The codes and labels of the entry called `name`; `None` if there is none, or it holds numbers."""
    match = data._match(name, data._entries)
    return None if match is None else data._factor(match)


def dimension_labels(data: Data, dim: str) -> list[Any] | None:
    """The labels of dimension `dim`, from `coords` or the factor of that name; `None` if it has none."""
    match = data._match(dim, data._entries | data._coords)
    return None if match is None else data._labels(match)


def row_labels(data: Data, dim: str, rows: int) -> list[Any] | None:
    """The label in each row of the factor `dim`, if there is one of that length."""
    values = read_factor(data, dim)
    if not (values and values.labels and values.array.shape == (rows,)):
        return None
    return [values.labels[code] if code >= 0 else None for code in values.array.tolist()]


def labels_in_use(data: Data, dim: str) -> list[Any] | None:
    """Those that some row of the factor `dim` has. `None` if there is no such factor."""
    values = read_factor(data, dim)
    if not values or values.labels is None:
        return None
    return [values.labels[code] for code in np.unique(values.array).tolist() if code >= 0]


def _open(source: Any, read_csv: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The source's unconverted entries, and whether they are the columns of a table."""
    if isinstance(source, str | os.PathLike):
        return read_file(source, read_csv)
    if read_csv:
        raise TypeError(
            f"Data got {brief(list(read_csv))}, but the source is not a CSV file. "
            "Other sources take only factors, one_based and coords."
        )
    if source is None:
        return {}, False
    if isinstance(source, Data):
        return source._entries, source._is_table
    if not isinstance(source, Mapping | pd.DataFrame):
        raise TypeError(
            f"The data are of type {type(source).__name__}. Give a mapping such as {{'y': values}}, "
            "a pandas data frame, or the path of a CSV or JSON file."
        )
    entries: dict[str, Any] = {}
    for name, raw in source.items():
        entries[str(name)] = Repeated() if str(name) in entries else raw
    return entries, isinstance(source, pd.DataFrame)


def _as_list(value: Any) -> Any:
    return np.asarray(list(value) if isinstance(value, set) else value).tolist()


def _loose(name: str) -> str:
    unbracketed = re.sub(r"[()\[\]]", " ", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_.-]+", "_", unbracketed.strip().casefold())


def _checked_labels(dim: str, labels: Iterable[Any]) -> list[Any]:
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"coords[{dim!r}] is {labels!r:.60}; give a list of labels in order, or a range.")
    plain = plain_labels(labels)
    repeats = pd.Index(plain, dtype=object).duplicated()
    if repeats.any():
        raise ValueError(f"coords[{dim!r}] repeats {plain[repeats.argmax()]!r}; give each label once.")
    return plain
