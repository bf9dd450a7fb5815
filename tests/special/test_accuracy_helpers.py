"""The plain-torch helpers against mpmath, in value and gradient."""

import itertools
import math

import mpmath as mp
import pytest
import torch

from cobnut._special import logarithms as logs
from cobnut._special import stirling
from tests.compiler.checks import assert_matches_eager

INF = math.inf
SIZES = [1e-30, 1e-8, 0.03, 0.5, 1, 2.5, 3.99, 4, 7.99, 8, 31, 1e4, 1e8, 1e15, 1e30]
PAIRS = list(itertools.product(SIZES, SIZES))
RATIOS = [0.3, 0.66, 0.67, 0.9, 1 - 1e-4, 1, 1 + 1e-6, 1.49, 1.51, 4]
LOGS = [-1e-30, -1e-8, -0.1, -0.69, -0.7, -5, -40, -80]

# Ours, the definition, the points, and whether only the absolute error is small where the result is.
CASES = {
    "stirling_remainder": (
        stirling.stirling_remainder,
        lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
        [(x,) for x in SIZES],
        True,
    ),
    "deviance": (
        stirling.deviance,
        lambda x, mean: x * mp.log(x / mean) + mean - x,
        [(x, y) for x, y in PAIRS if x < 1e35 * y] + [(x, x * ratio) for x in SIZES[1:] for ratio in RATIOS],
        False,
    ),
    "log_rising_factorial": (
        stirling.log_rising_factorial,
        lambda a, b: mp.loggamma(a + b) - mp.loggamma(a),
        [*PAIRS, (3, 0), (1e8, -0.5)],
        True,
    ),
    "log1p_ratio": (logs.log1p_ratio, lambda x, y: mp.log1p(x / y), PAIRS, True),
    "log1mexp": (logs.log1mexp, lambda x: mp.log(-mp.expm1(x)), [(x,) for x in LOGS], False),
    "log_diff_exp": (
        logs.log_diff_exp,
        lambda a, b: mp.log(mp.exp(a) - mp.exp(b)),
        [(a, a + gap) for a in (-1000, 0, 3) for gap in LOGS[2:]],
        True,
    ),
    "log_add_exp": (
        logs.log_add_exp,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        list(itertools.product([-1000, -40, 0, 0.5, 900], repeat=2)),
        True,
    ),
}


def value_and_gradients(function, *columns):
    columns = [column.clone().requires_grad_() for column in columns]
    value = function(*columns)
    return value.detach(), *torch.autograd.grad(value.sum(), columns)


def exact(definition, point):
    """The value, then the derivative in each argument."""
    with mp.workdps(200):
        point = [mp.mpf(each) for each in point]
        results = [definition(*point)]
        for place, x in enumerate(point):
            step = (abs(x) or 1) * mp.mpf(10) ** -40
            up, down = (definition(*point[:place], x + h, *point[place + 1 :]) for h in (step, -step))
            results.append((up - down) / (2 * step))
        return [float(each) for each in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CASES)
def test_against_mpmath(name, dtype):
    function, definition, points, absolute = CASES[name]
    points, tolerance = torch.tensor(points, dtype=dtype), 40 * torch.finfo(dtype).eps
    results = torch.stack(value_and_gradients(function, *points.T), 1)
    for point, got in zip(points.tolist(), results.tolist(), strict=True):
        # A gradient is held to the absolute error of the gradient in the argument's logarithm.
        floors = [1, *(1 / (abs(x) or 1) for x in point)] if absolute else [1e-30] * len(got)
        for ours, right, floor in zip(got, exact(definition, point), floors, strict=True):
            assert abs(ours - right) <= tolerance * (abs(right) + floor), (point, ours, right)


@pytest.mark.parametrize(
    "function, point, expected",
    [
        (logs.times_log, (0, -INF), (0, 0, 0)),
        (logs.times_log, (2, -INF), (-INF, 0, 0)),
        (logs.times_log, (-2, -INF), (INF, 0, 0)),
        (logs.log1mexp, (0,), (-INF, 0)),
        (logs.log1mexp, (-INF,), (0, 0)),
        (logs.log_diff_exp, (2, -INF), (2, 1, 0)),
        (logs.log_diff_exp, (2, 2), (-INF, 1, 0)),
        (logs.log_diff_exp, (-INF, -INF), (-INF, 1, 0)),
        (logs.log_add_exp, (2, -INF), (2, 1, 0)),
        (logs.log_add_exp, (-INF, -INF), (-INF, 0, 1)),
        (lambda *x: logs.log_sum_exp(torch.stack(x)), (-INF, -INF), (-INF, 0, 0)),
        (lambda *x: logs.log_sum_exp(torch.stack(x)), (-INF, 3), (3, 0, 1)),
        (stirling.deviance, (0, 0), (0, -1, 1)),
        (stirling.deviance, (0, 1), (1, -1, 1)),
        (stirling.deviance, (2, 0), (INF, 0, 0)),
        (stirling.deviance, (2, INF), (INF, 0, 0)),
        (stirling.stirling_remainder, (INF,), (0, 0)),
    ],
)
def test_edges_leave_no_nan(function, point, expected):
    assert tuple(each.item() for each in value_and_gradients(function, *torch.tensor(point).float())) == expected


def everything(x, y):
    a, b = (3 * x).exp(), (3 * y).exp()
    return torch.stack(
        [
            stirling.deviance(a, b),
            stirling.log_rising_factorial(a, b),
            logs.log_diff_exp(x, x - b),
            logs.log_add_exp(x, y),
            logs.log_sum_exp(torch.stack([x, y], -1)),
            logs.times_log(x, logs.safe_log(b)) + logs.times_log(y, logs.safe_log1p(a)),
        ]
    )


def test_nan_propagates():
    nan, one = torch.tensor(math.nan), torch.tensor(1.0)
    assert everything(nan, one).isnan().all() and everything(one, nan).isnan().all()


def test_second_derivatives():
    x, y = torch.randn(2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).mul(0.5)
    y[:2] = x[:2] + 0.02
    assert torch.autograd.gradgradcheck(everything, (x.requires_grad_(), y.requires_grad_()), fast_mode=True)


@pytest.mark.slow
def test_under_vmap_and_compile():
    x, y = torch.randn(2, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.vmap(everything, out_dims=1)(x, y), everything(x, y))
    torch.testing.assert_close(torch.compile(everything, fullgraph=True, backend="aot_eager")(x, y), everything(x, y))


def test_in_the_fused_engine(device):
    assert_matches_eager(everything, [(40,), (40,)], device)
