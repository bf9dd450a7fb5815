"""Every continuous family, through the shared checks."""

import dataclasses
import math

import pytest
import torch

from tests.distributions import harness
from tests.distributions.continuous.continuous_cases import CASES, UNIVARIATE, VECTORS

each_case = pytest.mark.parametrize("case", CASES, ids=str)
each_with_tails = pytest.mark.parametrize("case", [case for case in CASES if case.tails], ids=str)


@pytest.mark.slow_in("SkewNormal")
@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@each_case
def test_draws(case, device):
    harness.check_draws(case, device)


@each_case
def test_the_check_of_draws_rejects_a_planted_bug(case):
    """The statistic's spread about its median is too large by a fifth."""

    def stretched(draws):
        values = case.statistic(draws)
        return values + 0.2 * (values - values.median())

    with pytest.raises(AssertionError, match="wrong distribution"):
        harness.check_draws(dataclasses.replace(case, statistic=stretched))


def test_the_check_of_draws_rejects_a_scale_that_is_out_by_a_twentieth():
    case = next(case for case in UNIVARIATE if case.name == "Gamma")
    with pytest.raises(AssertionError, match="wrong distribution"):
        harness.check_draws(dataclasses.replace(case, make=lambda a, rate: case.make(a, rate / 1.05)))


@each_with_tails
def test_quantiles_invert_the_tails(case, device):
    distribution = case.make(*case.tensors(device=device)[:-1])
    levels = torch.tensor([0, 1e-5, 0.3, 0.5, 0.9, 1 - 1e-5, 1], dtype=torch.float64, device=device)
    values = distribution.icdf(levels)
    torch.testing.assert_close(distribution.log_cdf(values), levels.log(), rtol=1e-8, atol=0)
    torch.testing.assert_close(distribution.log_survival(values), (-levels).log1p(), rtol=1e-8, atol=0)


@each_with_tails
def test_the_tails_beyond_the_support(case):
    parameters = [each.requires_grad_() for each in case.tensors()[:-1]]
    distribution, values = case.make(*parameters), torch.tensor([-math.inf, math.inf, math.nan], dtype=torch.float64)
    expected = torch.tensor([[-math.inf, 0, math.nan], [0, -math.inf, math.nan]], dtype=torch.float64)
    found = torch.stack([distribution.log_cdf(values), distribution.log_survival(values)])
    torch.testing.assert_close(found, expected, equal_nan=True)
    certain = distribution.log_cdf(values[:2])[1] + distribution.log_survival(values[:2])[0]
    assert all(each == 0 for each in torch.autograd.grad(certain, parameters, materialize_grads=True))


@each_with_tails
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_the_tails_are_monotone_over_all_floats(case, dtype):
    """The search for a quantile may try any of them."""
    distribution, largest = case.make(*case.tensors(dtype=dtype)[:-1]), torch.finfo(dtype).max
    sizes = torch.tensor([largest ** (power / 100) for power in range(-104, 101)], dtype=dtype)
    values = torch.cat([-sizes.flip(0), sizes])
    for rising in (distribution.log_cdf(values), -distribution.log_survival(values)):
        assert (rising[1:] >= rising[:-1] - 1e-6).all()


@each_with_tails
def test_pathwise_gradients(case, device):
    harness.check_pathwise_gradients(case, device)


def test_the_check_of_pathwise_gradients_rejects_draws_that_carry_none(monkeypatch):
    case = next(case for case in UNIVARIATE if case.name == "StudentT")
    rsample = case.make.rsample
    monkeypatch.setattr(case.make, "rsample", lambda self: rsample(self).detach())
    with pytest.raises(AssertionError, match="biased"):
        harness.check_pathwise_gradients(case)


@pytest.mark.slow_in("Beta", "FisherSnedecor")
@each_case
def test_protocol(case):
    harness.check_protocol(case)


@pytest.mark.slow
@each_case
def test_transforms(case):
    harness.check_transforms(case)


@pytest.mark.slow
@each_case
def test_never_waits(case, device):
    harness.check_never_waits(case, device)


@pytest.mark.slow
@each_case
def test_torch_compile(case):
    """Each is traced as one graph. The slow step after that sees only operations, so it gets each kernel of ours, the
    special functions and the factorisations once."""
    whole = {"Beta", "Dirichlet", "InverseGamma", "Normal", "MultivariateNormal by its precision", "Wishart"}
    harness.check_torch_compile(case, backend="aot_eager" if case.name in whole else "eager")


@pytest.mark.slow
def test_fused(device):
    harness.check_fused([*UNIVARIATE, *VECTORS], device)


@pytest.mark.slow
def test_fused_rows_in_float32(device):
    """All but a very narrow log-normal and Weibull, and a concentration whose reciprocal has no square."""
    harness.check_fused_rows(UNIVARIATE, device, beyond=[(10, 1e-3, 22050), (100, 1e4, 100.01), (1e-20, 1, 1)])
