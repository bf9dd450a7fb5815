"""Resolves `shape=` and `dims=`, and keeps each named dimension at one length."""

from collections.abc import Collection, Sequence
from typing import Any

from cobnut._data.data import ROWS, Data, dimension_labels, row_labels, was_given_coords
from cobnut._model.layout import as_shape
from cobnut._support.source_lines import error_here

Dims = str | Sequence[str | None] | None
Shape = tuple[int, ...]


def expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (wanted, 1) for extent, wanted in pairs)


def _names(subject: str, dims: Dims) -> tuple[str | None, ...]:
    names = () if dims is None else (dims,) if isinstance(dims, str) else dims
    if not isinstance(names, Sequence) or not all(name is None or isinstance(name, str) for name in names):
        raise error_here(f"{subject} has dims={dims!r}. Give a dimension's name in quotes, or a tuple of names.")
    return tuple(names)


class Dimensions:
    def __init__(self, data: Data, batched: Collection[str] = ()) -> None:
        """The `dims` of the parameters in `batched` never name event axes."""
        self._data, self._batched = data, batched
        self.event_axes: dict[str, str] = {}  # By parameter, a name that went to its event for its length alone.
        self._extents: dict[str, int] = {}
        self.coords: dict[str, list[Any]] = {}

    def has_coords(self, name: str) -> bool:
        """Whether its labels were listed, and do not just come with the data."""
        return was_given_coords(self._data, name)

    def is_a_column(self, name: str) -> bool:
        """Whether it is a factor of the data with one row for each of its levels."""
        return row_labels(self._data, name, self.extent(name) or 0) is not None

    def parameter_shape(
        self, name: str, subject: str, shape: int | Sequence[int], dims: Dims, batch: Shape, event: Shape
    ) -> Shape:
        """A parameter's whole shape, from its arguments and its prior's batch and event shapes."""
        try:
            wanted = as_shape(shape)
        except (TypeError, ValueError):
            raise error_here(
                f"{subject} has shape={shape!r}. Give whole numbers from 0 up, as in shape=(3, 2)."
            ) from None
        if not wanted and (names := _names(subject, dims)):
            wanted = self._batch_shape(name, subject, names, batch, event)
        if wanted and not expands_to(batch, wanted):
            raise error_here(
                f"{subject} has shape {wanted}, but its prior has batch shape {batch}, which does not expand to that. "
                "Make the prior's arguments broadcast to the parameter's shape."
            )
        return (*(wanted or batch), *event)

    def _batch_shape(
        self, parameter: str, subject: str, names: Sequence[str | None], batch: Shape, event: Shape
    ) -> Shape:
        extents = [self.extent(name) for name in names]
        if event and len(extents) >= len(event) and parameter not in self._batched:
            # The last names belong to the prior's event axes, if their lengths allow that.
            trailing = extents[-len(event) :]
            if all(extent in (None, wanted) for extent, wanted in zip(trailing, event, strict=True)):
                if None not in trailing and names[-1]:
                    self.event_axes[parameter] = names[-1]
                extents = extents[: -len(event)]
        from_prior = [*[None] * len(extents), *batch][len(batch) :]
        resolved = [own if own is not None else other for own, other in zip(extents, from_prior, strict=True)]
        if None in resolved:
            raise error_here(
                f"{subject} cannot be sized from dims: the data have no labels for {names[resolved.index(None)]!r}. "
                "Give shape=, or pass cn.Data(..., factors=[...]) for a column of numbers, or coords={...}."
            )
        return tuple(extent for extent in resolved if extent is not None)

    def extent(self, name: str | None) -> int | None:
        """The length of a dimension, if it is known. One that the data label joins `coords` when first asked for."""
        if name is None:
            return None
        if name not in self._extents and (labels := dimension_labels(self._data, name)) is not None:
            self.coords[name], self._extents[name] = labels, len(labels)
        return self._extents.get(name)

    def label_rows(self, subject: str, dims: Dims, shape: Shape) -> tuple[str | None, ...]:
        """Like `label`, for an observation.

        Its rows are in the data's order. If `dims` names a factor whose rows are not just its levels in order, the axis
        gets a dimension of its own, with each row's label.
        """
        names = list(_names(subject, dims))
        for place, (name, extent) in enumerate(zip(names, shape, strict=False)):
            labels = None if name is None else row_labels(self._data, name, extent)
            if labels is not None and self.extent(name) and labels != self.coords.get(str(name)):
                names[place] = own = f"{name}{ROWS}"
                self.coords[own], self._extents[own] = labels, extent
        return self.label(subject, names, shape)

    def label(self, subject: str, dims: Dims, shape: Shape) -> tuple[str | None, ...]:
        """A name or None for each axis of `shape`. `dims` names the leading ones."""
        names = _names(subject, dims)
        if len(names) > len(shape):
            raise error_here(f"{subject} has shape {shape}, too few axes for dims={dims!r}. Give one name an axis.")
        for name, extent in zip(names, shape, strict=False):
            if (known := self.extent(name)) not in (None, extent):
                raise error_here(
                    f"{subject} has shape {shape}, but its dimension {name!r} has length {known}, not {extent}. "
                    "Correct the shape, or give this axis another name."
                )
            if name is not None:
                self._extents[name] = extent
        return (*names, *[None] * (len(shape) - len(names)))
