"""Zero inflation, hurdles and mixtures over bases of every kind."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as stock

import cobnut as cn
from cobnut import distributions as D
from tests.distributions.harness import double
from tests.statistics import THRESHOLD

HALVES = D.Categorical(double([0.5, 0.5]))
BASES = {
    "Poisson": D.Poisson(double(0.7)),
    "Binomial": D.Binomial(6, double(0.2)),
    "Geometric": D.Geometric(double(0.4)),
    "NegativeBinomial": D.NegativeBinomial(0.6, double(0.5)),
    "BetaBinomial": D.BetaBinomial(double(0.5), 2, 6),
    "Categorical": D.Categorical(double([0.5, 0, 0.3, 0.2])),
    "torch's Poisson": stock.Poisson(double(0.7)),
    "Mixture": D.MixtureSameFamily(HALVES, D.Poisson(double([0.2, 3.0]))),
}


pytestmark = pytest.mark.usefixtures("seeded_and_validated")


def masses_of(distribution, counts):
    inside = distribution.support.check(counts)
    masses = torch.zeros_like(counts)
    masses[inside] = distribution.log_prob(counts[inside]).exp()
    return masses


@pytest.mark.slow_except("Poisson")
@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("family", [D.ZeroInflated, D.Hurdle])
def test_gated_counts(family, name):
    counts = torch.arange(80, dtype=torch.float64)
    gated, rest = family(BASES[name], gate=0.25), masses_of(BASES[name], counts)
    if family is D.Hurdle:
        rest = rest * (counts > 0) / (1 - rest[0])
    masses = 0.25 * (counts == 0) + 0.75 * rest
    torch.testing.assert_close(masses_of(gated, counts), masses, rtol=1e-11, atol=0)
    torch.testing.assert_close(gated.cdf(counts), masses.cumsum(0), rtol=1e-11, atol=0)
    torch.testing.assert_close(gated.log_survival(counts).exp(), 1 - masses.cumsum(0), rtol=0, atol=1e-12)
    if name != "Categorical":  # Classes have no moments.
        mean = masses @ counts
        torch.testing.assert_close((gated.mean, gated.variance), (mean, masses @ (counts - mean).square()))
    seen = gated.sample((1000,)).clamp(max=3).long().bincount(minlength=4)
    pooled = torch.cat([masses[:3], masses[3:].sum(0, keepdim=True)])
    assert stats.chisquare(seen[pooled > 0], 1000 * pooled[pooled > 0]).pvalue > THRESHOLD


def test_hurdle_over_a_base_that_is_nearly_always_zero():
    hurdle = D.Hurdle(D.ZeroInflated(D.Poisson(double(3.0)), gate_logits=80.0), gate=0.0)
    assert hurdle.log_prob(2).item() == pytest.approx(stats.poisson(3).logpmf(2) - stats.poisson(3).logsf(0))


def test_hurdle_over_a_base_that_is_never_zero():
    rate = double(2.0, requires_grad=True)
    base = D.Truncated(D.Poisson(rate), low=1)
    hurdle = D.Hurdle(base, gate=0.25)
    for method in ("log_prob", "log_survival"):
        got, expected = getattr(hurdle, method)(3), getattr(base, method)(3) + math.log(0.75)
        torch.testing.assert_close(*((each, torch.autograd.grad(each, rate)) for each in (got, expected)))


@pytest.mark.parametrize("family", [D.ZeroInflated, D.Hurdle])
def test_gated_amounts(family):
    loc, values, twin = double(0.2, requires_grad=True), double([0, 1.5]), stats.lognorm(1, scale=math.exp(0.2))
    gated = family(D.LogNormal(loc, 1), gate=0.25)
    log_prob = gated.log_prob(values)
    np.testing.assert_allclose(log_prob.detach().exp(), [0.25, 0.75 * twin.pdf(1.5)], rtol=1e-12)
    assert torch.autograd.grad(log_prob.sum(), loc)[0].item() == pytest.approx(math.log(1.5) - 0.2)
    np.testing.assert_allclose(gated.cdf(values).detach(), 0.25 + 0.75 * twin.cdf(values), rtol=1e-12)
    assert stats.binomtest(int((gated.sample((5000,)) == 0).sum()), 5000, 0.25).pvalue > THRESHOLD


@pytest.mark.parametrize("library", [D, stock])
def test_same_family_agrees_with_torch(library):
    logits, locs = torch.randn(4, 3, dtype=torch.float64), torch.randn(4, 3, 2, dtype=torch.float64)
    parts = library.Categorical(logits=logits), stock.Independent(library.Normal(locs, 1.5), 1)
    ours, theirs = D.MixtureSameFamily(*parts), stock.MixtureSameFamily(*parts)
    draws = ours.sample((5,))
    assert isinstance(ours, stock.MixtureSameFamily) and draws.shape == (5, 4, 2)
    torch.testing.assert_close(ours.log_prob(draws), theirs.log_prob(draws))
    torch.testing.assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance))
    assert ours.expand((6, 4)).sample().shape == (6, 4, 2)


def test_a_component_adds_nothing_outside_its_support():
    rate = double(2.0, requires_grad=True)
    log_prob = D.Mixture(HALVES, [D.Gamma(3, rate), D.Normal(0, 1)]).log_prob(-1.0)
    assert log_prob.item() == pytest.approx(math.log(0.5 * stats.norm.pdf(1)))
    assert torch.autograd.grad(log_prob, rate)[0] == 0
    steps = D.MixtureSameFamily(HALVES, D.Uniform(double([0, 2]), double([1, 4])))
    assert steps.log_prob(double([0.5, 3])).exp().tolist() == pytest.approx([0.5, 0.25])


def test_mixtures_as_priors_and_of_amounts_in_a_model(device):
    def model(m):
        loc = m.param("loc", D.Mixture(HALVES, [D.Normal(0, 0.1), D.Laplace(0, 2)]))
        m.observe("y", D.Hurdle(D.LogNormal(loc, 1), gate=0.25), double([0, 1.5]))

    total, gradient = cn.compile(model, device=device).log_density_and_gradient(double([0.3], device=device))
    spike, slab = 0.5 * stats.norm(0, 0.1).pdf(0.3), 0.5 * stats.laplace(0, 2).pdf(0.3)
    likelihood = 0.25 * 0.75 * stats.lognorm(1, scale=math.exp(0.3)).pdf(1.5)
    assert total.item() == pytest.approx(math.log((spike + slab) * likelihood))
    assert gradient.item() == pytest.approx((-30 * spike - 0.5 * slab) / (spike + slab) + math.log(1.5) - 0.3)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: D.ZeroInflated(D.Poisson(1), gate=2), "ZeroInflated: gate holds 2.* Give values from 0"),
        (lambda: D.ZeroInflated(D.Poisson(1)), "exactly one of gate and gate_logits"),
        (lambda: D.Hurdle(3, gate=0.5), "Hurdle: base is 3. Give a distribution"),
        (lambda: D.Hurdle(D.Dirichlet(torch.ones(2)), gate=0.5), r"base has event shape \(2,\)\. Give"),
        (lambda: D.Hurdle(D.Gamma(1, 1), gate=0.5).log_prob(-1), "the value holds -1.* Give"),
        (lambda: D.Mixture(torch.ones(2), [D.Poisson(1)] * 2), "mixture_distribution is .* Give a D.Categorical"),
        (lambda: D.Mixture(HALVES, [D.Poisson(1)]), "2 weights for 1 components. Give"),
        (lambda: D.Mixture(HALVES, D.Poisson(torch.ones(2))), "use MixtureSameFamily"),
        (lambda: D.Mixture(HALVES, [D.Poisson(1), D.Normal(0, 1)]), "Poisson and Normal, one has a mass"),
        (lambda: D.MixtureSameFamily(HALVES, D.Poisson(1)), "no batch axis. Give"),
        (lambda: D.MixtureSameFamily(HALVES, D.Poisson(torch.ones(2))).log_prob(-1), "some component allows"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_masked_rows_may_have_nan_predictors(device):
    def model(m, x, y):
        b, size = m.param("b"), m.param("size").exp()
        families = [
            D.Binomial(5, logits=b * x),
            D.Geometric(logits=b * x),
            D.NegativeBinomial(size, logits=b * x),
            D.BetaBinomial((b * x).exp(), size, 5),
            D.Hurdle(D.NegativeBinomial2((b * x).exp(), size), gate_logits=b * x),
            D.ZeroInflated(D.Poisson((b * x).exp()), gate=(b * x).sigmoid()),
            D.Mixture(HALVES, [D.Poisson(log_rate=b * x), D.NegativeBinomial2((b * x).exp(), 2)]),
        ]
        for place, each in enumerate(families):
            m.observe(str(place), each, y, mask=~x.isnan())

    x, y, point = double([math.nan, 1, -1, 2]), double([1, 1, 0, 3]), double([0.1, 0.3], device=device)
    masked, dropped = (cn.compile(model, {"x": x[k:], "y": y[k:]}, device=device) for k in (0, 1))
    torch.testing.assert_close(masked.log_density_and_gradient(point), dropped.log_density_and_gradient(point))
