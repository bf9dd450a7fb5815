"""Long sums of logarithms that become products, and the logsumexp of two terms."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid, softplus

import cobnut as cn
from cobnut._compiler.ir.algebra import add, finite_or_zero
from cobnut._compiler.lowering.lowerings import reductions
from cobnut._density.traced import TracedModel
from cobnut._runtime.host import Host
from tests.compiler.checks import assert_matches_eager

ROWS = 70_001  # Enough for every lane's product to overflow, were it never relieved.
X = torch.linspace(-1, 1, ROWS, dtype=torch.float64)
GROUP = torch.arange(ROWS) % 11

CASES = {
    "logits near zero": lambda a, x, g: logsigmoid(a[0] * x / 100).sum(),
    "a factor": lambda a, x, g: (a[1] * (x - softplus(a[0] * x))).sum(),
    "masked": lambda a, x, g: torch.where(x > 0.3, logsigmoid(a[0] * x), 0).sum(),
    "grouped": lambda a, x, g: logsigmoid(a[g] * x / 10).sum(),
    "a grid": lambda a, x, g: logsigmoid((a[:, None] * a).flatten()[:40, None] * x[:3000] / 10).sum(),
    "two parts": lambda a, x, g: (a[:2] * x[:, None]).logsumexp(1).sum(),
    "one part that outweighs two": lambda a, x, g: (a[:3] * (100 * x[:, None])).logsumexp(1).sum(),
    "eight parts that tie": lambda a, x, g: (a[:8] * x[:, None] / 100).logsumexp(1).sum(),
}


def model_of(function, size):
    return lambda m, x, g: m.add(function(m.param("a", shape=size), x, g))


@pytest.mark.slow_except("fused-cpu")
@pytest.mark.parametrize("case", CASES)
def test_matches_eager(case, runner):
    assert_matches_eager(CASES[case], [(11,)], data={"x": X, "g": GROUP}, **runner)


@pytest.mark.parametrize("case", CASES)
def test_no_row_takes_a_logarithm(case):
    traced = TracedModel(model_of(CASES[case], 11), {"x": X, "g": GROUP}, torch.float64)
    body = traced.program({"density": traced.log_density}, Host()).source.partition("wide density(")[2]
    assert "COMPOUND" in body and "lane_log" not in body


def values_at(function, points, runner):
    points = torch.tensor(points, dtype=torch.float64)
    density = cn.compile(model_of(function, points.shape[1]), {"x": X[-2000:], "g": GROUP}, **runner)
    expected = torch.stack([function(point, X[-2000:], GROUP) for point in points])
    return density.log_density_and_gradient(points.to(density.device))[0].cpu(), expected


def test_tiny_terms_keep_their_digits(runner):
    points = [[10], [20], [40], [600], [-800], [math.inf], [-math.inf], [math.nan]]
    found, expected = values_at(lambda a, x, g: logsigmoid(a * x).sum(), points, runner)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_two_terms_that_are_not_finite(runner):
    edges = [-math.inf, -1e300, 0.5, math.inf, math.nan]
    points = [[first, second] for first in edges for second in edges]
    found, expected = values_at(lambda a, x, g: (a * x[:, None]).logsumexp(1).sum(), points, runner)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_the_largest_term_may_round_to_less_than_the_shift(monkeypatch):
    """A GPU fuses a product into `term - shift`, which leaves that product's rounding error in place of zero."""
    monkeypatch.setattr(reductions, "finite_or_zero", lambda largest: add(finite_or_zero(largest), 1e-13))
    assert_matches_eager(CASES["one part that outweighs two"], [(11,)], "cpu", {"x": X, "g": GROUP})
