"""A prior means what it says: under `support=`, and on the circle."""

import math

import pytest
import torch
from scipy import special, stats
from torch import distributions as T

import cobnut as cn
from cobnut import constraints as C
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from tests.statistics import assert_distributed, assert_mean


class Tailless(T.Distribution):
    arg_constraints = {}  # noqa: RUF012
    support = C.real

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(torch.Size())

    def log_prob(self, value):
        return -((value - self.loc) / self.scale).abs() - (2 * self.scale).log()


def steps():
    return torch.tensor([-1.0, 0, 1])


def correlated(tau, rho):
    return D.MultivariateNormal(torch.zeros(3), tau**2 * (rho + (1 - rho) * torch.eye(3)))


# From a real `mu` and a positive `tau`, a prior and a support.
CONSTANT = {
    "half a normal": lambda mu, tau: (D.Normal(0, tau), C.positive),
    "half of torch's t": lambda mu, tau: (T.StudentT(tau, 0.0, tau), C.positive),
    "its own support": lambda mu, tau: (D.Gamma(tau, 1), C.positive),
    "beyond its own support": lambda mu, tau: (D.Uniform(0, tau), C.positive),
    "a bound at the centre": lambda mu, tau: (D.Normal(mu, tau), C.greater_than(mu)),
    "bounds that scale": lambda mu, tau: (D.Cauchy(0, tau), C.interval(-tau, 2 * tau)),
    "ordered and alike": lambda mu, tau: (D.Normal(mu, tau), C.ordered),
    "ordered gammas": lambda mu, tau: (D.Gamma(tau, mu.exp()), C.positive_ordered),
    "ordered and shifted": lambda mu, tau: (D.Normal(mu + tau * steps(), tau), C.ordered),
    "ordered and exchangeable": lambda mu, tau: (correlated(tau, mu.sigmoid()), C.ordered),
    "an orthant": lambda mu, tau: (correlated(tau, 0.5), C.positive),
    "centred means": lambda mu, tau: (D.Normal(mu * steps(), 1), C.sum_to_zero),
    "no tails": lambda mu, tau: (Tailless(0.0, tau), C.positive),
    "no tails, ordered": lambda mu, tau: (Tailless(mu, tau), C.ordered),
    "one turn": lambda mu, tau: (D.VonMises(mu, tau), C.interval(-math.pi, math.pi)),
}
VARYING = {
    "a mean": lambda mu, tau: (D.Normal(mu, 1), C.positive),
    "a mean far from the bound": lambda mu, tau: (D.Normal(170 + mu, 1), C.positive),
    "a mean in large units": lambda mu, tau: (T.Normal(mu, 1e3), C.positive),
    "a mean that is flat near zero": lambda mu, tau: (D.Normal((mu - 3).relu(), 1), C.positive),
    "a scale": lambda mu, tau: (D.Normal(0, tau), C.greater_than(1.0)),
    "a bound": lambda mu, tau: (D.Normal(0, 1), C.less_than(mu)),
    "a bound that is seldom reached": lambda mu, tau: (D.Uniform(0, tau), C.interval(0, 100)),
    "ordered, with fixed gaps": lambda mu, tau: (D.Normal(steps(), tau), C.ordered),
    "ordered and positive": lambda mu, tau: (D.Normal(mu, 1), C.positive_ordered),
    "the scale of a zero sum": lambda mu, tau: (D.Normal(0, tau), C.sum_to_zero),
    "a correlation": lambda mu, tau: (correlated(1.0, mu.sigmoid()), C.positive),
    "a simplex": lambda mu, tau: (D.Normal(0, tau), C.simplex),
    "no tails": lambda mu, tau: (Tailless(mu, tau), C.positive),
    "half a turn": lambda mu, tau: (D.VonMises(mu, 1), C.interval(0, math.pi)),
}


def cut_by(case):
    def model(m):
        prior, support = case(m.param("mu", D.Normal(0, 1)), m.param("tau", D.HalfNormal(1)))
        m.param("x", prior, support=support, shape=() if prior.event_shape else 3)

    return model


@pytest.mark.slow_except("one turn", "bounds that scale", "ordered and alike-dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", CONSTANT)
def test_a_constant_share_is_legal(name, dtype):
    assert TracedModel(cut_by(CONSTANT[name]), None, dtype).shapes["x"] == (3,)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", VARYING)
def test_a_share_that_depends_on_parameters_is_refused(name, dtype):
    with pytest.raises(ValueError, match=r"(?s)'x' has a support= that keeps a share.*Truncated.*m\.add.*m\.param"):
        TracedModel(cut_by(VARYING[name]), None, dtype)


def with_units(case, centre, scale):
    def model(m):
        mu = m.param("mu", D.Normal(m.param("centre", D.Normal(centre, scale)), scale))
        prior, support = case(mu, m.param("tau", D.HalfCauchy(scale)))
        m.param("x", prior, support=support, shape=() if prior.event_shape else 3)

    return model


# The share is the same, to rounding, wherever `mu` is near zero. Each case has the centre and scale of its prior.
VARYING_FAR_OUT = {
    "a peak": (lambda mu, tau: (D.Normal((-((2000 + steps() - mu) / 9) ** 2).exp(), tau), C.positive), 2000, 5),
    "a change point": (lambda mu, tau: (D.Normal(2.0 * (mu > 1990 + steps()), 1), C.positive), 1985, 5),
    "a hinge": (lambda mu, tau: (D.Normal((mu - 40).relu(), tau), C.positive), 0, 20),
    "a price": (lambda mu, tau: (D.Normal(5e4 + mu, 2e4), C.positive), 0, 2e4),
    "a window": (lambda mu, tau: (D.Uniform(mu - 50, mu + 50), C.greater_than(-100.0)), 0, 30),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", VARYING_FAR_OUT)
def test_a_share_that_varies_only_where_the_prior_lies_is_refused(name, dtype):
    with pytest.raises(ValueError, match="keeps a share of its prior which depends"):
        TracedModel(with_units(*VARYING_FAR_OUT[name]), None, dtype)


def path(step):
    return cn.scan(lambda level, _: (level + step, level), torch.zeros(()), torch.arange(3))[1]


def without_priors(case):
    def model(m):
        prior, support = case(m.param("mu"), m.param("tau", support=C.positive))
        m.param("x", prior, support=support, shape=3)

    return model


# Neither the points about zero nor any prior leads to where these shares change.
VARYING_UNSEEN = {
    "a hinge": lambda mu, tau: (D.Normal((mu - 40).relu(), tau), C.positive),
    "a peak": lambda mu, tau: (D.Normal((-((2000 - mu) ** 2)).exp(), tau), C.positive),
    "a window": lambda mu, tau: (D.Uniform(mu - 50, mu + 50), C.greater_than(-100.0)),
    "a ceiling": lambda mu, tau: (D.Uniform(0, tau), C.interval(0, 1e6)),
    "a scan": lambda mu, tau: (D.Normal(path(mu), tau), C.positive),
    "a scan, ordered": lambda mu, tau: (D.Normal(mu + path(tau), 1), C.ordered),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", VARYING_UNSEEN)
def test_a_share_that_varies_out_of_sight_is_refused(name, dtype):
    with pytest.raises(ValueError, match="keeps a share of its prior"):
        TracedModel(without_priors(VARYING_UNSEEN[name]), None, dtype)


@pytest.mark.parametrize(
    "case",
    [
        lambda mu, tau: (D.Normal(0, path(mu).exp()), C.positive),
        lambda mu, tau: (D.Cauchy(2, 1 + (mu - 40).relu()), C.less_than(2.0)),
        lambda mu, tau: (D.Uniform(0, 50 * mu.sigmoid() + 1), C.interval(0, 100)),
        lambda mu, tau: (D.Uniform(mu - 0.3, mu + 0.3), C.interval(mu - 0.3, mu + 0.3)),
    ],
    ids=["half, after a scan", "half, after a hinge", "a bound that is never reached", "its own bounds"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_share_that_is_constant_everywhere_is_legal(case, dtype):
    assert TracedModel(without_priors(case), None, dtype).shapes["x"] == (3,)


@pytest.mark.slow
@pytest.mark.parametrize("units", [(1e6, 0.1), (0, 1e5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", CONSTANT)
def test_a_constant_share_is_legal_in_any_units(name, dtype, units):
    assert TracedModel(with_units(CONSTANT[name], *units), None, dtype).shapes["x"] == (3,)


@pytest.mark.slow
def test_both_spellings_have_their_own_priors():
    def model(m):
        kept, tilted = m.param("kept", D.Normal(0, 1)), m.param("tilted", D.Normal(0, 1))
        m.param("x", D.Truncated(D.Normal(0, 1), low=kept))
        m.add(D.Normal(0, 1).log_prob(m.param("z", support=C.greater_than(tilted))))

    with pytest.warns(UserWarning, match="part of the prior"):
        prior = cn.sample_prior(model, draws=2000, seed=1)
    assert_distributed(prior["kept"], stats.norm.cdf)
    assert_distributed(prior["tilted"], lambda x: 1 - stats.norm.sf(x) ** 2)  # The lesser of two normals.
    with pytest.raises(ValueError, match="keeps a share"):
        cn.sample_prior(cut_by(VARYING["a bound"]))


def test_an_angle_crosses_the_cut(device):
    """Under an interval, each chain would stay on one side of pi."""

    def model(m):
        m.param("wide", D.VonMises(0.0, 0.5))
        m.observe("y", D.VonMises(m.param("narrow", T.VonMises(0.0, 1.0)), 51.0), math.pi)

    fit = cn.sample(model, chains=16, seed=1, device=device)
    assert max(fit["wide"].abs().max(), fit["narrow"].abs().max()) <= math.pi
    assert_mean(fit["wide"].cos(), special.i1(0.5) / special.i0(0.5), 0.03)
    assert_mean(fit["narrow"].cos(), -special.i1(50) / special.i0(50), 0.001)
    assert ((fit["narrow"] > 0).double().mean(1) - 0.5).abs().max() < 0.3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_angles_in_batches_and_mixtures():
    def model(m):
        halves = D.Categorical(torch.ones(2))
        m.param("pair", T.Independent(D.VonMises(torch.zeros(2), 1), 1), shape=3)
        m.param("mixed", D.Mixture(halves, [D.VonMises(1, 4), D.Uniform(-math.pi, math.pi)]))

    fit = cn.sample(model, chains=2, warmup=100, draws=100, init={"pair": 3.0, "mixed": -1.0}, seed=1, device="cpu")
    assert fit["pair"].shape == (2, 100, 3, 2) and max(fit["pair"].abs().max(), fit["mixed"].abs().max()) <= math.pi


@pytest.mark.parametrize(
    "prior, support",
    [
        (lambda: D.VonMises(0, 1), C.positive),
        (lambda: D.TransformedDistribution(D.VonMises(0, 1), D.AffineTransform(12, 12 / math.pi)), None),
    ],
)
def test_endless_turns_are_refused(prior, support):
    with pytest.raises(ValueError, match="repeats at every turn"):
        cn.compile(lambda m: m.param("x", prior(), support=support), device="cpu")


def test_a_flat_parameter_is_tried_in_large_units():
    def model(m):
        m.param("x", D.Normal(m.param("mu"), 1e9), support=C.positive)

    with pytest.raises(ValueError, match="keeps a share of its prior which depends"):
        TracedModel(model, None, torch.float64)
