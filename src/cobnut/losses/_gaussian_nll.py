"""The Gaussian negative log likelihood. This module applies torch's rules to the arguments."""

import numbers
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.strided import has_kernels
from cobnut._support.torch_internals import tracer_is_active
from cobnut.losses import _gaussian_nll_formulas as formulas
from cobnut.losses._gaussian_nll_operator import NEGATIVE, fused_loss


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor | float,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """(log(v) + (input - target)² / v) / 2 with v = max(var, eps), plus log(2 pi) / 2 if `full`.

    `reduction` is "mean", "sum" or "none". `var` is a number, a tensor with the shape of `input` less its last axis,
    or any tensor that broadcasts to `input - target`. Its gradient is the one at v, even where it is below `eps`.
    Half inputs give float32. A negative variance raises `ValueError`: at once on the CPU, and later on a GPU.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"gaussian_nll_loss: reduction={reduction!r} is not valid. Choose 'mean', 'sum' or 'none'.")
    if not isinstance(input, Tensor):
        raise TypeError(f"gaussian_nll_loss: input is a {type(input).__name__}. Give a tensor.")
    device = input.device
    target, var = _on_device("target", target, device), _on_device("var", var, device)
    if not isinstance(var, Tensor):
        if var < 0:
            raise ValueError(NEGATIVE.format(var))
    elif var.dim() < input.dim() and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    dtype = _result_dtype(input, target, var)
    target, var = _as_tensor(target, dtype, device), _as_tensor(var, dtype, device)
    if not input.shape == target.shape == var.shape:
        _check_shapes(input.shape, target.shape, var.shape)
    if has_kernels(device) and not tracer_is_active():
        return fused_loss(input, target, var, dtype, float(eps), bool(full), reduction)
    return formulas.reduced(formulas.losses(input, target, var, dtype, eps, full), reduction)


class GaussianNLLLoss(torch.nn.GaussianNLLLoss):
    """`gaussian_nll_loss` as a module, made with the keywords `full`, `eps` and `reduction`."""

    def forward(self, input: Tensor, target: Tensor | float, var: Tensor | float) -> Tensor:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


def _on_device(name: str, value: Any, device: torch.device) -> Tensor | float:
    if not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"gaussian_nll_loss: {name} is a {type(value).__name__}. Give a tensor or a number.")
        return float(value)
    if value.device == device:
        return value
    if value.is_cpu and not value.dim():  # Adding it passes it as a kernel's argument. A copy would wait for the GPU.
        return torch.zeros((), dtype=value.dtype, device=device) + value
    raise ValueError(f"gaussian_nll_loss: input is on {device} and {name} on {value.device}. Move them to one device.")


def _as_tensor(value: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), value, dtype=dtype, device=device)


def _result_dtype(*arguments: Tensor | float) -> torch.dtype:
    """torch's promotion, in which a tensor with no axes yields to those that have some, but float32 at least."""
    with_axes: list[torch.dtype] = []
    without: list[torch.dtype] = []
    for each in arguments:
        if isinstance(each, Tensor) and each.is_floating_point():
            (with_axes if each.dim() else without).append(each.dtype)
        elif isinstance(each, Tensor) and each.is_complex():
            raise TypeError(f"gaussian_nll_loss: an argument has dtype {each.dtype}. Give real tensors.")
    return torch.float64 if torch.float64 in (with_axes or without or [torch.get_default_dtype()]) else torch.float32


def _check_shapes(input: torch.Size, target: torch.Size, var: torch.Size) -> None:
    """`var` may not widen the loss: (N, 1) against (N,) would pair every residual with every variance."""
    ndim = max(len(input), len(target))
    padded = [(*[1] * (ndim - len(shape)), *shape) for shape in (input, target, var)]
    if any(ours != theirs and ours != 1 and theirs != 1 for ours, theirs in zip(*padded[:2], strict=True)):
        raise ValueError(
            f"gaussian_nll_loss: input has shape {tuple(input)} and target {tuple(target)}, which do not broadcast. "
            "Make them agree."
        )
    if len(var) > ndim or any(own != 1 and own != a and own != b for a, b, own in zip(*padded, strict=True)):
        raise ValueError(
            f"gaussian_nll_loss: var is of incorrect size, {tuple(var)}, for input {tuple(input)} and target "
            f"{tuple(target)}. Give one that broadcasts to them, or has the input's shape less its last axis."
        )
