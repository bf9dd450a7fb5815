"""It has no argument with a gradient, which the checks of the other families need."""

import numpy as np
import pytest
import torch
from scipy import stats

from cobnut import distributions as D
from tests.distributions.harness import double


@pytest.mark.parametrize("urn", [(6, 8, 11), (6, 3, 4), (300, 500, 700)])
def test_its_masses_tails_and_draws_are_scipys(urn, device):
    ours, theirs = D.Hypergeometric(*double(urn, device=device)), stats.hypergeom(sum(urn[1:]), urn[1], urn[0])
    counts = np.arange(*theirs.support())
    for method, expected in (("log_prob", theirs.logpmf), ("log_cdf", theirs.logcdf), ("log_survival", theirs.logsf)):
        found = getattr(ours, method)(double(counts, device=device))
        np.testing.assert_allclose(found.cpu(), expected(counts), rtol=1e-9, atol=1e-10)
    torch.manual_seed(1)
    draws = ours.sample((20_000,))
    assert abs(draws.mean() - theirs.mean()) < 0.04 * theirs.std()
    assert draws.var().item() == pytest.approx(theirs.var(), rel=0.05)  # With replacement it is a third larger or more.
