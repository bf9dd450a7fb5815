"""The LKJ densities against the paper's formula, on each path that computes them."""

import math

import mpmath
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import cobnut as cn
from cobnut import distributions as D
from cobnut.distributions._multivariate import lkj
from tests.devices import needs_cuda
from tests.distributions import harness as checks

FACTOR = [[1, 0, 0], [0.6, 0.8, 0], [-2 / 7, 3 / 7, 6 / 7]]
MATRIX = [[1, 0.5, -0.25], [0.5, 1, 0.125], [-0.25, 0.125, 1]]


@pytest.fixture(params=["plain", "kernel", pytest.param("cuda", marks=needs_cuda)])
def place(request, monkeypatch):
    """A device. The CPU comes a second time, as a device with no kernel."""
    checks.validate()
    if request.param == "plain":
        monkeypatch.setattr(lkj, "has_kernels", lambda device: False)
    return "cuda" if request.param == "cuda" else "cpu"


def log_constant(size, eta):
    """Minus the log of equation 16 of Lewandowski, Kurowicka and Joe (2009)."""
    shapes = {k: eta + mpmath.mpf(size - 1 - k) / 2 for k in range(1, size)}
    terms = ((2 * a - 1) * mpmath.log(2) + 2 * mpmath.loggamma(a) - mpmath.loggamma(2 * a) for a in shapes.values())
    return -sum((size - k) * term for k, term in zip(shapes, terms, strict=True))


def of_factor(eta, factor):
    size = len(factor)
    return log_constant(size, eta) + sum((size - 3 - i + 2 * eta) * mpmath.log(factor[i][i]) for i in range(1, size))


def of_matrix(eta, matrix):
    matrix = mpmath.matrix(matrix)
    return log_constant(matrix.rows, eta) + (eta - 1) * mpmath.log(mpmath.det((matrix + matrix.T) / 2))


def near_identity(eta):
    return [[1 if i == j else each / math.sqrt(eta) for j, each in enumerate(row)] for i, row in enumerate(MATRIX)]


def factor_of(matrix):
    return torch.linalg.cholesky(torch.tensor(matrix, dtype=torch.float64)).tolist()


LARGE = [30, 1e4, 1e7, 1e12]
CHOLESKY = checks.Case(
    "LKJCholesky",
    lambda eta: D.LKJCholesky(3, eta),
    of_factor,
    [(2.5, FACTOR), (1e-20, FACTOR), (1, FACTOR), *[(eta, factor_of(near_identity(eta))) for eta in LARGE]],
)
CORR = checks.Case(
    "LKJCorr",
    lambda eta: D.LKJCorr(3, eta),
    of_matrix,
    [(2.5, MATRIX), (1e-20, MATRIX), *[(eta, near_identity(eta)) for eta in LARGE]],
)


def factors(size, eta, shape, device="cpu", dtype=torch.float64):
    torch.manual_seed(1)
    return D.LKJCholesky(size, torch.tensor(eta, dtype=dtype)).sample(shape).to(device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_factors_density_and_gradients(dtype, place):
    checks.check_accuracy(CHOLESKY, dtype, place)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_matrixs_density_and_gradients(dtype, device):
    checks.check_accuracy(CORR, dtype, device)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 70])
def test_sizes_and_broadcasting(size, place):
    eta = torch.tensor([0.5, 3, 1e4], dtype=torch.float64, device=place).requires_grad_()
    value = factors(size, 2.0, (37, 1), place).mT.contiguous().mT.requires_grad_()
    got = D.LKJCholesky(size, eta).log_prob(value)
    with mpmath.workdps(40):
        expected = [float(of_factor(mpmath.mpf(each), value[-1, 0].tolist())) for each in eta.tolist()]
    assert got.shape == (37, 3) and got[-1].tolist() == pytest.approx(expected, rel=1e-12)
    if size > 1:  # torch's density is right in float64, for these concentrations.
        theirs = torch.distributions.LKJCholesky(size, eta, validate_args=False).log_prob(value)
        weights = torch.arange(111, dtype=torch.float64, device=place).view(37, 3) % 5
        torch.testing.assert_close(*(torch.autograd.grad(each, (eta, value), weights) for each in (got, theirs)))
    assert D.LKJCholesky(size, eta).log_prob(value[:0]).shape == (0, 3)


def test_a_number_takes_the_values_device(place):
    got = D.LKJCholesky(5, 1e4).log_prob(torch.eye(5, device=place))
    assert got.device.type == place and got.item() == pytest.approx(40.328427411885194, rel=1e-6)


@pytest.mark.slow
def test_second_and_forward_derivatives(place):
    eta = torch.tensor([0.7, 900], dtype=torch.float64, device=place).requires_grad_()
    value = factors(3, 50.0, (2,), place).requires_grad_()
    for family, at in ((D.LKJCholesky, value), (D.LKJCorr, (value @ value.mT).detach().requires_grad_())):

        def density(eta, value, family=family):
            return family(3, eta, validate_args=False).log_prob(value)

        assert gradcheck(density, (eta, at), check_forward_ad=True)
        assert gradgradcheck(density, (eta, at))


def test_the_order_of_the_variables_does_not_matter(device):
    matrix = torch.tensor([[1, 0.875, 0], [0.875, 1, 0], [0, 0, 1]], dtype=torch.float64, device=device)
    both = torch.stack([matrix, matrix.flip(0, 1)])
    assert D.LKJCorr(3, 1).log_prob(both).tolist() == pytest.approx([-math.log(math.pi**2 / 2)] * 2, abs=1e-12)
    factor, order = factors(6, 1.0, (), device), [3, 0, 5, 1, 4, 2]
    matrix = factor @ factor.mT
    torch.testing.assert_close(*map(D.LKJCorr(6, 3).log_prob, (matrix, matrix[order][:, order])))


@pytest.mark.parametrize("family", [D.LKJCholesky, D.LKJCorr])
def test_the_total_mass_is_one(family):
    ticks = (torch.arange(40, dtype=torch.float64) + 0.5) / 20 - 1
    below = torch.zeros(40**3, 3, 3, dtype=torch.float64)
    below[:, [1, 2, 2], [0, 0, 1]] = torch.cartesian_prod(ticks, ticks, ticks)
    if family is D.LKJCorr:
        values = below + below.mT + torch.eye(3)
    else:
        values = below + (1 - below.square().sum(-1)).clamp(min=0).sqrt().diag_embed()
    assert family(3, 3.0, validate_args=False).log_prob(values).exp().sum() / 20**3 == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "value", [[[1, 1e-3], [0.6, 0.8]], [[1, 0], [0.6, -0.8]], [[1, 0], [0.6, 0.7]], [[1, 0], [math.nan, 1]]]
)
def test_a_value_that_is_no_factor_is_an_error(value, place):
    values = torch.stack([torch.eye(2), torch.tensor(value)]).to(place)
    with pytest.raises(ValueError, match="LKJCholesky: the value"):
        got = D.LKJCholesky(2, 2).log_prob(values)
        assert place == "cuda" and got.isnan().tolist() == [False, True]
        cn.check()
    assert D.LKJCholesky(2, 2, validate_args=False).log_prob(values)[0].isfinite()
    cn.check()


@pytest.mark.parametrize("value", [[[1, 1.5], [1.5, 1]], [[1, 0.5], [0.4, 1]], [[2, 0], [0, 1]]])
def test_a_value_that_is_no_correlation_matrix_is_an_error(value, device):
    checks.validate()
    with pytest.raises(ValueError, match="LKJCorr: the value"):
        D.LKJCorr(2, 2).log_prob(torch.tensor(value, dtype=torch.float32, device=device))
        cn.check()


@pytest.mark.parametrize("family", [D.LKJCholesky, D.LKJCorr])
def test_bad_arguments(family, place):
    for dim in (0, 2.5):
        with pytest.raises(ValueError, match=f"dim is {dim}"):
            family(dim)
    with pytest.raises(ValueError, match=r"shape \(2, 2\).*\(3, 3\)"):
        family(3, validate_args=False).log_prob(torch.eye(2, device=place))
    bad = torch.tensor([-1, -math.inf, math.nan], device=place)
    with pytest.raises(ValueError, match="concentration holds"):
        family(3, bad)
        cn.check()
    assert family(3, bad, validate_args=False).log_prob(torch.eye(3, device=place)).isnan().all()


@pytest.mark.parametrize("case", [CHOLESKY, CORR], ids=str)
def test_the_protocol(case, device):
    checks.check_protocol(case)
    checks.check_never_waits(case, device)


@pytest.mark.slow_except("kernel")
def test_the_factor_under_transforms_and_compile(place):
    checks.check_transforms(CHOLESKY, place)
    checks.check_torch_compile(CHOLESKY, place)


@pytest.mark.slow
def test_the_matrix_under_transforms_and_compile(device):
    checks.check_transforms(CORR, device)
    checks.check_torch_compile(CORR, device)
