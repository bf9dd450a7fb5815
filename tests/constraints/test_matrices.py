import functools
import math

import pytest
import torch
from scipy import stats
from torch.autograd.functional import jacobian
from torch.distributions.transforms import CorrCholeskyTransform, LowerCholeskyTransform, PositiveDefiniteTransform

import cobnut as cn
from cobnut import constraints as C
from cobnut import distributions as D
from cobnut.constraints._supports import contains
from cobnut.constraints._transforms import transform_onto
from tests.statistics import assert_distributed, assert_mean

MATRICES = ["corr_cholesky", "corr_matrix", "lower_cholesky", "positive_definite"]
SUPPORTS = [*MATRICES, "unit_vector"]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@functools.cache
def flat(name, shape, device="cpu", dtype=torch.float64):
    return cn.compile(lambda m: m.param("x", shape=shape, support=getattr(C, name)), device=device, dtype=dtype)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)  # As in a model.
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("name", MATRICES)
def test_the_jacobian_is_autograds_determinant(name, size, float64):
    transform = transform_onto(getattr(C, name))
    u = normal(*transform.free_shape((size, size))) / 2
    rows, columns = torch.tril_indices(size, size, -1 if name.startswith("corr") else 0)
    value, terms = transform.forward(u)
    assert getattr(C, name).check(value)
    slopes = jacobian(lambda u: transform.forward(u)[0][rows, columns], u) if len(u) else torch.eye(0)
    assert terms.sum().item() == pytest.approx(slopes.slogdet()[1].item(), abs=1e-10)


def test_the_coordinates_are_torchs(float64):
    u = normal(2, 10)
    square = torch.zeros(2, 4, 4).masked_scatter(torch.ones(4, 4).tril().bool(), u)
    for support, expected in [
        (C.corr_cholesky, CorrCholeskyTransform()(u)),
        (C.lower_cholesky, LowerCholeskyTransform()(square)),
        (C.positive_definite, PositiveDefiniteTransform()(square)),
    ]:
        torch.testing.assert_close(transform_onto(support).forward(u)[0], expected)


@pytest.mark.slow_in("shape2")
@pytest.mark.parametrize("shape", [(1, 1), (0, 2, 2), (2, 1, 3, 3), (35, 35)])
def test_the_kernels_agree_with_eager_torch(shape, device, float64):
    weights = normal(*shape)

    def model(m):
        for name in SUPPORTS:
            m.add(weights * m.param(name, shape=shape, support=getattr(C, name)))

    density = cn.compile(model, device=device)
    q = (normal(density.dim) / 8).requires_grad_()
    free = density.layout.views(density.layout.pack(q.detach()))
    parts = q.split([each.numel() for each in free.values()])
    pairs = {n: transform_onto(getattr(C, n)).forward(u.view(free[n].shape)) for n, u in zip(free, parts, strict=True)}
    expected = sum((weights * value).sum() + terms.sum() for value, terms in pairs.values())
    value, gradient = density.log_density_and_gradient(q.detach().to(device))
    torch.testing.assert_close(value.cpu(), expected)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, q)[0])
    values = density.constrain(q.detach().to(device))
    again = density.constrain(density.unconstrain(values))
    for name in SUPPORTS:
        torch.testing.assert_close(values[name].cpu(), pairs[name][0])
        torch.testing.assert_close(again[name], values[name])


@pytest.mark.parametrize("name", MATRICES)
def test_the_source_does_not_grow_with_the_size(name):
    assert len(flat(name, (150, 150)).source) < 1.05 * len(flat(name, (50, 50)).source)


@pytest.mark.parametrize("u", [5.0, 10.0, -40.0])
def test_a_correlation_factor_keeps_its_tails_in_float32(u, device):
    density, q = flat("corr_cholesky", (3, 3), device, torch.float32), torch.full((3,), u, device=device)
    value, gradient = density.log_density_and_gradient(q)
    assert value.item() == pytest.approx(-7 * math.log(math.cosh(u)), rel=1e-6)
    assert gradient.tolist() == pytest.approx([-count * math.tanh(u) for count in (2, 3, 2)], rel=1e-6)
    assert density.constrain(q)["x"][2, 2].item() == pytest.approx(math.cosh(u) ** -2, rel=1e-5, abs=0)
    torch.testing.assert_close(density.unconstrain(density.constrain(q)), q, rtol=1e-5, atol=0)


def test_the_jacobian_outlasts_the_value(device):
    q = torch.tensor([1e4, -1e4, 0], device=device)
    value, gradient = flat("corr_cholesky", (3, 3), device, torch.float32).log_density_and_gradient(q)
    assert value.item() == pytest.approx(-5 * (1e4 - math.log(2))) and gradient.tolist() == [-2, 3, 0]


@pytest.mark.parametrize(
    "name, value",
    [
        ("corr_cholesky", [[1, 0], [0.6, 0.7]]),
        ("corr_cholesky", [[1, 0], [0.6, -0.8]]),
        ("corr_cholesky", [[0.8, 0.6], [0.6, 0.8]]),
        ("corr_cholesky", [[1, 0], [1, 0]]),
        ("corr_matrix", [[1, 0.5], [0.4, 1]]),
        ("corr_matrix", [[1, 0.5], [0.5, 2]]),
        ("corr_matrix", [[1, 1.5], [1.5, 1]]),
        ("lower_cholesky", [[1, 1], [0, 1]]),
        ("lower_cholesky", [[1, 0], [3, -1]]),
        ("positive_definite", [[1, 2], [2, 1]]),
        ("positive_definite", [[1e-9, 5e-10], [0, 1e-9]]),
        ("positive_definite", [[1, 0], [0, math.nan]]),
        ("unit_vector", [[1, 0], [1, 1]]),
    ],
)
def test_a_value_outside_the_support_has_no_coordinates(name, value):
    assert not contains(getattr(C, name), torch.tensor(value, dtype=torch.float64)).all()
    with pytest.raises(ValueError, match=r"values\['x'\] is not strictly inside"):
        flat(name, (2, 2)).unconstrain({"x": value})


@pytest.mark.parametrize("name", SUPPORTS)
def test_values_that_have_been_through_float32_are_accepted(name):
    density = flat(name, (2, 2))
    values = density.constrain(normal(100, density.dim) / 2)["x"]
    torch.testing.assert_close(
        density.constrain(density.unconstrain({"x": values.float()}))["x"].float(), values.float()
    )


@pytest.mark.parametrize(
    "name, shape, message",
    [
        ("corr_cholesky", 3, "square matrices"),
        ("corr_matrix", (2, 3), "square matrices"),
        ("positive_definite", (0, 0), "square matrices"),
        ("unit_vector", (), "vectors"),
        ("unit_vector", 0, "vectors"),
    ],
)
def test_a_wrong_shape_is_refused(name, shape, message):
    with pytest.raises(ValueError, match=f"is a set of {message}"):
        flat(name, shape)


def test_a_flat_prior_on_the_circle_has_its_length_as_mass():
    ticks = torch.linspace(-12, 12, 200, dtype=torch.float64)
    log_density = flat("unit_vector", 2).log_density_and_gradient(torch.cartesian_prod(ticks, ticks))[0]
    assert log_density.exp().sum() * (ticks[1] - ticks[0]) ** 2 == pytest.approx(2 * math.pi, rel=1e-9)


@pytest.mark.slow
def test_nuts_recovers_directions(device):
    def model(m):
        m.param("uniform", shape=3, support=C.unit_vector)
        m.add(50 * m.param("narrow", shape=2, support=C.unit_vector)[0])
        m.add(0.5 * m.param("sign", shape=1, support=C.unit_vector))

    fit = cn.sample(model, chains=64, warmup=300, draws=400, seed=1, device=device)
    assert not fit.stats["diverging"].any()
    assert_distributed(fit["uniform"][:, ::20, 2], stats.uniform(-1, 2).cdf)  # Archimedes' theorem.
    assert_distributed(torch.atan2(*fit["narrow"][:, ::20].flip(-1).unbind(-1)), stats.vonmises(50).cdf)
    assert_mean(fit["sign"], math.tanh(0.5), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_constant_elements_raise_no_warning(dtype, recwarn):
    def model(m, trait):
        factor = m.param("L", support=C.corr_cholesky, dims=("trait", "trait"))
        m.record("product", factor @ factor.mT, dims=("trait", "trait"))  # Its diagonal is 1 but for rounding.
        m.param("R", support=C.corr_matrix, dims=("trait", "trait"))
        m.param("A", D.Normal(0, 1), shape=(2, 2), support=C.lower_cholesky)

    fit = cn.sample(model, {"trait": ["a", "b", "c"]}, seed=1, dtype=dtype, init={"R": torch.eye(3)})
    assert not fit.warnings and not recwarn.list
    summary = fit.summary()
    assert summary.loc["R[b, b]", ["mean", "sd"]].tolist() == [1, 0] and math.isnan(summary.loc["L[a, c]", "r_hat"])
    assert summary.loc["R[a, c]", "sd"] == pytest.approx(0.5, abs=0.03)  # Uniform over correlation matrices.
    assert fit.to_xarray()["posterior"]["R"].sel(trait="a", trait_2="a").values.min() == 1
