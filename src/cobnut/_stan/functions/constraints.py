"""Checks that a value is of its constrained type, with Stan's tolerance of 1e-8."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cobnut._stan.dataflow.boxes import Array, bits, has_boxes
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.use import Range, Use
from cobnut.distributions._multivariate.covariance import cholesky


def _is_small(x: Tensor) -> Tensor:
    return x.abs() <= (1e-8 if x.dtype == torch.float64 else 1e-4)


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _is_simplex(x: Tensor) -> Tensor:
    return (x >= 0).all(-1) & _is_small(x.sum(-1) - 1)


def _is_ordered(x: Tensor) -> Tensor:
    return (x[..., 1:] > x[..., :-1]).all(-1)


def _is_symmetric(x: Tensor) -> Tensor:
    return _is_small((x - x.mT) / (1 + x.abs())).flatten(-2).all(-1)


def _is_covariance(x: Tensor) -> Tensor:
    return _is_symmetric(x) & (_diagonal(cholesky(x)) > 0).all(-1)


def _is_factor(x: Tensor) -> Tensor:
    return (x.triu(1) == 0).flatten(-2).all(-1) & (_diagonal(x) > 0).all(-1)


def _of(signature: str, words: str, holds: Callable[[Tensor], Tensor]) -> Range:
    return Range(words, Op(lambda x: holds(x.detach()), f"({signature})->()"))


SHAPED = {
    "simplex": _of("n", "a simplex: 0 or more, with a sum of 1", _is_simplex),
    "unit_vector": _of("n", "of length 1", lambda x: _is_small((x * x).sum(-1) - 1)),
    "sum_to_zero_vector": _of("n", "of sum 0", lambda x: _is_small(x.sum(-1))),
    "ordered": _of("n", "in increasing order", _is_ordered),
    "positive_ordered": _of("n", "0 or more, in increasing order", lambda x: _is_ordered(x) & (x >= 0).all(-1)),
    "sum_to_zero_matrix": _of(
        "m,n", "of sum 0 in each row and column", lambda x: _is_small(x.sum(-1)).all(-1) & _is_small(x.sum(-2)).all(-1)
    ),
    "row_stochastic_matrix": _of("m,n", "a simplex in each row", lambda x: _is_simplex(x).all(-1)),
    "column_stochastic_matrix": _of("m,n", "a simplex in each column", lambda x: _is_simplex(x.mT).all(-1)),
    "cov_matrix": _of("n,n", "symmetric and positive definite", _is_covariance),
    "corr_matrix": _of(
        "n,n", "a correlation matrix", lambda x: _is_covariance(x) & _is_small(_diagonal(x) - 1).all(-1)
    ),
    "cholesky_factor_cov": _of("m,n", "lower triangular, with a positive diagonal", _is_factor),
    "cholesky_factor_corr": _of(
        "n,n",
        "lower triangular, with a positive diagonal and rows of length 1",
        lambda x: _is_factor(x) & _is_small((x * x).sum(-1) - 1).all(-1),
    ),
}
_SYMMETRIC = _of("n,n", "symmetric", _is_symmetric)


def check_shaped(use: Use, what: str, value: Array, kind: str) -> None:
    if value.size:
        use.require(use(SHAPED[kind].holds, value), what, SHAPED[kind].words)


def check_symmetric(use: Use, what: str, matrix: Array) -> None:
    if not np.array_equal(bits(matrix), bits(matrix.swapaxes(-1, -2))):
        use.require(use(_SYMMETRIC.holds, matrix), what, _SYMMETRIC.words)


def check_covariance(use: Use, what: str, matrix: Array) -> None:
    """For one that is about to be factorised. If it depends on parameters, that gives NaN where it fails."""
    if has_boxes(matrix):
        check_symmetric(use, what, matrix)
    else:
        check_shaped(use, what, matrix, "cov_matrix")
