"""Lay a fit out as ArviZ does, under names that xarray and netCDF both accept."""

from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr

from cobnut._results.labels import as_coordinate
from cobnut._results.posterior import Posterior

SAMPLE_DIMS = ("chain", "draw")
# netCDF allows 256 bytes; the rest is room for a suffix.
MAX_NAME_BYTES = 240
# The netCDF libraries strip this from the names that they read.
HIDDEN_PREFIX = "_nc4_non_coord_"


class Group:
    """One group's variables and dimensions, which share a namespace with each other, chain and draw.

    Usable names are handed out first, variables before dimensions, so that a repaired or invented name
    never displaces one that the user chose.
    """

    def __init__(self, contents: Posterior) -> None:
        self.contents = contents
        self._taken = set(SAMPLE_DIMS)
        named = [dim for name in contents.draws for dim, _ in contents.axes(name) if dim is not None]
        kept_variables = self._keep(contents.draws)
        self._unclaimed_dims = self._keep(named)
        self.names = {name: name if name in kept_variables else self._claim(name) for name in contents.draws}
        self._shared: dict[tuple[str, int, int], str] = {}
        self._dims = {name: self._name_axes(name) for name in contents.draws}

    def dataset(self, coordinate: Callable[[list[Any]], Any]) -> xr.Dataset:
        """`coordinate` turns a list of labels into an array."""
        variables = {}
        coords: dict[str, Any] = {}
        for name, values in self.contents.draws.items():
            dims = (*SAMPLE_DIMS[: self.contents.lead], *self._dims[name])
            variables[self.names[name]] = (dims, values.numpy(force=True))
            labels = [None] * self.contents.lead + [self.contents.labels(*axis) for axis in self.contents.axes(name)]
            for dim, size, given in zip(dims, values.shape, labels, strict=True):
                if dim not in coords:
                    coords[dim] = (dim, coordinate(given) if given else np.arange(size))
        return xr.Dataset(variables, coords, _attributes())

    def _name_axes(self, name: str) -> list[str]:
        axes = self.contents.axes(name)
        names = []
        for place, (dim, size) in enumerate(axes):
            if dim is None:
                names.append(self._claim(f"{self.names[name]}_dim_{place}"))
                continue
            # xarray needs a second name for a dimension that one variable repeats, or that has two sizes.
            key = (dim, size, axes[:place].count((dim, size)))
            if key not in self._shared:
                self._shared[key] = dim if dim in self._unclaimed_dims else self._claim(dim)
                self._unclaimed_dims.discard(dim)
            names.append(self._shared[key])
        return names

    def _keep(self, names: Iterable[str]) -> set[str]:
        kept = {name for name in names if name == _usable(name)} - self._taken
        self._taken |= kept
        return kept

    def _claim(self, wanted: str) -> str:
        name = stem = _usable(wanted)
        copy = 1
        while name in self._taken:
            copy += 1
            name = f"{stem}_{copy}"
        self._taken.add(name)
        return name


def to_tree(groups: Mapping[str, Posterior]) -> xr.DataTree:
    """The groups, which have ArviZ's names, as one tree."""
    return xr.DataTree.from_dict({name: Group(contents).dataset(as_coordinate) for name, contents in groups.items()})


def _usable(name: str) -> str:
    name = "".join(letter if letter.isprintable() and letter != "/" else "_" for letter in name)
    name = name.replace(HIDDEN_PREFIX, HIDDEN_PREFIX.replace("_", "-"))
    name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip()
    return "_" if name in ("", ".", "..") else name


def _attributes() -> Mapping[str, str]:
    try:
        return {"inference_library": "cobnut", "inference_library_version": metadata.version("cobnut")}
    except metadata.PackageNotFoundError:  # Run from a source tree.
        return {"inference_library": "cobnut"}
