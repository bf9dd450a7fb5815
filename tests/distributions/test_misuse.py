"""Uses that would give a wrong number without a sign of it: each is right, or refused."""

import math

import mpmath
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import distributions as stock

import cobnut as cn
from cobnut import distributions as D
from tests.statistics import assert_mean

RATINGS, ORDER = ["low", "high", "medium", "high"], ["low", "medium", "high"]


def ordinal(m, y):
    m.observe("y", D.OrderedLogistic(m.param("b"), torch.tensor([-1.0, 1.0])), y)


@pytest.mark.parametrize("y", [RATINGS, pd.Categorical(RATINGS)])
def test_ordinal_text_needs_an_order(y):
    with pytest.raises(ValueError, match=r"classes in order.*'high', 'low', 'medium'.*coords"):
        cn.compile(ordinal, {"y": y})


def test_every_way_to_give_an_order_agrees():
    ways = [{"y": [0, 2, 1, 2]}, cn.Data({"y": RATINGS}, coords={"y": ORDER}), {"y": pd.Categorical(RATINGS, ORDER)}]
    ways += [{"y": pd.Categorical(list("acbc"), ordered=True)}, cn.Data({"y": [1, 10, 2, 10]}, factors="y")]
    expected = math.log(stats.logistic.cdf(-1) ** 3 * (2 * stats.logistic.cdf(1) - 1))
    for data in ways:
        value, _ = cn.compile(ordinal, data, device="cpu").log_density_and_gradient(torch.zeros(1, dtype=torch.float64))
        assert value.item() == pytest.approx(expected)


@pytest.mark.parametrize("family", [D.Hurdle, D.ZeroInflated])
def test_censoring_belongs_outside_a_gate(family):
    censored = D.Censored(D.Poisson(2.0), right=True)
    for base in (censored, D.Mixture(D.Categorical(torch.ones(2)), [censored, censored])):
        with pytest.raises(ValueError, match="Put Censored outside"):
            family(base, gate=0.3)
    expected = 0.7 * stats.poisson(2).sf(3) / (1 - math.exp(-2) if family is D.Hurdle else 1)
    assert D.Censored(family(D.Poisson(2.0), gate=0.3), right=True).log_prob(3).exp().item() == pytest.approx(expected)


@pytest.mark.parametrize("dtype, a, gap", [(torch.bfloat16, 50, 2), (torch.float32, 1e5, 100)])
def test_divergence_and_entropy_do_not_cancel(dtype, a, gap, device):
    first, second = (torch.tensor(each, dtype=dtype, device=device) for each in (a, a + gap))
    with mpmath.workdps(30):
        gamma = mpmath.loggamma(a + gap) - mpmath.loggamma(a) - gap * mpmath.digamma(a)
        beta = gamma - (mpmath.loggamma(2 * a + gap) - mpmath.loggamma(2 * a) - gap * mpmath.digamma(2 * a))
    found = [
        D.kl_divergence(D.Gamma(first, first), D.Gamma(second, first)),
        D.kl_divergence(stock.Beta(first, first), D.Beta(second, first)),
        D.kl_divergence(D.Dirichlet(first.expand(2)), stock.Dirichlet(torch.stack([second, first]))),
        D.Gamma(first, first).entropy(),
        D.Beta(first, first).entropy(),
    ]
    expected = [
        float(gamma),
        float(beta),
        float(beta),
        stats.gamma(a, scale=1 / a).entropy(),
        stats.beta(a, a).entropy(),
    ]
    assert {each.dtype for each in found} == {dtype}
    assert [each.item() for each in found] == pytest.approx(expected, rel=4 * torch.finfo(dtype).eps)


def test_half_precision_logits_draw_without_bias(device):
    torch.manual_seed(1)
    logits = torch.tensor([0.02, 0], dtype=torch.bfloat16, device=device).repeat_interleave(500)
    assert_mean(D.Categorical(logits=logits).sample((100, 20_000)) < 500, logits[0].double().sigmoid().item(), 4e-4)


@pytest.mark.parametrize("family, arguments", [(D.Exponential, [-1]), (D.HalfNormal, [-1]), (D.Weibull, [-1, 2])])
def test_an_unchecked_negative_scale_draws_nan(family, arguments):
    assert family(*arguments, validate_args=False).sample((5,)).isnan().all()


@pytest.mark.parametrize("bound", [0.1, 0.7])
def test_truncated_includes_its_bounds_in_any_precision(bound):
    family, expected = (
        D.Truncated(D.Normal(0, 1), 0.1, 0.7, validate_args=True),
        stats.truncnorm(0.1, 0.7).logpdf(bound),
    )
    for value in (bound, torch.tensor(bound), torch.tensor(bound, dtype=torch.float64)):
        assert family.log_prob(value).item() == pytest.approx(expected)


def test_truncated_with_no_mass_draws_nan():
    for base in (D.Binomial(5, 0.0), D.Categorical(torch.tensor([1.0, 0, 0]))):
        assert D.Truncated(base, low=1).sample().isnan()


def test_replacing_an_argument_works_or_raises():
    normal = D.Normal(0, 1)
    normal.loc = torch.tensor(3.0)
    assert normal.log_prob(3) == D.Normal(0, 1).log_prob(0)
    for family, name in [(D.Gamma(2, 1), "concentration"), (D.StudentT(3), "df"), (D.Binomial(3, 0.5), "total_count")]:
        with pytest.raises(AttributeError, match=f"{name}.*Make a new one"):
            setattr(family, name, torch.tensor(9.0))


def test_wishart_draws_under_autocast():
    def draw():
        torch.manual_seed(1)
        return D.Wishart(torch.tensor(5.0), torch.eye(2)).rsample()

    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = draw()
    assert torch.equal(under_autocast, draw())


def test_proportions_are_not_counts():
    with pytest.raises(ValueError, match="whole numbers"):
        D.Multinomial(1, torch.ones(3), validate_args=True).log_prob(torch.tensor([0.2, 0.3, 0.5]))


def test_every_name_of_torchs_is_here():
    assert set(stock.__all__) <= set(D.__all__) <= set(dir(D))
