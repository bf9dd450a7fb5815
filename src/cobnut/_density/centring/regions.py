"""Follows the elements of a parameter through the views that a model takes of it."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cobnut._compiler.ir.graph import Value, View
from cobnut._compiler.ir.positions import row_major

Shape = tuple[int, ...]


class Region(NamedTuple):
    """Some evenly spaced elements of a parameter, such as a column, or all of it."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls(shape, tuple(row_major(shape)), 0)

    @property
    def elements(self) -> np.ndarray:
        return self.offset + sum(
            np.ix_(*(np.arange(n) * step for n, step in zip(self.shape, self.strides, strict=True))), np.zeros((), int)
        )


def read(numbers: np.ndarray, view: View) -> np.ndarray:
    """`numbers` says which of the parameter's elements lies at each place in the memory of the view's base."""
    return numbers[Region(view.shape, view.strides, view.offset).elements]


def written(numbers: np.ndarray, value: Value) -> np.ndarray:
    """The inverse of `read`, for the whole of `value`."""
    memory = np.empty(numbers.size, int)
    memory[Region(value.shape, value.strides, 0).elements] = numbers
    return memory


def _strides(numbers: np.ndarray) -> list[int]:
    return [int(numbers.take(min(1, n - 1), axis).flat[0] - numbers.flat[0]) for axis, n in enumerate(numbers.shape)]


def _axes_in_order(numbers: np.ndarray) -> list[int]:
    return np.argsort(np.negative(_strides(numbers)), kind="stable").tolist()


def region_of(numbers: np.ndarray, shape: Shape) -> Region | None:
    """The region of a parameter of that shape which `numbers` holds, each element once, with its axes in any order."""
    ordered = numbers.transpose(_axes_in_order(numbers))
    if (np.diff(ordered.ravel()) <= 0).any():
        return None
    if ordered.size == math.prod(shape):
        return Region.whole(shape)
    region = Region(ordered.shape, tuple(_strides(ordered)), int(ordered.flat[0]))
    return region if (region.elements == ordered).all() else None


def axis_in(region: Region, numbers: np.ndarray, axis: int) -> int | None:
    """The region's axis that runs as that of `numbers` does."""
    pairs, wanted = list(zip(region.shape, region.strides, strict=True)), (numbers.shape[axis], _strides(numbers)[axis])
    return pairs.index(wanted) if wanted in pairs else None


def arranged(tensor: Tensor, numbers: np.ndarray, region: Region) -> Tensor:
    """`tensor`, which broadcasts to `numbers`, in the order of the region that those hold."""
    if tensor.numel() == 1:
        return tensor.reshape(())
    return unexpanded(tensor.expand(numbers.shape).permute(_axes_in_order(numbers)).reshape(region.shape))


def unexpanded(tensor: Tensor) -> Tensor:
    """With one element along each axis that it only repeats along."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
