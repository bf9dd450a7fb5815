"""`matrix_exp`, `eigh` and `sort` of small tensors, in operations and loops that a kernel has.

They stand for torch's forward operations only. Autograd's own formulas then give the gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import active_tracer
from cobnut._compiler.tracing.solves import DECOMPOSITIONS
from cobnut._compiler.tracing.trace import Tracer
from cobnut._loops.traced_loop import repeat
from cobnut._support.torch_internals import untraced

Parts = Sequence[Tensor]

_LARGEST_EIGH, _LONGEST_SORT = 16, 64
_LARGEST_EXPONENTIAL = 32  # The gradient takes that of a matrix of twice the size.
_TERMS = 14  # Of Taylor's series. With a norm of 1/2, the next is below 1e-16.
_MOST_SQUARINGS, _MOST_SWEEPS = 1100, 30


def _exponential(tracer: Tracer, matrix: Tensor) -> Tensor:
    """By scaling and squaring."""
    eye = torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    halvings = (2 * matrix.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)).log2().ceil().clamp(min=0)
    scaled = matrix * (-halvings).exp2()

    def term(state: Parts) -> Parts:
        _, order, total = state
        return [order > 1, order - 1, eye + scaled @ total / order]

    def square(state: Parts) -> Parts:
        _, left, power = state
        return [(left > 1).any(), left - 1, torch.where(left > 0, power @ power, power)]

    first = [torch.tensor(True), matrix.new_full((), _TERMS - 1), eye + scaled / _TERMS]
    power = repeat(tracer, term, first, _TERMS)[2]
    return repeat(tracer, square, [(halvings > 0).any(), halvings, power], _MOST_SQUARINGS)[2]


def _ranks(keys: Tensor) -> Tensor:
    """Whether each key, along the last axis, has each place, along the one before. NaN is last; ties keep order."""
    places = torch.arange(keys.shape[-1], dtype=torch.get_default_dtype())
    own, other = keys.unsqueeze(-1), keys.unsqueeze(-2)
    is_tie = (other == own) | (other.isnan() & own.isnan())
    is_before = torch.where(is_tie, places < places[:, None], (other < own) | own.isnan())
    return is_before.to(places.dtype).sum(-1).unsqueeze(-2) == places[:, None]


def _eigenpairs(tracer: Tracer, matrix: Tensor, side: str) -> tuple[Tensor, Tensor]:
    """Jacobi's method. Each step rotates all neighbouring pairs, and then moves them on as in a round robin."""
    size, lower = matrix.shape[-1], (matrix if side == "L" else matrix.mT)
    even = size + size % 2
    matrix = torch.nn.functional.pad(lower.tril() + lower.tril(-1).mT, (0, even - size) * 2)
    eye, partners = torch.eye(even, dtype=matrix.dtype), torch.arange(even) ^ 1
    ring, moved = [*range(2, even, 2), *range(even - 1, 0, -2)], torch.arange(even)
    moved[ring] = torch.tensor(ring[-1:] + ring[:-1])

    def is_unsettled(matrix: Tensor) -> Tensor:
        roots = (matrix * eye).sum(-1).abs().sqrt()
        bounds = torch.finfo(matrix.dtype).eps * roots.unsqueeze(-1) * roots.unsqueeze(-2)
        return ((matrix.abs() > bounds) & (eye == 0)).any()

    def rotate(state: Parts) -> Parts:
        _, matrix, vectors = state
        diagonal, across = (matrix * eye).sum(-1), (matrix * eye[partners]).sum(-1)
        gap = diagonal - diagonal[..., partners]
        side = torch.where(gap == 0, torch.arange(even) % 2 * 2 - 1, gap.sign())
        tangent = torch.where(across == 0, 0.0, 2 * across * side / (gap.abs() + gap.hypot(2 * across)))
        cosine = (1 + tangent**2).rsqrt()

        def turned(rows: Tensor) -> Tensor:
            return (cosine.unsqueeze(-1) * (rows + tangent.unsqueeze(-1) * rows[..., partners, :]))[..., moved, :]

        matrix = torch.where(eye[partners][moved][:, moved] > 0, 0.0, turned(turned(matrix).mT))
        matrix = (matrix + matrix.mT) / 2
        return [is_unsettled(matrix), matrix, turned(vectors)]

    first = [is_unsettled(matrix), matrix, eye.expand_as(matrix)]
    _, matrix, vectors = repeat(tracer, rotate, first, _MOST_SWEEPS * even)
    values = (matrix * eye).sum(-1)
    chosen = _ranks(torch.where(vectors[..., -1] != 0, math.inf, values) if size < even else values)[..., :size, :]
    picked = chosen.to(values.dtype)
    return (picked * values.unsqueeze(-2)).sum(-1), (picked @ vectors[..., :size]).mT


def _sorted(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    keys = x.movedim(dim, -1)
    chosen = _ranks(keys.flip(-1)).flip(-2, -1) if descending else _ranks(keys)
    places = torch.arange(keys.shape[-1], dtype=torch.get_default_dtype())
    values, indices = (torch.where(chosen, each, 0).sum(-1).movedim(-1, dim) for each in (keys.unsqueeze(-2), places))
    return values.to(x.dtype), indices.long()


def _decomposes(name: str, is_small: Callable[..., bool], compiled: Callable[..., Any]) -> None:
    """A trace takes one turn of a loop, so the values that it shows are still torch's."""

    def decomposition(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            not (tracer := active_tracer())
            or tracer.exact
            or x.is_complex()
            or not x.dim()
            or not is_small(x, *args, **kwargs)
        ):
            return NotImplemented
        traced = compiled(tracer, x, *args, **kwargs)
        with untraced():
            # LAPACK raises at the NaN that a point of the trace may give.
            own = getattr(torch.ops.aten, name)(x.nan_to_num() if name == "_linalg_eigh" else x, *args, **kwargs)
        if isinstance(own, Tensor):
            return tracer.stand_in(own, traced.clone(memory_format=torch.contiguous_format))
        copies = (each.clone(memory_format=torch.contiguous_format) for each in traced)
        return tuple(tracer.stand_in(a, b) if a.numel() else a for a, b in zip(own, copies, strict=True))

    DECOMPOSITIONS[name] = decomposition


_decomposes("linalg_matrix_exp", lambda x: x.shape[-1] <= _LARGEST_EXPONENTIAL, _exponential)
_decomposes(
    "_linalg_eigh",
    lambda x, *_: 1 < x.shape[-1] <= _LARGEST_EIGH,
    lambda tracer, x, side="L", *_: _eigenpairs(tracer, x, side.upper()),
)
_decomposes(
    "sort",
    lambda x, dim=-1, *_, **__: x.shape[dim] <= _LONGEST_SORT,
    lambda _, x, dim=-1, descending=False, stable=None: _sorted(x, dim, descending),
)
