"""The kernels of lkj.h, as one differentiable operation. Plain torch would take about a hundred launches."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import StridedKernel
from cobnut._support.torch_internals import transforms_are_active
from cobnut.distributions._multivariate.lkj_density import factor_exponents, log_constant_slope

_MESSAGES = tuple(
    f"LKJCholesky: the value {fault}. Give the lower Cholesky factor of a correlation matrix."
    for fault in ("holds {} above its diagonal", "holds {} on its diagonal", "has a row of length {}")
)
_HEADERS = ("distributions/_multivariate/lkj.h", "distributions/_multivariate/lkj_host.h")
_ENTRIES_PER_TILE = 256


@functools.cache
def kernel(allowance: float) -> StridedKernel:
    """`allowance` is how far from 1 a row's length may be. Zero turns validation off."""
    settings = (("VALIDATES", int(allowance > 0)), ("ALLOWANCE", repr(allowance)))
    return StridedKernel(_HEADERS, _MESSAGES, settings)


def _launch(allowance: float, factors: Tensor, operands: Sequence[Tensor], *results: Tensor | None) -> None:
    if count := operands[0].numel():
        size, dense = factors.shape[-1], (factors.resolve_neg() if factors.is_neg() else factors).contiguous()
        tiles = -(-dense.numel() // _ENTRIES_PER_TILE)
        pointers = [0 if each is None else each for each in results]
        kernel(allowance).launch(factors.dtype, factors.dtype, operands, tiles, count, size, dense, *pointers)


def _dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _empty_log_density(factors: Tensor, eta: Tensor, allowance: float) -> Tensor:
    return _dense_like(eta)


def _log_density(factors: Tensor, eta: Tensor, allowance: float) -> Tensor:
    result = _empty_log_density(factors, eta, allowance)
    _launch(allowance, factors, (eta,), result)
    return result


def _empty_gradients(grad: Tensor, factors: Tensor, eta: Tensor, wanted: Sequence[bool]) -> tuple[Any, ...]:
    return _dense_like(factors) if wanted[0] else None, _dense_like(eta) if wanted[1] else None


def _gradients(grad: Tensor, factors: Tensor, eta: Tensor, wanted: Sequence[bool]) -> tuple[Any, ...]:
    results = _empty_gradients(grad, factors, eta, wanted)
    _launch(0.0, factors, (eta, grad), *results)
    return results


_fused_gradients = define(
    "lkj_log_density_backward(Tensor grad, Tensor factors, Tensor eta, bool[2] wanted) -> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
)


def _diagonal_after_first(factors: Tensor) -> Tensor:
    return factors.diagonal(dim1=-2, dim2=-1)[..., 1:]


def _diagonal_slopes(factors: Tensor, eta: Tensor) -> Tensor:
    return factor_exponents(factors.shape[-1], eta) / _diagonal_after_first(factors)


def _eta_slope(factors: Tensor, eta: Tensor) -> Tensor:
    return 2 * _diagonal_after_first(factors).log().sum(-1) + log_constant_slope(factors.shape[-1], eta)


def _backward(grad: Tensor, wanted: Sequence[bool], factors: Tensor, eta: Tensor, _: float) -> Sequence[Tensor | None]:
    if not (torch.is_grad_enabled() or transforms_are_active()):  # Nothing will differentiate the gradients.
        return _fused_gradients(grad, factors, eta, wanted[:2])
    diagonal = torch.nn.functional.pad(grad.unsqueeze(-1) * _diagonal_slopes(factors, eta), (1, 0))
    return diagonal.diag_embed() if wanted[0] else None, grad * _eta_slope(factors, eta) if wanted[1] else None


def _jvp(tangents: Sequence[Tensor | None], factors: Tensor, eta: Tensor, _: float) -> Tensor:
    of_factors, of_eta = tangents[:2]
    total = torch.zeros_like(eta) if of_eta is None else of_eta * _eta_slope(factors, eta)
    if of_factors is None:
        return total
    return total + (_diagonal_after_first(of_factors) * _diagonal_slopes(factors, eta)).sum(-1)


fused_log_density = define(
    "lkj_log_density(Tensor factors, Tensor eta, float allowance) -> Tensor",
    _log_density,
    _empty_log_density,
    Derivatives(_backward, _jvp),
)
"""`(factors, eta, allowance)`, in float32 or float64. `eta` has the batch shape of `factors`."""
