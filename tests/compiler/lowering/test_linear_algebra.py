"""Factorisations and solves: written out up to 4 rows, routines beyond, and torch's own when large and batched."""

import pytest
import torch
from torch import linalg

import cobnut as cn
from cobnut import distributions as D
from tests.compiler.checks import assert_matches_eager


def positive(x):
    return x @ x.mT + torch.eye(x.shape[-1])


def triangular(x):
    """Junk lies in the triangle that must not be read."""
    return x / x.shape[-1] + 3 * torch.eye(x.shape[-1])


def factors(x, b):
    return [
        linalg.cholesky(positive(x)),
        linalg.cholesky(positive(x), upper=True),
        linalg.cholesky_ex(positive(x)).info,
    ]


def triangular_solves(x, b):
    solve, t = linalg.solve_triangular, triangular(x)
    return [
        solve(t, b, upper=False),
        solve(t, b, upper=True, unitriangular=True),
        solve(t, b.mT, upper=False, left=False),
        torch.cholesky_solve(b, t.tril()),
        torch.cholesky_inverse(t.triu(), upper=True),
    ]


def inverses(x, b):
    t = triangular(x)
    return [
        cn.linalg.tri_inverse(t),
        cn.linalg.tri_inverse(t, upper=True, unit_diagonal=True),
        cn.linalg.cholesky_inverse(t),
    ]


def general(x, b):
    """Random matrices need pivots."""
    vector = b[(0,) * (b.dim() - 2)][:, 0]
    return [linalg.solve(x, b), linalg.solve(x, vector), linalg.solve(x, b.mT, left=False), linalg.inv(x)]


def determinants(x, b):
    return [*linalg.slogdet(x), positive(x).logdet(), (x / x.shape[-1] ** 0.5).det()]


def densities(x, b):
    covariance, rows, mean = positive(x), b.movedim(-1, 0), x[..., 0]
    return [
        D.MultivariateNormal(mean, covariance).log_prob(rows),
        D.MultivariateNormal(mean, precision_matrix=covariance).log_prob(rows),
        torch.distributions.MultivariateNormal(mean, covariance).log_prob(rows),
        D.MultivariateStudentT(x.sum().exp() + 1, mean, covariance).log_prob(rows),
    ]


def other_densities(x, b):
    size = x.shape[-1]
    scale = positive(x).diagonal(dim1=-2, dim2=-1).rsqrt()
    return [
        D.LowRankMultivariateNormal(x[..., 0], x[..., :2], x[..., 0].exp()).log_prob(b[..., 0]),
        D.Wishart(size + 2.0, positive(x)).log_prob(positive(x.sin())),
        D.LKJCorr(size, 2.0).log_prob(positive(x) * scale[..., None] * scale[..., None, :]),
    ]


FUNCTIONS = [factors, triangular_solves, inverses, general, determinants, densities, other_densities]
SHAPES = {"tiny": [(3, 3), (3, 7)], "batch": [(2, 5, 5), (2, 5, 3)], "many_tiny": [(9, 2, 2), (9, 2, 2)]}


@pytest.mark.slow_in("other_densities", "densities", "batch", "many_tiny")
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_fused(function, shapes, device):
    assert_matches_eager(function, SHAPES[shapes], device, tolerance=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_a_matrix_larger_than_a_team(engine, device):
    def several(x, b):
        return [factors(x, b)[0], triangular_solves(x, b)[::3], linalg.solve(x, b), linalg.slogdet(x)[1]]

    assert_matches_eager(several, [(35, 35), (35, 2)], device, tolerance=1e-8, engine=engine)


@pytest.mark.slow
def test_one_matrix_for_a_batch_of_sides(device):
    assert_matches_eager(triangular_solves, [(6, 6), (3, 6, 1)], device, tolerance=1e-8)


@pytest.mark.parametrize("size, engine", [(2, "fused"), (6, "fused"), (6, "batched"), (40, "batched")])
def test_a_failed_factorisation_rejects_its_own_chain_alone(size, engine, device):
    def model(m):
        last = torch.eye(size)[-1]
        m.add(linalg.cholesky(torch.diag(1 + last * m.param("x")))[0, 0])

    q = torch.tensor([[1.0], [-2], [3], [-1], [torch.nan], [0]], dtype=torch.float64, device=device)
    values, gradients = cn.compile(model, device=device, engine=engine).log_density_and_gradient(q)
    assert values.isnan().tolist() == [False, True, False, True, True, False]
    assert values[[0, 2, 5]].tolist() == [1, 1, 1] and gradients[[0, 2, 5]].isfinite().all()


def test_a_matrix_that_is_never_positive_definite_is_named():
    with pytest.raises(ValueError, match=r"(?s)no starting point.*not positive-definite.*test_linear_algebra.py"):
        cn.sample(lambda m: m.add(linalg.cholesky(-m.param("x").exp() * torch.eye(2))), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["rbf", "matern12", "matern52"])
def test_a_small_gaussian_process_fuses(kernel, device):
    def likelihood(scales, y, x):
        covariance = cn.gp.covariance(x, x, scales.exp(), kernel=kernel) + 0.1 * torch.eye(len(x))
        return D.MultivariateNormal(torch.zeros(len(x)), covariance).log_prob(y)

    x = torch.rand(12, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    assert_matches_eager(likelihood, [(2,), (12,)], device, data={"x": x}, tolerance=1e-8)
