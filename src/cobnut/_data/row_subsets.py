"""Subsets of the data's rows, in which factors keep the codes that they have in the whole table."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from cobnut._data.data import Data
from cobnut._data.data_values import Unparsed, Values


class Table:
    """Data that can be divided into parts by row.

    An entry or a dimension is divided if its length is `rows`. The others are shared by every part. `groups` numbers
    the part of each row. With it, a factor is *nested* if each of its labels occurs in one part only, and each part
    then codes it anew.
    """

    def __init__(self, data: Data, rows: int, groups: np.ndarray | None = None) -> None:
        self._data, self._rows, self._groups = data, rows, groups
        self._values: dict[str, Values] = {}
        self._local: dict[str, np.ndarray | None] = {}

    def values(self, name: str) -> Values:
        if name not in self._values:
            self._values[name] = self._data._values(name)
        return self._values[name]

    def has_rows(self, name: str) -> bool:
        return self._data._entries[name] is not None and self.values(name).array.shape[:1] == (self._rows,)

    def is_nested(self, name: str) -> bool:
        return self._local_codes(name) is not None

    def keep_codes(self, name: str) -> None:
        """From now on the factor keeps the codes of the whole table, even if it is nested."""
        self._local[name] = None

    def own_codes(self, name: str) -> np.ndarray:
        """For each row of a nested factor, its code within its part."""
        local = self._local_codes(name)
        assert local is not None
        return local[self.values(name).array]

    def _local_codes(self, name: str) -> np.ndarray | None:
        """For each code of a nested factor, its code within its part, and then -1 for a blank. None if not nested."""
        values, groups = self.values(name), self._groups
        if groups is None or values.labels is None or values.array.shape != (self._rows,):
            return None
        if name not in self._local:
            owners, filled = np.full(len(values.labels), -1), values.array >= 0
            owners[values.array[filled]] = groups[filled]
            local = pd.Series(owners).groupby(owners).cumcount().to_numpy()
            # If no part has two labels, they are a class that each part is in, and not levels within it.
            is_nested = (owners[values.array[filled]] == groups[filled]).all() and local[owners >= 0].any()
            self._local[name] = np.append(local, -1) if is_nested else None
        return self._local[name]

    def part(self, rows: np.ndarray) -> Data:
        data, part = self._data, Data(self._data)
        part._entries = {name: raw if raw is None else _Rows(self, name, rows) for name, raw in data._entries.items()}
        is_factor = {dim for dim in data._coords if data._entries.get(dim) is not None and self.values(dim).labels}
        part._coords = {
            dim: [labels[row] for row in rows] if len(labels) == self._rows else labels
            for dim, labels in data._coords.items()
            if dim not in is_factor
        }
        return part


class _Rows(Unparsed):
    def __init__(self, table: Table, name: str, rows: np.ndarray) -> None:
        self._table, self._name, self._rows = table, name, rows

    def parse(self, name: str, factor: bool) -> Any:
        values = self._table.values(self._name)
        if not self._table.has_rows(self._name):
            return values
        array, labels = values.array[self._rows], values.labels
        if labels is not None and self._table.is_nested(self._name):
            used = np.unique(array[array >= 0])
            array, labels = np.where(array < 0, -1, np.searchsorted(used, array)), [labels[code] for code in used]
        return dataclasses.replace(values, array=array, labels=labels)
