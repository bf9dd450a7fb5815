"""The blocked triangular inverse, as in Stan's OpenCL back end (Češnovar et al., arXiv:1907.01063).

The inverse of [[A1, 0], [A3, A2]] is [[inv(A1), 0], [-inv(A2) A3 inv(A1), inv(A2)]]. All diagonal blocks are inverted
at once. Then neighbours are joined by two products, which doubles the block, until one block is left.

Those products can cancel, and lose twice the digits that substitution does (Du Croz and Higham, 1992, on method 2B).
So we watch the size of inv(A2) A3, and invert a matrix again by substitution if it grows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.tracing.readable import is_readable
from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import has_kernels
from cobnut._support.torch_internals import tracer_is_active
from cobnut.linalg._kernels import BLOCK, Job, inverse_by_sweep
from cobnut.linalg._products import gram, join_by_blas, products_are_rounded

# BLAS is used from this many rows in a block, and this many multiplications in a doubling. Below either, the call costs
# more than it saves.
_BLAS_FROM = {"cpu": (256, 0), "cuda": (256, 2**30)}
_THREADS_A_SWEEP = 2  # One thread that sweeps does the work of about so many that call BLAS.


def tri_inverse(A: Tensor, *, upper: bool = False, unit_diagonal: bool = False) -> Tensor:
    """The inverse of each triangular matrix in `A`, of shape (..., n, n), in float32 or float64.

    Only the lower triangle is read, or the upper if `upper`. With `unit_diagonal` the diagonal is taken to be ones.
    A zero on the diagonal is a `ValueError`: at once on the CPU, and at a later call or `cn.check()` on a GPU.
    """
    _check("tri_inverse", "A", A)
    inverse = _inverse_of_lower(A.mT if upper else A, bool(unit_diagonal), "tri_inverse")
    return inverse.mT if upper else inverse


def cholesky_inverse(L: Tensor, *, upper: bool = False) -> Tensor:
    """The inverse of L Lᵀ for each lower triangular matrix in `L`, or of Lᵀ L if `upper`. See `tri_inverse`."""
    _check("cholesky_inverse", "L", L)
    lower = L.mT if upper else L
    if _suits_one_sweep(lower):
        return inverse_by_sweep(lower, "cholesky_inverse")
    inverse = _inverse_of_lower(lower, False, "cholesky_inverse")
    return inverse.mT @ inverse if tracer_is_active() else _gram(inverse)


def _suits_one_sweep(lower: Tensor) -> bool:
    """Whether nothing follows the call on the host, and BLAS has too few threads to gain on one for each matrix."""
    if not is_readable(lower) or tracer_is_active() or (lower.requires_grad and torch.is_grad_enabled()):
        return False
    has_few_threads = torch.get_num_threads() <= _THREADS_A_SWEEP * lower.shape[:-2].numel()
    return lower.numel() > 0 and (has_few_threads or lower.shape[-1] <= _BLAS_FROM["cpu"][0])


def _inverse_of_lower(lower: Tensor, unit_diagonal: bool, operation: str) -> Tensor:
    """In a model this uses torch's solver, since a singular matrix must reject the proposal and not raise."""
    return (_by_substitution if tracer_is_active() else _lower_inverse)(lower, unit_diagonal, operation)


def _by_substitution(lower: Tensor, unit_diagonal: bool, _: str) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=unit_diagonal)


def _check(operation: str, name: str, matrices: Tensor) -> None:
    if not isinstance(matrices, Tensor) or matrices.dtype not in (torch.float32, torch.float64):
        kind = matrices.dtype if isinstance(matrices, Tensor) else type(matrices).__name__
        raise TypeError(f"{operation}: {name} is of type {kind}. Give a float32 or float64 tensor.")
    if matrices.dim() < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"{operation}: {name} has shape {tuple(matrices.shape)}. Give square matrices, (..., n, n).")


def _dense_like(matrices: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(matrices, memory_format=torch.contiguous_format)


def _invert(lower: Tensor, unit_diagonal: bool, operation: str) -> Tensor:
    result, size = _dense_like(lower), lower.shape[-1]
    if not result.numel():
        return result
    if not has_kernels(lower.device):
        return result.copy_(_by_substitution(lower, unit_diagonal, operation))
    job = Job(lower.resolve_neg().reshape(-1, size, size), result.view(-1, size, size), unit_diagonal)
    job.invert_diagonal_blocks(operation)
    if size > BLOCK:
        width, (least_width, least_work) = BLOCK, _BLAS_FROM[lower.device.type]
        while width < size:
            blas_is_faster = width >= least_width and job.count * size * width**2 >= least_work
            if blas_is_faster and not products_are_rounded(lower):
                join_by_blas(job, width)
            else:
                job.join(width)
            width *= 2
        job.redo_inaccurate_inverses()
    return result


def _inverse_backward(grad: Tensor, _: Any, inverse: Tensor, __: Tensor, unit_diagonal: bool, ___: str) -> list[Tensor]:
    return [-(inverse.mT @ grad.tril() @ inverse.mT).tril(-unit_diagonal)]


def _inverse_jvp(tangents: Sequence[Any], inverse: Tensor, _: Tensor, unit_diagonal: bool, __: str) -> Tensor:
    return -inverse @ tangents[0].tril(-unit_diagonal) @ inverse


def _gram_jvp(tangents: Sequence[Any], lower: Tensor) -> Tensor:
    half = lower.mT @ tangents[0]
    return half + half.mT


_lower_inverse = define(
    "lower_inverse(Tensor lower, bool unit_diagonal, str operation) -> Tensor",
    _invert,
    _dense_like,
    Derivatives(_inverse_backward, _inverse_jvp, keeps_result=True),
)
_gram = define(
    "lower_gram(Tensor lower) -> Tensor",
    gram,
    _dense_like,
    Derivatives(lambda grad, _, lower: [lower @ (grad + grad.mT)], _gram_jvp),
)
