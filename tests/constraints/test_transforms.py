import math

import pytest
import torch

import cobnut as cn
from cobnut import constraints as C

LOW = torch.tensor([-math.inf, 0.0, -math.inf, 1.0])
HIGH = torch.tensor([math.inf, math.inf, 2.0, 3.0])
SUPPORTS = {
    "real": C.real,
    "positive": C.positive,
    "greater_than": C.greater_than(-3),
    "less_than": C.less_than(2.5),
    "interval": C.interval(-1, 4),
    "unit_interval": C.unit_interval,
    "half_infinite_interval": C.interval(0, math.inf),
    "mixed_bounds": C.interval(LOW, HIGH),
    "ordered": C.ordered,
    "positive_ordered": C.positive_ordered,
    "simplex": C.simplex,
    "sum_to_zero": C.sum_to_zero,
}


def flat(support, shape, device="cpu", dtype=torch.float64):
    return cn.compile(lambda m: m.param("x", shape=shape, support=support), device=device, dtype=dtype)


def random_point(density):
    return torch.randn(density.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(density.device)


def numerical_jacobian(function, q):
    steps = 1e-6 * torch.eye(len(q), dtype=q.dtype, device=q.device)
    return (function(q + steps) - function(q - steps)).reshape(len(q), -1) / 2e-6


def assert_jacobian(density, values):
    q = random_point(density)
    value, gradient = density.log_density_and_gradient(q)
    assert value.item() == pytest.approx(numerical_jacobian(values, q).slogdet()[1].item(), abs=1e-6)
    slope = numerical_jacobian(lambda q: density.log_density_and_gradient(q)[0], q)
    torch.testing.assert_close(gradient, slope[:, 0], atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(density.unconstrain(density.constrain(q)), q)


@pytest.mark.parametrize("name", SUPPORTS)
def test_a_flat_prior_leaves_the_log_jacobian(name, device):
    density = flat(SUPPORTS[name], (2, 4), device)
    assert SUPPORTS[name].check(density.constrain(random_point(density))["x"].cpu()).all()
    if name == "sum_to_zero":  # Volume is measured within the plane.
        jacobian = numerical_jacobian(lambda q: density.constrain(q)["x"], random_point(density))
        torch.testing.assert_close(jacobian @ jacobian.T, torch.eye(6, dtype=torch.float64, device=device))
        assert_jacobian(density, lambda q: q)
    else:
        assert_jacobian(density, lambda q: density.constrain(q)["x"][..., : density.dim // 2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ordered", "positive_ordered", "simplex"])
def test_long_vectors(name, device):
    density = flat(SUPPORTS[name], 40, device)
    assert_jacobian(density, lambda q: density.constrain(q)["x"][..., : density.dim])


def test_bounds_may_depend_on_parameters(device):
    def model(m):
        a = m.param("a", support=C.unit_interval)
        b = m.param("b", support=C.interval(0, 1 - a))
        m.param("c", support=C.greater_than(a + b))
        m.param("d", support=C.less_than(b))

    density = cn.compile(model, device=device)
    assert_jacobian(density, lambda q: torch.stack(list(density.constrain(q).values()), -1))


@pytest.mark.parametrize("dtype, far", [(torch.float64, 600.0), (torch.float32, 80.0)])
def test_an_interval_keeps_its_tails(dtype, far, device):
    density = flat(C.interval(-2, 0), 2, device, dtype)
    q = torch.tensor([far, -10 * far], dtype=dtype, device=device)
    value, gradient = density.log_density_and_gradient(q)
    assert value.item() == pytest.approx(2 * math.log(2) - 11 * far, rel=1e-6)
    assert gradient.tolist() == [-1, 1]
    assert density.constrain(q)["x"][0].item() == pytest.approx(-2 * math.exp(-far), rel=1e-5, abs=0)


def test_a_simplex_keeps_its_tails_in_float32(device):
    density = flat(C.simplex, 3, device, torch.float32)
    q = torch.tensor([18.0, 18.0], device=device)
    assert density.log_density_and_gradient(q)[0].item() == pytest.approx(-52.613705760719945, rel=1e-6)
    torch.testing.assert_close(density.unconstrain(density.constrain(q)), q, rtol=1e-5, atol=0)
    value, gradient = density.log_density_and_gradient(torch.tensor([-500.0, 500.0], device=device))
    assert value.item() == pytest.approx(-1000 - math.log(2)) and gradient.tolist() == [1, -1]


@pytest.mark.parametrize("name", ["ordered", "positive_ordered", "simplex", "sum_to_zero"])
def test_vectors_of_one_element(name):
    density = flat(SUPPORTS[name], 1)
    assert SUPPORTS[name].check(density.constrain(random_point(density))["x"])


@pytest.mark.parametrize(
    "name, value",
    [
        ("positive", [1, -1]),
        ("interval", [4, 0]),
        ("ordered", [2, 1]),
        ("simplex", [0.5, 0.6]),
        ("sum_to_zero", [1, 1]),
    ],
)
def test_a_value_outside_the_support_has_no_coordinates(name, value):
    with pytest.raises(ValueError, match=r"values\['x'\] is not strictly inside"):
        flat(SUPPORTS[name], 2).unconstrain({"x": value})
