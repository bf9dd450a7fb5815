"""One entry of the data, in whatever container it came, as an array of numbers or of codes."""

import contextlib
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import torch

MISSING = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none"})
MAX_DIGITS = 400  # Of one number in a file. The largest float has 309.

_LABEL_KINDS = ("string", "date", "datetime", "datetime64", "period")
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
    given: dict[Any, Any] = field(default_factory=dict)  # How the source spelled a label, where that differs.
    dayfirst: bool | None = None  # How its dates were read, if that was a question.
    may_count_from_one: bool = False  # Whole numbers from Stan's JSON, of which none is 0.

    def as_given(self, label: Any) -> Any:
        return self.given.get(label, label)


def convert(name: str, raw: Any, factor: bool) -> Values:
    """Convert an entry. Strings, dates and categoricals give codes, and so does anything when `factor` is set."""
    if isinstance(raw, Unparsed):
        raw = raw.parse(name, factor)
    if isinstance(raw, Values):
        return raw
    if isinstance(raw := as_pandas(raw), pd.DataFrame):
        return replace(convert(name, raw.to_numpy(), factor), columns=tuple(map(str, raw.columns)))
    if isinstance(getattr(raw, "dtype", None), pd.CategoricalDtype):
        categorical = pd.Categorical(raw)
        labels = plain_labels(categorical.categories)
        by_default = not categorical.ordered and categorical.categories.is_monotonic_increasing and _has_text(labels)
        # Intervals, and the like, become text in an order of their own.
        is_text = by_default and categorical.categories.inferred_type in _LABEL_KINDS
        return encode(categorical.codes, labels, sort=is_text)
    array = _as_array(name, raw)
    if factor or _holds_labels(array):
        return _factorize(name, array)
    return Values(_numbers(name, array))


def as_pandas(source: Any) -> Any:
    """A Polars or Arrow table or column as pandas', with its category order. Anything else is returned as it is."""
    if hasattr(getattr(getattr(source, "dtype", None), "pyarrow_dtype", None), "ordered"):  # A dictionary in pandas.
        source = pd.array(source).__arrow_array__()
    library = type(source).__module__.partition(".")[0]
    if library not in ("polars", "pyarrow") or not hasattr(source, "to_pandas"):
        return source
    if library == "polars":
        # Only an Enum has an order. A Categorical sorts as text, and pandas would order it by first appearance.
        frame = source.to_frame() if hasattr(source, "to_frame") else source
        plain = frame.cast({name: str for name, dtype in frame.schema.items() if str(dtype).startswith("Categorical")})
        source = plain if frame is source else plain.to_series()
    return source.to_pandas(integer_object_nulls=True)  # A float would round a long identifier.


def clean_label(label: Any) -> Any:
    """Text without the spaces around it, and with its accents composed."""
    return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label


def clean_labels(labels: list[Any]) -> list[Any]:
    """`clean_label` of each, with no call of Python for each of a million identifiers."""
    with contextlib.suppress(TypeError):  # Some are not text.
        if unicodedata.is_normalized("NFC", "\n".join(labels)):
            return [*map(str.strip, labels)]
    return [*map(clean_label, labels)]


def encode(codes: np.ndarray, found: list[Any], sort: bool = True) -> Values:
    """A factor, from positions in `found`. Labels that are alike once cleaned become one, and empty ones blanks."""
    cleaned = np.array(clean := clean_labels(found), dtype=object)
    cleaned[is_empty := cleaned == ""] = None
    if sort and pd.api.types.infer_dtype(cleaned) == "string" and not is_empty.all():
        table, labels = _in_sorted_order(cleaned)
    else:
        table, distinct = pd.factorize(cleaned, sort=sort)
        labels = distinct.tolist()
    is_changed = clean != found or is_empty.any()
    given = {new: old for new, old in zip(cleaned, found, strict=True) if new != old} if is_changed else {}
    array = np.asarray(np.append(table, -1).astype(np.int64)[codes])
    return Values(array, labels, sort and _has_text(labels), given=given)


def _in_sorted_order(texts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """As `pd.factorize(texts, sort=True)`, which hashes and then compares in Python. Arrow is five times as quick."""
    rows = np.flatnonzero(pd.notna(texts))
    try:
        index = pd.Index(texts[rows])
    except UnicodeEncodeError:  # Arrow takes no surrogates, which the name of a file may have.
        index = pd.Index(texts[rows], dtype=object)
    if not (is_new := index[1:] > index[:-1]).all():
        order = index.argsort()
        rows, index = rows[order], index[order]
        is_new = index[1:] != index[:-1]
    table, is_new = np.full(len(texts), -1), np.append(True, is_new)
    table[rows] = is_new.cumsum() - 1
    return table, texts[rows[is_new]].tolist()


def plain_labels(labels: Any) -> list[Any]:
    """Labels as `str`, `int`, `float` or `bool`, which any file of results can hold."""
    items = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    items = [x.item() if isinstance(x, np.number | np.bool_ | np.str_) else x for x in items]
    return [x if isinstance(x, str | int | float) else str(x) for x in items]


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


def _holds_labels(array: np.ndarray) -> bool:
    kind = pd.api.types.infer_dtype(array.ravel())
    if kind == "mixed":
        return all(isinstance(x, str | date | np.datetime64) or pd.isna(x) is True for x in array.flat)
    return kind in _LABEL_KINDS


def _factorize(name: str, array: np.ndarray) -> Values:
    try:
        codes, found = pd.factorize(array.ravel(), sort=array.dtype.kind == "m")
    except TypeError:
        raise ValueError(f"{name!r} holds values that cannot be labels. Give strings or numbers.") from None
    labels = plain_labels(pd.Index(found) if found.dtype.kind in "mM" else found)
    # One blank turns a column of integers into floats; its labels should not change with that.
    if all(isinstance(x, float) and x.is_integer() for x in labels):
        labels = [int(x) for x in labels]
    return encode(codes.reshape(array.shape), labels, sort=array.dtype.kind != "m")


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
        f"(for durations, a number of days), or pass factors=[{name!r}] to use them as labels."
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
