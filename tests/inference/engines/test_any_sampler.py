"""The engines run a sampler that is not NUTS, and keep its state by name."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference import engines
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.chains import SharedArray
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.engines.sampler import NEVER, Sampler, Statistic, WarmUp
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.state import Field
from cobnut._inference.run.driver import drive
from cobnut._inference.run.progress_bar import progress_bar
from cobnut._runtime import open_target, parse_device
from tests.inference.engines.metropolis import METROPOLIS
from tests.statistics import assert_distributed

ON_CPU = {"engine": "fused", "device": "cpu"}


def skewed(m):
    m.param("x", D.Normal(1, m.param("rate", D.Gamma(5, 4)).rsqrt()))


def start(sampler, runner, starts=None, **lengths):
    traced, kind = TracedModel(skewed, None, torch.float64), {"fused": FusedEngine, "batched": BatchedEngine}
    settings = Settings(**{"chains": 3, "warmup": 10, "draws": 30, "seed": 1} | lengths)
    target = open_target(parse_device(runner["device"]))
    return kind[runner["engine"]](traced, target, settings, sampler, list(traced.shapes), starts)


def finish(engine, chunk=50):
    while not engine.progress().finished:
        engine.advance(chunk)
    return [{name: each.cpu() for name, each in group.items()} for group in engine.results()]


def check_posterior(sampler, runner):
    values, statistics = finish(start(sampler, runner, chains=4000, warmup=150, draws=3, thin=3))
    assert_distributed(values["rate"], stats.gamma(5, scale=1 / 4).cdf)
    assert_distributed((values["x"] - 1) * values["rate"].sqrt(), stats.norm.cdf)
    assert list(statistics) == ["lp", "accepted"] and 0.2 < statistics["accepted"].double().mean() < 0.6


def test_metropolis_has_the_posterior(runner):
    check_posterior(METROPOLIS, runner)


def test_that_check_rejects_a_sampler_that_never_goes_downhill():
    greedy = dataclasses.replace(METROPOLIS, source="#define uniform(high, low) 1\n" + METROPOLIS.source)
    with pytest.raises(AssertionError, match="wrong distribution"):
        check_posterior(greedy, ON_CPU)


def test_it_starts_where_it_is_told(runner):
    values, _ = finish(start(METROPOLIS, runner, torch.tensor([0.0, 7.0]), warmup=0, draws=1))
    assert values["rate"].flatten().tolist() == [1] * 3 and values["x"].flatten().tolist() == [7] * 3


def test_a_checkpoint_outlives_a_change_in_the_declarations(runner):
    whole, stopped = finish(start(METROPOLIS, runner), chunk=1), start(METROPOLIS, runner)
    stopped.advance(7)
    stopped.progress()
    changed = dataclasses.replace(
        METROPOLIS,
        state=[Field("wide", "extra", start=2.5), *reversed(METROPOLIS.state)],
        stored_vectors={"other": 2, "draw": 1},
        statistics=[*METROPOLIS.statistics, Statistic("extra", torch.float64, "c->extra")],
    )
    resumed = start(changed, runner)
    resumed.restore(*stopped.checkpoint())
    values, statistics = finish(resumed)
    assert (statistics.pop("extra") == 2.5).all()
    torch.testing.assert_close([values, statistics], whole, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"holds 'state\.extra', which this sampler does not have"):
        start(METROPOLIS, runner).restore(*resumed.checkpoint())


class Averaging(WarmUp):
    """Tells all chains their mean log density after five iterations."""

    def __init__(self):
        self.next_sync, self.mean, self.arrays = 5, 0.0, {"mean": SharedArray("const wide", (1,))}

    def synchronise(self, chains):
        assert (chains.states["iteration"] == 5).all()
        self.next_sync, self.mean = NEVER, float(chains.states["log_density"].mean())

    def upload(self, chains):
        chains.write("mean", torch.tensor([self.mean], dtype=torch.float64))

    def state(self):
        return super().state() | {"mean": self.mean}

    def restore(self, state):
        super().restore(state)
        self.mean = state["mean"]


def adapting(warm_up):
    class Adapting(Sampler):
        def warm_up(self, settings, layout, target):
            return warm_up()

    statistics = [*METROPOLIS.statistics, Statistic("mean", torch.float64, "s->mean[0]")]
    return Adapting(**vars(METROPOLIS) | {"statistics": statistics})


def test_a_warm_up_meets_every_chain_and_speaks_to_all(runner):
    _, found = finish(start(adapting(Averaging), runner, warmup=0))
    assert (found["mean"][:, :5] == 0).all()
    np.testing.assert_allclose(found["mean"][:, 5:], found["lp"][:, 4].mean())


def after_steps(sampler, steps):
    engine = start(sampler, ON_CPU)
    for _ in range(steps):
        engine.advance(1)
        engine.progress()
    return engine


def test_a_warm_up_goes_on_from_a_checkpoint():
    sampler = adapting(Averaging)
    resumed = start(sampler, ON_CPU)
    resumed.restore(*after_steps(sampler, 8).checkpoint())
    torch.testing.assert_close(finish(resumed), finish(start(sampler, ON_CPU)), rtol=0, atol=0)


def test_a_warm_up_may_change_the_states():
    class Freezing(Averaging):
        def synchronise(self, chains):
            self.next_sync, chains.states["log_density"] = NEVER, np.inf

    assert not finish(start(adapting(Freezing), ON_CPU))[1]["accepted"].any()


@pytest.mark.parametrize("method", ["synchronise", "restore"])
def test_a_warm_up_that_would_hold_the_chains_for_ever_is_refused(method):
    sampler = adapting(type("Forgetful", (Averaging,), {method: lambda self, argument: None}))
    with pytest.raises(RuntimeError, match=f"Forgetful.{method} left next_sync at 5"):
        start(sampler, ON_CPU).restore(*after_steps(sampler, 8).checkpoint())


def test_a_checkpoint_holds_no_draws():
    resumed = start(METROPOLIS, ON_CPU)
    resumed.restore(*after_steps(METROPOLIS, 12).checkpoint())
    with pytest.raises(RuntimeError, match="not in this engine"):
        finish(resumed)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"stored_vectors": {"position": 1}}, ValueError, "two vectors called 'position'"),
        ({"state": [Field("real", "scale")]}, ValueError, "Field 'scale' has type 'real'"),
        ({"source": "\nnonsense"}, RuntimeError, "sampler:2"),
    ],
)
def test_a_slip_in_the_declarations_is_named(change, error, message):
    with pytest.raises(error, match=message):
        start(dataclasses.replace(METROPOLIS, **change), ON_CPU)


def test_the_progress_bar_needs_no_field_of_nuts(capsys):
    engine = start(METROPOLIS, ON_CPU)
    with progress_bar(engine.settings, shown=True) as show:
        drive(engine, show)
    assert "100%" in capsys.readouterr().err


def test_the_engines_do_not_speak_of_nuts():
    for path in Path(engines.__file__).parent.glob("*.*"):
        assert not re.search(r"(?i)\bnuts\b|momentum|leapfrog|max_depth|step_size", path.read_text()), path.name
