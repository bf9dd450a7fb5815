"""Every discrete family and mixture, through the shared checks."""

import dataclasses

import pytest
import torch

import cobnut as cn
from cobnut.compiler import readable
from tests.distributions import harness
from tests.distributions.discrete_cases import CASES, MIXTURES, UNIVARIATE, VECTORS

each_case = pytest.mark.parametrize("case", CASES, ids=str)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@each_case
def test_accuracy_where_values_cannot_be_read(case, monkeypatch):
    """The formulas that a GPU takes for small counts too."""
    monkeypatch.setattr(readable, "transforms_are_active", lambda: True)
    harness.check_accuracy(dataclasses.replace(case, tail_points=()), torch.float64)


@each_case
def test_draws(case, device):
    harness.check_draws(case, device)


@each_case
def test_the_check_of_draws_rejects_a_planted_bug(case):
    """One draw in twenty is replaced by the one whose statistic is least."""

    def spoilt(draws):
        values = case.statistic(draws).clone()
        values[::20] = values.min()
        return values

    with pytest.raises(AssertionError, match="wrong distribution"):
        harness.check_draws(dataclasses.replace(case, statistic=spoilt), count=100_000)


@each_case
def test_protocol(case):
    harness.check_protocol(case)


@each_case
def test_transforms(case):
    harness.check_transforms(case)


@each_case
def test_never_waits(case, device):
    harness.check_never_waits(case, device)


@each_case
def test_torch_compile(case):
    harness.check_torch_compile(case)


@pytest.mark.parametrize("cases", [UNIVARIATE, VECTORS, MIXTURES], ids=["univariate", "vectors", "mixtures"])
def test_fused(cases, device):
    harness.check_fused(cases, device)


def test_as_likelihoods(device):
    """With rows of data, some of them masked, and in float32."""
    torch.manual_seed(1)
    data = {case.name: case.make(*case.tensors()[:-1]).sample((40,)) for case in CASES}
    mask = torch.arange(40) % 7 > 0

    def model(m):
        for case in CASES:
            tensors = case.tensors(dtype=torch.float32)
            for place in set(case.free()) - {len(tensors) - 1}:
                tensors[place] = tensors[place] * m.param(f"{case} {place}")
            m.observe(case.name, case.make(*tensors[:-1]), data[case.name], mask=mask)

    density = cn.compile(model, device=device, dtype=torch.float32)
    total, gradient = density.log_density_and_gradient(torch.ones(density.dim, device=device))
    expected, factors = 0, []
    for case in CASES:
        tensors = case.tensors()
        for place in set(case.free()) - {len(tensors) - 1}:
            factors.append(torch.ones((), dtype=torch.float64, requires_grad=True))
            tensors[place] = tensors[place] * factors[-1]
        expected = expected + case.make(*tensors[:-1]).log_prob(data[case.name])[mask].sum()
    torch.testing.assert_close(total.double().cpu(), expected, rtol=1e-5, atol=0)
    wanted = torch.stack(torch.autograd.grad(expected, factors))
    torch.testing.assert_close(gradient.double().cpu(), wanted, rtol=1e-3, atol=1e-3)
