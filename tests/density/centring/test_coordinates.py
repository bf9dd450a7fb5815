"""Which hierarchies are found, and that at any weights their coordinates keep the model's density."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.batches import BatchFunction
from cobnut._density.centring.coordinates import TUNING_ROWS
from cobnut._density.traced import TracedModel
from cobnut._model.layout import Layout, places_in
from cobnut._runtime import open_target

GROUP = torch.tensor([0, 1, 2, 2, 1, 0, 4, 3])
X = torch.linspace(-1, 1, 8, dtype=torch.float64)
STANDARD = D.Normal(0, 1)


def positive(m, name, shape=()):
    return m.param(name, D.LogNormal(0, 0.5), shape=shape)


def real(m, name, shape=()):
    return m.param(name, D.Normal(0, 2), shape=shape)


def factor(m):
    return m.param("factor", D.LKJCholesky(3, 2))


def nested(m):
    z_low, z_high = m.param("low", STANDARD, shape=8), m.param("high", STANDARD, shape=5)
    high = real(m, "mu") + positive(m, "tau") * z_high
    return high[GROUP] + positive(m, "sigma") * z_low


def columns(m):
    z, scales = m.param("z", STANDARD, shape=(5, 3)), positive(m, "scales", 2)
    return (real(m, "a") + scales[0] * z[:, 0])[GROUP] + (z[:, 2] * scales[1])[GROUP] * X + z[GROUP, 1]


def each_in_the_others_location(m):
    one, other = (positive(m, f"sd_{name}") * m.param(name, STANDARD, shape=5) for name in ("one", "other"))
    return one + other


def scale_from_a_scan(m):
    rate = m.param("rate", D.Beta(2, 2))
    z = m.param("z", STANDARD, shape=8)
    _, variances = cn.scan(lambda last, x: (rate * last + x * x,) * 2, positive(m, "first"), X)
    effects = (variances.sqrt() * z)[GROUP]
    return cn.scan(lambda last, effect: (rate * last + effect,) * 2, 0.0, effects)[1]


def changed_in_place(m):
    z = m.param("z", STANDARD, shape=5)
    z *= positive(m, "tau")
    z += real(m, "mu")
    return z


def masked_scale(m):
    scale = positive(m, "tau") * torch.tensor([1.0, 0, 2, 1e-200, 1], dtype=torch.float64)
    return scale * m.param("z", STANDARD, shape=5)


# Each gives effects for a likelihood, and has the elements that should be found, by parameter.
FORMS = {
    "normal": (lambda m: m.param("x", D.Normal(real(m, "mu"), positive(m, "tau")), shape=5), {"x": 5}),
    "torch's": (lambda m: m.param("x", torch.distributions.Normal(0, positive(m, "tau", 5))), {"x": 5}),
    "log-normal": (lambda m: m.param("x", D.LogNormal(real(m, "mu"), positive(m, "tau")), shape=5), {"x": 5}),
    "Student's": (lambda m: m.param("x", D.StudentT(3, real(m, "mu"), 2), shape=5), {"x": 5}),
    "free degrees": (lambda m: m.param("x", D.StudentT(positive(m, "df"), 1, positive(m, "tau")), shape=5), {"x": 5}),
    "Laplace": (lambda m: m.param("x", D.Laplace(real(m, "mu"), positive(m, "tau")), shape=5), {"x": 5}),
    "multivariate t": (
        lambda m: m.param("x", D.MultivariateStudentT(positive(m, "df"), X[:3], scale_tril=factor(m)), shape=2),
        {"x": 6},
    ),
    "by its factor": (
        lambda m: m.param(
            "x", D.MultivariateNormal(real(m, "mu", 3), scale_tril=positive(m, "sd", (3, 1)) * factor(m)), shape=4
        ),
        {"x": 12},
    ),
    "by its covariance": (
        lambda m: m.param("x", D.MultivariateNormal(X, (-(X[:, None] - X).abs() / positive(m, "length")).exp())),
        {"x": 8},
    ),
    "tau * z": (lambda m: real(m, "mu") + positive(m, "tau") * m.param("z", STANDARD, shape=5), {"z": 5}),
    "z / root": (lambda m: m.param("z", STANDARD, shape=(2, 5)).T / positive(m, "precision", 2).sqrt(), {"z": 10}),
    "gathered first": (
        lambda m: real(m, "a") + X + positive(m, "tau") * m.param("z", STANDARD, shape=5)[GROUP],
        {"z": 5},
    ),
    "z @ factor": (lambda m: positive(m, "sd", 3) * (m.param("z", STANDARD, shape=(4, 3)) @ factor(m).mT), {"z": 12}),
    "factor @ z": (
        lambda m: (positive(m, "sd", 3).diag() @ factor(m) @ m.param("z", STANDARD, shape=(3, 4))).T,
        {"z": 12},
    ),
    "factor @ vector": (lambda m: real(m, "mu", 3) + factor(m) @ m.param("z", STANDARD, shape=3), {"z": 3}),
    "nested": (nested, {"low": 8, "high": 5}),
    "columns": (columns, {"z": 10}),
    "two effects": (each_in_the_others_location, {"one": 5, "other": 5}),
    "scans": (scale_from_a_scan, {"z": 8}),
    "in place": (changed_in_place, {"z": 5}),
    "masked": (masked_scale, {"z": 5}),
}


class Tilted(D.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + value.tanh()


def with_a_location_that_changes(m):
    mu = real(m, "mu")
    x = m.param("x", D.Normal(mu, 2), shape=5)
    return x + mu.clamp_(max=5)


LEFT_ALONE = {
    "a density of the user's": lambda m: m.param("x", Tilted(0, positive(m, "tau")), shape=5),
    "a location that is then changed": with_a_location_that_changes,
    "a regression": lambda m: real(m, "a") + m.param("b", STANDARD) * X,
    "a scale of either sign": lambda m: real(m, "tau") * m.param("z", STANDARD, shape=5),
    "a random walk": lambda m: (positive(m, "tau") * m.param("z", STANDARD, shape=5)).cumsum(0),
    "a scan's steps": lambda m: cn.scan(
        lambda x, step: (x / 2 + step,) * 2, 0.0, positive(m, "tau") * m.param("z", STANDARD, shape=5)
    )[1],
    "another family": lambda m: m.param("x", D.Gamma(2, positive(m, "rate")), shape=5),
    "a narrowed support": lambda m: m.param(
        "x", D.Normal(0, positive(m, "tau")), shape=3, support=cn.constraints.ordered
    ),
    "its own scale": lambda m: (z := m.param("z", STANDARD, shape=5)) * z.exp(),
}


def traced_with_likelihood(effects):
    return TracedModel(lambda m: m.add(effects(m).sin()), None, torch.float64, may_centre=True)


@pytest.mark.parametrize("form", FORMS)
def test_the_elements_that_are_found(form):
    effects, expected = FORMS[form]
    assert {name: mask.sum() for name, mask in traced_with_likelihood(effects).centring.covered.items()} == expected


@pytest.mark.parametrize("form", LEFT_ALONE)
def test_a_prior_that_cannot_be_centred_is_left_alone(form):
    assert traced_with_likelihood(LEFT_ALONE[form]).centring is None


@pytest.mark.slow_except("z @ factor")
@pytest.mark.parametrize("form", FORMS)
def test_the_density_has_the_jacobian_of_the_map_and_its_own_gradient(form):
    traced, target = traced_with_likelihood(FORMS[form][0]), open_target(torch.device("cpu"))
    layout, names, step = Layout(traced.free_shapes, torch.float64, 64), list(traced.free_shapes), 1e-6
    graph, *signatures = traced.for_sampler(names, layout, "WORK")
    generator, places = torch.Generator().manual_seed(1), places_in(layout)
    tuning = torch.rand(1, len(TUNING_ROWS), layout.size, dtype=torch.float64, generator=generator)
    centre = 0.5 * torch.randn(traced.dim, dtype=torch.float64, generator=generator)
    moves = step * torch.eye(traced.dim, dtype=torch.float64)
    points = layout.pack(torch.cat([centre[None], centre + moves, centre - moves]))

    def evaluated(signature, size):
        outputs = points.new_zeros(len(points), size)
        calls = BatchFunction(traced, signature, target, graph).bind(points, outputs, tuning)
        calls()
        return calls.totals[:, 0], outputs

    def slopes(rows):
        return (rows[1 : 1 + traced.dim] - rows[1 + traced.dim :]) / (2 * step)

    density, gradients = evaluated(signatures[0], layout.size)
    log_jacobian, values = evaluated(signatures[1], traced.size_of(names))
    model = cn.compile(traced.bound.function, device="cpu")
    own = model.unconstrain(traced.split(values, names))
    torch.testing.assert_close(density - log_jacobian, model.log_density_and_gradient(own)[0])
    torch.testing.assert_close(gradients[0, places], slopes(density), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(log_jacobian[0], slopes(own).slogdet()[1], rtol=1e-5, atol=1e-5)
    assert (own[0] - centre).abs().max() > 0.05
