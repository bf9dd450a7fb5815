"""Supports for parameters. All are torch `Constraint`s, and those that torch has are its own."""

from torch.distributions.constraints import (
    corr_cholesky,
    greater_than,
    interval,
    less_than,
    lower_cholesky,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)

from cobnut.constraints._supports import corr_matrix, ordered, positive_ordered, sum_to_zero, unit_vector

__all__ = [
    "corr_cholesky",
    "corr_matrix",
    "greater_than",
    "interval",
    "less_than",
    "lower_cholesky",
    "ordered",
    "positive",
    "positive_definite",
    "positive_ordered",
    "real",
    "simplex",
    "sum_to_zero",
    "unit_interval",
    "unit_vector",
]
