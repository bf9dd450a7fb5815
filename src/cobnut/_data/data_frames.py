"""The entries of a data frame or of an xarray Dataset."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from cobnut._data.data_values import Repeated, clean_label, plain_labels
from cobnut._data.total_rows import rows_without_totals


def by_name(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, raw in pairs:
        entries[str(name)] = Repeated() if str(name) in entries else raw
    return entries


def frame_entries(source: str, frame: pd.DataFrame, totals: str) -> dict[str, Any]:
    """Its columns, and the levels of its index that have names of their own."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return by_name(frame.iloc[rows_without_totals(source, frame, totals)].items())


def dataset_entries(dataset: Any) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Its variables and coordinates, and the labels of each dimension whose coordinate has no repeats."""
    entries = by_name((name, dataset[name]) for name in (*dataset.data_vars, *dataset.coords))
    indexes = {str(dim): dataset.indexes[dim] for dim in dataset.dims if dim in dataset.indexes}
    coords = {dim: [*map(clean_label, index)] for dim, index in indexes.items() if index.nlevels == 1}
    return entries, {dim: labels for dim, labels in coords.items() if len(set(plain_labels(labels))) == len(labels)}
