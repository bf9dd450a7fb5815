"""What the tracer knows of each tensor's memory.

Tensors are known by their storage, so a view needs no record, and a write through any view reaches every other view of
that storage.
"""

import itertools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from cobnut._compiler.ir.graph import Constant, Value, View, same_bits, tensors_in
from cobnut._compiler.ir.positions import row_major
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import storage_of, unguarded

_clock = itertools.count(1)


def now() -> int:
    """A number greater than the `created` of every storage so far, and less than that of any later one."""
    return next(_clock)


class _Region(NamedTuple):
    """Some of a storage's elements, with their dimensions in memory order."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


@dataclass
class Storage:
    layout: Value | None = None  # Of the tensor it was made for; None if that was before the trace.
    value: Value | None = None  # None while its contents do not depend on the inputs.
    origins: frozenset[Any] = frozenset()  # The data and parameters that its contents come from.
    snapshots: dict[_Region, Constant] = field(default_factory=dict)  # What traced operations have read of it.
    loops: frozenset[int] = frozenset()  # The sequential loops from whose iterations its contents come.
    series: torch.Tensor | None = None  # The data of which it is one iteration's item.
    was_changed: bool = False  # Whether NumPy has written to it since a traced operation read it.
    is_cotangent: bool = False  # Whether it holds a gradient of the backward pass in which it was created.
    created: int = field(default_factory=now)

    def drop_stale_snapshots(self, tensor: torch.Tensor) -> None:
        """NumPy may have written to the memory under `tensor`, with no operation that the tracer sees."""
        if not all(same_bits(kept.tensor, _read(tensor, region)) for region, kept in self.snapshots.items()):
            self.snapshots.clear()
            self.was_changed = True


def _read(tensor: torch.Tensor, region: _Region) -> torch.Tensor:
    extents, strides, offset, dtype = region
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, extents, strides)


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """The real numbers in the tensor's memory."""
    if not (tensor.is_complex() or tensor.is_neg()):
        return tensor
    plain = tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.view_as_real(plain) if tensor.is_complex() else plain


def layout_of(tensor: torch.Tensor) -> Value:
    tensor = as_stored(tensor)
    return Value(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Storages:
    """The `Storage` of each tensor. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Storage] = weakref.WeakKeyDictionary()

    def __getitem__(self, tensor: torch.Tensor) -> Storage:
        if tensor.layout != torch.strided:
            raise error_here(f"A tensor with layout {tensor.layout} cannot be compiled; use .to_dense().")
        return self._known.setdefault(storage_of(tensor), Storage())

    def __setitem__(self, tensor: torch.Tensor, storage: Storage) -> None:
        self._known[storage_of(tensor)] = storage

    def is_traced(self, item: Any) -> bool:
        return isinstance(item, torch.Tensor) and item.numel() > 0 and self[item].value is not None

    def origins(self, tree: Any) -> frozenset[Any]:
        return frozenset().union(*(self[tensor].origins for tensor in tensors_in(tree)))

    def loops(self, tree: Any) -> frozenset[int]:
        return frozenset().union(*(self[tensor].loops for tensor in tensors_in(tree)))

    def view(self, tensor: torch.Tensor) -> View:
        """What `tensor` holds now."""
        with unguarded():
            stored = as_stored(tensor)
            value = self[stored].value
            if value and stored.numel():
                view = View(value, tuple(stored.shape), stored.stride(), int(stored.storage_offset()))
            else:
                view = self._snapshot(stored)
            if stored is tensor:
                return view
            return replace(
                view, is_complex=tensor.is_complex(), is_conjugate=tensor.is_conj(), is_negative=tensor.is_neg()
            )

    def whole(self, tensor: torch.Tensor) -> View:
        """All that the storage under `tensor` holds."""
        storage = self[tensor]
        assert storage.layout is not None
        if storage.value:
            return storage.value.whole()
        return self.view(as_stored(tensor).as_strided(storage.layout.shape, storage.layout.strides, 0))

    def _snapshot(self, tensor: torch.Tensor) -> View:
        """A view of a copy, since the model may yet overwrite the tensor."""
        storage, shape = self[tensor], tuple(tensor.shape)
        dims = [dim for dim, extent in enumerate(shape) if extent != 1 and (tensor.stride(dim) or not extent)]
        # In memory order, so that a product and its gradient, which takes the transpose, read one copy of a matrix.
        dims.sort(key=tensor.stride, reverse=True)
        extents, strides = tuple(shape[dim] for dim in dims), tuple(tensor.stride(dim) for dim in dims)
        region = _Region(extents, strides, int(tensor.storage_offset()), tensor.dtype)
        if region not in storage.snapshots:
            compact = tensor.detach().as_strided(extents, strides).clone(memory_format=torch.contiguous_format)
            storage.snapshots[region] = Constant(compact, from_data=bool(storage.origins))
        compact_strides = dict(zip(dims, row_major(extents), strict=True))
        return View(storage.snapshots[region], shape, tuple(compact_strides.get(d, 0) for d in range(len(shape))), 0)
