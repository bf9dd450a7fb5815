"""Draws with their dimensions and labels, and the names of their elements."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Posterior:
    """Variables shaped (chain, draw, ...). Elements count through them in order, row-major within each."""

    draws: dict[str, Tensor]
    dims: dict[str, tuple[str | None, ...]]
    coords: dict[str, list[Any]]
    lead: int = 2  # Or 0, for data, which have no chain and draw.

    def axes(self, name: str) -> list[tuple[str | None, int]]:
        """The dimension name and size of each axis after chain and draw."""
        shape = self.draws[name].shape[self.lead :]
        return list(zip(self.dims.get(name, (None,) * len(shape)), shape, strict=True))

    def labels(self, dim: str | None, size: int) -> list[Any] | None:
        """An axis's labels, if its dimension has one for each place."""
        labels = None if dim is None else self.coords.get(dim)
        return labels if labels is not None and len(labels) == size else None

    def spans(self) -> Iterator[tuple[str, slice]]:
        """Each variable that has elements, and where they lie among all the elements."""
        start = 0
        for name, values in self.draws.items():
            if size := math.prod(values.shape[2:]):
                yield name, slice(start, start + size)
            start += size

    def element_names(self) -> list[str]:
        """A name for every element: `mu`, `alpha[Aitkin]`, `b[0, 1]`."""
        return [_subscript(name, index) for name in self.draws for index in itertools.product(*self._ticks(name))]

    def element_name(self, name: str, element: int) -> str:
        """The name of one of a variable's elements."""
        index: list[Any] = []
        for ticks in reversed(self._ticks(name)):
            element, place = divmod(element, len(ticks))
            index.insert(0, ticks[place])
        return _subscript(name, index)

    def _ticks(self, name: str) -> list[Sequence[Any]]:
        return [self.labels(dim, size) or range(size) for dim, size in self.axes(name)]


def _subscript(name: str, index: Sequence[Any]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name
