"""Implicit reparameterisation gradients: pointwise against mpmath, and on average against exact derivatives."""

import functools
import itertools

import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats

import cobnut as cn
from tests.random.samplers import both_precisions, call_of, differentiable_samplers, repeated
from tests.statistics import assert_mean

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5}
LEVELS = [1e-9, 1e-3, 0.2, 0.5, 0.9, 1 - 1e-6]


def single(value):
    return torch.tensor(float(value)).item()


def slope_by_quadrature(log_density, score, point, width, upper):
    """-(dF/da) / density. dF/da is the integral of the density times its score, over the smaller tail."""
    steps = [point + (1 if upper else -1) * width * (2**k - 1) for k in range(12)]
    return mpmath.quad(lambda t: mpmath.exp(log_density(t) - log_density(point)) * score(t), steps)


def gamma_reference(a, x):
    a, mean = mpmath.mpf(a), mpmath.digamma(a)
    width = 1 / (x - a + mpmath.sqrt(x)) if x > a else max(1 / a, 1 / mpmath.sqrt(a)) / 8
    log_density = lambda t: a * t - mpmath.exp(min(t, 50))  # noqa: E731
    return x * slope_by_quadrature(log_density, lambda t: t - mean, mpmath.log(x), width, x > a)


def beta_reference(a, b, x):
    a, b, x = map(mpmath.mpf, (a, b, x))
    mean, upper = mpmath.digamma(a) - mpmath.digamma(a + b), x > a / (a + b)
    log_x = lambda t: -mpmath.log1p(mpmath.exp(-t))  # noqa: E731
    width = max(1 / (b if upper else a), mpmath.sqrt(1 / a + 1 / b)) / 8
    log_density = lambda t: a * log_x(t) + b * log_x(-t)  # noqa: E731
    return (
        x * (1 - x) * slope_by_quadrature(log_density, lambda t: log_x(t) - mean, mpmath.log(x / (1 - x)), width, upper)
    )


@functools.cache
def references(family):
    if family == "gamma":
        shapes, reference = [(a,) for a in (0.01, 0.3, 1, 7, 49, 130, 1e4, 1e6)], gamma_reference
    else:
        shapes, reference = [(0.1, 0.1), (0.5, 3), (8, 0.2), (5, 1e5), (60, 90), (400, 300), (1e5, 3e5)], beta_reference
    points = [
        tuple(map(single, (*shape, getattr(stats, family).ppf(level, *shape))))
        for shape, level in itertools.product(shapes, LEVELS)
    ]
    points = [point for point in points if point[-1] > 1e-35 and (family == "gamma" or point[-1] < 1)]
    with mpmath.workdps(22):
        return points, [float(reference(*point)) for point in points]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gamma", "beta"])
def test_against_quadrature(family, device):
    points, expected = references(family)
    for dtype, tolerance in TOLERANCE.items():
        got = getattr(cn.random, f"{family}_grad")(*torch.tensor(points, dtype=dtype, device=device).T)
        assert got.dtype == dtype and got.tolist() == pytest.approx(expected, rel=tolerance, abs=0)


@both_precisions
@pytest.mark.parametrize("family", ["gamma", "beta"])
def test_a_mixed_batch_is_right_in_any_order(family, dtype, device):
    """Neighbours need different methods, and converge after different numbers of steps."""
    random, law = np.random.default_rng(1), getattr(stats, family)
    a, *b = np.exp(random.uniform(-1, 7, (1 + (family == "beta"), 1003))).astype("f").astype("d")
    x = law.ppf(random.uniform(0.02, 0.98, a.shape), a, *b).astype("f").astype("d")
    expected = (law.cdf(x, a * (1 - 1e-6), *b) - law.cdf(x, a * (1 + 1e-6), *b)) / (2e-6 * a * law.pdf(x, a, *b))
    x[::50] = expected[::50] = 0
    gradient, points = getattr(cn.random, f"{family}_grad"), torch.tensor(np.stack([a, *b, x])).to(device, dtype)
    got = gradient(*points)
    assert got.tolist() == pytest.approx(expected, rel=max(1e-6, TOLERANCE[dtype]), abs=0)
    for chosen in (random.permutation(len(x)), np.arange(1, 12), np.array([7])):
        assert torch.equal(gradient(*points[:, chosen]), got[chosen])


def test_the_gradient_is_zero_at_the_ends(device):
    x = torch.tensor([0.0, 1.0], device=device)
    assert cn.random.gamma_grad(2, x[0]) == 0 and cn.random.beta_grad(2, 3, x).tolist() == [0, 0]


def slopes_of(function, values, device, dtype):
    leaves = [repeated(each, 64 * 3000, device, dtype).clone().requires_grad_() for each in values]
    return [each.view(64, 3000, -1) for each in torch.autograd.grad(function(*leaves).sum(), leaves)]


@both_precisions
@pytest.mark.parametrize("a", [1e-3, 0.4, 30, 1e6])
def test_mean_gradients_of_the_gamma(a, dtype, device):
    trigamma = float(special.polygamma(1, a))
    for logarithm in (lambda a: cn.random.gamma(a, key=1).log(), lambda a: cn.random.log_gamma(a, key=1)):
        assert_mean(slopes_of(logarithm, [a], device, dtype)[0] / trigamma, 1, 0.005)
    assert_mean(slopes_of(lambda a: cn.random.gamma(a, key=1), [a], device, dtype)[0], 1, 0.1)


@both_precisions
@pytest.mark.parametrize("a, b, noise", [(5, 1e4, 0.01), (5, 1e5, 0.01), (0.3, 0.6, 0.01), (1e-3, 1e-3, 0.1)])
def test_mean_gradients_of_the_beta(a, b, noise, dtype, device):
    in_a, in_b = slopes_of(lambda a, b: cn.random.beta(a, b, key=1), [a, b], device, dtype)
    assert (in_a >= 0).all() and (in_b <= 0).all()
    assert_mean(in_a * (a + b) ** 2 / b, 1, noise)
    assert_mean(in_b * (a + b) ** 2 / a, -1, noise)


@both_precisions
@pytest.mark.parametrize("a", [[0.5, 2, 3], [1e-3, 1e-2, 1], [1e4, 0.2, 3]])
def test_mean_gradients_of_the_dirichlet(a, dtype, device):
    (slopes,) = slopes_of(lambda a: cn.random.dirichlet(a, key=1)[:, 0].log(), [a], device, dtype)
    expected = torch.tensor(special.polygamma(1, a) * [1, 0, 0] - special.polygamma(1, sum(a)))
    assert_mean(slopes / expected.to(device), 1, 0.05)


@both_precisions
def test_gradients_stay_finite_at_vanishing_concentrations(dtype, device):
    for function in (cn.random.dirichlet, cn.random.gamma, functools.partial(cn.random.beta, 1e-36)):
        (slopes,) = slopes_of(lambda a, f=function: f(a, key=1).square(), [[1e-36, 2, 3]], device, dtype)
        assert slopes.isfinite().all()


@differentiable_samplers
def test_forward_and_reverse_modes_agree(name, device):
    sampler, parameters = call_of(name, (2, 3), device)
    draw, places = functools.partial(sampler, key=1), tuple(range(len(parameters)))
    forward = torch.func.jacfwd(draw, places)(*parameters)
    torch.testing.assert_close(forward, torch.func.jacrev(draw, places)(*parameters))
    torch.testing.assert_close(forward, torch.autograd.functional.jacobian(draw, tuple(parameters)))
    assert all(each.abs().max() > 0 for each in forward)


def test_a_derivative_that_is_not_implemented_raises(device):
    x = torch.full((3,), 0.5, device=device)
    for function in (
        lambda x: cn.random.poisson(x, key=1).sum(),
        lambda x: cn.random.binomial(4, x, key=1).sum(),
        lambda x: cn.random.gamma_grad(x, 1).sum(),
        lambda x: cn.random.beta_grad(1, 1, x).sum(),
        *(
            lambda x, f=f: torch.func.grad(lambda x: f(x, key=1).square().sum())(x).sum()
            for f in (cn.random.gamma, cn.random.dirichlet, functools.partial(cn.random.beta, 1))
        ),
    ):
        for derivative in (torch.func.grad(function), torch.func.jacfwd(function)):
            with pytest.raises(NotImplementedError, match="has no derivative"):
                derivative(x)
    with pytest.raises(NotImplementedError, match="poisson has no derivative"):
        cn.random.poisson(x.requires_grad_(), key=1).sum().backward()
