import pytest
import torch

from tests.distributions import harness


@pytest.fixture
def seeded_and_validated():
    torch.manual_seed(1)
    harness.validate()
