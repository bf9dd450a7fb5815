"""The saved fit: ArviZ's tree in a netCDF file, and a JSON manifest of what netCDF cannot hold exactly."""

import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import h5netcdf  # type: ignore[import-untyped]
import h5py  # type: ignore[import-untyped]
import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cobnut._density.old_keys import migrate_fit_sums
from cobnut._results import labels
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.inputs import Inputs
from cobnut._results.io import checksums
from cobnut._results.io.atomic import replacing
from cobnut._results.io.deferred_errors import deferring_errors
from cobnut._results.io.limits import MAX_EXPANSION, parse_json
from cobnut._results.io.tree import Group
from cobnut._results.posterior import Posterior

FORMAT_VERSION = 5
VERSION_ATTRIBUTE = "cobnut_format_version"
MANIFEST_ATTRIBUTE = "cobnut_manifest"
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_BLOCK_BYTES = 2**24
_END_ADDRESS = slice(40, 48)  # Where the superblock, in its version 0, says how long HDF5's part of the file is.


class _WrongKind(Exception):
    """The file is sound, but this version of cobnut cannot read it."""


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    """Save atomically."""
    plan = {name: Group(group) for name, group in contents.tree().items()}
    manifest = {
        "is_sealed": True,
        "run": contents.facts.as_json(),
        "coords": labels.encode_all(contents.coords),
        "homes": contents.all_homes(),
        "inputs": contents.inputs and contents.inputs.as_json(),
        "groups": {name: _description(group, contents.coords) for name, group in plan.items()},
    }
    with replacing(path) as file:
        with deferring_errors(file) as deferred, h5netcdf.File(deferred, "w") as root:
            root.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
            root.attrs[MANIFEST_ATTRIBUTE] = json.dumps(manifest)
            for name, group in plan.items():
                _write_group(root.create_group(name), group.dataset(labels.as_netcdf), deferred.check)
        checksums.seal(file)


def read(path: str | os.PathLike[str]) -> Contents:
    shown = repr(os.fspath(path))
    full = os.path.expanduser(path)
    if not os.path.exists(full):
        raise FileNotFoundError(f"Cannot load {shown}: there is no such file. Check the path.")
    with open(full, "rb") as file:
        try:
            return read_open_file(file)[0]
        except _WrongKind as error:
            raise ValueError(f"Cannot load {shown}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # HDF5 reports damage as almost any type of error.
            raise ValueError(
                f"Cannot load {shown}: the file is truncated or damaged ({error}). Copy or save it again."
            ) from error


def _write_group(group: Any, dataset: xr.Dataset, check: Callable[[], None]) -> None:
    group.attrs.update(dataset.attrs)
    group.dimensions = dict(dataset.sizes)
    for name in (*dataset.coords, *dataset.data_vars):
        variable = dataset.variables[name]
        values, attributes = _storable(variable.values)
        dtype = h5py.string_dtype() if values.dtype.kind == "O" else values.dtype
        stored = group.create_variable(name, variable.dims, dtype)
        stored.attrs.update(attributes)
        for block in _blocks(values) if values.size else ():
            check()
            stored[*block, ...] = values[*block, ...]


def _blocks(values: np.ndarray) -> Iterator[tuple[int | slice, ...]]:
    """Indices of the leading axes that cover `values`. HDF5 is handed a contiguous copy of each block."""
    if values.nbytes <= _BLOCK_BYTES:
        yield ()
    elif step := _BLOCK_BYTES * len(values) // values.nbytes:
        yield from ((slice(start, start + step),) for start in range(0, len(values), step))
    else:
        yield from ((row, *block) for row in range(len(values)) for block in _blocks(values[row]))


def _storable(values: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """netCDF has no booleans or times; these attributes tell xarray to restore them."""
    if values.dtype.kind == "b":
        return values.view(np.int8), {"dtype": "bool"}
    if values.dtype.kind == "M":
        units = f"{TIME_UNITS[np.datetime_data(values.dtype)[0]]} since 1970-01-01"
        return values.view(np.int64), {"units": units, "calendar": "proleptic_gregorian"}
    return values, {}


def _description(group: Group, shared: dict[str, list[Any]]) -> dict[str, Any]:
    contents = group.contents
    arrays = [
        {
            "name": name,
            "stored_as": group.names[name],
            "dtype": str(values.dtype).removeprefix("torch."),
            "shape": list(values.shape),
        }
        for name, values in contents.draws.items()
    ]
    own = {dim: given for dim, given in contents.coords.items() if given is not shared.get(dim)}
    return {"arrays": arrays, "dims": contents.dims, "coords": labels.encode_all(own), "lead": contents.lead}


def _from_version_2(manifest: dict[str, Any]) -> dict[str, Any]:
    groups = {
        name: {"arrays": manifest[name], "dims": dims, "coords": {}, "lead": 2}
        for name, dims in (("posterior", manifest["dims"]), ("sample_stats", {}))
    }
    homes = {entry["name"]: "posterior" for entry in manifest["posterior"]}
    return manifest | {"groups": groups, "homes": homes, "inputs": None}


def read_open_file(file: BinaryIO) -> tuple[Contents, int | None]:
    """The contents, and the file's checksum if it has one. That is verified before anything else is read."""
    checksum, size = checksums.verified_seal(file), os.fstat(file.fileno()).st_size
    head = file.read(_END_ADDRESS.stop)
    if checksum is None and int.from_bytes(head[_END_ADDRESS], "little") + checksums.SEAL_BYTES == size:
        raise ValueError("its checksum has been overwritten")
    foreign = _WrongKind("it is not a cobnut fit. Give a file written by Fit.save.")
    if not HDF5_SIGNATURE.startswith(head[: len(HDF5_SIGNATURE)]):
        raise foreign
    file.seek(0)
    # Not h5netcdf, which gives an array the shape of its dimensions, whatever its own.
    with h5py.File(file, "r") as root:
        if VERSION_ATTRIBUTE not in root.attrs:
            raise foreign
        if (version := int(np.asarray(root.attrs[VERSION_ATTRIBUTE]).item())) > FORMAT_VERSION:
            raise _WrongKind(
                f"it has format version {version}, and this cobnut reads up to version {FORMAT_VERSION}. "
                "Upgrade cobnut."
            )
        unsealed = ValueError(f"{checksums.MISSING}, as it is once another program has changed the file")
        if checksum is None and version > 3:
            raise unsealed
        manifest = parse_json(np.asarray(root.attrs[MANIFEST_ATTRIBUTE], object).item())
        if checksum is None and "is_sealed" in manifest:
            raise unsealed
        manifest = manifest if version > 2 else _from_version_2(manifest)
        if version < 5 and manifest["inputs"]:
            manifest["inputs"]["sums"] = migrate_fit_sums(manifest["inputs"]["sums"])
        _check_sizes(root, manifest, size)
        coords = labels.decode_all(manifest["coords"])
        groups = {
            name: Posterior(
                {entry["name"]: _tensor(root[name], entry) for entry in group["arrays"]},
                {variable: tuple(dims) for variable, dims in group["dims"].items()},
                coords | labels.decode_all(group["coords"]),
                group["lead"],
            )
            for name, group in manifest["groups"].items()
        }
    inputs = manifest["inputs"] and Inputs.from_json(manifest["inputs"])
    facts = RunFacts.from_json(manifest["run"])
    return Contents.from_tree(groups, manifest["homes"], coords, facts, inputs), checksum


def _check_sizes(root: Any, manifest: dict[str, Any], file_bytes: int) -> None:
    """HDF5 makes up the values that a file declares and does not hold."""
    total = 0
    for name, group in manifest["groups"].items():
        for entry in group["arrays"]:
            variable, shape = root[name][entry["stored_as"]], tuple(entry["shape"])
            if variable.shape != shape:
                raise ValueError(f"{entry['name']!r} has shape {variable.shape} but was saved with {shape}")
            itemsize = max(np.dtype(entry["dtype"]).itemsize, variable.dtype.itemsize)
            total += math.prod(shape) * itemsize
            # A chunk is read whole, and each axis of even an empty array gets a coordinate.
            declared = max(total, math.prod(variable.chunks or ()) * itemsize, max(shape, default=0))
            if declared > MAX_EXPANSION * file_bytes:
                raise ValueError(
                    f"with {entry['name']!r} it declares arrays of {declared:,} bytes, and the limit is "
                    f"{MAX_EXPANSION} times its own {file_bytes:,}"
                )


def _tensor(group: Any, entry: dict[str, Any]) -> Tensor:
    variable, shape = group[entry["stored_as"]], tuple(entry["shape"])
    values = np.asarray(variable[...]) if all(shape) else np.empty(shape)
    return torch.from_numpy(values.astype(entry["dtype"], copy=False))
