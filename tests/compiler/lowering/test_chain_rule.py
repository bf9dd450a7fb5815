"""A finite density has its true gradient, though autograd's products meet zero times infinity."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import cobnut as cn
from cobnut import distributions as D
from cobnut._model.running import torch_settings
from tests.compiler.checks import weighted

N = 70
GRID = torch.linspace(0, 3, N, dtype=torch.float64)
GAPS = torch.where(torch.arange(N) % 5 == 2, math.nan, GRID)
WIDE = torch.cat([GAPS[:, None], torch.sin(GRID[:, None] * torch.arange(1, 20))], 1)
DATA = {"x": GRID, "gaps": GAPS, "wide": WIDE}


def scanned(step, xs):
    return cn.scan(lambda carry, item: (step(carry, item), carry), torch.zeros(()), xs)[1]


def seen(gaps, value):
    return torch.where(gaps.isnan(), 0.0, value)


def network(a, b, x, gaps, wide):
    weights = torch.cos(a * torch.arange(400.0).reshape(20, 20)) / 4
    return seen(gaps, (((wide @ weights).tanh() @ (b * weights)).sigmoid() * a).sum(1))


def small_covariances(a, b, x, gaps, wide):
    covariance = (1 + (a * gaps)[:, None, None] ** 2) * torch.eye(2) + 0.3 * b.tanh()
    return seen(gaps, torch.linalg.cholesky_ex(covariance).L.flatten(1).sum(1))


def larger_covariances(a, b, x, gaps, wide):
    covariance = (1 + (a * gaps[:8])[:, None, None] ** 2) * torch.eye(6) + 0.1 * b.tanh()
    return seen(gaps[:8], torch.linalg.cholesky_ex(covariance).L.flatten(1).sum(1))


# Each is smooth near the points that are tried, and has a gradient of NaN in torch.
ZEROS = {
    "hill": lambda a, b, x, **_: 1 / (1 + (x / a.exp()) ** b.sigmoid()),
    "hill, upside down": lambda a, b, x, **_: 1 / (1 + (a.exp() / x) ** b.sigmoid()),
    "hill, by logarithms": lambda a, b, x, **_: (b.exp() * (x.log() - a)).sigmoid(),
    "hill, lopsided": lambda a, b, x, **_: (1 + (x / a.exp()) ** -b.exp()) ** -a.sigmoid(),
    "geometric tail": lambda a, b, x, **_: b * a.sigmoid() ** (1 / x),
    "gamma tails": lambda a, b, x, **_: torch.igammac(x + 0.5, a.exp() * x) + torch.igamma(x + 2, b.exp() / x),
    "scaled tail": lambda a, b, x, **_: b * torch.special.erfcx(a.exp() / x),
    "high root": lambda a, b, x, **_: (1e-305 * (a - 20 * x).exp()) ** 0.03 + b,
    "cube root": lambda a, b, x, **_: (x * a.exp()) ** (1 / 3) * b,
    "distances": lambda a, b, x, **_: (-((x[:9, None] * a - x[:9] * a) ** 2).sqrt()).exp() * b,
    "variogram": lambda a, b, x, **_: (b.exp() - b.exp() * (-x * a.exp()).exp()).sqrt(),
    "spectral density": lambda a, b, x, **_: (1e-9 * b.exp() * (-(400 + a.tanh()) * x).exp()).sqrt() + a,
    "after an onset": lambda a, b, x, **_: (x - a).clamp(min=0) ** b.sigmoid() + (x - b).relu().sqrt(),
    "arc": lambda a, b, x, **_: torch.acos(1 - x * a.sigmoid() / 2) + torch.acosh(1 + x * b.exp()),
    "hypot": lambda a, b, x, **_: torch.hypot(a * x, b * x) + torch.atan2(a * x, b.exp() * x),
    "entropy": lambda a, b, x, **_: torch.special.entr(x * a.exp()) + torch.xlogy(x * b.exp(), x * a.exp()),
    "weibull": lambda a, b, x, **_: -((x / a.exp()) ** (b.sigmoid() / 2)),
}
BRANCHES = {
    "scalar": lambda a, b, **_: torch.where(a > 0, a.sqrt(), b * a) + torch.where(b < 0, (-b).log(), a),
    "rows": lambda a, b, x, **_: torch.where(x > a, b * (x - a).log(), b * (a - x).sqrt()),
    "whole sum": lambda a, b, x, **_: torch.where(a > 0, ((a.sqrt() * x + b) ** 2).sum(), b),
    "overflow": lambda a, b, x, **_: torch.where(900 * x * a > 20, x * a, (900 * x * a).exp().log1p()) * b,
    "logistic": lambda a, b, x, **_: b / (1 + (900 * x * a).exp()),
    "sinc": lambda a, b, x, **_: torch.where(x == 0, b, (a * x).sin() / (a * x)),
    "assignment": lambda a, b, x, **_: (b * (a.exp() * x).log()).masked_fill(x == 0, 1.0),
    "slice": lambda a, b, x, **_: (b * (a.exp() * x).log())[1:],
    "selection": lambda a, b, gaps, **_: (a * gaps + b).lgamma()[~gaps.isnan()],
    "nan_to_num": lambda a, b, gaps, **_: (a * gaps * b).nan_to_num(),
    "maximum": lambda a, b, x, **_: torch.maximum((a.exp() * x).log() * b.exp(), b - 9),
    "impossible part": lambda a, b, x, **_: torch.stack([b.exp() * (x * a.exp()).log(), a * x]).logsumexp(0),
    "impossible row": lambda a, b, x, **_: (b.exp() * (x * a.exp()).log()).expand(3, N).logsumexp(0).exp(),
}
ROWS = {
    "activations": lambda a, b, gaps, **_: seen(
        gaps, sum(f(a * gaps + b) for f in (torch.tanh, F.softplus, F.logsigmoid, F.gelu, F.silu, F.elu, torch.erf))
    ),
    "softmax": lambda a, b, gaps, wide, **_: seen(gaps, (a * wide).softmax(1)[:, 1] + (b * wide).log_softmax(1)[:, 2]),
    "reductions": lambda a, b, gaps, wide, **_: seen(gaps, (a * wide).std(1) + (b + wide).norm(dim=1)),
    "extremes": lambda a, b, gaps, wide, **_: seen(gaps, (a * wide + b).amax(1) + (1 + b * wide / 9).prod(1)),
    "cumulative": lambda a, b, gaps, wide, **_: seen(
        gaps, (a * wide).logcumsumexp(1)[:, 3] + (b * wide).cumprod(1)[:, 2]
    ),
    "squares": lambda a, b, gaps, x, **_: seen(gaps, (x - (a * b).exp() * gaps - b) ** 2).sum(),
    "network": network,
    "small covariances": small_covariances,
    "larger covariances": larger_covariances,
}
LOOPS = {
    "missing items": lambda a, b, gaps, **_: scanned(lambda c, y: torch.where(y.isnan(), c, c / 2 + a * b * y), gaps),
    "root of the carry": lambda a, b, x, **_: scanned(lambda c, y: c.sqrt() * a.sigmoid() + y * b.exp(), x),
    "branch in a step": lambda a, b, x, **_: scanned(lambda c, y: torch.where(c > y, (c - y).log().tanh(), a) + b, x),
    "masked after": lambda a, b, gaps, **_: scanned(lambda c, y: c * a.tanh() + b * y, gaps)[:3],
}
POINTS = torch.tensor([[0.7, -0.4], [-0.6, 0.9]], dtype=torch.float64)


def differences(function, point):
    def value(q):
        with torch_settings(torch.float64):
            return weighted(function(*q, **DATA))

    return value(point), torch.stack(
        [(value(point + h) - value(point - h)) / 2e-7 for h in 1e-7 * torch.eye(2).double()]
    )


@pytest.mark.slow_except("fused-cpu-zeros", "fused-cpu-branches", "fused-cpu-loops")
@pytest.mark.parametrize("cases", [ZEROS, BRANCHES, ROWS, LOOPS], ids=["zeros", "branches", "rows", "loops"])
def test_the_gradient_is_that_of_the_values(runner, cases):
    def model(m, **data):
        for name, function in cases.items():
            m.add(weighted(function(m.param(f"a of {name}"), m.param(f"b of {name}"), **data)))

    density = cn.compile(model, DATA, **runner)
    values, gradients = density.log_density_and_gradient(POINTS.repeat(1, len(cases)).to(density.device))
    for point, value, gradient in zip(POINTS, values.cpu(), gradients.cpu(), strict=True):
        expected = {name: differences(function, point) for name, function in cases.items()}
        found = dict(zip(cases, gradient.reshape(-1, 2).tolist(), strict=True))
        wrong = {
            name: (found[name], slopes.tolist())
            for name, (_, slopes) in expected.items()
            if found[name] != pytest.approx(slopes.tolist(), rel=1e-5, abs=1e-5)
        }
        assert not wrong
        assert value.item() == pytest.approx(sum(each for each, _ in expected.values()).item(), rel=1e-10)


def test_a_large_parameter_may_overflow_in_the_untaken_branch(runner):
    def model(m):
        a = m.param("a")
        m.add(torch.where(a > 20, a, a.exp().log1p()))

    density = cn.compile(model, **runner)
    assert density.log_density_and_gradient(torch.tensor([800.0], device=density.device).double())[1].item() == 1


def test_a_slope_that_really_is_infinite_stays_so():
    density = cn.compile(lambda m: m.add((m.param("a") - 1).sqrt()), device="cpu")
    assert density.log_density_and_gradient(torch.ones(1).double())[1].item() == math.inf


@pytest.mark.slow
def test_an_exponent_below_one_is_reached_with_a_dose_of_zero(runner):
    def model(m, dose, y):
        m.observe(
            "y", D.Normal((dose / m.param("unit", D.LogNormal(0, 1))) ** m.param("power", D.Uniform(0, 2)), 0.02), y
        )

    fit = cn.sample(model, {"dose": GRID, "y": (GRID / 2) ** 0.4}, seed=1, **runner)
    assert fit["power"].mean().item() == pytest.approx(0.4, abs=0.01)


class Broken(torch.autograd.Function):
    """The identity, with no slope above 1."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + 0 * (1 - ctx.saved_tensors[0]).sqrt())


def partly_broken(m):
    a = m.param("a")
    m.add(torch.where(a > 5, (a - 5).sqrt(), 0.0))  # Harmless, so it must not be blamed.
    b = Broken.apply(a)
    m.add(-b * b / 2)


@pytest.mark.slow_except("fused-cpu")
def test_a_gradient_that_is_not_finite_is_traced_to_its_operation(runner):
    with warnings.catch_warnings(action="ignore"):
        fit = cn.sample(partly_broken, seed=1, **runner)
    (warning,) = (each for each in fit.warnings if "diverged" in each)
    assert "the slope of broken" in warning and "b = Broken.apply(a)" in warning
    assert "target_accept" not in warning


def test_a_start_whose_gradient_overflows_in_a_loop_names_the_step():
    def step(carry, item):
        tiny = (carry + item).exp()
        return carry, tiny.log()

    def model(m, x):
        m.add(cn.scan(step, m.param("a").tanh(), x)[1])

    with pytest.raises(ValueError, match=r"(?s)the slope of log is.*return carry, tiny.log\(\)"):
        cn.sample(model, {"x": [0.0, 1.0, -730.0]}, seed=1, device="cpu")
