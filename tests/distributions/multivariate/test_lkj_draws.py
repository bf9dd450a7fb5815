"""Draws from the LKJ families, directly and by NUTS, against the exact marginals."""

import math

import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import constraints as C
from cobnut import distributions as D
from tests.statistics import assert_distributed, assert_mean

FAMILIES = [D.LKJCholesky, D.LKJCorr]


def correlations(family, draws):
    return draws @ draws.mT if family is D.LKJCholesky else draws


def assert_marginals(matrices, eta):
    size = matrices.shape[-1]
    marginal = stats.beta(eta - 1 + size / 2, eta - 1 + size / 2, loc=-1, scale=2)
    for row, column in torch.tril_indices(size, size, -1).T:
        assert_distributed(matrices[..., row, column], marginal.cdf)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_correlation_has_its_marginal(family, device):
    torch.manual_seed(1)
    etas = [0.5, 2, 1e4]
    draws = family(5, torch.tensor(etas, device=device)).sample((30_000,))
    assert draws.shape == (30_000, 3, 5, 5) and draws.dtype == torch.float32 and draws.device.type == device
    for matrices, eta in zip(correlations(family, draws.double()).unbind(1), etas, strict=True):
        assert_marginals(matrices, eta)


def test_the_marginals_reject_a_wrong_concentration():
    torch.manual_seed(1)
    with pytest.raises(AssertionError, match="wrong distribution"):
        assert_marginals(D.LKJCorr(5, 2.5).sample((30_000,)), 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pathwise_gradient_is_that_of_the_variance(family, device):
    torch.manual_seed(1)
    eta = torch.full((64, 500), 1.5, dtype=torch.float64, device=device).requires_grad_()
    squares = correlations(family, family(4, eta).rsample())[..., 3, 1].square()
    assert D.LKJCorr(4, 1.5).variance[3].tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 0])
    assert_mean(squares.detach(), 1 / 6, 0.002)
    assert_mean(torch.autograd.grad(squares.sum(), eta)[0], -2 / 36, 0.001)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_accepts_its_own_draws(family, dtype, device):
    torch.manual_seed(1)
    for size in (1, 2, 7, 60):
        distribution = family(size, torch.tensor([1e-3, 0.1, 1, 1e4], dtype=dtype, device=device), validate_args=True)
        draws = distribution.sample((3000 // size,))
        assert draws.dtype == dtype and distribution.log_prob(draws).isfinite().all()
    cn.check()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("family, size", [(D.LKJCholesky, 50), (D.LKJCorr, 50), (D.LKJCholesky, 200)])
def test_a_large_prior_is_exact_from_every_start(family, size, dtype, device):
    """Each coordinate is the atanh of a partial correlation, and those are independent betas."""
    density = cn.compile(lambda m: m.param("x", family(size, 3.0)), dtype=dtype, device=device)
    q = 4 * torch.rand(20, density.dim, generator=torch.Generator().manual_seed(1), dtype=dtype) - 2
    q[0], q[1] = 2, -2
    value, gradient = (each.cpu().double() for each in density.log_density_and_gradient(q.to(device)))
    u, shape = q.double(), 3 + (size - 2 - torch.tril_indices(size, size, -1)[1].double()) / 2
    terms = -2 * shape * u.cosh().log() + (shape + 0.5).lgamma() - shape.lgamma() - math.log(math.pi) / 2
    tolerance = 1e-11 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(value, terms.sum(-1), rtol=tolerance, atol=0)
    torch.testing.assert_close(gradient, -2 * shape * u.tanh(), rtol=tolerance, atol=size * tolerance)


@pytest.mark.slow
def test_nuts_recovers_the_marginals(device):
    def model(m):
        m.param("L", D.LKJCholesky(4, 0.8))
        m.param("R", D.LKJCorr(3, torch.tensor([2.0, 1e7])))
        m.param("one", D.LKJCorr(1, 2.0))
        m.param("given", D.LKJCorr(2, m.param("eta", D.LogNormal(1, 0.5))))

    fit = cn.sample(model, chains=64, warmup=300, draws=400, seed=1, dtype=torch.float32, device=device)
    draws = {name: fit[name][:, ::10].double() for name in fit}
    assert_marginals(draws["L"] @ draws["L"].mT, 0.8)
    assert_marginals(draws["R"][:, :, 0], 2)
    assert_marginals(draws["R"][:, :, 1], 1e7)
    assert_distributed(draws["eta"].log(), stats.norm(1, 0.5).cdf)  # Only if the constant is right.
    assert (draws["one"] == 1).all()


def test_a_concentration_from_observed_matrices(device):
    torch.manual_seed(1)
    matrices = D.LKJCorr(3, torch.tensor(4.0, dtype=torch.float64)).sample((20,))

    def model(m, matrices):
        m.observe("matrices", D.LKJCorr(3, m.param("eta", support=C.positive)), matrices)

    q = torch.ones(1, dtype=torch.float64, device=device)
    value = cn.compile(model, {"matrices": matrices}, device=device).log_density_and_gradient(q)[0]
    assert value.item() == pytest.approx(D.LKJCorr(3, q.cpu().exp()).log_prob(matrices).sum().item() + 1)


def test_a_changed_factor_gets_its_own_density():
    def model(m):
        factor = m.param("L", support=C.corr_cholesky, shape=(2, 2))
        factor[1] = factor[1].flip(0).abs()
        m.add(D.LKJCholesky(2, 2).log_prob(factor))

    value = cn.compile(model, device="cpu").log_density_and_gradient(torch.ones(1, dtype=torch.float64))[0]
    assert value.item() == pytest.approx(math.log(0.75 * math.tanh(1) ** 2 / math.cosh(1) ** 2))


def test_a_matrix_with_no_known_factor_is_factorised():
    class Shrunk(D.LKJCorr):
        def log_prob(self, value):
            value[0, 1] = value[1, 0] = value[1, 0] / 2
            return super().log_prob(value)

    def added(m):
        m.add(D.LKJCorr(2, 2).log_prob(m.param("R", support=C.corr_matrix, shape=(2, 2))))

    for model, correlation in ((added, math.tanh(1)), (lambda m: m.param("R", Shrunk(2, 2)), math.tanh(1) / 2)):
        value, _ = cn.compile(model, device="cpu").log_density_and_gradient(torch.ones(1, dtype=torch.float64))
        assert value.item() == pytest.approx(math.log(0.75 * (1 - correlation**2) / math.cosh(1) ** 2))
