"""The host's side of tiles.h: the order in which to visit tensors of one shape, and how to load each."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

_PACK = 4


def _axis_order(reference: Tensor) -> list[int] | None:
    """`reference`'s axes as they lie in memory, slowest first. None if row-major order will do."""
    if reference.is_contiguous() or 0 in reference.stride():
        return None
    return sorted(range(reference.dim()), key=lambda axis: -reference.stride()[axis])


def empty_in_order(reference: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense tensor whose elements lie in the order that `in_order` visits them."""
    if order := _axis_order(reference):
        return torch.empty_permuted(reference.shape, order, dtype=dtype, device=reference.device)
    return torch.empty_like(reference, dtype=dtype, memory_format=torch.contiguous_format)


def in_order(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views whose row-major order follows the first one's memory, so that channels-last costs nothing."""
    order = _axis_order(tensors[0])
    return [each.permute(order) for each in tensors] if order else tensors


def loader(tensor: Tensor) -> str:
    """The quickest macro that can read `tensor`."""
    if tensor.is_contiguous() and tensor.is_floating_point() and not tensor.data_ptr() % (_PACK * tensor.itemsize):
        return "LOAD_PACKED"
    return "LOAD_STRIDED" if any(tensor.stride()) else "LOAD_UNIFORM"


def bits_of(number: float) -> int:
    """The bits of a float64 as an integer, since kernels take no floats. `wide_of_bits` in tiles.h undoes it."""
    return int(struct.unpack("q", struct.pack("d", number))[0])
