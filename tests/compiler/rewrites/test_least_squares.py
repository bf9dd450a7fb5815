"""Sums of squares that the compiler condenses: they match PyTorch, stay accurate, and cost the same for any rows."""

import math
from fractions import Fraction

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._runtime.host import Host
from tests.compiler.checks import assert_matches_eager, weighted

GROUPS = 7


def table(rows=300, seed=1):
    """Group 3 is empty, group 5 has one row, and `u` is the same within a group."""
    generator = torch.Generator().manual_seed(seed)
    x, y, z = torch.randn(3, rows, dtype=torch.float64, generator=generator)
    g, h = torch.tensor([0, 1, 2, 4, 6])[torch.randint(5, (2, rows), generator=generator)]
    g[0] = 5
    X = torch.randn(rows, 20, dtype=torch.float64, generator=generator)
    seen, u = z < 1, torch.arange(GROUPS).double().sin()
    gappy = torch.where(seen, x, math.nan)
    return {"x": x, "y": y, "z": z, "g": g, "h": h, "X": X, "u": u, "seen": seen, "gappy": gappy}


def normal(loc, scale, value):
    return D.Normal(loc, scale, validate_args=False).log_prob(value).sum()


# `a` has a number for each group, `b` has 20, and `s` one.
CONDENSED = {
    "line": lambda a, b, s, x, y, **_: normal(b[0] + b[1] * x, s.exp(), y),
    "mean": lambda a, b, s, y, **_: normal(b[0], s.exp(), y),
    "offset": lambda a, b, s, x, y, z, **_: normal(z + b[1] * x * z - 3, s.exp(), y),
    "collinear": lambda a, b, s, x, y, **_: normal(b[0] * x + b[1] * (2 * x) + b[2] * (0 * x), s.exp(), y),
    "products of parameters": lambda a, b, s, x, y, **_: normal(b[0].exp() * (x - b[1]), s.exp(), y),
    "matrix": lambda a, b, s, X, y, **_: normal(s + X @ b, s.exp(), y),
    "known scales": lambda a, b, s, x, y, z, **_: normal(b[0] + b[1] * x, (5 * z).exp(), y),
    "weights": lambda a, b, s, x, y, z, **_: (z.relu() * (y - b[0] - b[1] * x) ** 2).sum() * s,
    "torch's normal": lambda a, b, s, x, y, **_: torch.distributions.Normal(b[0] * x, s.exp()).log_prob(y).sum(),
    "lognormal": lambda a, b, s, x, y, **_: D.LogNormal(b[0] + b[1] * x, s.exp()).log_prob(y.exp()).sum(),
    "two outcomes": lambda a, b, s, X, x, **_: normal(b[:2] + x[:, None] * b[2:4], b[4:6].exp(), X[:, :2]),
    "intercepts": lambda a, b, s, g, x, y, **_: normal((s + b[1] * a)[g] + b[0] * x, s.exp(), y),
    "slopes": lambda a, b, s, g, x, y, **_: normal(a[g] + b[:GROUPS][g] * x, s.exp(), y),
    "a table of effects": lambda a, b, s, g, x, y, **_: normal(b[:14].view(7, 2)[g].mul(pair(x)).sum(1), s.exp(), y),
    "a group's predictor": lambda a, b, s, g, u, y, **_: normal(a[g] + b[0] * u[g], s.exp(), y),
    "a group's scale": lambda a, b, s, g, x, y, **_: normal(a[g] + b[0] * x, b[:GROUPS].exp()[g], y),
    "masked": lambda a, b, s, g, x, y, seen, **_: torch.where(seen, (y - a[g] - s * x) ** 2, 0).sum(),
    "a slope that may overflow": lambda a, b, s, g, x, y, **_: normal(a[g] + (s * b[0]).exp() * x, s.exp(), y),
    "masked, with such a slope": lambda a, b, s, x, y, seen, **_: torch.where(seen, (y - s.exp() * x) ** 2, 0).sum(),
    "scaled afterwards": lambda a, b, s, x, y, **_: ((y - b[0].exp() * x) ** 2).sum() / s.exp(),
}
KEPT = {
    "crossed groups": lambda a, b, s, g, h, y, **_: normal(a[g] + b[:GROUPS][h], s.exp(), y),
    "not linear": lambda a, b, s, x, y, **_: normal((b[0] * x).sin(), s.exp(), y),
    "a scale that follows x": lambda a, b, s, x, y, **_: normal(b[0] * x, (s * x / 3).exp(), y),
    "negative weights": lambda a, b, s, x, y, z, **_: (z * (y - b[0] - b[1] * x) ** 2).sum(),
    "two differences": lambda a, b, s, x, y, **_: (((x - b[0]) * (y - b[1])) ** 2).sum(),
    "a switch": lambda a, b, s, x, y, **_: normal(torch.where(x > 0, b[0], b[1] * x), s.exp(), y),
    "another use of the residual": lambda a, b, s, x, y, z, **_: (((y - s) / z.exp()) ** 2 + (y - s).abs()).sum(),
}
SHAPES = [(GROUPS,), (20,), ()]


def pair(x):
    return torch.stack([torch.ones_like(x), x], 1)


def program(function, data):
    def model(m, **given):
        m.add(weighted(function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(SHAPES)), **given)))

    traced = TracedModel(model, data, torch.float64)
    return traced.program({"density": traced.log_density}, Host())


@pytest.mark.parametrize("case", CONDENSED | KEPT)
def test_matches_eager(case, device):
    assert_matches_eager((CONDENSED | KEPT)[case], SHAPES, device, table())


@pytest.mark.parametrize("case", ["line", "matrix", "a group's scale"])
def test_matches_eager_in_every_engine_and_in_float32(case, runner):
    assert_matches_eager(CONDENSED[case], SHAPES, data=table(), dtype=torch.float32, tolerance=2e-5, **runner)


@pytest.mark.slow_except("slopes", "matrix", "a table of effects", "another use of the residual")
@pytest.mark.parametrize("case", CONDENSED | KEPT)
def test_work_grows_with_the_rows_only_where_it_must(case):
    small, large = (program((CONDENSED | KEPT)[case], table(rows)).work for rows in (300, 3000))
    assert (small == large) == (case in CONDENSED)


@pytest.mark.parametrize("case", ["collinear", "weights", "slopes", "masked"])
def test_new_values_compile_nothing(case):
    assert program(CONDENSED[case], table(seed=1)).source == program(CONDENSED[case], table(seed=2)).source


def test_masked_rows_and_empty_groups_may_hold_nan():
    def model(m, g, gappy, y, seen, u):
        level = m.param("a", shape=GROUPS) + u
        m.observe("y", D.Normal(level[g] + m.param("b") * gappy, 2), y, mask=seen)

    data = table()
    data["u"][3] = math.nan
    seen = data["seen"]
    complete = {name: each if name == "u" else each[seen] for name, each in data.items()} | {
        "u": data["u"].nan_to_num()
    }
    q = torch.linspace(-1, 1, GROUPS + 1, dtype=torch.float64)
    found, expected = (cn.compile(model, each, device="cpu").log_density_and_gradient(q) for each in (data, complete))
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("unit", [1, 1e-170, 1e170])
def test_large_means_and_collinear_columns_keep_their_digits(grouped, unit):
    """Dates against a time that they predict to nine digits. The normal equations would leave no digit right."""
    data = table(4000)
    x, g = (2_459_000 + data["x"]) * unit, data["g"]
    y = 5e6 + 2 * (2_459_000 + data["x"]) + 0.01 * data["y"]

    def model(m, x, y, g):
        a, b = m.param("a", shape=GROUPS), m.param("b")
        m.add(-((y - (a[g] if grouped else a[0]) - b * x) ** 2).sum() / 2e-4)

    q = torch.tensor([5e6] * GROUPS + [2 / unit], dtype=torch.float64)
    value, gradient = cn.compile(model, {"x": x, "y": y, "g": g}, device="cpu").log_density_and_gradient(q)
    slope = Fraction(q[-1].item())
    residuals = [Fraction(b) - 5_000_000 - slope * Fraction(a) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    assert value.item() == pytest.approx(-float(sum(each**2 for each in residuals)) / 2e-4, abs=1e-3)
    assert gradient[:GROUPS].sum().item() == pytest.approx(float(sum(residuals)) / 1e-4, abs=1)  # Its sd is 6,300.


def test_the_choice_of_engine_knows():
    def model(m, X, y):
        m.observe("y", D.Normal(X @ m.param("b", shape=20), m.param("s", D.HalfNormal(1))), y)

    traced = TracedModel(model, table(50_000), torch.float64)
    fused, batched = map(traced.work_for, ("fused", "batched"))
    assert fused.pointwise + fused.products < 10_000 and batched.products == 2 * 20 * 50_000
