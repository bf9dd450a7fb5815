"""Chains that are slower than the rest in warm-up: in a neck, late on their way in, stuck, or on a ridge."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference import engine
from cobnut._runtime import kernel_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def planted(old, new):
    def source(*names):
        return kernel_source(*names).replace(old, new)

    return mock.patch.object(engine, "kernel_source", source)


def funnel(m):
    m.param("x", D.Normal(0, m.param("scale", D.Gamma(2.5, 2.5))), shape=10)


def slow_chains(device):
    fit = cn.sample(funnel, chains=2048, warmup=500, draws=10, seed=1, device=device, metric="diagonal")
    sizes = fit.stats["step_size"].mean(1)
    return (sizes < 0.55 * sizes.median()).sum()


def test_most_chains_that_were_in_a_neck_come_to_the_usual_step(device):
    with planted("repeat_tuning(c, s);", ";"):
        before = slow_chains(device)
    assert before > 15 and slow_chains(device) < before / 2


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


def test_chains_that_arrive_late_in_a_short_warm_up_join_the_pool(device):
    def far_and_narrow(m):
        m.param("x", D.Normal(torch.tensor([1.0, -3, 5]), m.param("scale", D.LogNormal(-7, 0.1))), shape=3)

    def leaves_some_out():
        fit = cn.sample(far_and_narrow, chains=256, warmup=100, draws=10, seed=1, device=device)
        return "metrics of their own" in fit.choices["metric"]

    assert not leaves_some_out()
    with planted("restart_estimators(c, v);", ";"):
        assert leaves_some_out()


def beside_a_ridge(log_weight):
    """A round mode, and a far lower one that is 10,000 times as long as it is thin. Starts fall into both."""

    def model(m):
        side, x = m.param("side"), m.param("x", shape=8)
        across = x.sum() / 8**0.5
        along = (across**2 - x.square().sum()) / 2e4 - 7 * math.log(100 * math.sqrt(2 * math.pi))
        ridge = D.Normal(5, 0.1).log_prob(side) + D.Normal(0, 0.01).log_prob(across) + along
        m.add(
            torch.logaddexp(D.Normal(-3, 0.1).log_prob(side) + D.Normal(0, 0.1).log_prob(x).sum(), ridge + log_weight)
        )

    return model


def on_the_ridge(log_weight, warmup, device):
    fit = cn.sample(beside_a_ridge(log_weight), chains=64, warmup=warmup, draws=10, seed=1, device=device)
    return int((fit["side"][:, 0] > 1).sum())


@pytest.mark.parametrize("warmup", [200, 1000])
def test_a_ridge_with_half_the_mass_keeps_the_chains_that_cannot_cross_it(warmup, device):
    assert 5 < on_the_ridge(0, warmup, device) < 32
    with planted("upper + unseen", "upper"):
        assert on_the_ridge(0, warmup, device) == 0


def test_chains_on_a_ridge_of_no_mass_leave_it_and_hold_nobody_up(device, monkeypatch):
    def noting_steps(self, states, pooled):
        steps.append(states[:, 3].copy())
        meet(self, states, pooled)

    steps, meet = [], engine.Engine._meet
    monkeypatch.setattr(engine.Engine, "_meet", noting_steps)
    assert on_the_ridge(-200, 200, device) == 0
    assert steps[-1].max() < 10 * np.median(steps[-1])
