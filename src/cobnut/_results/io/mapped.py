"""Tensors on the `.npy` files of a store, which are read as they are used."""

import contextlib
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

# The file behind each mapped tensor, and the device to which each file is being streamed.
_files: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()
_streamed: dict[Path, torch.device] = {}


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
def streaming(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Within this, `slabs` reads those tensors from their files, and leaves none of their pages in the process."""
    paths = [_files[each.untyped_storage()] for each in tensors if each.untyped_storage() in _files]
    _streamed.update(dict.fromkeys(paths, device))
    try:
        yield
    finally:
        for path in paths:
            _streamed.pop(path, None)


def working_device(variables: list[Tensor]) -> torch.device:
    """The device on which to compute with these: the one that they are streamed to, or else their own."""
    paths = (_files.get(each.untyped_storage()) for each in variables) if _streamed else ()
    return next((_streamed[path] for path in paths if path in _streamed), variables[0].device)


def slabs(variable: Tensor) -> Iterator[Tensor]:
    """A variable `(chain, draw, ...)`, whole or a few of its elements at a time, in order."""
    path = _files.get(variable.untyped_storage()) if _streamed else None
    if path is None or path not in _streamed or not variable.numel():
        yield variable
    elif variable.numel() <= _SLAB_VALUES or variable.dim() == 2:
        yield _copy(path, variable, variable.new_empty(variable.shape)).to(_streamed[path])
    else:
        count = _SLAB_VALUES * variable.shape[2] // variable.numel()
        for part in variable.split(count, 2) if count else variable.unbind(2):
            yield from slabs(part)


def _copy(path: Path, view: Tensor, into: Tensor) -> Tensor:
    """Each block of the file is read through a mapping of its own, whose pages go when it does."""
    spans = [(extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True)]
    if sum(spans) * view.itemsize <= _BLOCK_BYTES:
        return into.copy_(map_array(path).as_strided(view.shape, view.stride(), view.storage_offset()))
    axis = spans.index(max(spans))
    for half, its_place in zip(view.chunk(2, axis), into.chunk(2, axis), strict=True):
        _copy(path, half, its_place)
    return into
