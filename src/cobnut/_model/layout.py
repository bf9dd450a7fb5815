"""Named blocks in one buffer, each on an alignment boundary."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cobnut._runtime import opencl


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    """Raises TypeError for what is not whole numbers, and ValueError for a negative one."""
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape={shape} has a negative extent.")
    return extents


class Layout:
    """Where each named block of a flat vector lies in a padded buffer.

    A flat vector `(..., dim)` holds the blocks end to end, row-major, in the order of `shapes`. A buffer
    `(..., size)` holds each on a multiple of `align` bytes, in every row of a batch; its padding is zero.

    Attributes:
        shapes, dtype, align: as given, with each shape as a tuple.
        offsets: the byte at which each block starts in a row of a buffer.
        dim, size: the elements in a flat vector, and in a row of a buffer.
    """

    def __init__(self, shapes: Mapping[str, int | Sequence[int]], dtype: torch.dtype, align: int) -> None:
        if not isinstance(align, int) or align <= 0 or align % dtype.itemsize:
            raise ValueError(
                f"align={align!r} is not a positive multiple of {dtype.itemsize}, the bytes in one {dtype}. "
                "Give the alignment in bytes, such as 64 or 256."
            )
        self.shapes = {name: as_shape(shape) for name, shape in shapes.items()}
        self.dtype, self.align = dtype, align
        self.offsets: dict[str, int] = {}
        end = 0
        for name, shape in self.shapes.items():
            self.offsets[name] = end
            end += -(-math.prod(shape) * dtype.itemsize // align) * align
        self.dim = sum(map(math.prod, self.shapes.values()))
        self.size = end // dtype.itemsize

    def __repr__(self) -> str:
        return f"Layout({self.shapes}, {self.dtype}, align={self.align})"

    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        """A new buffer, on `flat`'s device."""
        self._check("flat", flat, self.dim)
        batch = flat.shape[:-1]
        count = math.prod(batch) * self.size
        # An allocator's own alignment may be smaller than ours.
        memory = flat.new_zeros(count + self.align // self.dtype.itemsize)
        skip = -memory.data_ptr() % self.align // self.dtype.itemsize
        buffer = memory[skip : skip + count].view(*batch, self.size)
        for name, block in zip(self.shapes, flat.split(list(map(math.prod, self.shapes.values())), -1), strict=True):
            self._block(buffer, name).copy_(block)
        return buffer

    def views(self, buffer: Any) -> dict[str, Any]:
        """Each block with its own shape after the batch's. The views share the buffer's memory.

        A tensor gives tensors. A pyopencl array gives pyopencl arrays, each on a sub-buffer of its own.
        """
        if opencl.is_array(buffer):
            self._check_array(buffer)
            return {name: opencl.sub_array(buffer, self.offsets[name], shape) for name, shape in self.shapes.items()}
        self._check("buffer", buffer, self.size)
        return {
            name: self._block(buffer, name).view((*buffer.shape[:-1], *shape)) for name, shape in self.shapes.items()
        }

    def unpack(self, buffer: torch.Tensor) -> torch.Tensor:
        """A new flat vector, on the buffer's device."""
        self._check("buffer", buffer, self.size)
        return torch.cat([buffer[..., :0], *(self._block(buffer, name) for name in self.shapes)], -1)

    def _block(self, buffer: torch.Tensor, name: str) -> torch.Tensor:
        return buffer.narrow(-1, self.offsets[name] // self.dtype.itemsize, math.prod(self.shapes[name]))

    def _check_array(self, array: Any) -> None:
        if (
            array.shape[-1:] != (self.size,)
            or f"torch.{array.dtype}" != str(self.dtype)
            or not array.flags.c_contiguous
        ):
            raise ValueError(
                f"The pyopencl array has shape {array.shape} and dtype {array.dtype}; this layout needs a contiguous "
                f"one of shape (..., {self.size}) and {self.dtype}. Upload layout.pack(q).numpy()."
            )
        if self.align % (needed := array.context.devices[0].mem_base_addr_align // 8):
            raise ValueError(
                f"align={self.align}, and this device's sub-buffers start on multiples of {needed} bytes. Use that."
            )

    def _check(self, argument: str, tensor: torch.Tensor, length: int) -> None:
        if tensor.shape[-1:] != (length,) or tensor.dtype != self.dtype:
            raise ValueError(
                f"{argument} has shape {tuple(tensor.shape)} and dtype {tensor.dtype}; "
                f"this layout needs shape (..., {length}) and {self.dtype}."
            )


def places_in(layout: Layout) -> torch.Tensor:
    """Where in a buffer each element of a flat vector lies."""
    numbered = Layout(layout.shapes, torch.int64, layout.align * 8 // layout.dtype.itemsize)
    return numbered.unpack(torch.arange(layout.size, device="cpu"))
