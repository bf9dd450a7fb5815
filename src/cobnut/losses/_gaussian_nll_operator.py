"""The kernels of gaussian_nll.h, as one differentiable operation. Its tensors broadcast."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut._operators.strided import STORAGE, StridedKernel
from cobnut._support.torch_internals import transforms_are_active
from cobnut.losses import _gaussian_nll_formulas as formulas
from cobnut.losses._tiles import bits_of, empty_in_order, in_order, loader

NEGATIVE = "gaussian_nll_loss: var holds {}. Give variances of 0 or more."
_HEADERS = ("losses/tiles.h", "losses/gaussian_nll.h")
_CHUNK = 2048  # Fixed, so that the order of a sum depends on nothing but the count.
_ONE_TEAM = 8192  # Up to here, one team finishes a sum sooner than a second launch would.


def _loads(loaders: Sequence[str]) -> list[tuple[str, int | str]]:
    return [(f"LOAD_{place}", name) for place, name in enumerate(loaders)]


@functools.cache
def forward_kernel(loaders: tuple[str, ...], reduces: bool) -> StridedKernel:
    return StridedKernel(_HEADERS, (NEGATIVE,), (*_loads(loaders), ("REDUCES", int(reduces))))


@functools.cache
def backward_kernel(loaders: tuple[str, ...], dtypes: tuple[torch.dtype | None, ...]) -> StridedKernel:
    """`dtypes` has None for each gradient that is not wanted."""
    storages = [(f"GRADIENT_{place}", STORAGE[dtype or torch.float32]) for place, dtype in enumerate(dtypes)]
    wanted = sum(1 << place for place, dtype in enumerate(dtypes) if dtype)
    return StridedKernel(_HEADERS, (), (*_loads(loaders), *storages, ("WANTED", wanted)))


def _broadcast(input: Tensor, target: Tensor, var: Tensor) -> Sequence[Tensor]:
    same = input.shape == target.shape == var.shape
    return (input, target, var) if same else torch.broadcast_tensors(input, target, var)


def _loss(
    input: Tensor, target: Tensor, var: Tensor, dtype: torch.dtype, eps: float, full: bool, reduction: str
) -> Tensor:
    tensors, reduces = _broadcast(input, target, var), reduction != "none"
    if not (count := tensors[0].numel()):
        return formulas.reduced(empty_in_order(tensors[0], dtype), reduction)
    size = count if reduces and count <= _ONE_TEAM else _CHUNK
    chunks, divisor = -(-count // size), count if reduction == "mean" else 1
    if reduces:
        result = input.new_empty((chunks,) if chunks > 1 else (), dtype=dtype)
    else:
        result = empty_in_order(tensors[0], dtype)
    tensors = in_order(tensors)
    kernel = forward_kernel(tuple(map(loader, tensors)), reduces)
    kernel.launch(dtype, dtype, tensors, chunks, count, size, bits_of(eps), divisor, int(full), result)
    return result.sum() if reduces and chunks > 1 else result


def _empty_loss(
    input: Tensor, target: Tensor, var: Tensor, dtype: torch.dtype, eps: float, full: bool, reduction: str
) -> Tensor:
    if reduction == "none":
        return empty_in_order(_broadcast(input, target, var)[0], dtype)
    return input.new_empty((), dtype=dtype)


def _batched_loss(operator: Any, size: int, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    tensors = [
        each[None] if axis is None else each.movedim(axis, 0) for each, axis in zip(args[:3], axes, strict=False)
    ]
    ndim, reduction = max(each.dim() for each in tensors), args[-1]
    aligned = [each[(slice(None), *[None] * (ndim - each.dim()))] for each in tensors]
    losses = operator(*aligned, *args[3:-1], "none")
    if reduction == "none":
        return losses, 0
    rows = losses.reshape(size, math.prod(losses.shape[1:]))
    return rows.mean(1) if reduction == "mean" else rows.sum(1), 0


def _allocated(
    reference: Tensor, given: Sequence[Tensor], wanted: Sequence[bool], dtype: torch.dtype
) -> tuple[Any, ...]:
    """Empty gradients, with one element for each loss.

    That of a broadcast argument will be summed afterwards, so it has the loss's `dtype` and not the argument's.
    """
    return tuple(
        empty_in_order(reference, each.dtype if each.shape == reference.shape else dtype) if wants else None
        for each, wants in zip(given, wanted, strict=True)
    )


def _empty_gradients(
    grad: Tensor, input: Tensor, target: Tensor, var: Tensor, eps: float, mean: bool, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    return _allocated(_broadcast(input, target, var)[0], (input, target, var), wanted, grad.dtype)


def _gradients(
    grad: Tensor, input: Tensor, target: Tensor, var: Tensor, eps: float, mean: bool, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    tensors = _broadcast(input, target, var)
    results = _allocated(tensors[0], (input, target, var), wanted, grad.dtype)
    if count := tensors[0].numel():
        tensors = in_order((*tensors, grad.expand_as(tensors[0])))
        dtypes = tuple(None if each is None else each.dtype for each in results)
        numbers = count, _CHUNK, bits_of(eps), count if mean else 1
        pointers = [0 if each is None else each for each in results]
        kernel = backward_kernel(tuple(map(loader, tensors)), dtypes)
        kernel.launch(grad.dtype, grad.dtype, tensors, -(-count // _CHUNK), *numbers, *pointers)
    return results


_fused_gradients = define(
    "gaussian_nll_backward(Tensor grad, Tensor input, Tensor target, Tensor var, float eps, bool mean, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    _gradients,
    _empty_gradients,
)


def _backward(grad: Tensor, wanted: Sequence[bool], *args: Any) -> list[Tensor | None]:
    *tensors, _, eps, _, reduction = args
    if torch.is_grad_enabled() or transforms_are_active():  # The gradients may be differentiated in their turn.
        slopes = formulas.slopes(*args[:5])
        weight = grad / slopes[0].numel() if reduction == "mean" else grad
        found = [weight * slope if wants else None for slope, wants in zip(slopes, wanted, strict=False)]
    else:
        found = _fused_gradients(grad, *tensors, eps, reduction == "mean", wanted[:3])
    return [
        each if each is None or each.shape == tensor.shape else each.sum_to_size(tensor.shape)
        for each, tensor in zip(found, tensors, strict=True)
    ]


def _jvp(tangents: Sequence[Tensor | None], *args: Any) -> Tensor:
    pairs = zip(formulas.slopes(*args[:5]), tangents, strict=False)
    terms = [slope * tangent for slope, tangent in pairs if tangent is not None]
    return formulas.reduced(functools.reduce(torch.add, terms), args[-1])


fused_loss = define(
    "gaussian_nll(Tensor input, Tensor target, Tensor var, ScalarType dtype, float eps, bool full, str reduction)"
    " -> Tensor",
    _loss,
    _empty_loss,
    Derivatives(_backward, _jvp),
    _batched_loss,
)
