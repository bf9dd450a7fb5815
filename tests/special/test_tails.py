"""The logarithms of the incomplete gamma and beta functions, against mpmath."""

import math

import mpmath
import pytest
import torch

import cobnut as cn
from cobnut._special.tails import log_beta_tail, log_gamma_tail

GAMMA_POINTS = [
    (1e-3, 1e-200),
    (0.02, 3),
    (0.5, 0.4),
    (1, 700),
    (7.5, 9),
    (7.5, 2e3),
    (130, 120),
    (130, 1),
    (3e4, 3.1e4),
]
BETA_POINTS = [
    (0.01, 0.02, -3),
    (0.5, 0.5, 0.2),
    (2, 3, -800),
    (2, 3, 40),
    (30, 0.3, 5),
    (300, 500, -0.45),
    (5, 1e5, -9),
]


def gamma_tails(a, x):
    return mpmath.gammainc(a, 0, x, regularized=True), mpmath.gammainc(a, x, mpmath.inf, regularized=True)


def beta_tails(a, b, logit):
    x, y = 1 / (1 + mpmath.exp(-logit)), 1 / (1 + mpmath.exp(logit))
    small = mpmath.betainc(*((a, b, 0, x) if x < y else (b, a, 0, y)), regularized=True)
    return (small, 1 - small) if x < y else (1 - small, small)


def exact(tails, point, upper):
    """The value, and then each partial derivative."""

    def value(*point):
        wanted, other = tails(*point)[:: -1 if upper else 1]
        return mpmath.log(wanted) if wanted < other else mpmath.log1p(-other)

    def partial(place):
        step = mpmath.mpf(point[place]) * 1e-15
        ahead, behind = (value(*(x + sign * step * (k == place) for k, x in enumerate(point))) for sign in (1, -1))
        return (ahead - behind) / (2 * step)

    with mpmath.workdps(50):
        return [float(each) for each in (value(*map(mpmath.mpf, point)), *map(partial, range(len(point))))]


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    "function, tails, points", [(log_gamma_tail, gamma_tails, GAMMA_POINTS), (log_beta_tail, beta_tails, BETA_POINTS)]
)
def test_values_and_gradients_eager_and_fused(function, tails, points, upper, device):
    expected = torch.tensor([exact(tails, point, upper) for point in points], dtype=torch.float64, device=device)
    q = torch.tensor(points, dtype=torch.float64, device=device).requires_grad_()
    values = function(*q.T, upper)
    found = torch.cat([values[:, None], torch.autograd.grad(values.sum(), q)[0]], 1)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-300)
    density = cn.compile(lambda m: m.add(function(*m.param("q", shape=q.shape[1]), upper)), device=device)
    value, gradient = density.log_density_and_gradient(q.detach())
    torch.testing.assert_close(torch.cat([value[:, None], gradient], 1), expected, rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize("a", [9e5, 2e6, 1e12])
def test_huge_shapes_obey_the_recurrence(a, device):
    """P(a, x) - P(a + 1, x) is the Poisson mass at a, on both sides of each change of method."""
    x = a + math.sqrt(a) * torch.tensor([-5, -3.9, -1, 0, 0.5, 4.1], dtype=torch.float64, device=device)
    normal = torch.special.log_ndtr((x - a) / math.sqrt(a))
    torch.testing.assert_close(log_gamma_tail(a, x, False), normal, rtol=5 / math.sqrt(a), atol=100 / math.sqrt(a))
    with mpmath.workdps(40):
        mass = [float(mpmath.exp(a * mpmath.log(each) - each - mpmath.loggamma(a + 1))) for each in x.tolist()]
    step = log_gamma_tail(a + 1, x, True).exp() - log_gamma_tail(a, x, True).exp()
    assert step.tolist() == pytest.approx(mass, rel=1e-6, abs=1e-13)


def test_the_ends_and_bad_arguments(device):
    x = torch.tensor([0, math.inf, -1, math.nan], device=device)
    expected = torch.tensor([-math.inf, 0, math.nan, math.nan], device=device)
    torch.testing.assert_close(log_gamma_tail(2, x, False), expected, equal_nan=True)
    torch.testing.assert_close(log_beta_tail(2, 3, -x.log(), True), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("function, a, upper", [(torch.igamma, 7.5, False), (torch.igammac, 0.3, True)])
def test_torchs_incomplete_gamma_compiles(function, a, upper, device):
    x = torch.logspace(-5, 2.7, 150, dtype=torch.float64, device=device)
    density = cn.compile(lambda m: m.add(function(torch.tensor(a), m.param("x"))), device=device)
    with mpmath.workdps(50):
        expected = [float(gamma_tails(a, each)[upper]) for each in x.tolist()]
    assert density.log_density_and_gradient(x[:, None])[0].tolist() == pytest.approx(expected, rel=1e-12, abs=0)
