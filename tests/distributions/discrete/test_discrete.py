"""Every discrete family and mixture, through the shared checks."""

import dataclasses

import pytest
import torch

import cobnut as cn
from cobnut._compiler.tracing import readable
from tests.distributions import harness
from tests.distributions.discrete.discrete_cases import BY_NAME, CASES, MIXTURES, TRUNCATED, UNIVARIATE, VECTORS

ONE_OF_EACH = [
    BY_NAME[name]
    for name in (
        *("Bernoulli by logits", "Binomial by logits", "Poisson by log rate", "Geometric", "NegativeBinomial2"),
        *("BetaBinomial", "Categorical", "OrderedLogistic", "OneHotCategorical", "Multinomial", "DirichletMultinomial"),
        *("ZeroInflated Poisson", "Hurdle Poisson", "Mixture of counts", "MixtureSameFamily"),
    )
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@pytest.mark.slow
@each_case
def test_accuracy_where_values_cannot_be_read(case, monkeypatch):
    """The formulas that a GPU takes for small counts too."""
    monkeypatch.setattr(readable, "transforms_are_active", lambda: True)
    harness.check_accuracy(dataclasses.replace(case, tail_points=()), torch.float64)


@each_case
def test_draws(case, device):
    harness.check_draws(case, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, point",
    [
        ("Bernoulli", (0.97, 0)),
        ("Binomial", (1e7, 0.3, 0)),
        ("Binomial by logits", (1e7, 17, 0)),
        ("NegativeBinomial", (0.01, 0.99, 0)),
        ("NegativeBinomial2", (5, 1e9, 0)),
        ("Geometric", (1e-6, 0)),
        ("BetaBinomial", (1e-3, 2e-3, 0)),
        ("Multinomial", (1e7, [1.0, 3.0, 0.0, 2.0, 1.5], 0)),
        ("DirichletMultinomial", ([1e-3, 1e-3, 1e-3], 20, 0)),
        ("Hurdle Poisson", (0.1, -20, 0)),
        ("Hurdle NegativeBinomial2", (-3, 0.01, 1e-3, 0)),
    ],
)
def test_draws_at_the_extremes_in_float32(name, point, device):
    harness.check_draws(BY_NAME[name], device, point, dtype=torch.float32)


@pytest.mark.parametrize("name", ["Bernoulli", "Poisson", "NegativeBinomial2", "Hurdle Poisson", "MixtureSameFamily"])
def test_the_check_of_draws_rejects_a_planted_bug(name):
    """Every parameter is a tenth too large."""
    case = BY_NAME[name]
    wrong = dataclasses.replace(case, make=lambda *parameters: case.make(*(1.1 * each for each in parameters)))
    with pytest.raises(AssertionError, match="wrong distribution"):
        harness.check_draws(wrong, count=50_000)


@pytest.mark.slow_in("Binomial", "Poisson", "Poisson by log rate")
@each_case
def test_protocol(case):
    harness.check_protocol(case)


@pytest.mark.slow_in("Multinomial", "Multinomial by logits", "DirichletMultinomial", "Truncated Poisson")
@each_case
def test_transforms(case):
    harness.check_transforms(case)


@pytest.mark.slow_except("NegativeBinomial2", "Binomial", "OneHotCategorical")
@each_case
def test_never_waits(case, device):
    harness.check_never_waits(case, device)


@pytest.mark.slow
@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_torch_compile(case):
    """Every family's Python is traced. Tracing the backward pass takes seconds, and one family stands for all."""
    harness.check_torch_compile(case, backend="aot_eager" if case.name == "Poisson by log rate" else "eager")


@pytest.mark.slow_except("vectors")
@pytest.mark.parametrize(
    "cases", [UNIVARIATE, VECTORS, MIXTURES + TRUNCATED], ids=["univariate", "vectors", "mixtures"]
)
def test_fused(cases, device):
    harness.check_fused(cases, device)


@pytest.mark.slow
def test_as_likelihoods(device):
    """With rows of data, some of them masked, and in float32."""
    torch.manual_seed(1)
    data = {case.name: case.make(*case.tensors()[:-1]).sample((40,)) for case in ONE_OF_EACH}
    mask = torch.arange(40) % 7 > 0

    def model(m):
        for case in ONE_OF_EACH:
            tensors = case.tensors(dtype=torch.float32)
            for place in set(case.free()) - {len(tensors) - 1}:
                tensors[place] = tensors[place] * m.param(f"{case} {place}")
            m.observe(case.name, case.make(*tensors[:-1]), data[case.name], mask=mask)

    density = cn.compile(model, device=device, dtype=torch.float32)
    total, gradient = density.log_density_and_gradient(torch.ones(density.dim, device=device))
    expected, factors = 0, []
    for case in ONE_OF_EACH:
        tensors = case.tensors()
        for place in set(case.free()) - {len(tensors) - 1}:
            factors.append(torch.ones((), dtype=torch.float64, requires_grad=True))
            tensors[place] = tensors[place] * factors[-1]
        expected = expected + case.make(*tensors[:-1]).log_prob(data[case.name])[mask].sum()
    torch.testing.assert_close(total.double().cpu(), expected, rtol=1e-5, atol=0)
    wanted = torch.stack(torch.autograd.grad(expected, factors))
    torch.testing.assert_close(gradient.double().cpu(), wanted, rtol=1e-3, atol=1e-3)
