"""The host's side of tiles.h: the order in which to visit tensors of one shape, and how to load each."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

_PACK = 4


def _axis_order(leader: Tensor) -> list[int] | None:
    """`leader`'s axes as they lie in memory, slowest first. None if row-major order serves."""
    if leader.is_contiguous() or 0 in leader.stride():
        return None
    return sorted(range(leader.dim()), key=lambda axis: -leader.stride()[axis])


def empty_in_order(leader: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense tensor whose elements lie in the order that `in_order` visits them."""
    if order := _axis_order(leader):
        return torch.empty_permuted(leader.shape, order, dtype=dtype, device=leader.device)
    return torch.empty_like(leader, dtype=dtype, memory_format=torch.contiguous_format)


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
    """For `wide_of_bits`."""
    return int(struct.unpack("q", struct.pack("d", number))[0])
