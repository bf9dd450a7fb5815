"""One entry of the data, in whatever container it came, as an array of numbers or of codes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

_NUMBER_KINDS = ("integer", "floating", "mixed-integer-float", "integer-na", "decimal", "boolean", "empty")


class Unparsed(ABC):
    """An entry of a file. It is interpreted when first needed, so an unused one cannot fail."""

    @abstractmethod
    def parse(self, name: str, factor: bool) -> Any:
        """Return the values, or raise `ValueError`. `factor` says that they are wanted as labels."""


class Repeated(Unparsed):
    """Stands for several entries that share a name."""

    def parse(self, name: str, factor: bool) -> Any:
        raise ValueError(
            f"The data have more than one entry named {name!r}. Rename one; "
            "for a CSV file, header=0 with names=[...] renames the columns."
        )


@dataclass(frozen=True)
class Values:
    """An array of float, int64 or bool. With `labels` it holds their positions, and -1 for a blank."""

    array: np.ndarray
    labels: list[Any] | None = None
    alphabetical: bool = False  # The labels are text, in an order that nobody chose.
    shifted: bool = False  # It counted from 1.
    columns: tuple[str, ...] | None = None  # Their names, if it came as a data frame.


def convert(name: str, raw: Any, factor: bool) -> Values:
    """Convert an entry. Strings and categoricals give codes, and so does anything when `factor` is set."""
    if isinstance(raw, Unparsed):
        raw = raw.parse(name, factor)
    if isinstance(raw, Values):
        return raw
    if (frame := as_frame(raw)) is not None:
        return replace(convert(name, frame.to_numpy(), factor), columns=tuple(map(str, frame.columns)))
    if isinstance(getattr(raw, "dtype", None), pd.CategoricalDtype):
        categorical = pd.Categorical(raw)
        labels = plain_labels(categorical.categories)
        by_default = not categorical.ordered and categorical.categories.is_monotonic_increasing
        return Values(categorical.codes.astype(np.int64), labels, by_default and _has_text(labels))
    array = _as_array(name, raw)
    if factor or pd.api.types.infer_dtype(array.ravel()) == "string":
        return _encode(name, array)
    return Values(_numbers(name, array))


def as_frame(source: Any) -> pd.DataFrame | None:
    """A pandas, Polars or Arrow table as a pandas frame, and `None` for anything else."""
    if isinstance(source, pd.DataFrame):
        return source
    return source.to_pandas() if hasattr(source, "to_pandas") and hasattr(source, "schema") else None


def plain_labels(labels: Any) -> list[Any]:
    """Labels as `str`, `int`, `float` or `bool`, which any file of results can hold."""
    items = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    items = [x.item() if isinstance(x, np.number | np.bool_ | np.str_) else x for x in items]
    return [x if isinstance(x, str | int | float) else str(x) for x in items]


def reorder(name: str, values: Values, labels: list[Any]) -> Values:
    """Recode a factor so that its codes are positions in `labels`."""
    assert values.labels is not None
    # A file cannot say whether 7 is a number or a word, so a label also matches its spelling.
    position = {str(x): i for i, x in enumerate(labels)} | {x: i for i, x in enumerate(labels)}
    unknown = -2
    table = [position.get(x, position.get(str(x), unknown)) for x in values.labels]
    codes = np.asarray(np.array([*table, -1])[values.array])
    if (codes == unknown).any():
        index, place = locate(codes == unknown)
        raise ValueError(
            f"{name!r} has the label {values.labels[values.array[index]]!r}{place}, which is not in "
            f"coords[{name!r}] = {brief(labels)}. Add it there, or correct the data."
        )
    return Values(codes, labels, columns=values.columns)


def shift_down(name: str, values: Values) -> Values:
    """Turn indices that count from 1 into indices that count from 0."""
    array = values.array
    if values.shifted:
        return values
    if values.labels is not None or array.dtype == bool:
        held = "booleans" if values.labels is None else f"the labels {brief(values.labels)}"
        raise ValueError(f"one_based names {name!r}, which holds {held}, not indices. Remove it there.")
    bad = ~((array >= 1) & (array == np.floor(array)) & (array < np.float64(2**63)))
    if bad.any():
        index, place = locate(bad)
        found = "a blank" if np.isnan(array[index]) else array[index].item()
        raise ValueError(
            f"{name!r} has {found}{place}, but a one_based entry holds whole numbers from 1 up. "
            "Correct the value, or remove the name from one_based if it already counts from 0."
        )
    return Values(np.asarray(array.astype(np.int64) - 1), shifted=True, columns=values.columns)


def locate(mask: np.ndarray) -> tuple[tuple[int, ...], str]:
    """The index of the first true element, and words for it to follow a value in a message."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))
    if not index:
        return index, ""
    place = f"in row {index[0]}" if len(index) == 1 else f"at index {list(index)}"
    return index, f" {place} (counting from 0)"


def brief(items: list[Any], limit: int = 20) -> str:
    """A list for a message, cut short when it is long."""
    more = f", ... {len(items) - limit} more" if len(items) > limit else ""
    return f"[{', '.join(map(repr, items[:limit]))}{more}]"


def _as_array(name: str, raw: Any) -> np.ndarray:
    if isinstance(raw, torch.Tensor):
        # NumPy has no bfloat16, and widening is exact.
        tensor = raw.detach().cpu().to_dense()
        return (tensor.double() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    if isinstance(raw, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(raw), np.array(None), raw.data.astype(object))
    if isinstance(getattr(raw, "dtype", None), pd.api.extensions.ExtensionDtype):
        return np.asarray(raw.to_numpy(dtype=object))
    try:
        array = np.asarray(raw)
        if array.dtype == object and array.size and isinstance(array.flat[0], list | tuple | np.ndarray):
            raw = array.tolist()
            array = np.asarray(raw)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{name!r} is not a rectangular array ({error}). Pad ragged rows with NaN, or give "
            "the values in one flat list with a second entry that holds each value's group."
        ) from None
    # NumPy would spell the numbers of a mixed list as strings, and hide that it is mixed.
    return np.asarray(raw, dtype=object) if array.dtype.kind in "UT" else array


def _encode(name: str, array: np.ndarray) -> Values:
    try:
        codes, found = pd.factorize(array.ravel())
    except TypeError:
        raise ValueError(f"{name!r} holds values that cannot be labels. Give strings or numbers.") from None
    labels = plain_labels(pd.Index(found) if found.dtype.kind in "mM" else found)
    # One blank turns a column of integers into floats; its labels should not change with that.
    if all(isinstance(x, float) and x.is_integer() for x in labels):
        labels = [int(x) for x in labels]
    filled = {x for x in labels if not isinstance(x, str) or x.strip()}
    ordered = sorted(filled, key=lambda x: (isinstance(x, str), x))
    position = {x: i for i, x in enumerate(ordered)}
    table = np.array([*(position.get(x, -1) for x in labels), -1], dtype=np.int64)
    return Values(table[codes].reshape(array.shape), ordered, _has_text(ordered))


def _has_text(labels: list[Any]) -> bool:
    return any(isinstance(label, str) for label in labels)


def _numbers(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        array = _unbox(name, array)
    if array.dtype.kind == "u" and array.size and array.max() > np.iinfo(np.int64).max:
        raise _too_large(name)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f":
        return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    if array.dtype.kind == "b":
        return array
    raise ValueError(
        f"{name!r} holds {array.dtype} values, which a model cannot take. Convert them to real numbers "
        f"(for dates, days since a start), or pass factors=[{name!r}] to use them as labels."
    )


def _unbox(name: str, array: np.ndarray) -> np.ndarray:
    """Python objects as one numeric type: floats if any is blank."""
    blank = np.asarray(pd.isna(array))
    kind = pd.api.types.infer_dtype(array[~blank])
    if kind not in _NUMBER_KINDS:
        is_number = np.vectorize(lambda x: isinstance(x, int | float | np.integer | np.floating), [bool])
        stray = ~blank & ~is_number(array)
        if stray.any():
            index, place = locate(stray)
            raise ValueError(
                f"{name!r} has {array[index]!r:.60}{place}, which is not a number. Convert it, "
                f"or pass factors=[{name!r}] to use the values as labels."
            )
    try:
        if kind in ("integer", "boolean") and not blank.any():
            return array.astype(np.int64 if kind == "integer" else bool)
        return np.where(blank, np.nan, array).astype(np.float64)
    except OverflowError:
        raise _too_large(name) from None


def _too_large(name: str) -> ValueError:
    return ValueError(
        f"{name!r} has an integer too large for int64. Give it as a float, "
        f"or pass factors=[{name!r}] if the values are identifiers."
    )
