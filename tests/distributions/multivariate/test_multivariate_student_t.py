"""What the shared checks leave out: SciPy's density, batches, infinite df, moments, and use in a model."""

import math

import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from tests.distributions.harness import double
from tests.statistics import assert_distributed

pytestmark = pytest.mark.usefixtures("seeded_and_validated")

LOC = double([0.5, -1, 2])
SCALE = double([[2, 0.5, -0.25], [0.5, 1, 0.25], [-0.25, 0.25, 3]])
FORMS = {"covariance_matrix": torch.clone, "precision_matrix": torch.linalg.inv, "scale_tril": torch.linalg.cholesky}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("factors", [1.0, [1.0, 4.0]], ids=["one matrix", "two matrices"])
def test_the_density_is_scipys(form, factors):
    df, scales = double([[0.5], [4], [60]]), double(factors)[..., None, None] * SCALE
    distribution = D.MultivariateStudentT(df, LOC, **{form: FORMS[form](scales)})
    values = 3 * torch.randn(5, 1, 1, 3, dtype=torch.float64)
    expected = [
        [
            stats.multivariate_t(LOC, scale, each.item()).logpdf(values[:, 0, 0]).tolist()
            for scale in scales.view(-1, 3, 3)
        ]
        for each in df
    ]
    torch.testing.assert_close(distribution.log_prob(values), double(expected).permute(2, 0, 1), rtol=1e-12, atol=0)
    factor = torch.linalg.cholesky(scales).expand(4, *distribution.batch_shape, 3, 3)
    torch.testing.assert_close(distribution.expand(factor.shape[:-2]).scale_tril, factor)


@pytest.mark.parametrize("dtype, far", [(torch.float64, 1e30), (torch.float32, 1e4)])
@pytest.mark.parametrize("df", [math.inf, 1e300])
def test_with_endless_degrees_it_is_normal(df, dtype, far):
    df, loc, scale = (each.to(dtype, copy=True).requires_grad_() for each in (double(df), LOC, SCALE))
    ours, normal = D.MultivariateStudentT(df, loc, scale), D.MultivariateNormal(loc, scale)
    for value in (0, 1, far):
        pair = (each.log_prob(torch.full_like(loc, value)) for each in (ours, normal))
        slopes = (
            [each, *torch.autograd.grad(each, (df, loc), retain_graph=True, materialize_grads=True)] for each in pair
        )
        torch.testing.assert_close(*slopes)
    torch.testing.assert_close(ours.variance, normal.variance)
    assert_distributed(ours.sample((20_000,))[:, 1], stats.norm(-1, 1).cdf)


def test_the_tail_is_a_power_where_squares_overflow():
    value = double([[1e100, 0, -1e99], [1e300, 0, -1e299]], requires_grad=True)
    found = D.MultivariateStudentT(4, LOC, SCALE).log_prob(value)
    assert (found[0] - found[1]).item() == pytest.approx(7 * math.log(1e200), rel=1e-13)
    torch.testing.assert_close((torch.autograd.grad(found.sum(), value)[0] * value).sum(1), double([-7, -7]))


def test_the_coordinates_of_a_draw_share_one_scale():
    """With a scale each, the margins would be the same, but not the distance."""
    centred = D.MultivariateStudentT(3, LOC, SCALE).sample((20_000,)) - LOC
    assert_distributed((centred @ SCALE.inverse() * centred).sum(1) / 3, stats.f(3, 3).cdf)


def test_moments():
    distribution = D.MultivariateStudentT(double([1, 2, 6]), LOC, SCALE)
    variance = torch.stack([LOC * math.nan, LOC.abs() * math.inf, 1.5 * SCALE.diag()])
    torch.testing.assert_close(distribution.mean, torch.stack([LOC * math.nan, LOC, LOC]), equal_nan=True)
    torch.testing.assert_close(distribution.variance, variance, equal_nan=True)
    torch.testing.assert_close(distribution.mode, LOC.expand(3, 3))


def test_draws_carry_the_gradient_of_df():
    df = torch.full((100_000,), 10.0, dtype=torch.float64, requires_grad=True)
    slopes = torch.autograd.grad((D.MultivariateStudentT(df, LOC, SCALE).rsample() - LOC)[:, 1].square().sum(), df)[0]
    assert slopes.mean().item() == pytest.approx(-2 / 8**2, rel=0.1)  # The slope of df / (df - 2).


@pytest.mark.parametrize(
    "message, arguments",
    [
        ("df holds -1.0. Give values above 0", (-1, LOC, SCALE)),
        (r"loc has shape \(2,\), and covariance_matrix has size 3", (3, LOC[:2], SCALE)),
        ("covariance_matrix holds .*positive definite", (3, LOC, -SCALE)),
        ("exactly one of", (3, LOC)),
    ],
)
def test_bad_arguments(message, arguments):
    with pytest.raises(ValueError, match=message):
        D.MultivariateStudentT(*arguments)


def test_in_a_model(device):
    y = torch.randn(20, 3, dtype=torch.float64)

    def model(m, y):
        m.observe("y", D.MultivariateStudentT(m.param("log_df").exp(), m.param("loc", shape=3), SCALE), y)

    q = double([1.5, 0.5, -1, 0], requires_grad=True)
    expected = D.MultivariateStudentT(q[0].exp(), q[1:], SCALE).log_prob(y).sum()
    found = cn.compile(model, {"y": y}, device=device).log_density_and_gradient(q.detach().to(device))
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, q)), check_device=False)
