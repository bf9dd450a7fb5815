"""The data sets that one column divides a table into."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._data.data import Data, as_given, entry_names, find_entry, read_values
from cobnut._data.data_values import brief, locate
from cobnut._data.rereading import with_factor
from cobnut._data.row_subsets import Table
from cobnut._model.running import BoundModel, ModelFunction
from cobnut._stan.paths import refuse_program


class DataSets:
    """They are numbered in the order of `labels`. Each keeps its rows in the table's order."""

    def __init__(self, function: ModelFunction, data: Any, by: str, dtype: torch.dtype) -> None:
        data = Data(data)
        if not isinstance(by, str) or (column := find_entry(data, by)) is None:
            raise ValueError(f"by={by!r} is not in the data. Choose one of {brief(entry_names(data), 100)}.")
        labelled = with_factor(data, column)
        keys = read_values(labelled, column)
        if keys.array.ndim != 1 or not keys.array.size:
            raise ValueError(f"by={by!r} has shape {keys.array.shape}. Give a column with a label for each row.")
        if (blank := keys.array < 0).any():
            raise ValueError(f"by={by!r} is blank{locate(blank)[1]}. Fill it in, or delete the row.")
        used, self.owners, self.counts = np.unique(keys.array, return_inverse=True, return_counts=True)
        self.labels = [(keys.labels or [])[code] for code in used]
        self.labels_as_given = as_given(labelled, column, self.labels)
        self._order, self._starts = self.owners.argsort(kind="stable"), self.counts.cumsum() - self.counts
        self.function, self.dtype, self.table = function, dtype, Table(data, len(self.owners), self.owners)
        refuse_program(function, "sample_many cannot divide a Stan program's data. Call cn.sample for each data set.")
        self.whole = BoundModel(function, data, dtype)
        columns = {
            name: str(find_entry(data, name)) for name, entry in self.whole.entries.items() if entry.value is not None
        }
        self.columns = {name: column for name, column in columns.items() if self.table.has_rows(column)}

    def rows(self, numbers: np.ndarray, length: int | None = None) -> np.ndarray:
        """For each, its rows in the table, with the last repeated up to `length`."""
        counts = self.counts[numbers, None]
        return self._order[self._starts[numbers, None] + np.arange(length or counts.max()).clip(max=counts - 1)]

    def bound(self, number: int, length: int | None = None, function: ModelFunction | None = None) -> BoundModel:
        data = self.table.part(self.rows(np.array([number]), length)[0])
        return BoundModel(function or self.function, data, self.dtype)

    def stack(self, name: str, rows: np.ndarray) -> Tensor:
        """The entry, for each data set."""
        if self.table.is_nested(self.columns[name]):
            return torch.from_numpy(self.table.own_codes(self.columns[name])[rows])
        return torch.as_tensor(self.whole.entries[name].value)[torch.from_numpy(rows)]

    def level_counts(self, dim: str) -> np.ndarray | None:
        """How many labels each data set has, if that dimension is a factor that each codes for itself."""
        column = find_entry(self.whole.data, dim)
        if column is None or not (self.table.has_rows(column) and self.table.is_nested(column)):
            return None
        return np.maximum.reduceat(self.table.own_codes(column)[self._order], self._starts) + 1
