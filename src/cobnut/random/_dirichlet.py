"""Dirichlet draws.

The gradient is Jankowiak and Obermeyer's ("Pathwise derivatives beyond the reparameterization trick", 2018):
dx_i/da_j = x_j (delta_ij - x_i) s_j, where s_j is the slope of part j's logit under its beta marginal.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import computing_dtype, on_host_without_kernels
from cobnut.random import _gamma
from cobnut.random._implicit_gradients import capped, logit_beta_slope
from cobnut.random._sampler import (
    Key,
    allocate,
    draw,
    negative_message,
    open_unit_interval,
    prepare,
    sampler_kernel,
    tile_size,
)

KERNEL = sampler_kernel("marsaglia_tsang.h", "dirichlet.h", messages=(negative_message("dirichlet", "concentration"),))


@on_host_without_kernels
def _run(a: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    parts = a.shape[-1]
    if parts <= tile_size(dtype):
        span = tile_size(dtype) // max(parts, 1) * parts
        return draw(KERNEL, allocate(a, dtype), [a], key, span, parts)
    # A row that is longer than a tile is normalised here in torch, from the same gamma draws as the kernel would use.
    real = computing_dtype(dtype)
    core = draw(_gamma.KERNELS["core"], allocate(a, real), [a], key)
    shift = draw(_gamma.KERNELS["shift"], allocate(a, real), [a.abs()], key)
    core *= shift.sub_(shift.amax(-1, keepdim=True)).exp_().div_(parts)
    return core.div_(core.sum(-1, keepdim=True)).clamp_(*open_unit_interval(dtype)).to(dtype)


def _slopes(a: Tensor, key: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The s_j of this module's docstring, and the index of each draw's largest part.

    Each needs the sum of the other parts. Subtracting from the total gives that, except for the largest part, where it
    could cancel. So for that part the others are summed directly.
    """
    a, logs = _gamma.redrawn(a, key, dtype)
    largest = a.argmax(-1, keepdim=True)
    rest = (a.sum(-1, keepdim=True) - a).scatter(-1, largest, a.scatter(-1, largest, 0).sum(-1, keepdim=True))
    top, largest = logs.max(-1, keepdim=True)
    logs = logs - top
    sizes, log_others = logs.exp(), logs.scatter(-1, largest, -torch.inf).logsumexp(-1, keepdim=True)
    log_rest = (sizes.sum(-1, keepdim=True) - sizes).log().scatter(-1, largest, log_others)
    return capped(logit_beta_slope(a, rest, logs - log_rest)), largest


def _backward(
    grad: Tensor, wanted: Sequence[bool], x: Tensor, a: Tensor, key: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    if not x.shape[-1]:
        return [grad]
    slopes, largest = _slopes(a, key, dtype)
    x, grad = x.to(slopes.dtype), grad.to(slopes.dtype)
    # The parts sum to 1, so subtracting a constant from `grad` changes nothing. Subtracting the largest part's gradient
    # avoids computing 1 - x, which could cancel.
    weighted = x * (grad - grad.gather(-1, largest))
    return [torch.addcmul(weighted, x, weighted.sum(-1, keepdim=True), value=-1) * slopes]


def _jvp(tangents: Sequence[Tensor], x: Tensor, a: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.shape[-1]:
        return tangents[0]
    slopes, largest = _slopes(a, key, dtype)
    moves = slopes * tangents[0]
    moves = moves - moves.gather(-1, largest)
    return x * (moves - (x * moves).sum(-1, keepdim=True))


_dirichlet = define(
    "dirichlet(Tensor a, Tensor key, ScalarType dtype) -> Tensor", _run, allocate, Derivatives(_backward, _jvp, True)
)


def dirichlet(concentration: Tensor, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """One Dirichlet draw for each vector along the last axis. Two or more parts lie inside (0, 1). Differentiable."""
    (a,), key, dtype = prepare("dirichlet", {"concentration": concentration}, generator, key)
    if not a.dim():
        raise ValueError("cobnut.random.dirichlet: concentration is a scalar. Give the parts along a last axis.")
    return _dirichlet(a, key, dtype)
