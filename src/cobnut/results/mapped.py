"""Tensors on the `.npy` files of a store, which are read as they are used."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SMALLEST_MAPPED = 2**20  # Bytes. A mapping holds a file descriptor, and a process has few.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, without which a private mapping must fit in memory.
_SLAB_VALUES, _BLOCK_BYTES = 2**20, 2**22

_files: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()
_passing: dict[Path, torch.device] = {}


def map_array(path: Path) -> Tensor:
    """Writing to the tensor does not change the file."""
    if path.stat().st_size < _SMALLEST_MAPPED:
        return torch.from_numpy(np.load(path))
    header = np.load(path, mmap_mode="r")
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    tensor = torch.from_numpy(np.ndarray(header.shape, header.dtype, pages, header.offset))
    _files[tensor.untyped_storage()] = path
    return tensor


@contextlib.contextmanager
def in_passing(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Within this, `slabs` reads those tensors from their files, and leaves none of their pages in the process."""
    paths = [_files[each.untyped_storage()] for each in tensors if each.untyped_storage() in _files]
    _passing.update(dict.fromkeys(paths, device))
    try:
        yield
    finally:
        for path in paths:
            _passing.pop(path, None)


def working_device(variables: list[Tensor]) -> torch.device:
    """Where to compute on these."""
    paths = (_files.get(each.untyped_storage()) for each in variables) if _passing else ()
    return next((_passing[path] for path in paths if path in _passing), variables[0].device)


def slabs(variable: Tensor) -> Iterator[Tensor]:
    """A variable `(chain, draw, ...)`, whole or as `(chain, draw, some of its elements)` in order."""
    path = _files.get(variable.untyped_storage()) if _passing else None
    if path is None or path not in _passing or not variable.numel():
        yield variable
        return
    (chains, draws), size = variable.shape[:2], math.prod(variable.shape[2:])
    strides, step = (*variable.stride()[:2], 1), max(1, _SLAB_VALUES // (chains * draws))
    some_chains, some_draws = (max(1, _BLOCK_BYTES // (stride * variable.itemsize)) for stride in strides[:2])
    for first in range(0, size, step):
        slab = variable.new_empty(chains, draws, min(step, size - first))
        for chain in range(0, chains, some_chains):
            for draw in range(0, draws, some_draws):
                block = np.s_[chain : chain + some_chains, draw : draw + some_draws]
                slab[block] = map_array(path).as_strided(slab.shape, strides, variable.storage_offset() + first)[block]
        yield slab.to(_passing[path])
