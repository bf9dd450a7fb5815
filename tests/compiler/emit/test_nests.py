"""Nests of loops that a GPU's lanes divide in ways of their own: in batches of rows, and two short axes as one."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import logsigmoid

import cobnut as cn
from cobnut._density.traced import TracedModel
from tests.compiler.checks import assert_matches_eager, weighted

BATCHES, FLAT = "first += 4", "place % "


def grid(a, b):
    return logsigmoid(a[:, None] * b).sum()


def extremes(a, b):
    return (a[:, None] * b).sin().amax(1), (1 + (a[:, None] + b).sin() / 9).prod(1)


def factor(a, b):
    return torch.linalg.cholesky((-((a[:, None] - a) ** 2)).exp() + torch.eye(len(a))) @ b


CASES = {
    "whole batches": (grid, [(20,), (100,)], BATCHES),
    "a last batch of one": (grid, [(13,), (70,)], BATCHES),
    "a last batch of three": (extremes, [(11,), (130,)], BATCHES),
    "a kept matrix": (lambda a, b: (a[:, None] * b).sin().softmax(1), [(10,), (45,)], BATCHES),
    "a product": (lambda a, b: a.sin() @ b.cos(), [(9, 13), (13, 11)], FLAT),
    "a factor": (factor, [(11,), (11,)], FLAT),
    "a factor past what is unrolled": (factor, [(19,), (19,)], FLAT),
}


@pytest.mark.slow_except(
    "fused-cpu-whole batches", "fused-cpu-a product", "fused-cpu-a factor", "batched-cpu-a kept matrix"
)
@pytest.mark.parametrize("case", CASES)
def test_matches_eager(case, runner):
    assert_matches_eager(*CASES[case][:2], **runner)


@pytest.mark.parametrize("case", CASES)
def test_the_case_has_its_kind_of_loop(case):
    function, shapes, mark = CASES[case]

    def model(m):
        m.add(weighted(function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(shapes)))))

    traced, team = TracedModel(model, None, torch.float64), SimpleNamespace(simd=False, wide=torch.float64)
    assert mark in traced.program({"density": traced.log_density}, team).source.partition("wide density(")[2]


@pytest.mark.parametrize("points", [3, 30, 200])
def test_a_scaled_point_is_at_no_distance_from_itself(points, runner):
    def ties(scale, x):
        return (x[:, None] / scale - x / scale == 0).sum() * scale

    x = torch.linspace(0.1, 1.3, points, dtype=torch.float64).sin()
    assert_matches_eager(ties, [()], data={"x": x}, **runner)


@pytest.mark.parametrize(("rows", "shape", "mark"), [(40, (1000,), "i0--"), (300, (6, 5), None)])
def test_products_with_data(rows, shape, mark):
    """A CPU's second pass over a wide matrix runs backwards. A small table of sums stays in the loop over the rows."""
    X = torch.randn(rows, shape[0], dtype=torch.float64, generator=torch.Generator().manual_seed(1)) / 9

    def function(b):
        return (X @ b).log_softmax(-1)

    assert_matches_eager(function, [shape], "cpu")
    source = cn.compile(
        lambda m: m.add(weighted(function(m.param("b", shape=shape)))), device="cpu", engine="fused"
    ).source
    assert mark in source if mark else source.count(f", {rows},") == 1
