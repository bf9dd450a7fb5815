"""The Gaussian loss in plain torch: for models, for devices with no kernel, and for higher derivatives."""

import math

import torch
from torch import Tensor


def _clamped(var: Tensor, eps: float) -> Tensor:
    """As in torch, the gradient passes through the clamp as if it were not there."""
    fixed = var.detach()
    floor = torch.full_like(fixed, eps).masked_fill(fixed < 0, math.nan)
    return torch.where((fixed < eps) | (fixed < 0), floor + (var - fixed), var)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def losses(input: Tensor, target: Tensor, var: Tensor, dtype: torch.dtype, eps: float, full: bool) -> Tensor:
    residual, var = input.to(dtype) - target.to(dtype), _clamped(var.to(dtype), eps)
    return 0.5 * (var.log() + residual * (residual / var)) + (0.5 * math.log(2 * math.pi) if full else 0)


def slopes(input: Tensor, target: Tensor, var: Tensor, dtype: torch.dtype, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The derivative of each element's loss in its input, target and variance."""
    residual, var = input.to(dtype) - target.to(dtype), _clamped(var.to(dtype), eps)
    slope = residual / var
    return slope, -slope, 0.5 * (1 - residual * slope) / var
