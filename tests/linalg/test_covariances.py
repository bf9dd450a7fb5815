"""Gaussian densities in a compiled model, whose covariances are swept and whose gradients are in closed form."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as T
from torch import linalg

import cobnut as cn
from cobnut import distributions as D
from cobnut._compiler.inspection.verifier import verifying
from cobnut._compiler.ir.graph import needed_calls
from cobnut._density import speeds
from cobnut._density.traced import TracedModel
from cobnut.linalg import _blocked_sweep, _covariances
from cobnut.linalg._blocked_sweep import Record, bound_sweep
from tests.compiler.checks import assert_matches_eager
from tests.devices import needs_cuda, needs_opencl


def positive(x):
    return x @ x.mT + torch.eye(x.shape[-2])


SPELLINGS = {
    "cobnut": lambda mean, matrix: D.MultivariateNormal(mean, matrix),
    "torch": lambda mean, matrix: T.MultivariateNormal(mean, matrix),
    "factor": lambda mean, matrix: D.MultivariateNormal(mean, scale_tril=linalg.cholesky(matrix)),
    "lower triangle": lambda mean, matrix: T.MultivariateNormal(mean, scale_tril=linalg.cholesky_ex(matrix.tril()).L),
    "student": lambda mean, matrix: D.MultivariateStudentT(mean.sum().exp() + 1, mean, matrix),
    "inside": lambda mean, matrix: T.TransformedDistribution(
        T.MultivariateNormal(mean, matrix), T.AffineTransform(1, 2)
    ),
}


def every_spelling(x, y):
    return [spelled(x[..., 0], positive(x)).log_prob(y) for spelled in SPELLINGS.values()]


def normal(x, y):
    return D.MultivariateNormal(x[..., 0], positive(x)).log_prob(y)


@pytest.mark.parametrize("spelled", SPELLINGS.values(), ids=SPELLINGS)
def test_nothing_is_factorised_beside_the_sweep(spelled):
    def model(m):
        x = m.param("x", shape=(6, 2))
        m.observe("y", spelled(x[:, 0], positive(x)), torch.ones(3, 6))

    traced = TracedModel(model, {}, torch.float64)
    names = {call.name for call in needed_calls(traced.graph, traced.log_density.views)}
    assert "cobnut::covariance_inverse" in names and not any("linalg" in name for name in names)


@pytest.mark.slow
def test_every_spelling_matches_eager(device):
    assert_matches_eager(every_spelling, [(6, 2), (9, 6)], device)


SHAPES = {"one": [(37, 3), (37,)], "outcomes": [(70, 3), (11, 70)], "batch": [(7, 1, 5, 2), (7, 3, 5)]}
# On the host both engines call the same routine.
every_path = pytest.mark.parametrize(
    "engine, device",
    [("fused", "cpu"), *(pytest.param(each, "cuda", marks=needs_cuda) for each in ("fused", "batched"))],
)


@pytest.mark.slow_except("one")
@every_path
@pytest.mark.parametrize("shapes", SHAPES)
def test_matches_eager(shapes, engine, device):
    with verifying():
        assert_matches_eager(normal, SHAPES[shapes], device, engine=engine)


@pytest.mark.slow
@pytest.mark.parametrize("engine, device", [("batched", "cpu"), pytest.param("fused", "opencl", marks=needs_opencl)])
def test_two_covariances(engine, device):
    """In a team, the first matrices are swept together, and the second's tiles wait in memory."""

    def both(x, z):
        return [normal(x, x[..., 1]), normal(z, z[:, 1])]

    assert_matches_eager(both, [(9, 5, 2), (70, 2)], device, engine=engine)


@pytest.mark.slow
@every_path
@pytest.mark.parametrize("n", [21, 301])
def test_float32(n, engine, device):
    assert_matches_eager(normal, [(n, 2), (n,)], device, dtype=torch.float32, tolerance=3e-4, engine=engine)


def changed_matrix(x, y):
    factor = linalg.cholesky(matrix := positive(x))
    matrix.mul_(2)
    return D.MultivariateNormal(y, scale_tril=factor).log_prob(y / 2)


def changed_factor(x, y):
    with torch.no_grad():
        fixed = linalg.cholesky(positive(x))
        (doubled := linalg.cholesky(positive(x).detach())).mul_(2)
    return [T.MultivariateNormal(y, scale_tril=each).log_prob(y / 2) for each in (fixed, doubled)]


@pytest.mark.slow
def test_a_factor_that_no_longer_stands_for_its_matrix(device):
    assert_matches_eager(lambda x, y: [changed_matrix(x, y), changed_factor(x, y)], [(5, 2), (5,)], device)


@pytest.mark.parametrize("changed", ["matrix", "factor"])
def test_a_write_that_autograd_does_not_see(changed):
    def function(x, y):
        factor = linalg.cholesky(matrix := torch.diag(x.exp()))
        (matrix if changed == "matrix" else factor).data.diagonal().add_(1)
        return T.MultivariateNormal(y, scale_tril=factor).log_prob(y / 2)

    assert_matches_eager(function, [(5,), (5,)], "cpu")


@pytest.mark.slow
def test_inside_loops_vmap_and_gradients(device):
    def several(x, y):
        (slope,) = torch.autograd.grad(normal(x, y[0]), x, create_graph=True)
        made_before = T.MultivariateNormal(y[0], scale_tril=(factor := linalg.cholesky(positive(x))))
        scored = cn.scan(lambda level, row: (factor @ level / 9, made_before.log_prob(row + level)), y[1], y)[1]
        return [slope, torch.vmap(normal)(torch.stack([x, x.sin()]), y), cn.scan(step, x, y)[1], scored]

    def step(x, y):
        return x.tanh(), normal(x, y)

    assert_matches_eager(several, [(5, 2), (2, 5)], device)


@pytest.mark.slow
def test_derivatives_of_every_order():
    def terms(x, y):
        return _covariances.square_distances(positive(x), y) + _covariances.log_determinant(positive(x))

    generator = torch.Generator().manual_seed(1)
    inputs = [
        torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in [(3, 2), (2, 3)]
    ]
    assert torch.autograd.gradcheck(terms, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(terms, inputs, check_fwd_over_rev=True)


@pytest.mark.slow_except("6")
@every_path
@pytest.mark.parametrize("n", [6, 40, 140])
def test_a_bad_covariance_rejects_its_own_chain_alone(n, engine, device):
    def model(m):
        matrix = torch.eye(n)
        matrix[-2, -2], matrix[0, -1] = m.param("x", shape=2)
        m.observe("y", D.MultivariateNormal(torch.zeros(n), matrix), torch.ones(n))

    density = cn.compile(model, engine=engine, device=device)
    q = [[2, 0], [-1, 0], [0, 0], [math.nan, 0], [math.inf, 0], [2, 1e-5], [2, math.nan], [2, 1e-7]]
    values, gradients = density.log_density_and_gradient(torch.tensor(q, dtype=torch.float64, device=density.device))
    expected = -(n * math.log(2 * math.pi) + math.log(2) + n - 0.5) / 2
    assert values[[0, -1]].tolist() == pytest.approx([expected] * 2, rel=1e-13) and not (values[1:-1] > -math.inf).any()
    assert gradients[[0, -1], 0].tolist() == pytest.approx([-1 / 8] * 2, rel=1e-13)


def test_a_masked_covariance_may_fail(device):
    def model(m):
        matrices = torch.stack([m.param("x"), -m.param("unused").exp()])[:, None, None] * torch.eye(5)
        m.observe("y", D.MultivariateNormal(torch.zeros(5), matrices), torch.ones(2, 5), mask=[True, False])

    q = torch.tensor([2.0, 0.0], dtype=torch.float64, device=device)
    value, gradient = cn.compile(model, device=device, engine="fused").log_density_and_gradient(q)
    assert value.item() == pytest.approx(-2.5 * math.log(4 * math.pi) - 1.25)
    assert gradient.tolist() == pytest.approx([-0.625, 0])


@pytest.mark.slow
def test_an_outlier_whose_square_overflows(device):
    def student(x):
        return D.MultivariateStudentT(3.0, torch.zeros(5), positive(x)).log_prob(
            torch.tensor([[1e200], [1]]).expand(2, 5)
        )

    assert_matches_eager(student, [(5, 2)], device)


def smooth_kernel(n):
    """On sorted points, with a condition number of 10¹², and an outcome that it could have drawn."""
    x = torch.linspace(0, 1, n, dtype=torch.float64)
    noise = torch.randn(n, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return (-((x[:, None] - x) ** 2) / 0.18).exp() + 1e-10 * torch.eye(n).double(), (3 * x).sin() + 1e-5 * noise


def in_long_double(matrix, y):
    """The log determinant plus the square distance."""
    n, total = len(y), 0
    rows = np.column_stack([matrix, y]).astype(np.longdouble)
    for k in range(n):
        total += np.log(rows[k, k]) + rows[k, n] ** 2 / rows[k, k]
        rows[k + 1 :] -= np.outer(rows[k, k + 1 : n] / rows[k, k], rows[k])
    return float(total)


needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="no type is wider than float64")
CHOLESKY_ERROR = 3e-3  # A few times what LAPACK's own factorisation leaves in that sum.


@pytest.mark.slow
@needs_long_double
@every_path
def test_an_ill_conditioned_kernel(engine, device):
    def model(m, matrix, y):
        m.observe("y", D.MultivariateNormal(torch.zeros(len(y)), m.param("scale") * matrix), y)

    matrix, y = smooth_kernel(260)
    density = cn.compile(model, {"matrix": matrix, "y": y}, engine=engine, device=device)
    value, _ = density.log_density_and_gradient(torch.ones(1, dtype=torch.float64, device=density.device))
    assert abs(2 * value.item() + 260 * math.log(2 * math.pi) + in_long_double(matrix, y)) < CHOLESKY_ERROR


def swept_in_blocks(matrices):
    """The inverses, log determinants and asymmetries."""
    record = Record.in_blocks(n := matrices.shape[-1], matrices.dtype)
    records = matrices.new_full((*matrices.shape[:2], record.size), math.nan)
    bound_sweep(matrices, records)()
    inverses = records[..., : record.pivots_at].unflatten(-1, (record.pitch, -1))[..., :n, :n]
    pivots, asymmetries = records[..., record.pivots_at :], records[..., record.asymmetries_at :]
    return inverses, pivots[..., :n].log().sum(-1), asymmetries[..., : record.asymmetries].amax(-1)


@pytest.mark.slow_except("260")
@pytest.mark.parametrize("n, batch", [(30, (3, 2)), (260, (2, 3)), (263, (4, 2))], ids=["30", "260", "many"])
def test_blocks(n, batch, device, monkeypatch):
    monkeypatch.setattr(_blocked_sweep, "_MANY_MATRICES", 4)
    x = torch.randn(*batch, n, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    matrices = positive(x)
    matrices[0, 1, n // 2, n // 2] = -1
    matrices[1, 0, 2, n - 1] += 1
    found = swept_in_blocks(matrices.to(device))
    expected = _covariances._inverse(matrices), _covariances.log_determinant(matrices), _covariances.asymmetry(matrices)
    assert expected[1].isnan().sum() == 1 and expected[2][1, 0] > 1e-4
    torch.testing.assert_close([each.cpu() for each in found], expected, rtol=1e-10, atol=1e-12, equal_nan=True)


@needs_long_double
def test_blocks_of_an_ill_conditioned_kernel(device):
    matrix, y = smooth_kernel(260)
    inverse, log_determinant, _ = (each[0, 0].cpu() for each in swept_in_blocks(matrix[None, None].to(device)))
    assert abs(log_determinant + y @ inverse @ y - in_long_double(matrix, y)) < CHOLESKY_ERROR


@pytest.mark.parametrize("chains", [4, 128])
def test_a_gpu_gives_a_large_covariance_to_the_batched_engine(chains):
    def model(m):
        m.add(normal(m.param("x", shape=(400, 1)), torch.ones(400)))

    work = TracedModel(model, {}, torch.float64).work
    fused, batched = (speeds._on_gpu(work, 400, chains, engine, 132).step for engine in ("fused", "batched"))
    assert work.sweeps == 400**3 / 2 and 2 * batched < fused
