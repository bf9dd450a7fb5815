"""Arrays whose elements are each a number, or a reference to an element of the graph.

A reference is kept in the payload of a NaN, which is known as NaN-boxing. So indexing, assigning, transposing and
joining are plain NumPy on one array, and add nothing to the graph. Integers are held as floats, which are exact for
Stan's 32 bits.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_PAYLOAD_BITS = 48
_TAG = 0x7FFC  # A quiet NaN that no arithmetic gives.


def bits(array: Array) -> Array:
    """Equal bits are equal numbers or equal references, where NaNs would compare as different."""
    return array.view(np.int64)


def box(ids: Array) -> Array:
    return np.asarray(ids | (_TAG << _PAYLOAD_BITS)).view(np.float64)


def is_box(array: Array) -> Array:
    return bits(array) >> _PAYLOAD_BITS == _TAG


def has_boxes(array: Array) -> bool:
    return bool(is_box(array).any())


def ids_of(array: Array) -> Array:
    return bits(array) & ((1 << _PAYLOAD_BITS) - 1)


def number(value: float) -> Array:
    """A scalar that is the same in every lane."""
    return np.array([value], np.float64)


def compact(array: Array, axes: Iterable[int] | None = None) -> Array:
    """The array cut to length 1 along each of those axes on which it does not change."""
    for axis in range(array.ndim) if axes is None else axes:
        if array.shape[axis] > 1:
            same = np.moveaxis(bits(array) if array.dtype == np.float64 else array, axis, 0)
            if not array.strides[axis] or ((same[0] == same[-1]).all() and (same[1:] == same[:1]).all()):
                array = array[(slice(None),) * axis + (slice(1),)]
    return array


def fingerprint(array: Array) -> tuple[tuple[int, ...], bytes]:
    """Equal only for equal arrays."""
    return array.shape, array.tobytes() if array.size <= 4 else hashlib.sha256(array.tobytes()).digest()


def is_all(array: Array, value: float) -> bool:
    return array.size > 0 and array.flat[0] == value and bool((array == value).all())
