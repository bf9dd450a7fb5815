"""`ess=` runs on until the answer is usable, or says why it stopped."""

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import draw_buffer
from cobnut._inference.engines.settings import Settings
from cobnut._inference.run import job
from cobnut._inference.run.goal import Goal
from tests.inference.run.test_store import assert_start_of, stop_after
from tests.results.builders import assert_same_draws, assert_same_fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = {"warmup": 100, "draws": 50, "seed": 1}
ON_CPU = SHORT | {"device": "cpu", "engine": "fused"}


def pair(m):
    a = m.param("a", D.Normal(0, 1))
    m.param("b", D.Normal(a, 0.5), shape=2)
    m.record("constant", 0 * a + 3)


def two_modes(m):
    m.param("w", D.Normal(0, 1))
    m.param("z", D.Mixture(D.Categorical(torch.tensor([0.5, 0.5])), [D.Normal(-2, 0.1), D.Normal(2, 0.1)]))


APART = {"init": {"z": torch.tensor([-2.0, -2, 2, 2])}}  # Chains with given starts never jump.


def is_usable(fit, ess):
    table = fit.summary().drop("constant", errors="ignore")
    return table[["ess_bulk", "ess_tail"]].min(axis=None) >= ess and table["r_hat"].max() <= 1.01


def length(fit):
    return fit.stats["lp"].shape[1]


@pytest.mark.slow_except("fused-cpu-1")
@pytest.mark.parametrize("thin", [1, 3])
def test_it_ends_usable_with_the_draws_of_a_plain_run(thin, runner):
    options = SHORT | runner | {"thin": thin}
    fit = cn.sample(pair, ess=900, **options)
    assert is_usable(fit, 900) and fit.complete and not fit.warnings and 50 < length(fit) < 2000
    assert not is_usable(cn.sample(pair, **options), 900)
    assert_same_draws(fit, cn.sample(pair, **options | {"draws": thin * length(fit)}))


def test_draws_is_the_least():
    assert length(cn.sample(pair, ess=10, **ON_CPU | {"draws": 3000})) == 3000
    assert length(cn.sample(pair, ess=1, **ON_CPU | {"draws": 1})) >= 20


def test_memory_grows_with_the_draws_and_not_with_the_limit():
    fit = cn.sample(pair, ess=900, max_draws=2**30, **ON_CPU)
    assert fit["a"].untyped_storage().nbytes() == 4 * length(fit) * 4 * 8


def test_a_run_with_no_memory_for_more_keeps_what_it_has(monkeypatch):
    monkeypatch.setattr(draw_buffer.DrawBuffer, "has_room_for", lambda self, kept: kept <= 100)
    fit = cn.sample(pair, ess=5000, **ON_CPU)
    assert length(fit) == 100 and "100 draws a chain, with no memory for more" in fit.warnings[0]


def test_slow_chains_are_told_how_far_to_go():
    with pytest.warns(UserWarning, match="max_draws=333 before reaching ess=5,000.*mix, but slowly"):
        fit = cn.sample(pair, ess=5000, max_draws=333, **ON_CPU)
    advised = int(fit.warnings[0].split("About max_draws=")[1].split()[0].replace(",", ""))
    assert length(fit) == 333 and fit.complete
    assert is_usable(cn.sample(pair, ess=5000, max_draws=2 * advised, **ON_CPU), 5000)


@pytest.mark.slow_in("w")
@pytest.mark.parametrize("keep", [None, "w"])
def test_chains_that_cannot_mix_stop_at_the_limit(keep):
    fit = cn.sample(two_modes, ess=400, max_draws=1500, keep=keep, **ON_CPU, **APART)
    assert length(fit) == 1500 and "The chains do not mix in z (" in fit.warnings[0]


def test_only_elements_that_vary_ask_for_more():
    goal, nan = Goal(400, 32_000), np.nan
    assert goal.shortfall(np.array([nan, 800]), np.array([nan, 1.002]), 1000) == 0.5
    assert goal.shortfall(np.array([nan, 800]), np.array([nan, 1.03]), 1000) == pytest.approx(3)
    assert goal.shortfall(np.array([nan]), np.array([nan]), 1000) <= 1
    settings = Settings(4, 100, 1000, 1, thin=3)
    assert [goal.next_draws(settings, each) for each in (1.01, 1.5, np.inf)] == [1260, 1650, 2010]


@pytest.mark.slow_except("fused-cpu-None")
@pytest.mark.parametrize("keep", [None, "a"])
@pytest.mark.not_on_pocl
def test_a_store_that_is_stopped_again_and_again_ends_the_same(keep, runner, tmp_path, monkeypatch):
    options = SHORT | runner | {"ess": 700, "keep": keep}
    whole, lengths, left = cn.sample(pair, **options), [], stop_after(monkeypatch, 1)
    while not (fit := cn.sample(pair, store=tmp_path, resume=True, **options)).complete:
        assert_start_of(partial := cn.load(tmp_path), whole)
        assert not partial.complete and "of at least" in partial.warnings[0]
        lengths.append(length(partial))
        left[0] = 7
    assert max(lengths) > 100
    assert_same_draws(fit, whole)
    assert fit.warnings == whole.warnings
    assert_same_fit(cn.load(tmp_path), fit)
    for change in {"ess": None}, {"ess": 800}, {"max_draws": 5000}:
        with pytest.raises(ValueError, match=f"Cannot resume.*{next(iter(change))} is now"):
            cn.sample(pair, store=tmp_path, resume=True, **options | change)


@pytest.mark.parametrize("is_stored", [False, True])
def test_ctrl_c_in_a_check_keeps_the_draws(is_stored, tmp_path, monkeypatch):
    def interrupted(kept, *arguments, sound=job.Elements):
        if kept.draws["a"].shape[1] > 50:
            raise KeyboardInterrupt
        return sound(kept, *arguments)

    options = ON_CPU | {"ess": 900} | ({"store": tmp_path, "resume": True} if is_stored else {})
    with monkeypatch.context() as patch:
        patch.setattr(job, "Elements", interrupted)
        fit = cn.sample(pair, **options)
    assert not fit.complete and length(fit) == 100 and "interrupted" in fit.warnings[0]
    assert_start_of(fit, whole := cn.sample(pair, **options))
    assert is_usable(whole, 900)


def test_one_progress_bar_follows_the_run(capsys):
    fit = cn.sample(pair, ess=900, progress=True, **ON_CPU)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"to {length(fit):,} draws" in line and "100%" in line


@pytest.mark.parametrize(
    "options",
    [{"ess": 0}, {"ess": -1}, {"ess": True}, {"ess": "400"}, {"ess": np.nan}, {"ess": np.inf}, {"max_draws": 0.5}],
    ids=str,
)
def test_bad_options_are_refused(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}={value!r} is not possible"):
        cn.sample(pair, **options)


def test_the_limit_binds_only_with_ess():
    with pytest.raises(ValueError, match="max_draws=40 is less than draws=50"):
        cn.sample(pair, ess=400, max_draws=40, **ON_CPU)
    assert length(cn.sample(pair, max_draws=40, **ON_CPU)) == 50
