"""Every continuous family, through the shared checks."""

import pytest
import torch

from tests.distributions import harness
from tests.distributions.continuous_cases import FACTORISED, UNIVARIATE, VECTORS

CASES = [*UNIVARIATE, *VECTORS, *FACTORISED]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_accuracy(case, dtype, device):
    harness.check_accuracy(case, dtype, device)


@each_case
def test_draws(case, device):
    harness.check_draws(case, device)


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


@pytest.mark.parametrize("case", [*UNIVARIATE, *VECTORS], ids=str)
def test_fused(case, device):
    harness.check_fused([case], device)
