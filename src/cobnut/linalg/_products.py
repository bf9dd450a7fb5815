"""Large products with a triangular factor, by torch's BLAS, in panels that leave out most of the zeros."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.linalg._kernels import Job

_NARROWEST_PANEL = {"cpu": 128, "cuda": 512}  # A narrower product does not fill the device.
_MOST_PANELS = 16


def products_are_rounded(like: Tensor) -> bool:
    """Whether the user lets torch multiply this tensor in TF32 or bfloat16, which keep three digits."""
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return like.dtype == torch.float32 and backend.matmul.fp32_precision in ("tf32", "bf16")


def _panels(size: int, like: Tensor) -> list[tuple[int, int]]:
    width = _NARROWEST_PANEL["cpu" if like.is_cpu else "cuda"]
    width *= max(1, -(-size // (width * _MOST_PANELS)))
    return [(start, min(size, start + width)) for start in range(0, size, width)]


class _Blocks(NamedTuple):
    """Equally spaced blocks of a tensor. Slicing would cost the host as much as a small product."""

    tensor: Tensor
    members: int
    steps: tuple[int, int, int]
    offset: int

    def part(self, top: int, bottom: int, left: int, right: int) -> Tensor:
        offset = self.offset + top * self.steps[1] + left * self.steps[2]
        return self.tensor.as_strided((self.members, bottom - top, right - left), self.steps, offset)


def _pairs(matrices: Tensor, width: int) -> Iterator[tuple[_Blocks, int, int | None]]:
    """The pairs of neighbouring diagonal blocks, in batches. Yields the batch, the rows of a pair, and a matrix's
    number.

    A batch has a single stride. So it runs either along the diagonal of the one matrix whose number is given, or across
    all the matrices, and then the number is None.
    """
    (count, size, _), (step, down, across) = matrices.shape, matrices.stride()
    offset, pair_step, whole = int(matrices.storage_offset()), 2 * width * (down + across), size // (2 * width)
    along = whole if count < whole else 0
    for member in range(count if along else 0):
        yield _Blocks(matrices, along, (pair_step, down, across), offset + member * step), 2 * width, member
    for pair in range(along, -(-(size - width) // (2 * width))):
        rows = min(2 * width, size - 2 * width * pair)
        yield _Blocks(matrices, count, (step, down, across), offset + pair * pair_step), rows, None


def join_by_blas(job: Job, width: int) -> None:
    """Does what `Job.join` does, with torch's matrix products."""
    batches = zip(_pairs(job.matrices, width), _pairs(job.inverses, width), strict=True)
    for (matrix, rows, member), (inverse, _, _) in batches:
        height = rows - width
        product = _Blocks(job.products, matrix.members, (height * width, width, 1), 0)
        for top, bottom in _panels(height, job.matrices):
            second = inverse.part(width + top, width + bottom, width, width + bottom)
            product.part(top, bottom, 0, width).baddbmm_(second, matrix.part(width, width + bottom, 0, width), beta=0)
        for left, right in _panels(width, job.matrices):
            corner, first = inverse.part(width, rows, left, right), inverse.part(left, width, left, right)
            corner.baddbmm_(product.part(0, height, left, width), first, beta=0, alpha=-1)
        inverse.part(0, width, width, rows).zero_()
        growth = job.growth if member is None else job.growth[member]
        growth.clamp_(min=product.part(0, height, 0, width).abs_().amax((1, 2) if member is None else ()))


def gram(lower: Tensor) -> Tensor:
    """Xᵀ X for a lower triangular X, symmetric to the bit."""
    if products_are_rounded(lower):
        return gram(lower.double()).float()
    size = lower.shape[-1]
    matrices = lower.reshape(lower.shape[:-2].numel(), size, size)
    result = torch.empty_like(matrices, memory_format=torch.contiguous_format)
    for top, bottom in _panels(size, lower):
        reached = matrices[:, top:, :bottom]
        result[:, top:bottom, :bottom].baddbmm_(reached[:, :, top:].mT, reached, beta=0)
    is_computed = torch.ones(size, size, dtype=torch.bool, device=lower.device).tril_()
    result = result.view(lower.shape)  # Autograd lets no one change a view that an operation returns.
    return torch.where(is_computed, result, result.mT).contiguous()
