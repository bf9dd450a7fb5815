"""Stationary kernels, as one operation that keeps nothing of the result's size for its gradient.

Distances come from differences. Expanding the square would be quicker, but leaves points that coincide 1e-8 apart.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._operators.define import Derivatives, define
from cobnut._support.torch_internals import tracer_is_active
from cobnut.gp._chunks import chunks


class _Profile(NamedTuple):
    """Functions of the squared distance: the kernel, and twice its derivative."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def _of_root(factor: float, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    # Where two points coincide, the floor keeps the derivative finite. It is then multiplied by their difference, zero.
    return lambda squares: function((factor * squares).clamp(min=torch.finfo(squares.dtype).tiny ** 0.5).sqrt())


PROFILES = {
    "rbf": _Profile(lambda squares: (-0.5 * squares).exp(), lambda squares: -(-0.5 * squares).exp()),
    "matern12": _Profile(_of_root(1, lambda r: (-r).exp()), _of_root(1, lambda r: -(-r).exp() / r)),
    "matern32": _Profile(_of_root(3, lambda r: (1 + r) * (-r).exp()), _of_root(3, lambda r: -3 * (-r).exp())),
    "matern52": _Profile(
        _of_root(5, lambda r: (1 + r + r * r / 3) * (-r).exp()), _of_root(5, lambda r: -5 / 3 * (1 + r) * (-r).exp())
    ),
}


def kernel_name(kernel: str | None) -> str:
    if kernel is not None and not (isinstance(kernel, str) and kernel in PROFILES):
        raise ValueError(f"kernel is {kernel!r:.60}. Give one of {', '.join(map(repr, PROFILES))}.")
    return kernel or "rbf"


def covariance(x1: Tensor, x2: Tensor, lengthscale: Tensor | float, *, kernel: str | None = None) -> Tensor:
    """The kernel between points `x1`, of shape (..., n, d), and `x2`, of shape (..., m, d). It is 1 where they meet.

    `lengthscale` is a number or has shape (..., d). `kernel` is "rbf", "matern12", "matern32" or "matern52".
    """
    if min(x1.dim(), x2.dim()) < 2 or x1.shape[-1] != x2.shape[-1]:
        shapes = f"x1 has shape {tuple(x1.shape)} and x2 has shape {tuple(x2.shape)}"
        raise ValueError(f"covariance: {shapes}. Give (..., n, d) and (..., m, d).")
    if isinstance(lengthscale, Tensor) and lengthscale.dim():
        if lengthscale.shape[-1] not in (1, x1.shape[-1]):
            raise ValueError(
                f"covariance: lengthscale has shape {tuple(lengthscale.shape)}. "
                f"Give one length for all inputs, or one for each of the {x1.shape[-1]}."
            )
        lengthscale = lengthscale.unsqueeze(-2)
    # Centre before dividing. For points far from zero, dividing first would round away their differences.
    origin = x2.detach()[..., :1, :].sum(-2, keepdim=True)
    first, second = (x1 - origin) / lengthscale, (x2 - origin) / lengthscale
    if tracer_is_active():  # A model's compiler never stores the differences.
        return PROFILES[kernel_name(kernel)].value((first.unsqueeze(-2) - second.unsqueeze(-3)).square().sum(-1))
    batch = first.shape[:-2]
    return stationary(first, second.to(first.dtype).expand(*batch, -1, -1), kernel_name(kernel))


def _differences(first: Tensor, second: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for rows in chunks(first.shape[-2], math.prod(second.shape)):
        differences = first[..., rows, None, :] - second.unsqueeze(-3)
        yield rows, differences, differences.square().sum(-1)


def _empty(first: Tensor, second: Tensor, kernel: str) -> Tensor:
    return first.new_empty(*first.shape[:-1], second.shape[-2])


def _run(first: Tensor, second: Tensor, kernel: str) -> Tensor:
    result = _empty(first, second, kernel)
    for rows, _, squares in _differences(first, second):
        result[..., rows, :] = PROFILES[kernel].value(squares)
    return result


def _backward(grad: Tensor, _: Any, first: Tensor, second: Tensor, kernel: str) -> list[Tensor]:
    of_first, of_second = [], torch.zeros_like(second)
    for rows, differences, squares in _differences(first, second):
        weighted = (grad[..., rows, :] * PROFILES[kernel].slope(squares)).unsqueeze(-1) * differences
        of_first.append(weighted.sum(-2))
        of_second = of_second - weighted.sum(-3)
    return [torch.cat(of_first, -2), of_second]


def _jvp(tangents: Sequence[Tensor | None], first: Tensor, second: Tensor, kernel: str) -> Tensor:
    of_first = torch.zeros_like(first) if tangents[0] is None else tangents[0]
    of_second = torch.zeros_like(second) if tangents[1] is None else tangents[1]
    parts = [
        PROFILES[kernel].slope(squares)
        * (differences * (of_first[..., rows, None, :] - of_second.unsqueeze(-3))).sum(-1)
        for rows, differences, squares in _differences(first, second)
    ]
    return torch.cat(parts, -2)


stationary = define(
    "stationary_kernel(Tensor first, Tensor second, str kernel) -> Tensor", _run, _empty, Derivatives(_backward, _jvp)
)
"""`(first, second, kernel)`, for points in units of their length scales, with one batch shape."""
