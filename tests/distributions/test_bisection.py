"""The bisection behind quantiles finds any float exactly."""

import math

import pytest
import torch

from cobnut.distributions._base.bisection import _bisect


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_every_kind_of_float_is_found(dtype, device):
    limits = torch.finfo(dtype)
    edges = [0, limits.tiny * limits.eps, limits.tiny / 3, limits.tiny, 1, 1 + limits.eps, 3, math.pi, limits.max]
    sizes = torch.tensor([*edges, *(limits.max ** (power / 50) for power in range(-50, 50))], dtype=dtype)
    roots = torch.cat([sizes, -sizes, torch.tensor([math.inf])]).to(device)
    assert torch.equal(torch.vmap(lambda root: _bisect(lambda value: value >= root, root))(roots), roots)
