"""torch's own distributions as priors and likelihoods, against their eager log densities."""

import math

import pytest
import torch
from torch import distributions as T

import cobnut as cn
from cobnut import distributions as D
from cobnut._model.running import torch_settings

ROWS = 40
RAMP = torch.linspace(0.1, 0.9, ROWS, dtype=torch.float64)
FACTOR = torch.tensor([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 0.7]], dtype=torch.float64)


def three(a):
    return torch.stack([a, 2 * a, a * a], -1)


# From a real and a positive tensor.
FAMILIES = {
    "Bernoulli": lambda x, s: T.Bernoulli(logits=x),
    "Bernoulli by probs": lambda x, s: T.Bernoulli(x.sigmoid()),
    "Beta": lambda x, s: T.Beta(s, 2 + x),
    "Binomial": lambda x, s: T.Binomial(12, logits=x),
    "Categorical": lambda x, s: T.Categorical(logits=three(x)),
    "Categorical of many": lambda x, s: T.Categorical(x.softmax(0)).expand([ROWS]),
    "Cauchy": T.Cauchy,
    "Chi2": lambda x, s: T.Chi2(s),
    "ContinuousBernoulli": lambda x, s: T.ContinuousBernoulli(logits=x),
    "Dirichlet": lambda x, s: T.Dirichlet(three(s)),
    "Exponential": lambda x, s: T.Exponential(s),
    "FisherSnedecor": lambda x, s: T.FisherSnedecor(s + 2, 3 * s),
    "Gamma": lambda x, s: T.Gamma(s, x.exp()),
    "GeneralizedPareto": lambda x, s: T.GeneralizedPareto(0.0, s, x),
    "Geometric": lambda x, s: T.Geometric(logits=x),
    "Gumbel": T.Gumbel,
    "HalfCauchy": lambda x, s: T.HalfCauchy(s),
    "HalfNormal": lambda x, s: T.HalfNormal(s),
    "Independent": lambda x, s: T.Independent(T.Normal(three(x), three(s)), 1),
    "InverseGamma": lambda x, s: T.InverseGamma(s + 1, s),
    "Kumaraswamy": lambda x, s: T.Kumaraswamy(s, s + x),
    "Laplace": T.Laplace,
    "LogNormal": T.LogNormal,
    "LogisticNormal": lambda x, s: T.LogisticNormal(three(x), three(s)),
    "Mixture": lambda x, s: T.MixtureSameFamily(T.Categorical(three(s)), T.Gamma(three(s), 2.0)),
    "Multinomial": lambda x, s: T.Multinomial(9, logits=three(x)),
    "MultivariateNormal": lambda x, s: T.MultivariateNormal(three(x), scale_tril=FACTOR),
    "NegativeBinomial": lambda x, s: T.NegativeBinomial(3 * s, logits=x),
    "Normal": T.Normal,
    "OneHotCategorical": lambda x, s: T.OneHotCategorical(logits=three(x)),
    "Pareto": lambda x, s: T.Pareto(x, s),
    "Poisson": lambda x, s: T.Poisson(s),
    "StudentT": lambda x, s: T.StudentT(3 * s, x, s),
    "Transformed": lambda x, s: T.TransformedDistribution(
        T.Normal(x, s), [T.SigmoidTransform(), T.AffineTransform(1, 2)]
    ),
    "Uniform": lambda x, s: T.Uniform(x - s, x + s),
    "VonMises": T.VonMises,
    "Weibull": lambda x, s: T.Weibull(s, x + 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_as_a_likelihood(name, device):
    x = RAMP.clone().requires_grad_()
    with torch_settings(torch.float64), torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        distribution = FAMILIES[name](x, x.exp())
        y = distribution.sample()
        expected = distribution.log_prob(y).sum()

    def model(m, y):
        x = m.param("x", shape=ROWS)
        m.observe("y", FAMILIES[name](x, x.exp()), y)

    value, gradient = cn.compile(model, {"y": y}, device=device).log_density_and_gradient(RAMP.to(device))
    torch.testing.assert_close(value.cpu(), expected.detach(), rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, x)[0], rtol=1e-8, atol=1e-9)


@pytest.mark.slow_except("Uniform", "Dirichlet", "MultivariateNormal")
@pytest.mark.parametrize(
    "name",
    [
        "Beta",
        "Dirichlet",
        "GeneralizedPareto",
        "Gumbel",
        "Mixture",
        "MultivariateNormal",
        "Pareto",
        "Uniform",
        "Weibull",
    ],
)
def test_as_a_prior_that_depends_on_parameters(name):
    def model(m, prior=True):
        x = m.param("x", shape=ROWS)
        distribution = FAMILIES[name](x, x.exp())
        if prior:
            m.param("y", distribution)
        else:
            m.param("y", shape=distribution.batch_shape + distribution.event_shape, support=distribution.support)

    density, jacobian = cn.compile(model, device="cpu"), cn.compile(model, {"prior": False}, device="cpu")
    q = torch.cat([RAMP, torch.linspace(-1, 1, density.dim - ROWS, dtype=torch.float64)])
    with torch_settings(torch.float64):
        expected = FAMILIES[name](RAMP, RAMP.exp()).log_prob(density.constrain(q)["y"]).sum()
    torch.testing.assert_close(
        density.log_density_and_gradient(q)[0] - jacobian.log_density_and_gradient(q)[0], expected
    )


@pytest.mark.parametrize(
    "family, y, valid, invalid",
    [(T.Bernoulli, 1, 0.9, 1.1), (T.Poisson, 0, 1.0, -1.0), (lambda x: T.Pareto(x, 2.0), 3, 2.0, 4.0)],
)
def test_the_density_is_zero_where_torch_would_return_a_number(family, y, valid, invalid, device):
    density = cn.compile(lambda m: m.observe("y", family(m.param("x")), [y] * 9), device=device)
    value, _ = density.log_density_and_gradient(torch.tensor([[valid], [invalid]], dtype=torch.float64, device=device))
    assert math.isfinite(value[0]) and value[1] == -math.inf


def test_integer_arguments_are_promoted():
    gamma = D.Gamma(torch.tensor([2, 3]), 1.5)
    assert gamma.rate.tolist() == [1.5, 1.5] and isinstance(gamma, T.Gamma)
    assert type(gamma.expand([4, 2])) is D.Gamma
    assert D.HalfNormal(torch.tensor(2)).expand([3]).log_prob(torch.ones(3)).isfinite().all()
    assert D.Binomial(torch.tensor([5]), torch.tensor([0.1], dtype=torch.float64)).total_count.dtype == torch.float64


def shifted(shift, scale=1.0):
    return T.TransformedDistribution(T.Exponential(1.0), [T.AffineTransform(shift, scale)])


def log_densities(model, points):
    q = torch.tensor(points, dtype=torch.float64)
    return cn.compile(model, device="cpu").log_density_and_gradient(q)[0].tolist()


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: T.Independent(each.expand([2]), 1)])
def test_a_transformed_likelihood_keeps_its_bases_support(wrap):
    assert log_densities(lambda m: m.observe("y", wrap(shifted(m.param("a"))), [1.0, 3.0]), [[0.5], [1.5]]) == [
        -3,
        -math.inf,
    ]


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_transformed_prior_is_sampled_on_its_bases_image(sign):
    def model(m):
        m.param("fixed", shifted(20.0, sign))
        m.param("moving", shifted(m.param("shift"), m.param("scale")))

    density = cn.compile(model, device="cpu")
    q = torch.tensor([0.0, 7.0, 2 * sign, 0.0], dtype=torch.float64)
    assert [value.item() for value in density.constrain(q).values()] == [20 + sign, 7, 2 * sign, 7 + sign]
    value, gradient = density.log_density_and_gradient(q)
    assert value.item() == pytest.approx(-1 - 0.5 - math.log(2))
    assert gradient.tolist() == pytest.approx([0, 0, -sign / 4, 0.5])


def test_a_mixture_counts_only_components_that_allow_the_value():
    def model(m):
        weights = T.Categorical(logits=m.param("w", shape=2))
        m.observe("y", T.MixtureSameFamily(weights, T.Pareto(torch.tensor([1.0, 5.0]), 2.0)), [2.0, 10.0])

    assert log_densities(model, [0.0, 0.0]) == pytest.approx(math.log(2 / 8 / 2) + math.log((2 + 50) / 1000 / 2))
