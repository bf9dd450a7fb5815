"""Chains that are slower than the rest in warm-up: in a neck, in a narrow mode, or late on their way in.

Another processor's rounding gives a seed other draws. So a planted bug must move a count or a mean over many chains,
and no test waits for one chain to cross a threshold.
"""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import engine
from cobnut._inference.warmup.pooled import unpooled
from tests.planted import planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def funnel(m):
    m.param("x", D.Normal(0, m.param("scale", D.Gamma(2.5, 2.5))), shape=10)


def slow_chains(device):
    fit = cn.sample(
        funnel, chains=3072, warmup=500, draws=10, seed=1, device=device, metric="diagonal", reparameterize=False
    )
    sizes = fit.stats["step_size"].mean(1)
    return (sizes < 0.55 * sizes.median()).sum()


@pytest.mark.slow
def test_most_chains_that_were_in_a_neck_come_to_the_usual_step(device):
    with planted("repeat_tuning"):
        before = slow_chains(device)
    assert before > 15 and slow_chains(device) < before / 2


@pytest.mark.slow_except("fused-cpu")
@pytest.mark.not_on_pocl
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
    options = {"chains": 1024, "warmup": 100, "draws": 10, "seed": 1, "device": device, "reparameterize": False}
    starts = 4 * torch.rand(1024, 4, generator=torch.Generator().manual_seed(1)) - 2
    options["init"] = {"x": starts[:, :3], "scale": starts[:, 3].exp()}  # The search would leave none to arrive late.
    cn.sample(far_and_narrow, **options)
    with planted("restart_estimators"):
        fit = cn.sample(far_and_narrow, **options)
    assert left_out[0] < 60 < left_out[1]  # About 7 chains are too late even so. With the bug, about 400 are.
    assert "metrics of their own" in fit.choices["metric"]


@pytest.mark.slow
def test_a_chain_comes_back_from_the_far_tail_of_a_logit():
    def model(m):
        m.param("x", D.Normal(0, 1), shape=200)
        logit = m.param("logit")
        m.add(-(logit.clamp(min=0) + (-logit.abs()).exp().log1p()) + logit / 2)

    for seed in range(4):  # At an even pace, it would be left beyond 1,000.
        fit = cn.sample(model, init={"logit": 3000.0}, warmup=200, draws=200, seed=seed)
        assert fit["logit"].median(1).values.abs().max() < 5
