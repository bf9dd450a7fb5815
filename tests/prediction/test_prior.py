import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from tests.statistics import assert_distributed


def hierarchy(m, group, y):
    variance = m.param("variance", D.InverseGamma(2, 2))
    level = m.param("level", D.Normal(0, variance.sqrt()), dims="group")
    m.record("gap", level[0] - level[1])
    m.observe("y", D.Normal(level[group], variance.sqrt()), y)


@pytest.mark.parametrize("y", [{}, {"y": [1e9, np.nan, 0]}])
def test_draws_have_their_closed_forms_whatever_was_observed(y, device):
    prior = cn.sample_prior(hierarchy, {"group": list("aba"), **y}, draws=50_000, seed=1, device=device)
    assert prior["y"].shape == (1, 50_000, 3) and prior["y"].device.type == device
    assert_distributed(prior["level"][..., 1], stats.t(4).cdf)
    assert_distributed(prior["y"][..., 2], stats.t(4, scale=2**0.5).cdf)
    torch.testing.assert_close(prior["gap"], -prior["level"].diff()[..., 0])
    with pytest.raises(AssertionError):
        assert_distributed(prior["y"][..., 2], stats.t(4).cdf)
    tree = prior.to_xarray()
    assert list(tree["prior"].data_vars) == ["variance", "level", "gap"]
    assert list(tree["prior_predictive"].data_vars) == ["y"] and ("observed_data" in tree.children) == bool(y)
    assert tree["prior"]["group"].values.tolist() == ["a", "b"]


def test_a_support_cuts_the_prior(device):
    def model(m):
        m.param("half", D.Cauchy(0, 2), support=cn.constraints.positive, shape=2)
        m.param("factor", D.LKJCholesky(3, 2.0))

    prior = cn.sample_prior(model, draws=20_000, seed=1, device=device)
    assert_distributed(prior["half"], stats.halfcauchy(scale=2).cdf)
    assert_distributed(prior["factor"][..., 1, 0], stats.beta(2.5, 2.5, -1, 2).cdf)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_priors_that_cannot_be_drawn_directly(device):
    def model(m, y):
        cuts = m.param("cuts", D.Normal(0, 1), shape=2, support=cn.constraints.ordered)
        a = m.param("a", support=cn.constraints.unit_interval)
        m.param("b", support=cn.constraints.interval(0, 1 - a))  # Flat on the triangle, so `a` is not uniform.
        c = m.param("c", D.Normal(0, 1))
        m.add(-1.5 * c**2)
        m.add(-1e3 * (c - y) ** 2)
        m.observe("y", D.Normal(m.param("later", D.Normal(cuts[1], 1)), 1), y)

    with pytest.warns(UserWarning) as caught:
        prior = cn.sample_prior(model, {"y": 5.0}, draws=8000, seed=1, device=device)
    assert ["part of the prior" in str(caught[0].message), "left out" in str(caught[1].message)] == [True, True]
    assert_distributed(prior["cuts"][..., 1], lambda x: stats.norm.cdf(x) ** 2)
    assert_distributed(prior["a"], stats.beta(1, 2).cdf)
    assert_distributed(prior["c"], stats.norm(0, 0.5).cdf)
    assert_distributed(prior["y"] - prior["cuts"][..., 1], stats.norm(0, 2**0.5).cdf)
    with pytest.raises(AssertionError):
        assert_distributed(prior["a"], stats.uniform.cdf)


EDGES = {"i": [0], "j": [1], "width": 1.0, "y": [0.5]}


def with_term(term):
    def model(m, i, j, width, y):
        phi = m.param("phi", D.Normal(0, 10), shape=2)
        m.add(term(m, phi, i, j, width, y))

    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This m.add")
@pytest.mark.parametrize(
    "term, variance",
    [
        (lambda m, phi, i, j, width, y: -0.5 * (phi[i] - phi[j]).square().sum(), 200 / 201),
        (lambda m, phi, i, j, width, y: D.Normal(phi[j], 1).log_prob(phi[i]), 200 / 201),
        (lambda m, phi, i, j, width, y: D.Normal(0, width).log_prob(phi[0] - phi[1]), 200 / 201),
        (lambda m, phi, i, j, width, y: -0.5 * (phi.diff() / m.constant("width", width)) ** 2, 200 / 201),
        (lambda m, phi, i, j, width, y: D.Normal(phi[i] - phi[j], 1).log_prob(y), 200),
        (lambda m, phi, i, j, width, y: D.Categorical(logits=phi).log_prob(j), 200),
        (lambda m, phi, i, j, width, y: D.Normal(phi[i] - phi[j], 1).log_survival(y), 200),
        (lambda m, phi, i, j, width, y: D.Normal(phi[0] - phi[1], 1).log_prob(y.mean().item()), 200),
        (lambda m, phi, i, j, width, y: D.Normal(phi[0] - phi[1], 1).log_prob(0.0), 200 / 201),
    ],
)
def test_an_added_prior_is_kept_and_an_added_likelihood_left_out(term, variance):
    phi = cn.sample_prior(with_term(term), EDGES, seed=1)["phi"]
    assert_distributed(phi.diff(), stats.norm(0, variance**0.5).cdf)


@pytest.mark.parametrize(
    "term",
    [
        lambda m, phi, i, j, width, y: -((phi[0] - y) ** 2),
        lambda m, phi, i, j, width, y: (phi[i] - phi[j]).sigmoid().log(),  # The winners of matches.
        lambda m, phi, i, j, width, y: phi.log_softmax(0)[j],
        lambda m, phi, i, j, width, y: -((phi[0] - torch.tensor(y.tolist())) ** 2),
        lambda m, phi, i, j, width, y: -((phi[0] - torch.tensor([3.0, 4.0])) ** 2),
        lambda m, phi, i, j, width, y: D.Normal(phi[0], 1).log_prob(3.0),
        lambda m, phi, i, j, width, y: D.Normal(phi, 1).log_prob(torch.arange(2.0)).logsumexp(0),
        lambda m, phi, i, j, width, y: (
            D.Normal(phi, 1).log_prob(torch.arange(2.0)).sum() + D.Normal(phi[0], 1).log_prob(y).sum()
        ),
        lambda m, phi, i, j, width, y: D.Normal(phi, 1).log_prob(torch.tensor([3.0, 4.0])),
        lambda m, phi, i, j, width, y: D.Normal(0, 1).log_prob(phi[0]) + D.Normal(phi[0], 1).log_prob(y),
    ],
)
def test_a_term_that_could_be_either_is_refused(term):
    with pytest.raises(ValueError, match=r"may be a prior or a likelihood.*m\.constant.*m\.observe"):
        cn.sample_prior(with_term(term), EDGES, seed=1)


@pytest.mark.parametrize("summed_out", [lambda x: x.logsumexp(1), lambda x: x.exp().sum(1).log()])
def test_a_likelihood_that_sums_over_a_grid_is_left_out(summed_out):
    def n_mixture(m, counts):
        rate, p, n = m.param("rate", D.Gamma(2, 0.5)), m.param("p", D.Beta(2, 2)), torch.arange(25.0)
        m.add(summed_out(D.Poisson(rate).log_prob(n) + D.Binomial(n, p).log_prob(counts[:, None])))

    with pytest.warns(UserWarning, match="taken for a likelihood"):
        prior = cn.sample_prior(n_mixture, {"counts": [1, 0, 3]}, seed=1)
    assert_distributed(prior["rate"], stats.gamma(2, scale=2).cdf)


def test_a_whole_number_is_data_too():
    def coin(m, heads, tosses):
        m.add(D.Binomial(tosses, m.param("p", D.Beta(1, 1))).log_prob(heads))

    with pytest.warns(UserWarning, match="taken for a likelihood"):
        assert_distributed(cn.sample_prior(coin, {"heads": 7, "tosses": 10}, seed=1)["p"], stats.uniform.cdf)


@pytest.mark.slow
def test_a_bound_from_the_outcome_does_not_make_a_prior_a_likelihood():
    def model(m, y):
        top = m.param("top", support=cn.constraints.greater_than(y.max()))
        m.add(-top)
        m.observe("y", D.Uniform(0, top), y)

    with pytest.warns(UserWarning, match="part of the prior"):
        assert_distributed(cn.sample_prior(model, {"y": [1.0, 2.0]}, seed=1)["top"], stats.expon(2).cdf)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flat_parameter_has_draws_if_its_added_prior_is_proper():
    def icar(support):
        def model(m, i, j):
            phi = m.param("phi", shape=2, support=support)
            m.add(-0.5 * (phi[i] - phi[j]) ** 2)

        return cn.sample_prior(model, EDGES, seed=1)["phi"]

    assert_distributed(icar(cn.constraints.sum_to_zero).diff(), stats.norm.cdf)
    with pytest.raises(ValueError, match=r"'phi'.*probably improper"):
        icar(cn.constraints.real)


def test_an_overflow_is_nan_with_a_warning(device):
    def model(m):
        m.observe("y", D.Poisson(m.param("a", D.Normal(0, 1000)).exp()), None)

    with pytest.warns(UserWarning, match="values drawn for 'y' are NaN"):
        prior = cn.sample_prior(model, seed=1, device=device)
    cn.check()
    assert torch.equal(prior["y"].isnan(), prior["a"].exp().isinf())


def test_bad_input():
    def indexed(m, group, y):
        m.observe("y", D.Normal(m.param("a", D.Normal(0, 1), shape=2)[group], 1), y)

    class Hidden(D.Normal):
        def __init__(self, shift):
            super().__init__(0, 1)
            self.shifted = lambda x: x + shift

    cases = {
        "'a' has no prior": lambda: cn.sample_prior(lambda m: m.param("a")),
        "draws=0": lambda: cn.sample_prior(hierarchy, draws=0),
        "lack 'group', 'y'.*did not observe": lambda: cn.sample_prior(indexed),
        "captured a parameter": lambda: cn.sample_prior(lambda m: m.param("b", Hidden(m.param("a", D.Normal(0, 1))))),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
