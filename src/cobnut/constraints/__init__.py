"""Supports for parameters. All are torch `Constraint`s, and the scalar ones are torch's own."""

from torch.distributions.constraints import (
    greater_than,
    interval,
    less_than,
    positive,
    real,
    simplex,
    unit_interval,
)

from cobnut.constraints._supports import ordered, positive_ordered, sum_to_zero

__all__ = [
    "greater_than",
    "interval",
    "less_than",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "simplex",
    "sum_to_zero",
    "unit_interval",
]
