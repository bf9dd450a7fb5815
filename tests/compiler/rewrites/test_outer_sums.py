"""The logsumexp of an outer sum, which takes no exponential for each pair."""

import math

import pytest
import torch

import cobnut as cn
from tests.compiler.checks import assert_matches_eager

STATES = 4
LEFT_TO_RIGHT = (torch.eye(STATES) + torch.eye(STATES).roll(1, 1)).triu().double().log()
# Each state in turn falls thousands of nats behind, far past underflow, and then leads again.
EMISSIONS = 3000 * torch.sin(torch.arange(40 * 6 * STATES, dtype=torch.float64) * 1.3).view(40, 6, STATES)


def forward(move, start, offset):
    return cn.scan(lambda a, e: ((a[..., None] + move + offset).logsumexp(-2) + e, None), start, EMISSIONS)[0]


@pytest.mark.slow_except("cpu-zeros")
@pytest.mark.parametrize("offset", [LEFT_TO_RIGHT, LEFT_TO_RIGHT.clamp(min=-1e30)], ids=["zeros", "mask"])
def test_states_far_behind_keep_their_digits(offset, device):
    assert_matches_eager(
        lambda *args: forward(*args, offset), [(STATES, STATES), (6, STATES)], tolerance=1e-9, device=device
    )


def pairs(a, b):
    return (a[:, None] + b).logsumexp(-1)


def test_a_large_outer_sum_outside_a_loop(device):
    assert_matches_eager(pairs, [(30, 20), (40, 20)], device)


def test_infinities_and_nan_come_out_as_in_torch(device):
    def model(m):
        m.record("total", pairs(m.param("a", shape=(9, 5)), m.param("b", shape=(8, 5))))

    a, b = torch.zeros(9, 5, dtype=torch.float64), torch.ones(8, 5, dtype=torch.float64)
    a[0], a[1, 0], a[2, 1], a[3, 2], a[4], a[5, 0] = -math.inf, -math.inf, math.inf, math.nan, -1e300, 1e300
    density = cn.compile(model, device=device, engine="fused")
    found = density.constrain(torch.cat([a.flatten(), b.flatten()]).to(device))["total"].cpu()
    torch.testing.assert_close(found, pairs(a, b), equal_nan=True, rtol=1e-14, atol=0)


def test_it_takes_no_exponential_for_each_pair():
    def model(m):
        m.add(forward(m.param("move", shape=(STATES, STATES)), m.param("start", shape=(6, STATES)), 0))

    body = cn.compile(model, device="cpu", engine="fused").source.partition("wide compute(")[2]
    assert "power_of_two(" in body and "_exp(" not in body
