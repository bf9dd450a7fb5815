"""Cumulative operations whose gradients in torch do not suit a kernel.

Under a tracer, that of `cumprod` loops over the axis in Python. That of `logcumsumexp` works with logarithms, in which
a zero gradient does not absorb the NaN of a masked element.
"""

import math
from collections.abc import Callable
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


class _Logcumsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim, result = dim, x.logcumsumexp(dim)
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x, result), dim = ctx.saved_tensors, ctx.dim

        def positive_part(weights: Tensor) -> Tensor:
            logs = torch.where(weights <= 0, -math.inf, weights.log() - result)
            later = logs.flip(dim).logcumsumexp(dim).flip(dim)
            return torch.where((later == -math.inf) | (x == -math.inf), 0.0, (x + later).exp())

        return positive_part(grad) - positive_part(-grad), None


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _Cumprod.apply(input.to(dtype or input.dtype), dim)


def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _Logcumsumexp.apply(input, dim)


CUMULATIVE: dict[str, Callable[..., Tensor]] = {"cumprod": _cumprod, "logcumsumexp": _logcumsumexp}
