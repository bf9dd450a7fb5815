"""The continuous families at the edges of their supports, and given bad input."""

import math

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from tests.distributions import harness
from tests.distributions.continuous.continuous_cases import CASES
from tests.statistics import assert_mean

SINGULAR = torch.ones(2, 2)


def test_a_density_that_is_finite_at_an_end_has_its_value_and_slope_there(device):
    ends = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    assert D.Beta(1, 1).log_prob(ends).tolist() == pytest.approx([0, 0], abs=1e-7)
    assert D.Dirichlet(torch.tensor([1, 3], device=device)).log_prob(ends).item() == pytest.approx(math.log(3))
    for family, height, slope in [(D.Beta(1, 4), 4, -3), (D.Kumaraswamy(1, 4), 4, -3), (D.Gamma(1, 2), 2, -2)]:
        found = family.log_prob(ends[0])
        assert found.item() == pytest.approx(math.log(height))
        assert torch.autograd.grad(found, ends)[0][0].item() == pytest.approx(slope)


def test_a_dirichlet_prior_keeps_its_gradient_where_a_part_underflows(device):
    prior = D.Dirichlet(torch.tensor([2.0, 10, 3]))
    density = cn.compile(lambda m: m.param("x", prior), dtype=torch.float32, device=device)
    gradients = density.log_density_and_gradient(torch.tensor([[0.0, -87], [0, -500]], device=device))[1]
    torch.testing.assert_close(gradients.cpu(), torch.tensor([[-3.0, 10], [-3, 10]]))  # With the Jacobian's 0 and 1.


@pytest.mark.parametrize("a, b, largest_error", [(5, 1e5, 0.003), (1e-3, 1e-3, 0.1)])
def test_the_mean_gradient_of_beta_draws_is_that_of_the_mean(a, b, largest_error, device):
    torch.manual_seed(1)
    first = torch.full((50, 1000), a, dtype=torch.float64, device=device, requires_grad=True)
    slopes = torch.autograd.grad(D.Beta(first, b).rsample().sum(), first)[0]
    assert (slopes >= 0).all()
    assert_mean(slopes * (a + b) ** 2 / b, 1, largest_error)


@pytest.mark.slow
def test_tiny_concentrations_keep_their_gradients_in_float32(device):
    torch.manual_seed(1)
    a = torch.full((50, 1000), 1e-3, device=device, requires_grad=True)
    assert_mean(torch.autograd.grad(D.Gamma(a, 1).rsample().log().sum(), a)[0] / 1000001.6425, 1, 0.01)
    a = torch.tensor([1e-36, 2, 3], device=device).repeat(1000, 1).requires_grad_()
    assert torch.autograd.grad(D.Dirichlet(a).rsample().square().sum(), a)[0].isfinite().all()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_nan_in_any_argument_is_an_error_that_names_it(case, device):
    harness.validate()
    *parameters, value = case.tensors(device=device)
    distribution = case.make(*parameters)
    family = type(distribution).__name__
    for place, parameter in enumerate(parameters):
        with pytest.raises(ValueError, match=rf"{family}: ({'|'.join(distribution.arg_constraints)}) holds nan\. Give"):
            case.make(*parameters[:place], parameter * math.nan, *parameters[place + 1 :])
            cn.check()
    with pytest.raises(ValueError, match=rf"{family}: the value holds nan\. Give"):
        distribution.log_prob(value * math.nan)
        cn.check()


@pytest.mark.parametrize(
    "message, call",
    [
        ("Normal: scale holds -1.0. Give values above 0", lambda: D.Normal(0, torch.tensor([1, -1]))),
        ("Gamma: concentration holds 0.0. Give values above 0", lambda: D.Gamma(0, 1)),
        ("Beta: concentration0 holds -2.0", lambda: D.Beta(1, -2)),
        ("Dirichlet: concentration holds -2.0", lambda: D.Dirichlet(torch.tensor([1, -2]))),
        ("HalfStudentT: df holds -3.0", lambda: D.HalfStudentT(-3)),
        ("SkewNormal: scale holds 0.0", lambda: D.SkewNormal(0, 0, 1)),
        ("Uniform: low holds 2.0. Give bounds with low below high", lambda: D.Uniform(2, 1)),
        ("probs holds 1.5. Give values from 0.0 to 1.0", lambda: D.ContinuousBernoulli(1.5)),
        ("temperature holds -1.0", lambda: D.RelaxedBernoulli(-1, 0.5)),
        ("probs holds -1.0", lambda: D.RelaxedOneHotCategorical(1, -torch.ones(2))),
        ("Wishart: df holds 0.5. Give values above 1", lambda: D.Wishart(0.5, torch.eye(2))),
        (
            "covariance_matrix holds 1.0. Give .*positive definite",
            lambda: D.MultivariateNormal(torch.ones(2), SINGULAR),
        ),
        (
            "scale_tril holds 1.0. Give lower triangular",
            lambda: D.MultivariateNormal(torch.ones(2), scale_tril=SINGULAR),
        ),
        (r"loc has shape \(3,\).*size 2", lambda: D.MultivariateNormal(torch.ones(3), torch.eye(2))),
        (r"has shape \(2, 3\). Give square", lambda: D.Wishart(4, torch.ones(2, 3))),
        ("exactly one of probs and logits", lambda: D.ContinuousBernoulli(0.5, 0.0)),
        (r"concentration has shape \(\). Give it 1 or more axes", lambda: D.Dirichlet(1.0)),
        (r"do not broadcast: loc \(2,\), scale \(3,\)", lambda: D.Normal(torch.zeros(2), torch.ones(3))),
        ("on cpu and on meta. Move them", lambda: D.Normal(torch.zeros(2), torch.ones(2, device="meta"))),
        (r"loc is \[0, 1\]. Give a real tensor or a number", lambda: D.Normal([0, 1], 1)),
        ("scale is None. Give a real tensor or a number", lambda: D.Normal(0, None)),
        ("Gamma: the value holds -1.0. Give values of 0.0 or more", lambda: D.Gamma(2, 1).log_prob(-1)),
        ("the value holds 0.5. Give .*sum to 1", lambda: D.Dirichlet(torch.ones(3)).log_prob(torch.full((3,), 0.5))),
        (r"shape \(2,\). Give one that ends in \(3,\)", lambda: D.Dirichlet(torch.ones(3)).log_prob(torch.ones(2))),
    ],
)
def test_bad_input(message, call):
    harness.validate()
    with pytest.raises(ValueError, match=message):
        call()


def test_a_betas_mode_and_entropy_are_those_of_its_dirichlet():
    sizes = torch.tensor([0.2, 0.7, 1.0, 3.0, 1e6])
    a, b = torch.broadcast_tensors(sizes[:, None], sizes)
    beta, dirichlet = D.Beta(a, b), D.Dirichlet(torch.stack([a, b], -1))
    torch.testing.assert_close(beta.mode, dirichlet.mode[..., 0], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(beta.entropy(), dirichlet.entropy())
