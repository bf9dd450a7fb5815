"""Cholesky factors of LKJ correlation matrices. See lkj.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.arguments import Number
from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import computing_dtype, on_host_without_kernels
from cobnut.random._gamma import redrawn
from cobnut.random._implicit_gradients import capped, log_gamma_slope
from cobnut.random._sampler import Key, draw, negative_message, open_unit_interval, prepare, sampler_kernel

MAX_DIM = 2**20
KERNEL = sampler_kernel("marsaglia_tsang.h", "lkj.h", messages=(negative_message("lkj_cholesky", "concentration"),))


def _allocate(eta: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    """`eta` has an element for each row."""
    return eta.new_empty((*eta.shape, eta.shape[-1]), dtype=dtype)


@on_host_without_kernels
def _run(eta: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    dim = eta.shape[-1]
    factors = draw(KERNEL, _allocate(eta, key, computing_dtype(dtype)), [eta], key, max(32, 512 // dim), dim)
    if factors.dtype == dtype:
        return factors
    factors.diagonal(dim1=-2, dim2=-1).clamp_(min=open_unit_interval(dtype)[0])
    return factors.to(dtype)


def _sensitivity(factors: Tensor, eta: Tensor, key: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row's derivative in the logarithm of its gamma draw, and that logarithm's in eta."""
    dim, real = eta.shape[-1], computing_dtype(dtype)
    places = torch.arange(dim, device=eta.device)
    slopes = capped(log_gamma_slope(*redrawn(eta.to(real) + (dim - 1 - places).to(real) / 2, key, dtype)))
    factors = factors.to(real)
    off_diagonal = factors.tril(-1).square().sum(-1, keepdim=True)
    diagonal = factors.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    return factors * torch.where(places[:, None] == places, off_diagonal, -diagonal.square()), slopes / 2


def _backward(grad: Tensor, wanted: Sequence[bool], *args: Any) -> list[Tensor]:
    directions, slopes = _sensitivity(*args)
    return [(grad * directions).sum(-1) * slopes]


def _jvp(tangents: Sequence[Tensor], *args: Any) -> Tensor:
    directions, slopes = _sensitivity(*args)
    return directions * (slopes * tangents[0]).unsqueeze(-1)


_lkj = define(
    "lkj_cholesky(Tensor eta, Tensor key, ScalarType dtype) -> Tensor",
    _run,
    _allocate,
    Derivatives(_backward, _jvp, keeps_result=True),
)


def lkj_cholesky(
    dim: int, concentration: Number, *, generator: torch.Generator | None = None, key: Key = None
) -> Tensor:
    """For each element of `concentration`, the lower Cholesky factor of a `dim` x `dim` LKJ correlation matrix.

    The diagonal is positive. Differentiable.
    """
    if not (isinstance(dim, int) or hasattr(dim, "__index__")) or not 1 <= dim <= MAX_DIM:
        raise ValueError(f"cobnut.random.lkj_cholesky: dim is {dim!r:.60}. Give an integer from 1 to {MAX_DIM:,}.")
    (eta,), key, dtype = prepare("lkj_cholesky", {"concentration": concentration}, generator, key)
    return _lkj(eta.unsqueeze(-1).expand(*eta.shape, dim), key, dtype)
