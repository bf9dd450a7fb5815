"""A store that an earlier format left unfinished goes on to the draws that its own writer would have made.

Each store was stopped in the middle of a trajectory. Beside those of versions 1 to 3 lie the draws of the same run,
unbroken, from the same commit. Their writers did not refine steps, so refining is switched off. So few iterations do
not magnify another processor's rounding. A centred run of version 4 instead warms up again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.engine import Engine
from cobnut._inference.nuts import sampler
from cobnut._inference.run import raw_checkpoints
from tests.everything import correlated, two_modes
from tests.planted import planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = {"chains": 2, "warmup": 30, "draws": 6, "max_depth": 4, "seed": 1, "device": "cpu", "keep": "x"}
STORES = {
    "store-version-1-warming": {"engine": "batched", "metric": "dense"},
    "store-version-1-sampling": {"engine": "fused", "metric": "diagonal"},
    "store-version-3-warming": {"engine": "fused", "metric": "dense"},
}


def check_resumed_draws(name, folder):
    store = shutil.copytree(Path(__file__).with_name(name), folder / "store")
    assert not cn.load(store).complete
    with planted("allowed_halvings", "return 0;"):
        fit = cn.sample(correlated, store=store, resume=True, **OPTIONS, **STORES[name])
    np.testing.assert_allclose(fit["x"], np.load(Path(__file__).with_name(f"{name}.npy")), atol=1e-4)


@pytest.mark.slow_except("store-version-3-warming", "store-version-1-sampling")
@pytest.mark.parametrize("name", STORES)
def test_it_goes_on_as_its_writer_would_have(name, tmp_path):
    check_resumed_draws(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", STORES)
def test_the_order_of_the_fields_does_not_matter(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_STATE", sampler._STATE[::-1])
    check_resumed_draws(name, tmp_path)


def hierarchy_with_two_modes(m):
    two_modes(m)
    m.param("effects", D.Normal(0, m.param("tau", D.LogNormal(0, 1))), shape=2)


def centred_hierarchy(m):
    effects = m.param("effects", D.Normal(m.param("mu", D.Normal(0, 1)), m.param("tau", D.LogNormal(0, 0.3))), shape=3)
    m.observe("y", D.Normal(effects, torch.tensor([0.1, 1, 10])), torch.ones(3))


VERSION_4 = {"store-version-4-jumping": hierarchy_with_two_modes, "store-version-4-centred": centred_hierarchy}
OPTIONS_4 = {"chains": 2, "warmup": 100, "draws": 8, "max_depth": 3, "seed": 1, "device": "cpu", "keep": "effects"}


@pytest.mark.slow
@pytest.mark.parametrize("name", VERSION_4)
def test_version_4_keeps_its_draws_and_warms_up_again(name, tmp_path):
    store = shutil.copytree(Path(__file__).with_name(name), tmp_path / "store")
    before = cn.load(store)
    assert not before.complete and before["effects"].shape[1] == 2
    fit = cn.sample(VERSION_4[name], store=store, resume=True, **OPTIONS_4)
    assert fit.complete and torch.equal(fit["effects"][:, :2], before["effects"])
    assert fit["effects"].shape[1] == 8 and fit["effects"].ne(0).all() and fit.stats["n_steps"].gt(0).all()
    if name.endswith("centred"):  # The data pin the first effect to 1, within 0.1.
        assert (fit["effects"][..., 0] - 1).abs().max() < 0.5
    else:
        assert "between 2 peaks" in fit.choices["modes"]


@pytest.mark.slow
def test_a_chain_that_warms_up_again_to_a_short_step_rewrites_no_draws(tmp_path, monkeypatch):
    def with_a_short_step(engine, sound=Engine.run_warm_up):
        sound(engine)
        engine.chains.states["step_size"][0] /= 4

    monkeypatch.setattr(Engine, "run_warm_up", with_a_short_step)
    test_version_4_keeps_its_draws_and_warms_up_again("store-version-4-centred", tmp_path)


def test_it_cannot_be_given_a_goal(tmp_path):
    store = shutil.copytree(Path(__file__).with_name("store-version-3-warming"), tmp_path / "store")
    with pytest.raises(ValueError, match=r"ess is now 400\.0, and was None"):
        cn.sample(correlated, store=store, resume=True, ess=400, **OPTIONS, **STORES["store-version-3-warming"])


def test_that_check_rejects_two_fields_that_have_changed_places(tmp_path, monkeypatch):
    def swapped(*arguments, sound=raw_checkpoints._state):
        state = sound(*arguments)
        return state | {"step_size": state["first_energy"], "first_energy": state["step_size"]}

    monkeypatch.setattr(raw_checkpoints, "_state", swapped)
    with pytest.raises(AssertionError, match="Not equal"):
        check_resumed_draws("store-version-1-sampling", tmp_path)
