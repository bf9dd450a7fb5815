"""A dimension's labels as an xarray coordinate, as a netCDF variable, and exactly as JSON."""

import datetime as dt
import math
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd


def as_coordinate(labels: list[Any]) -> Any:
    """An index that selects by the labels as they were given."""
    kinds = set(map(type, labels))
    # pandas would turn [1, 2.5] into floats, and its Arrow strings cannot hold every Python string.
    dtype = object if len(kinds) > 1 or kinds == {str} else None
    return pd.Index(labels, dtype=dtype, tupleize_cols=False)


def as_netcdf(labels: list[Any]) -> np.ndarray:
    """Numbers, booleans and zoneless times as themselves, and anything else as text."""
    dtype = as_coordinate(labels).dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufM":
        return as_coordinate(labels).to_numpy()
    text = [str(label).replace("\0", "\\x00").encode(errors="backslashreplace").decode() for label in labels]
    return np.array(text, dtype=object)


def encode(label: Any) -> Any:
    """A JSON value: the label itself where JSON has its type, else [type name, parts...]."""
    kind = type(label)
    if label is None or kind in (str, int, bool) or (kind is float and math.isfinite(label)):
        return label
    if isinstance(label, np.generic) and label.dtype.kind in "biufUMm":
        value = label.astype(np.int64) if label.dtype.kind in "Mm" else label
        return ["numpy", label.dtype.str, encode(value.item() if label.dtype.kind != "f" else float(value))]
    if kind in _CODECS:
        return [kind.__name__, *_CODECS[kind][0](label)]
    # Losing a label's type is better than losing the draws.
    warnings.warn(f"Labels of type {kind.__name__} are saved as text, and will load as str.", stacklevel=2)
    return str(label)


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind == "numpy":
        # A type can be of any size, so a file's word for it is taken only where that is small.
        dtype = np.dtype(parts[0])
        if dtype.kind not in "biufUMm":
            raise ValueError(f"a label has the NumPy type {parts[0]!r}, which cobnut does not save")
        return np.array(decode(parts[1])).astype(str if dtype.kind == "U" else dtype)[()]
    return _DECODERS[kind](*parts)


def encode_all(coords: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {dim: list(map(encode, given)) for dim, given in coords.items()}


def decode_all(saved: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {dim: list(map(decode, values)) for dim, values in saved.items()}


def _zone(moment: dt.datetime) -> str | None:
    """The zone's name, from zoneinfo or pytz. The ISO text holds only its offset."""
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


# For each type: label -> parts, and parts -> label.
_CODECS: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    float: (lambda x: [repr(x)], float),
    Decimal: (lambda x: [str(x)], Decimal),
    bytes: (lambda x: [x.hex()], bytes.fromhex),
    tuple: (lambda x: list(map(encode, x)), lambda *items: tuple(map(decode, items))),
    dt.date: (lambda x: [x.isoformat()], dt.date.fromisoformat),
    dt.time: (lambda x: [x.isoformat()], dt.time.fromisoformat),
    dt.timedelta: (lambda x: [x.days, x.seconds, x.microseconds], dt.timedelta),
    dt.datetime: (
        lambda x: [x.isoformat(), _zone(x)],
        lambda text, zone: _in_zone(dt.datetime.fromisoformat(text), zone),
    ),
    pd.Timestamp: (
        lambda x: [x.isoformat(), _zone(x), x.unit],
        lambda text, zone, unit: _in_zone(pd.Timestamp(text).as_unit(unit), zone),
    ),
    pd.Timedelta: (lambda x: [encode(x.to_timedelta64())], lambda span: pd.Timedelta(decode(span))),
    pd.Period: (
        lambda x: [x.ordinal, x.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    pd.Interval: (
        lambda x: [encode(x.left), encode(x.right), x.closed],
        lambda left, right, closed: pd.Interval(decode(left), decode(right), closed),
    ),
}
_DECODERS = {kind.__name__: decoder for kind, (_, decoder) in _CODECS.items()}
