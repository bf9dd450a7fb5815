"""Chains that are slower than the rest in warm-up: in a neck, late on their way in, stuck, or on a ridge.

Another processor's rounding gives a seed other draws. So a planted bug must move a count or a mean over many chains,
and no test waits for one chain to cross a threshold.
"""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import engine
from cobnut._inference.warmup import strays
from cobnut._inference.warmup.pooled import unpooled
from tests.planted import planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@contextlib.contextmanager
def watching_regions():
    """Gives a list with an item for each chain at each search for strays: its log density, then the least and the most
    log mass that its region can hold."""
    seen, find_strays = [], strays.find_strays

    def watched(regions, dim):
        base = regions.log_density + dim * math.log(2 * math.pi * math.e) / 2
        seen.extend(zip(regions.log_density, base + regions.least_entropy, base + regions.most_entropy, strict=True))
        return find_strays(regions, dim)

    with mock.patch.object(strays, "find_strays", watched):
        yield seen


def funnel(m):
    m.param("x", D.Normal(0, m.param("scale", D.Gamma(2.5, 2.5))), shape=10)


def slow_chains(device):
    fit = cn.sample(funnel, chains=3072, warmup=500, draws=10, seed=1, device=device, metric="diagonal")
    sizes = fit.stats["step_size"].mean(1)
    return (sizes < 0.55 * sizes.median()).sum()


@pytest.mark.slow
def test_most_chains_that_were_in_a_neck_come_to_the_usual_step(device):
    with planted("repeat_tuning"):
        before = slow_chains(device)
    assert before > 15 and slow_chains(device) < before / 2


@pytest.mark.slow_except("fused-cpu")
def test_a_chain_in_a_narrow_mode_keeps_its_own(runner):
    def model(m):
        x = m.param("x", shape=3)
        m.add(torch.logaddexp(D.Normal(-30, 1).log_prob(x).sum(), D.Normal(30, 0.2).log_prob(x).sum()))

    starts = torch.tensor([-30.0] * 14 + [30.0] * 2)[:, None].expand(16, 3)
    fit = cn.sample(model, chains=16, warmup=300, draws=300, seed=1, init={"x": starts}, **runner)
    sizes = fit.stats["step_size"].cpu()
    assert "kept diagonal metrics" not in fit.choices["metric"]
    assert sizes[14:].max() < 0.4 * sizes.median() and not fit.stats["diverging"].any()
    assert fit["x"][14:].std().item() == pytest.approx(0.2, rel=0.1)


@pytest.mark.slow
def test_chains_that_arrive_late_in_a_short_warm_up_join_the_pool(device, monkeypatch):
    def far_and_narrow(m):
        m.param("x", D.Normal(torch.tensor([1.0, -3, 5]), m.param("scale", D.LogNormal(-7, 0.1))), shape=3)

    def noting_the_unpooled(self):
        left_out.append(len(unpooled(self.chains)))
        return results(self)

    left_out, results = [], engine.Engine.results
    monkeypatch.setattr(engine.Engine, "results", noting_the_unpooled)
    options = {"chains": 1024, "warmup": 100, "draws": 10, "seed": 1, "device": device}
    cn.sample(far_and_narrow, **options)
    with planted("restart_estimators"):
        fit = cn.sample(far_and_narrow, **options)
    assert left_out[0] < 8 < left_out[1]  # About one chain in 4,000 is too late even so. With the bug, one in 25 is.
    assert "metrics of their own" in fit.choices["metric"]


def fit_beside_a_spike(log_density, size=8, chains=64, **options):
    """Starts fall into a round, narrow mode of mass 1, and into one with this density, where `side` is positive."""

    def model(m):
        side, x = m.param("side"), m.param("x", shape=size)
        spike = D.Normal(-3, 0.1).log_prob(side) + D.Normal(0, 0.1).log_prob(x).sum()
        m.add(torch.logaddexp(spike, D.Normal(5, 0.1).log_prob(side) + log_density(x)))

    return cn.sample(model, chains=chains, draws=10, seed=1, **options)


def chains_outside_the_spike(fit):
    return (fit["side"][:, 0] > 1).sum()


def has_moved_chains(fit):
    return any("settled in another mode" in warning for warning in fit.warnings)


def ridge(x, length=1000):
    across = x.sum() / 8**0.5
    along = (across**2 - x.square().sum()) / (2 * length**2) - 7 * math.log(length * math.sqrt(2 * math.pi))
    return D.Normal(0, 0.01).log_prob(across) + along


def ripples(x):
    return (D.Normal(0, 10).log_prob(x) + 2 * torch.cos(3 * x) - torch.tensor(2.0).i0().log()).sum()


@pytest.mark.slow
def test_a_ridge_with_half_the_mass_keeps_the_chains_that_cannot_cross_it(device):
    fit = fit_beside_a_spike(ridge, chains=96, device=device)
    assert chains_outside_the_spike(fit) > 5 and not has_moved_chains(fit)
    with planted("was_cut_short", "return c->diverged;"):
        assert has_moved_chains(fit_beside_a_spike(ridge, chains=96, device=device))


@pytest.mark.slow
def test_ripples_with_half_the_mass_keep_the_chains_that_they_turn_early(device):
    def median_bound_on_their_log_mass():
        with watching_regions() as seen:
            fit_beside_a_spike(ripples, size=6, chains=256, device=device)
        return np.median([most for log_density, _, most in seen if log_density < -5])

    fit = fit_beside_a_spike(ripples, size=5, device=device)
    assert chains_outside_the_spike(fit) > 5 and not has_moved_chains(fit)
    # The truth is 0. The bound is -0.2 ± 0.4, and with the two bugs it is -10.6 and -5.4.
    assert median_bound_on_their_log_mass() > -2.8
    for bug in planted("widest_variance", "return measured;"), mock.patch.object(strays, "WIDTH_FACTOR", 1):
        with bug:
            assert median_bound_on_their_log_mass() < -2.8


@pytest.mark.slow
def test_a_mode_with_half_the_mass_keeps_the_chains_that_diverge_at_its_walls(device):
    def corner(x):
        return torch.where(x.min() > -2, (-(x + 2) / 30 - math.log(30)).sum(), -1e5)

    assert chains_outside_the_spike(fit_beside_a_spike(corner, size=30, device=device)) > 32
    with planted("was_cut_short", "return c->reached_limit;"):
        assert chains_outside_the_spike(fit_beside_a_spike(corner, size=30, device=device)) < 16


@pytest.mark.slow
@pytest.mark.parametrize("length, log_weight", [(0.3, -40), (100, -200)])
def test_chains_leave_a_ridge_of_no_mass_in_a_short_warm_up(length, log_weight, device):
    def chains_on_it(warmup):
        fit = fit_beside_a_spike(lambda x: ridge(x, length) + log_weight, chains=160, warmup=warmup, device=device)
        return chains_outside_the_spike(fit)

    assert chains_on_it(100) > 5  # Too short to look for strays.
    assert chains_on_it(200) == 0


@pytest.mark.slow
def test_no_part_of_a_funnel_is_taken_for_a_mode_of_no_mass(device):
    def deep_funnel(m):
        m.param("x", D.Normal(0, m.param("scale", D.LogNormal(0, 1.5))), shape=19)

    def fit_and_overstatements():
        """The whole mass is 1, so a region that claims at least e² is wrong."""
        with watching_regions() as seen:
            fit = cn.sample(deep_funnel, chains=64, draws=10, seed=1, device=device)
        return fit, sum(least > 2 for _, least, _ in seen)

    fit, overstatements = fit_and_overstatements()
    assert not has_moved_chains(fit) and overstatements == 0
    with planted("begin_measured_draws", "add_to_estimator(v, !c->foreground, ++c->background_count);"):
        # The spread is then of more draws than the density.
        assert fit_and_overstatements()[1] > 4
