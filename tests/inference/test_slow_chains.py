"""Chains that end warm-up with a far shorter step than the rest."""

from unittest import mock

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference import engine
from cobnut._runtime import kernel_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def funnel(m):
    m.param("x", D.Normal(0, m.param("scale", D.Gamma(2.5, 2.5))), shape=10)


def slow_chains(device):
    fit = cn.sample(funnel, chains=2048, warmup=500, draws=10, seed=1, device=device, metric="diagonal")
    sizes = fit.stats["step_size"].mean(1)
    return (sizes < 0.55 * sizes.median()).sum()


def test_most_chains_that_were_in_a_neck_come_to_the_usual_step(device):
    def without_repeats(*names):
        return kernel_source(*names).replace("repeat_tuning(c, s);", ";")

    with mock.patch.object(engine, "kernel_source", without_repeats):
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
