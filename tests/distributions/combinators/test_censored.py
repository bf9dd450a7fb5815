"""Censored: each row takes the density or one tail, and nothing of the others."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import cobnut as cn
from cobnut import distributions as D
from tests.distributions import harness
from tests.distributions.combinators.bounded_cases import BASES, censored
from tests.statistics import assert_distributed, assert_mean

CASES = [censored(name, side) for name in ("Normal", "Weibull", "Gamma") for side in ("left", "right")]
LEFT, RIGHT = torch.tensor([True, False, False]), torch.tensor([False, False, True])


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@pytest.mark.parametrize("case", BASES.values(), ids=str)
def test_every_base_row_by_row(case, device):
    """At the hard points too, where a term that a row discards may be infinite."""
    for point in [case.points[0], *case.tail_points]:
        leaves = [each.requires_grad_() for each in case.tensors(point, device=device)]
        base, x = case.make(*leaves[:-1]), leaves[-1]
        rows = D.Censored(base, left=LEFT.to(device), right=RIGHT.to(device)).log_prob(x)
        for pair in zip(rows, [base.log_cdf(x), base.log_prob(x), base.log_survival(x)], strict=True):
            torch.testing.assert_close(*pair)
            options = {"retain_graph": True, "materialize_grads": True}
            torch.testing.assert_close(*(torch.autograd.grad(each, leaves, **options) for each in pair))


def test_a_limit_may_lie_outside_the_support():
    harness.validate()
    shape = torch.tensor(0.5, requires_grad=True)
    limits = torch.tensor([-1, 0, math.inf])
    found = D.Censored(D.Gamma(shape, 1), right=True).log_prob(limits)
    assert found.tolist() == [0, 0, -math.inf] and torch.autograd.grad(found[:2].sum(), shape)[0] == 0
    assert D.Censored(D.Gamma(shape, 1), left=True).log_prob(limits).tolist() == [-math.inf, -math.inf, 0]


def test_a_count_on_the_left_includes_its_limit_and_on_the_right_exceeds_it():
    found = D.Censored(D.Poisson(2.5), left=LEFT, right=RIGHT).log_prob(torch.tensor([2, 2, 200]))
    reference = stats.poisson(2.5)
    expected = [reference.logcdf(2), reference.logpmf(2), special.logsumexp(reference.logpmf(range(201, 250)))]
    assert found.tolist() == pytest.approx(expected, rel=1e-6)


def test_a_truncated_base():
    found = D.Censored(D.Truncated(D.Normal(0, 1), low=20), left=LEFT, right=RIGHT).log_prob(20.125)
    reference = stats.truncnorm(20, math.inf)
    assert found.tolist() == pytest.approx(
        [reference.logcdf(20.125), reference.logpdf(20.125), reference.logsf(20.125)], 1e-6
    )


def test_draws_are_the_bases(device):
    torch.manual_seed(1)
    distribution = D.Censored(D.Weibull(2, 1.5), left=LEFT.to(device), right=RIGHT.to(device))
    for draws in (distribution.sample((7000,)), distribution.rsample((7000,))):
        assert draws.shape == (7000, 3) and draws.device.type == device
        assert_distributed(draws, stats.weibull_min(1.5, scale=2).cdf)


@pytest.mark.slow
def test_in_torch(device):
    case = censored("Weibull", "right")
    harness.check_protocol(case)
    harness.check_transforms(case, device)
    harness.check_never_waits(case, device)
    harness.check_torch_compile(case, device)


@pytest.mark.slow
def test_fused(device):
    far = [dataclasses.replace(case, name=f"{case}, far", points=case.points[1:]) for case in CASES]
    harness.check_fused([*CASES, *far], device)


@pytest.mark.slow
def test_posteriors(device):
    """Exponential lifetimes are conjugate: each failure adds to the shape, and all of the time to the rate."""
    random = np.random.default_rng(1)
    time, reading = random.exponential(2, 50).clip(max=1.5), random.normal(0.5, 1, 40).clip(0, 1)

    def model(m, time, reading):
        lifetime = D.Exponential(m.param("rate", D.Gamma(2, 1)))
        m.observe("time", D.Censored(lifetime, right=time == 1.5), time, mask=~time.isnan())
        level = D.Normal(m.param("loc", D.Normal(0, 1)), 1)
        m.observe("reading", D.Censored(level, left=reading == 0, right=reading == 1), reading)

    data = {"time": np.append(time, np.nan), "reading": reading}
    fit = cn.sample(model, data, chains=32, warmup=300, draws=400, seed=1, device=device)
    failures, exposure = (time < 1.5).sum(), time.sum()
    assert_distributed(fit["rate"][:, ::5], stats.gamma(2 + failures, scale=1 / (1 + exposure)).cdf)
    with pytest.raises(AssertionError, match="wrong distribution"):  # As if every unit had failed.
        assert_distributed(fit["rate"][:, ::5], stats.gamma(2 + len(time), scale=1 / (1 + exposure)).cdf)
    loc, y = np.linspace(-2, 3, 501), reading[:, None]
    level = stats.norm(loc)
    terms = np.select([y == 0, y == 1], [level.logcdf(y), level.logsf(y)], level.logpdf(y))
    assert_mean(fit["loc"], special.softmax(terms.sum(0) - loc**2 / 2) @ loc, 0.004)


@pytest.mark.parametrize(
    "message, call",
    [
        ("right holds .* never both true", lambda: D.Censored(D.Normal(0, 1), left=LEFT, right=True)),
        ("left has type torch.int64. Give a boolean", lambda: D.Censored(D.Normal(0, 1), left=LEFT.long())),
        ("right has type float.*limits as the observed values", lambda: D.Censored(D.Normal(0, 1), right=2.5)),
        ("left has type ndarray. Give a boolean tensor", lambda: D.Censored(D.Normal(0, 1), left=LEFT.numpy())),
        (r"do not broadcast: left \(3,\), base \(2,\)", lambda: D.Censored(D.Normal(torch.zeros(2), 1), left=LEFT)),
        (r"event shape \(3,\)", lambda: D.Censored(D.Dirichlet(torch.ones(3)), left=True)),
        ("the value holds -1.0.*not censored", lambda: D.Censored(D.Gamma(2, 1), right=RIGHT).log_prob(-1)),
        ("the value holds nan", lambda: D.Censored(D.Gamma(2, 1), right=True).log_prob(math.nan)),
    ],
)
def test_bad_input(message, call):
    harness.validate()
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "message, left, y",
    [("-1.0 at row 1.*outside the support", LEFT, [1, -1, -1]), ("'right'.*row 2", RIGHT, [1, 1, 1])],
)
def test_bad_data_in_a_model(message, left, y):
    with pytest.raises(ValueError, match=message):
        cn.compile(lambda m: m.observe("y", D.Censored(D.LogNormal(m.param("x"), 1), left=left, right=RIGHT), y))
