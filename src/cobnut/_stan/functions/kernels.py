"""The covariance functions of Gaussian processes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.algebra import PRODUCT
from cobnut._stan.functions.scalars import SQUARE
from cobnut._stan.functions.use import NOT_NEGATIVE, ONE, POSITIVE, Builtin, Use, table

# A point's distance from itself does not move with the point.
_DISTANCE = Op(lambda square: torch.where(square == 0, 0.0, torch.where(square == 0, 1.0, square).sqrt()))


def _points(use: Use, args: tuple[Array, ...]) -> tuple[Array, Array, tuple[Array, ...]]:
    """Both sets as (lane, point, coordinate), and the other arguments."""
    count = 1 + (args[1].ndim > 1)
    first, second = (each if each.ndim == 3 else each[:, :, None] for each in (args[0], args[count - 1]))
    if first.shape[2] != second.shape[2]:
        raise use.mismatch(first.shape[1:], second.shape[1:])
    return first, second, args[count:]


def _stationary(correlation: Callable[..., Tensor], of_squares: bool = False) -> Builtin:
    """`correlation` takes the distance, or its square, and then the length scale and any period."""
    op = Op(lambda distance, magnitude, *others: magnitude**2 * correlation(distance, *others))

    def covariance(use: Use, *args: Array) -> Array:
        first, second, (magnitude, scale, *period) = _points(use, args)
        for what, value in zip(
            ("the magnitude", "the length scale", "the period"), (magnitude, scale, *period), strict=False
        ):
            use.within(what, value, POSITIVE)
        squares = use(SQUARE, use(ops.SUBTRACT, first[:, :, None], second[:, None]))
        if scale.ndim > 1:
            total, scale = use(ops.DOT, squares, use(ops.DIVIDE, ONE, use(SQUARE, scale))), ONE
        else:
            total = use(ops.SUM, squares) if squares.shape[3] != 1 else squares[..., 0]
        return use(op, total if of_squares else use(_DISTANCE, total), magnitude, scale, *period)

    return covariance


def _dot_product(use: Use, *args: Array) -> Array:
    first, second, (intercept,) = _points(use, args)
    use.within("sigma", intercept, NOT_NEGATIVE)
    return use(ops.ADD, use(PRODUCT, first, second.swapaxes(1, 2)), use(SQUARE, intercept))


def _matern32(distance: Tensor, scale: Tensor) -> Tensor:
    x = distance * (math.sqrt(3) / scale)
    return (1 + x) * (-x).exp()


def _matern52(distance: Tensor, scale: Tensor) -> Tensor:
    x = distance * (math.sqrt(5) / scale)
    return (1 + x + x * x / 3) * (-x).exp()


KERNELS = table(
    ("gp_exp_quad_cov", _stationary(lambda square, scale: (square * (-0.5 / scale**2)).exp(), of_squares=True)),
    ("gp_exponential_cov", _stationary(lambda distance, scale: (-distance / scale).exp())),
    ("gp_matern32_cov", _stationary(_matern32)),
    ("gp_matern52_cov", _stationary(_matern52)),
    ("gp_periodic_cov", _stationary(lambda x, scale, period: (-2 * ((math.pi / period * x).sin() / scale) ** 2).exp())),
    ("gp_dot_prod_cov", _dot_product),
)
