"""`integrate_1d`, by the double exponential rules of Takahasi and Mori (1974), as in Stan.

A kernel cannot add nodes as it needs them. So it takes many, and the rule with every other node checks the result.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.use import Use

_STEP, _REACH = 1 / 64, 4.5
_TIMES = np.arange(-_REACH, _REACH + _STEP / 2, _STEP)[None]
_INNER, _SPEED = math.pi / 2 * np.sinh(_TIMES), _STEP * math.pi / 2 * np.cosh(_TIMES)


def _weighted(weights: Tensor, values: Tensor, reach: Tensor) -> Tensor:
    """Far out, a node rounds to the end itself, or the integrand overflows to NaN."""
    return torch.where(values.isfinite() | (reach < 3), weights * values, 0.0)


def _has_converged(terms: Tensor, tolerance: Tensor) -> Tensor:
    """Halving the step squares the error, so the coarse rule's may be the root of the tolerance."""
    terms = terms.detach()
    error = (terms.sum(-1) - 2 * terms[..., ::2].sum(-1)).abs()
    return error <= tolerance.sqrt() * terms.abs().sum(-1)


_WEIGHTED, _HAS_CONVERGED = Op(_weighted), Op(_has_converged, "(n),()->()")


def nodes(use: Use, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """The points, their signed distances to the nearer end, and their weights."""
    use.at_most("the lower limit", low, high, "at most the upper one")
    kind = use.machine.size((low == -math.inf) + 2.0 * (high == math.inf))
    unknown = np.full(_TIMES.shape, math.nan)
    if kind == 3:
        return np.sinh(_INNER), unknown, _SPEED * np.cosh(_INNER)
    if kind:
        return (
            use(ops.ADD, *((low, np.exp(_INNER)) if kind == 2 else (high, -np.exp(_INNER)))),
            unknown,
            _SPEED * np.exp(_INNER),
        )
    width, is_left = use(ops.SUBTRACT, high, low), _TIMES < 0
    gaps = use(ops.MULTIPLY, width, np.where(is_left, -1, 1) / (1 + np.exp(2 * np.abs(_INNER))))
    points = use(ops.SUBTRACT, np.where(is_left, low[:, None], high[:, None]), gaps)
    return points, gaps, use(ops.MULTIPLY, width, _SPEED / (2 * np.cosh(_INNER) ** 2))


def total(use: Use, weights: Array, values: Array, tolerance: Array | None = None) -> Array:
    terms = use(_WEIGHTED, weights, values, np.abs(_TIMES))
    holds = use(_HAS_CONVERGED, terms, number(2**-26) if tolerance is None else tolerance)
    message = (
        f"integrate_1d has not converged with {_TIMES.size} nodes. Split the range at the integrand's peak or jump."
    )
    use.machine.require(holds, message)
    return use.total(terms)
