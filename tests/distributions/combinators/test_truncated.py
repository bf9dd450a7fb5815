"""Truncated: far into both tails, over narrow intervals, with every kind of base, and in models."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as T

import cobnut as cn
from cobnut import distributions as D
from tests.distributions import harness
from tests.distributions.combinators.bounded_cases import BASES, TRUNCATED, truncated
from tests.distributions.harness import double
from tests.statistics import assert_distributed, assert_mean

INF = math.inf
TWO_SIDED, FROM_BELOW, FROM_ABOVE, SEARCHED = TRUNCATED[:4]
each_case = pytest.mark.parametrize("case", TRUNCATED, ids=str)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@each_case
def test_draws(case, device):
    for point in case.points if case is TWO_SIDED else case.points[:2]:
        harness.check_draws(case, device, point, count=2000)


def test_draws_against_scipy_and_a_planted_bug(device):
    case = dataclasses.replace(FROM_BELOW, scipy=lambda loc, scale, low: stats.truncnorm(low, INF))
    point = (0, 1, 40, 41)
    harness.check_draws(case, device, point)
    wrong = dataclasses.replace(case, make=lambda loc, scale, low: case.make(loc, 1.05 * scale, low))
    with pytest.raises(AssertionError, match="wrong distribution"):
        harness.check_draws(wrong, device, point)


@pytest.mark.parametrize("case", [TWO_SIDED, FROM_BELOW, FROM_ABOVE, SEARCHED], ids=str)
def test_pathwise_gradients(case, device):
    harness.check_pathwise_gradients(case, device, count=100)


@pytest.mark.slow
@pytest.mark.parametrize("case", BASES.values(), ids=str)
def test_every_base_under_bounds_of_every_kind(case):
    """In one batch: none, one or both, and at or beyond the ends of the base's support."""
    *parameters, x = (each.requires_grad_() for each in case.tensors())
    base, point = case.make(*parameters), x.item()
    first, last = base.icdf(double([0, 1])).tolist()
    low = double([-INF, -INF, point - 0.1, first, first - 1, point - 0.1]).requires_grad_()
    high = double([INF, point + 0.2, INF, last, last + 1, point + 0.2]).requires_grad_()
    distribution, mass = D.Truncated(base, low, high), base.cdf(high) - base.cdf(low)
    levels = (base.cdf(x) - base.cdf(low)) / mass
    pairs = [
        (distribution.log_prob(x), base.log_prob(x) - mass.log()),
        (distribution.cdf(x), levels),
        (distribution.log_survival(x).exp(), 1 - levels),
        (distribution.icdf(levels), x.expand(6)),
    ]
    for pair in pairs:
        torch.testing.assert_close(*pair)
        leaves, options = [*parameters, low, high, x], {"retain_graph": True, "materialize_grads": True}
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves, **options) for each in pair))


@pytest.mark.parametrize("case", BASES.values(), ids=str)
def test_a_value_outside_has_no_density_and_spoils_no_gradient(case):
    *parameters, x = (each.requires_grad_() for each in case.tensors())
    distribution = D.Truncated(case.make(*parameters), x - 0.1, x + 0.2, validate_args=False)
    found = distribution.log_prob(double([-INF, -1e3, x.item() + 0.3, INF]))
    assert (found == -INF).all() and distribution.log_prob(math.nan).isnan()
    assert all(each == 0 for each in torch.autograd.grad(found.sum(), [*parameters, x], materialize_grads=True))


@pytest.mark.parametrize(
    "base, reference, low, high",
    [
        (lambda x: D.Poisson(x), stats.poisson(2.5), 1, None),
        (lambda x: D.Poisson(x), stats.poisson(2.5), 299.5, 303.5),
        (lambda x: D.Poisson(400 * x), stats.poisson(1000), None, 100),
        (lambda x: D.Poisson(x), stats.poisson(2.5), 3, 3),
        (lambda x: D.Binomial(20, x / 10), stats.binom(20, 0.25), 4, 50),
        (lambda x: T.NegativeBinomial(x, 0.75), stats.nbinom(2.5, 0.25), -3, 9),
    ],
)
def test_a_discrete_base_keeps_both_bounds(base, reference, low, high, device):
    x = double(2.5, device=device).requires_grad_()
    distribution = D.Truncated(base(x), low, high)
    counts = np.arange(max(math.ceil(low or 0), 0), min(high or 60, reference.support()[1]) + 1e-9)
    expected = double(special.log_softmax(reference.logpmf(counts)), device=device)
    found, middle = distribution.log_prob(double(counts, device=device)), len(counts) // 2
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(distribution.log_cdf(counts[middle]), expected[: middle + 1].logsumexp(0))
    summed = base(x).log_prob(double(counts, device=device)).log_softmax(0)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x, retain_graph=True) for each in (found, summed)))

    torch.manual_seed(1)
    places = (distribution.sample((2000,)) - counts[0]).long().cpu()
    masses = expected.exp().cpu()
    assert places.min() >= 0 and not distribution.has_rsample
    assert_distributed(masses.cumsum(0)[places] - torch.rand(2000) * masses[places], "uniform")


def test_other_kinds_of_base():
    x, expected = double(2.0), stats.gamma(2).logpdf(2) - math.log(stats.gamma(2).cdf(3) - stats.gamma(2).cdf(1))
    mirrored = T.TransformedDistribution(T.Gamma(x, 1), T.AffineTransform(4, -1))
    for base in (T.Gamma(x, 1), mirrored, D.Truncated(D.Gamma(x, 1), 0.5, 3)):
        assert D.Truncated(base, 1, 3).log_prob(x).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("low, high", [(None, None), (1, None), (None, -1), (1, 2)])
def test_torch_has_a_transform_onto_the_support(low, high):
    distribution = D.Truncated(D.Normal(0, 1), low, high)
    for registry in (T.biject_to, T.transform_to):
        assert distribution.log_prob(registry(distribution.support)(torch.tensor([-3.0, 3.0]))).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("case", [TWO_SIDED, SEARCHED], ids=str)
def test_in_torch(case, device):
    harness.check_protocol(case)
    harness.check_transforms(case, device)
    harness.check_never_waits(case, device)


@pytest.mark.slow
def test_torch_compile():
    harness.check_torch_compile(truncated("Exponential", "low high", [(1.5, 1, 3, 2)]), backend="eager")


@pytest.mark.slow
def test_fused(device):
    """The tails of one, and the densities of the rest, at ordinary points and at hard ones."""
    hard = [dataclasses.replace(TWO_SIDED, name=str(place), points=TWO_SIDED.points[place:]) for place in (1, 4)]
    densities = [dataclasses.replace(case, tails=None) for case in (*TRUNCATED, *hard) if case is not FROM_BELOW]
    harness.check_fused([FROM_BELOW, *densities], device)


@pytest.mark.slow
def test_fused_rows_in_float32(device):
    densities = [dataclasses.replace(case, tails=None) for case in (TWO_SIDED, SEARCHED)]
    harness.check_fused_rows(densities, device, beyond=[TWO_SIDED.points[2]])  # 199 deviations out.


def test_a_prior_keeps_its_density_where_the_value_rounds_to_an_end(device):
    """Half of this gamma's mass lies below the least float64."""

    def model(m):
        m.param("tiny", D.Truncated(D.Gamma(1e-3, 1e-3), 0, 10))
        m.param("full", D.Truncated(D.Beta(1, 0.01), low=0.5))

    value, gradient = cn.compile(model, device=device).log_density_and_gradient(double([-1000, 500], device=device))
    tiny = 1e-3 * (math.log(1e-2) - 1000) - math.lgamma(1e-3) - stats.gamma(1e-3).logcdf(1e-2)
    assert value.item() == pytest.approx(tiny + math.log(0.01) - 5, rel=1e-10)
    assert gradient.tolist() == pytest.approx([1e-3, -0.01], rel=1e-10)


@pytest.mark.slow
def test_posteriors(device):
    """Under a truncated prior its mean keeps its own prior, but only if the mass is divided out."""
    amounts = stats.truncnorm(0.5, 3, loc=0.5).rvs(60, random_state=1)
    counts = np.array([1, 1, 2, 1, 3, 1, 1, 2, 1, 4])

    def model(m, amounts, counts):
        m.param("child", D.Truncated(D.Normal(m.param("parent", D.Normal(0, 1)), 1), low=0))
        m.param("far", D.Truncated(D.Normal(0, 1), -31, -30))
        m.observe("amounts", D.Truncated(D.Normal(m.param("loc", D.Normal(0, 2)), 1), 1, 3.5), amounts)
        m.observe("counts", D.Truncated(D.Poisson(m.param("rate", D.Exponential(1))), low=1), counts)

    data = {"amounts": amounts, "counts": counts}
    fit = cn.sample(model, data, chains=32, warmup=300, draws=400, seed=1, device=device)
    assert_distributed(fit["parent"][:, ::8], "norm")
    assert_distributed(fit["far"][:, ::8], stats.truncnorm(-31, -30).cdf)
    loc, rate = np.linspace(-4, 4, 801), np.linspace(0.005, 8, 1600)
    of_loc = stats.truncnorm.logpdf(amounts[:, None], 1 - loc, 3.5 - loc, loc).sum(0) - loc**2 / 8
    of_rate = (stats.poisson.logpmf(counts[:, None], rate) - stats.poisson.logsf(0, rate)).sum(0) - rate
    assert_mean(fit["loc"], special.softmax(of_loc) @ loc, 0.005)
    assert_mean(fit["rate"], special.softmax(of_rate) @ rate, 0.006)


@pytest.mark.parametrize(
    "message, call",
    [
        ("low holds 2.0. Give bounds with low below high", lambda: D.Truncated(D.Normal(0, 1), 2, 1)),
        ("low holds 1.0", lambda: D.Truncated(D.Normal(0, 1), 1, 1)),
        ("low holds 1.25", lambda: D.Truncated(D.Poisson(1), 1.25, 1.75)),
        ("low holds inf", lambda: D.Truncated(D.Normal(0, 1), INF)),
        ("high holds nan", lambda: D.Truncated(D.Normal(0, 1), 0, math.nan)),
        ("high holds -1.0.*some of the base's support", lambda: D.Truncated(D.Gamma(2, 1), high=-1)),
        ("low is 'a'. Give a real tensor", lambda: D.Truncated(D.Normal(0, 1), "a")),
        (r"low \(2,\), high \(3,\)", lambda: D.Truncated(D.Normal(0, 1), torch.zeros(2), torch.ones(3))),
        (r"event shape \(3,\). Give a univariate", lambda: D.Truncated(D.Dirichlet(torch.ones(3)), 0)),
        ("is not a distribution", lambda: D.Truncated(D.Normal, 0)),
        ("the value holds 2.0. Give values from low to high", lambda: D.Truncated(D.Normal(0, 1), 0, 1).log_prob(2)),
        ("the value holds 0.0", lambda: D.Truncated(D.LogNormal(0, 1), high=1).log_prob(0)),
    ],
)
def test_bad_input(message, call):
    harness.validate()
    with pytest.raises(ValueError, match=message):
        call()


def test_a_density_with_a_mass_at_zero_is_refused():
    with pytest.raises(ValueError, match="Hurdle with both a density and a mass at zero"):
        D.Truncated(D.Hurdle(D.Gamma(2, 1), gate=0.3), 0, 5)


def test_a_base_without_tails_is_refused():
    with pytest.raises(NotImplementedError, match="VonMises has no log_cdf"):
        D.Truncated(D.VonMises(0, 1), 0).log_prob(1)


@pytest.mark.parametrize(
    "message, low, high, y",
    [("3.0 at row 1.*outside the support", 1, 2, 3), ("0.0 at row 1", None, 2, 0), ("'low'", 2, 1, 1.5)],
)
def test_bad_data_in_a_model(message, low, high, y):
    with pytest.raises(ValueError, match=message):
        cn.compile(lambda m: m.observe("y", D.Truncated(D.LogNormal(m.param("x"), 1), low, high), [1.5, y]))


def test_bounds_that_are_parameters_reject_a_proposal_that_excludes_the_data(device):
    def model(m):
        m.observe("y", D.Truncated(D.Normal(0, 1), m.param("low"), m.param("high")), [1.0, 2.0])

    q = double([[0, 3], [1.5, 3], [3, 0]], device=device)
    found = cn.compile(model, device=device).log_density_and_gradient(q)[0].tolist()
    assert found[0] == pytest.approx(stats.truncnorm(0, 3).logpdf([1, 2]).sum())
    assert not any(map(math.isfinite, found[1:]))
