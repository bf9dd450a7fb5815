"""The backward pass over a symmetric matrix, and over matrices that only look like one."""

import random

import pytest
import torch

from cobnut._compiler.ir.graph import needed_calls
from cobnut._compiler.lowering.symmetry import by_symmetry
from cobnut._density.traced import TracedModel
from tests.compiler.checks import assert_matches_eager

N = 10
SYMMETRIC = [
    lambda x: 3 * x @ x.T,
    lambda x: x @ (x * -2).T,
    lambda x: x[:, 0] + x[:, :1],
    lambda x: x[:, 1:2] * x[:, 1],
    lambda x: torch.eye(N) * x.sum(),
]
OTHERS = [
    lambda x: x @ x.flip(0).T,
    lambda x: (x + 2) @ x.T,
    lambda x: x[:, 0] + x[:, 1:2],
    lambda x: x[:, 0] - x[:, :1],
    lambda x: torch.add(x[:, 0], x[:, :1], alpha=2),
    lambda x: torch.ones(N, N).tril() * x.sum(),
    lambda x: (x @ x.T) * x[:, 0],
    lambda x: (x @ x.T).cumsum(0),
]
JOINS = [lambda a, b: a.sin() * b, lambda a, b: (a.T - b).tanh(), lambda a, b: torch.where(a > 0, b, a.cos())]


@pytest.mark.slow
@pytest.mark.parametrize("columns, engine", [(2, "batched"), (11, "fused")])
def test_random_programs(columns, engine, device):
    def programs(x):
        choose, totals = random.Random(columns).choice, []
        for last in [*SYMMETRIC, *OTHERS]:
            matrix = choose(JOINS)(choose(SYMMETRIC)(x), choose(SYMMETRIC)(x))
            totals.append(choose(JOINS)(matrix, last(x)).sin().sum())
        return totals

    assert_matches_eager(programs, [(N, columns)], device, engine=engine)


@pytest.mark.parametrize("columns, products, sums", [(2, 0, 3), (11, 1, 1)])
def test_each_pair_of_sums_becomes_one(columns, products, sums):
    def model(m):
        x = m.param("x", shape=(N, columns))
        m.add((x[:, 0] + x[:, :1] - 2 * x @ x.T).exp())

    traced = TracedModel(model, {}, torch.float64)
    calls = by_symmetry(needed_calls(traced.graph, traced.log_density.views))
    names = [call.name for call in calls if call.cotangents]
    assert (names.count("mm"), names.count("sum")) == (products, sums)


@pytest.mark.slow
def test_a_large_kernel_matrix_that_is_not_symmetric(device):
    """Its factors are computed again in the backward pass, and its gradient is stored once for both products."""
    assert_matches_eager(
        lambda x, z: (x @ z.T).tanh().exp().sum(0).sin(), [(260, 2), (260, 2)], device, engine="batched"
    )
