"""The drift diffusion model, against its series summed in high precision, and its closed forms."""

import math

import mpmath as mp
import pytest
import torch

from cobnut import distributions as D
from tests.distributions.harness import double


def by_modes(boundary, delay, bias, drift, value):
    """Feller's series."""
    start, drift = (1 - mp.mpf(bias), -drift) if value > 0 else (mp.mpf(bias), drift)
    time = abs(mp.mpf(value)) - delay
    terms = (k * mp.exp(-((k * mp.pi / boundary) ** 2) * time / 2) * mp.sin(k * mp.pi * start) for k in range(1, 400))
    return mp.log(mp.pi / boundary**2 * mp.fsum(terms)) - drift * boundary * start - drift**2 * time / 2


@pytest.mark.parametrize("value", [0.26, 0.5, 1.1, 1.2, 30.0, -0.3, -2.0])
def test_the_density_at_short_and_long_times(value, device):
    with mp.workdps(80):
        expected = float(by_modes(1.5, 0.25, 0.375, 0.75, value))
    assert D.Wiener(*double([1.5, 0.25, 0.375, 0.75], device=device)).log_prob(value).item() == pytest.approx(
        expected, 1e-11
    )


@pytest.mark.parametrize(("drift", "is_right"), [(0.75, True), (1.75, False)])
def test_draws_have_the_chance_and_the_mean_time_of_gamblers_ruin(drift, is_right, device):
    torch.manual_seed(1)
    draws = D.Wiener(*double([1.5, 0.25, 0.375, drift], device=device)).sample((2_500,))
    chance = math.expm1(-2 * 0.75 * 1.5 * 0.375) / math.expm1(-2 * 0.75 * 1.5)
    errors = torch.stack([(draws > 0).double() - chance, draws.abs() - 0.25 - 1.5 * (chance - 0.375) / 0.75])
    score = (errors.mean(1) / errors.std(1) * 50).abs().max()
    assert score < 4.5 if is_right else score > 12
