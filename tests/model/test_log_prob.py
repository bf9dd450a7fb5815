"""A model's own calls of `log_prob` have the checks of `m.observe`, row by row."""

import math

import pytest
import torch
from scipy import stats
from torch import distributions as T

import cobnut as cn
from cobnut import distributions as D


def at(model, point, data=None, **options):
    density = cn.compile(model, data, **({"device": "cpu"} | options))
    total, gradient = density.log_density_and_gradient(torch.tensor(point, dtype=torch.float64, device=density.device))
    return total.cpu(), gradient.cpu()


class Decay(T.Distribution):
    """Unchecked, its density is finite everywhere."""

    arg_constraints = {"rate": T.constraints.positive}  # noqa: RUF012
    support = T.constraints.nonnegative

    def __init__(self, rate):
        self.rate = rate
        super().__init__(rate.shape)

    def log_prob(self, value):
        return self.rate.abs().log() - self.rate * value


def in_a_scan(rate, y):
    return cn.scan(lambda total, value: (total + D.Poisson(rate).log_prob(value), None), 0.0, y)[0]


def from_a_class_of_the_models_own(rate, y):
    class Own(T.Poisson):
        def log_prob(self, value):
            return -self.rate + 0 * value

    return Own(rate).log_prob(y)


TERMS = {
    "ours": lambda rate, y: D.Poisson(rate).log_prob(y),
    "torch's": lambda rate, y: T.Poisson(rate).log_prob(value=y),
    "a user's": lambda rate, y: Decay(rate).log_prob(y + 1) - rate.abs().log(),
    "a class in the model": from_a_class_of_the_models_own,
    "inner": lambda rate, y: T.Independent(D.Poisson(rate.expand(2)), 1).log_prob(y),
    "vmap": lambda rate, y: torch.vmap(D.Poisson(rate).log_prob)(y),
    "a scan": in_a_scan,
    "a tail": lambda rate, y: D.Exponential(rate).log_survival(y + 1),
    "a tail as a function": lambda rate, y: D.log_survival(T.Exponential(rate), y + 1),
    "a component": lambda rate, y: torch.stack([D.Poisson(rate).log_prob(y), y - 99]).logsumexp(0),
}


@pytest.mark.parametrize("name", TERMS)
def test_an_argument_out_of_range_has_no_mass(name, device):
    def model(m, y):
        m.add(TERMS[name](m.param("rate"), y))

    total, gradient = at(model, [[0.5], [-0.5]], {"y": [0.0, 0.0]}, device=device)
    assert total.tolist() == pytest.approx([-1, -math.inf]) and gradient[0].item() == pytest.approx(-2)
    assert "__getattribute__" not in vars(T.Distribution)


@pytest.mark.parametrize("family", [D.Exponential, T.Exponential, Decay])
def test_a_parameter_outside_the_support_has_no_mass(family):
    total, _ = at(lambda m: m.add(family(torch.tensor(1.0)).log_prob(m.param("x"))), [[2.0], [-2.0]])
    assert total.tolist() == [-2, -math.inf]


def test_components_may_differ_in_support(device):
    def model(m, y):
        scale = m.param("scale")
        parts = [T.Exponential(1 / scale), D.LogNormal(0, scale), D.Normal(0, scale)]
        m.add(torch.stack([each.log_prob(y) for each in parts]).logsumexp(0))

    def expected(scale):
        parts = [stats.expon(0, scale), stats.lognorm(scale), stats.norm(0, scale)]
        return sum(math.log(sum(each.pdf(y) for each in parts)) for y in (-1.0, 0.5))

    total, gradient = at(model, [2.0], {"y": [-1.0, 0.5]}, device=device)
    assert total.item() == pytest.approx(expected(2.0))
    assert gradient.item() == pytest.approx((expected(2.00001) - expected(1.99999)) / 2e-5)


def test_where_masks_any_bad_row(device):
    def model(m, x, y):
        rate = m.param("b") * x
        classes = T.Categorical(torch.stack([rate[0], 1 - rate[0]])).log_prob(y.nan_to_num().long())
        m.add(torch.where((x > 0) & (y.nan_to_num(-1) >= 0), D.Poisson(rate).log_prob(y) + classes, 0.0))

    total, gradient = at(model, [0.25], {"x": [1.0, -1, 1, 1], "y": [0, 0, -9, math.nan]}, device=device)
    assert (total.item(), gradient.item()) == pytest.approx((-0.25 + math.log(0.25), 3))


@pytest.mark.parametrize(
    "term, message",
    [
        (lambda a, y: D.Poisson(a.exp()).log_prob(y), "Poisson.log_prob: the value .from data 'y'. is outside.*row 1"),
        (lambda a, y: 0.5 * T.Exponential(a.exp()).log_prob(y).sum(), "Exponential.log_prob: the value"),
        (lambda a, y: D.Normal(a, y).log_prob(0), "the argument 'scale' .from data 'y'. is NaN or outside.*row 1"),
    ],
)
def test_data_that_rule_out_a_summed_row_are_named_at_once(term, message):
    with pytest.raises(ValueError, match=message):
        cn.compile(lambda m, y: m.add(term(m.param("a"), y)), {"y": [1.0, -1.5]}, device="cpu")


@pytest.mark.slow
def test_a_failed_start_names_the_check_inside_a_scan():
    with pytest.raises(ValueError, match=r"(?s)no starting point.*Poisson.log_prob: the value.*outside the support"):
        cn.sample(lambda m, y: m.add(in_a_scan(m.param("a").exp(), y)), {"y": [1.0, 2.5]}, seed=1, device="cpu")


def test_a_regression_is_still_condensed():
    def model(m, x, y):
        m.add(D.Normal(m.param("slope") * x, m.param("sigma")).log_prob(y))

    x = torch.linspace(0, 1, 4321)
    assert "4321" not in cn.compile(model, {"x": x, "y": x.sin()}, device="cpu", engine="fused").source
