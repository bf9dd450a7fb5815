"""Diagnostics from the moments of batches, against those from the draws."""

import math

import pytest
import torch

from cobnut._results.diagnostics.batch_means import BATCH_COLUMNS, BatchMoments, measure_batches
from cobnut._results.diagnostics.rhat import plain_rhat
from tests.results.builders import autoregressive


def measured(x, length):
    batches = x.unfold(1, length, length)
    sums = torch.stack([batches.mean(3), length * batches.var(3, correction=0)], 2)
    return dict(zip(BATCH_COLUMNS, measure_batches(BatchMoments(sums, length)), strict=True))


def test_rhat_is_the_split_one(device):
    x = autoregressive(4, 320, 6, phi=0.9) + torch.linspace(0, 1, 320)[:, None] * torch.arange(6)
    expected = plain_rhat(x.permute(2, 0, 1).reshape(6, 8, 160))
    torch.testing.assert_close(measured(x.to(device), 10)["r_hat"], expected)


@pytest.mark.parametrize("phi", [0, 0.5, 0.8, 0.95, 0.98])
def test_the_effective_size_is_an_autoregressions(phi):
    """At 0.98 the autocorrelation time is three batches, and plain batch means would be four times too hopeful."""
    sizes = measured(autoregressive(4, 1024, 300, phi=phi), 32)["ess_bulk"]
    assert sizes.median().item() == pytest.approx(4096 * (1 - phi) / (1 + phi), rel=0.15)


def test_a_constant_has_none_and_chains_stuck_apart_have_the_worst():
    x = torch.stack([torch.ones(4, 80), torch.arange(4.0)[:, None].expand(4, 80)], 2).double()
    found = measured(x, 10)
    assert found["r_hat"][0].isnan() and found["ess_bulk"][0].isnan()
    assert found["r_hat"][1] == math.inf and found["ess_bulk"][1] == 4
