"""Gamma, beta and Dirichlet draws, from the smallest concentrations to the largest."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import cobnut as cn
from tests.random.samplers import both_precisions, repeated
from tests.statistics import THRESHOLD, assert_distributed, assert_mean

COUNT = 200_000


def log_gamma_cdf(a):
    """Far to the left, where exp underflows, the CDF is its series' first term."""
    return lambda y: np.where(
        y < -40, np.exp(a * y.clip(max=0) - special.gammaln(a + 1)), special.gammainc(a, np.exp(y))
    )


def assert_share(happened, chance):
    result = stats.binomtest(int(happened.sum()), happened.numel(), chance)
    assert result.pvalue > THRESHOLD, f"wrong share: {result}"


@both_precisions
@pytest.mark.parametrize("a", [0.15, 0.999, 1, 1.5, 12, 1e3, 1e7])
def test_gamma(a, dtype, device):
    assert_distributed(cn.random.gamma(repeated(a, COUNT, device, dtype), key=1), stats.gamma(a).cdf)


@both_precisions
@pytest.mark.parametrize("a", [1e-30, 1e-5, 0.01, 0.5, 40])
def test_log_gamma(a, dtype, device):
    assert_distributed(cn.random.log_gamma(repeated(a, COUNT, device, dtype), key=1), log_gamma_cdf(a))


def test_a_huge_concentration_keeps_its_variance(device):
    draws = cn.random.gamma(repeated(1e22, COUNT, device, torch.float64), key=1)
    assert_distributed((draws - 1e22) / 1e11, stats.norm.cdf)


@both_precisions
def test_both_far_tails_of_the_gamma(dtype, device):
    draws = cn.random.gamma(repeated(1.2, 20 * COUNT, device, dtype), key=1)
    assert_share(draws < stats.gamma(1.2).ppf(1e-4), 1e-4)
    assert_share(draws > stats.gamma(1.2).isf(1e-4), 1e-4)


@both_precisions
@pytest.mark.parametrize("a, b", [(0.5, 0.5), (0.2, 4), (1, 1), (3, 3), (5, 1e5), (1e5, 2e5)])
def test_beta(a, b, dtype, device):
    draws = cn.random.beta(repeated([a], COUNT, device, dtype), b, key=1)
    assert_distributed(draws, stats.beta(a, b).cdf)


@both_precisions
@pytest.mark.parametrize("a", [0.01, 1e-3, 1e-5, 1e-30])
def test_a_tiny_beta_goes_to_the_ends(a, dtype, device):
    draws = cn.random.beta(repeated(a, COUNT, device, dtype), 2 * a, key=1)
    assert_share((draws > 0.4) & (draws < 0.6), 2 * a / 3 * np.log(1.5**2))
    assert_share(draws > 0.5, stats.beta(a, 2 * a).sf(0.5))


@pytest.mark.slow
@both_precisions
@pytest.mark.parametrize("parts", [2, 3, 16, 255, 600])
def test_dirichlet_marginals(parts, dtype, device):
    a = torch.linspace(0.4, 5, parts).tolist()
    draws = cn.random.dirichlet(repeated(a, 2_000_000 // max(parts, 20), device, dtype), key=1).double()
    assert (draws.sum(-1) - 1).abs().max() < 20 * torch.finfo(dtype).eps
    assert_distributed(draws[:, 0], stats.beta(a[0], sum(a[1:])).cdf)
    assert_distributed(draws[:, -1] / (draws[:, -1] + draws[:, 0]), stats.beta(a[-1], a[0]).cdf)


@pytest.mark.slow_in("600")
@both_precisions
@pytest.mark.parametrize("parts", [3, 600])
@pytest.mark.parametrize("scale", [1e-6, 1e-30])
def test_a_tiny_dirichlet_goes_to_the_corners(scale, parts, dtype, device):
    a = [scale] + [3 * scale / (parts - 1)] * (parts - 1)
    draws = cn.random.dirichlet(repeated(a, 600_000 // parts, device, dtype), key=1)
    assert (draws.amax(-1) > 0.49).all()
    assert_share(draws[:, 0] > 0.5, 1 / 4)


def test_the_checks_reject_planted_bugs():
    a = repeated(1e-3, COUNT, "cpu", torch.float32)
    with pytest.raises(AssertionError, match="wrong distribution"):
        assert_distributed(cn.random.gamma(a * 1500, key=1) * 1.02, stats.gamma(1.5).cdf)
    with pytest.raises(AssertionError, match="wrong distribution"):  # Not drawn in log space.
        assert_distributed(cn.random.gamma(a, key=1).log(), log_gamma_cdf(1e-3))
    first, second = (cn.random.gamma(a, key=key) for key in (1, 2))
    with pytest.raises(AssertionError, match="wrong share"):
        assert_share((first / (first + second) - 0.5).abs() < 0.1, 4.049e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_draws_stay_inside_the_support(dtype, device):
    limits = torch.finfo(dtype)
    a = repeated([0, limits.tiny, 1e-3, 1, 1e3, limits.max / 4], 2000, device, dtype)
    gammas, betas = cn.random.gamma(a, key=1), cn.random.beta(a[..., None], a[:, None], key=1)
    assert gammas.dtype == dtype and (gammas > 0).all() and gammas.isfinite().all()
    for draws in (betas, cn.random.dirichlet(a, key=1), cn.random.dirichlet(a[:20].repeat(1, 100), key=1)):
        assert draws.dtype == dtype and (draws > 0).all() and (draws < 1).all()
    assert (cn.random.dirichlet(a[..., None], key=1) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_the_float32_draw(dtype, device):
    a = repeated(2, 64 * 1000, device, dtype).view(64, -1)
    for sampler, parameters, mean in (
        (cn.random.gamma, (a,), 2),
        (cn.random.beta, (a, a), 0.5),
        (cn.random.binomial, (20 * a, a / 4), 20),
        (cn.random.poisson, (a,), 2),
    ):
        draws = sampler(*parameters, key=1)
        rounded = sampler(*(each.float() for each in parameters), key=1).to(dtype)
        assert (draws != rounded).float().mean() < 1e-3  # Those that would round to an end of the support.
        assert_mean(draws, mean, 0.02)
