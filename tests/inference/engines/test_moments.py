"""The running moments of the parameters that `keep=` drops."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.run.choices import start_engine
from cobnut._inference.run.driver import drive
from cobnut._runtime import parse_device
from tests.inference.run.test_goal import APART, two_modes
from tests.inference.run.test_store import stop_after

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def hierarchy(m):
    m.param("weights", D.Dirichlet(torch.ones(3)))
    m.param("effect", D.Normal(5, m.param("tau", D.LogNormal(0, 0.3))), shape=40)


def started(names, draws, runner, dtype):
    traced = TracedModel(hierarchy, None, dtype, may_centre=True)
    settings = Settings(3, 60, draws, 1, thin=2, may_extend=True, batches=8)
    device = parse_device(runner["device"])
    return start_engine(traced, settings, NutsSettings(), names, None, device, runner["engine"], "diagonal")[0]


@pytest.mark.slow_except("fused-cpu-dtype0", "batched-cpu-dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.not_on_pocl
def test_they_are_those_of_the_draws_in_the_models_terms(dtype, runner):
    """The engine computes its row in the same order for both, so that even the rounding is the same."""
    kept, engine = started(["tau", "weights", "effect"], 600, runner, dtype), started(["tau"], 74, runner, dtype)
    drive(kept)
    values = kept.results()[0]
    dropped = torch.cat([values["weights"], values["effect"]], 2).double().cpu()
    for draws, length in (74, 5), (80, 5), (86, 10), (150, 10), (600, 40):
        engine.extend(draws)
        drive(engine)
        moments = engine.dropped_moments()
        assert moments.length == length and moments.sums.shape == (3, draws // 2 // length, 2, 43)
        batches = (dropped.sign() * dropped.abs().log1p())[:, : draws // 2].unfold(1, length, length)
        expected = torch.stack([batches.mean(3), length * batches.var(3, correction=0)], 2)
        torch.testing.assert_close(moments.sums.cpu(), expected, rtol=1e-9, atol=1e-12)
        assert torch.equal(engine.results()[0]["tau"], values["tau"][:, : draws // 2])
    assert kept.dropped_moments() is None


@pytest.mark.slow_except("fused-cpu")
def test_a_dropped_parameter_that_does_not_converge_is_named(runner, tmp_path, monkeypatch):
    options = {"warmup": 100, "draws": 500, "seed": 1, "keep": "w"} | runner
    fit = cn.sample(two_modes, **options, **APART)
    for words in "R-hat is above", "(ESS)":
        (warning,) = (each for each in fit.warnings if words in each)
        assert " z (" in warning and ", not kept)" in warning
    together = cn.sample(two_modes, **options | {"draws": 2000}, init={"z": 2.0})
    assert list(fit) == ["w"] and not together.warnings
    left = stop_after(monkeypatch, 1)
    while not (stored := cn.sample(two_modes, store=tmp_path, resume=True, **options, **APART)).complete:
        left[0] = 15
    assert stored.warnings == fit.warnings


@pytest.mark.slow
def test_a_dropped_parameter_with_no_prior_may_be_improper():
    def model(m):
        m.param("w", D.Normal(0, 1))
        m.param("free", shape=2)

    fit = cn.sample(model, warmup=100, draws=200, seed=1, keep="w", device="cpu")
    assert "may be improper: free[" in fit.warnings[0] and "(not kept)" in fit.warnings[0]
