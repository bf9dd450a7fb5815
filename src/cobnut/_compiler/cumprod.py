"""A cumulative product with a gradient of fixed size. Under a tracer, torch's own loops over the axis in Python."""

from typing import Any

import torch
from torch import Tensor


def _sums_from_the_end(terms: Tensor, dim: int) -> Tensor:
    return terms.flip(dim).cumsum(dim).flip(dim)


class _Cumprod(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(x)
        return x.cumprod(dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), dim = ctx.saved_tensors, ctx.dim
        # Dividing a factor out fails at the first zero, which is left out instead. Later factors change nothing.
        zeros = (x == 0).to(x.dtype).cumsum(dim)
        first = (x == 0) & (zeros == 1)
        before = _sums_from_the_end(grad * x.cumprod(dim), dim) / x
        at_first = _sums_from_the_end(grad * torch.where(first, 1.0, x).cumprod(dim), dim)
        return torch.where(zeros == 0, before, torch.where(first, at_first, 0.0)), None


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _Cumprod.apply(input.to(dtype or input.dtype), dim)
