"""Posteriors with several modes, whose weights are known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.engine import Engine
from cobnut._inference.starts.ends import Ends
from cobnut._inference.starts.modes import TableShape, survey
from tests.planted import planted
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def has_warning(fit, words):
    return any(words in warning for warning in fit.warnings)


def mixture(weights, *parts):
    return D.Mixture(D.Categorical(torch.tensor(weights)), list(parts))


def three_shapes(m):
    """The modes differ in width and in correlation, and a wide nuisance lies between them in memory."""
    locs, scales, correlations = [[-8.0, 0], [0, 9], [30, 30]], [0.2, 1, 0.5], [0.9, -0.9, 0]
    parts = [
        D.MultivariateNormal(torch.tensor(loc), scale**2 * torch.tensor([[1, r], [r, 1.0]]))
        for loc, scale, r in zip(locs, scales, correlations, strict=True)
    ]
    m.param("nuisance", D.Gamma(3, 0.01), shape=3)
    x = m.param("x", mixture([0.1, 0.3, 0.6], *parts))
    m.record("is_in", torch.stack([x[0] < -5, (x[0] > -5) & (x[0] < 15), x[0] > 15]).to(x.dtype))


def check_three_shapes(**options):
    fit = cn.sample(three_shapes, chains=16, draws=500, seed=1, **options)
    assert_mean(fit["is_in"], [0.1, 0.3, 0.6], largest_error=0.02)
    assert_mean(fit["nuisance"], 300, largest_error=5)
    return fit


@pytest.mark.slow_except("fused-cpu-dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_modes_get_their_weights_and_the_fit_says_so(runner, dtype):
    fit = check_three_shapes(dtype=dtype, **runner)
    (warning,) = fit.warnings
    assert "several modes, which differ most in 'x'" in warning and "are their probabilities" in warning
    assert "between 3 peaks" in fit.choices["modes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "factor", ["return log(from[CHANCE] / to[CHANCE]);", "return to[LOG_VOLUME] - from[LOG_VOLUME];"]
)
def test_that_check_rejects_a_jump_without_its_determinant_or_its_odds(factor):
    with planted("log_jump_factor", factor), pytest.raises(AssertionError, match="wrong mean"):
        check_three_shapes()


@pytest.mark.slow
def test_jumps_are_exact_where_the_modes_overlap_and_are_not_normal():
    def model(m):
        m.param("x", mixture([0.5, 0.5], D.StudentT(3, 0, 0.1), D.StudentT(3, 1.5, 1.0)))

    def check():
        x = cn.sample(model, chains=64, draws=8000, seed=1)["x"]
        at = np.array([-0.3, -0.1, 0, 0.3, 1, 3])
        expected = (stats.t.cdf(at, 3, 0, 0.1) + stats.t.cdf(at, 3, 1.5, 1)) / 2
        assert_mean((x[..., None] < torch.tensor(at)).double(), expected, largest_error=0.003)

    check()
    with planted("is_reversible_jump", "return 1;"), pytest.raises(AssertionError, match="wrong mean"):
        check()


@pytest.mark.slow
def test_one_chain_finds_a_small_far_mode():
    fit = cn.sample(
        lambda m: m.param("x", mixture([0.95, 0.05], D.Normal(0, 1), D.Normal(1e4, 0.01))), chains=1, draws=8000, seed=1
    )
    assert (fit["x"] > 100).double().mean().item() == pytest.approx(0.05, abs=0.02)


@pytest.mark.slow
def test_two_modes_among_many_coordinates(device):
    def model(m, y):
        level = m.param("level", D.Normal(0, 1), shape=len(y))
        m.observe("y", D.Normal(level, 1), y)
        m.param("x", mixture([0.25, 0.75], D.Normal(-5, 0.1), D.Normal(5, 0.3)))

    fit = cn.sample(model, {"y": torch.linspace(-2, 2, 300)}, chains=16, draws=300, seed=1, device=device)
    assert_mean((fit["x"] > 0).double(), 0.75, largest_error=0.02)


@pytest.mark.slow
def test_modes_whose_many_other_coordinates_differ_in_width(device):
    def model(m):
        side = m.param("side", mixture([0.3, 0.7], D.Normal(-5, 0.2), D.Normal(5, 0.2)))
        m.add(D.Normal(0, torch.where(side > 0, 1.0, 3.0)).log_prob(m.param("x", shape=150)))

    fit = cn.sample(model, chains=16, draws=300, seed=1, device=device)
    assert_mean((fit["side"] > 0).double(), 0.7, largest_error=0.02)


@pytest.mark.slow
def test_labels_that_can_swap_do_so_evenly():
    def model(m, y):
        means = m.param("means", D.Normal(0, 5), shape=3)
        m.observe("y", D.MixtureSameFamily(D.Categorical(torch.ones(3)), D.Normal(means, 1)), y)

    y = np.random.default_rng(1).normal(np.repeat([-6.0, 0, 6], 30))
    fit = cn.sample(model, {"y": y}, chains=8, seed=1)
    assert_mean((fit["means"] > 3).double(), 1 / 3, largest_error=0.02)
    assert "between 6 peaks" in fit.choices["modes"] and not has_warning(fit, "R-hat")


@pytest.mark.slow
def test_a_factor_of_many_scores_changes_sign():
    def model(m, y):
        loadings, scores = (
            m.param("loadings", D.Normal(0, 1), shape=10),
            m.param("scores", D.Normal(0, 1), shape=(60, 1)),
        )
        m.observe("y", D.Normal(m.param("levels", D.Normal(0, 5), shape=10) + scores * loadings, 0.3), y)

    random = np.random.default_rng(1)
    y = random.normal(size=(60, 1)) * random.normal(1, 0.2, 10) + random.normal(0, 0.3, (60, 10))
    signs = cn.sample(model, {"y": y}, draws=300, seed=1)["loadings"].sum(-1).sign()
    assert (signs.diff() != 0).double().mean() > 0.4  # By the exact reflection, half of the draws. By a shift, none.


@pytest.mark.slow
def test_more_modes_than_the_table_holds_are_reported():
    fit = cn.sample(
        lambda m: m.observe("y", D.Normal(m.param("x", D.Normal(0, 2), shape=6).abs(), 0.1), torch.ones(6)), seed=1
    )
    assert has_warning(fit, "so many peaks")


def frequency(m, t, y):
    m.observe("y", D.Normal(torch.sin(m.param("w", D.LogNormal(1, 1)) * t), 0.3), y)


@pytest.mark.slow
def test_no_chain_starts_in_a_mode_of_no_mass(device):
    t = np.random.default_rng(2).uniform(0, 10, 100)
    for seed in range(10):
        fit = cn.sample(frequency, {"t": t, "y": np.sin(4 * t)}, draws=100, seed=seed, device=device)
        assert (fit["w"] - 4).abs().max() < 0.1 and not has_warning(fit, "has several modes")


@pytest.mark.parametrize(("height", "has_chain"), [(-220, True), (-250, False)])
def test_an_unfinished_path_gets_a_chain_only_if_its_mode_could_matter(height, has_chain):
    """In 66 dimensions, a mode 10 nats below the best may, and one 40 below does not."""
    points, ones = np.eye(2, 66) * 50, np.ones((2, 66))
    ends = Ends(points, ones, points, ones, np.array([-210.0, height]), np.zeros(2, bool), *np.ones((2, 2)))
    with pytest.raises(StopIteration) as stop:
        next(survey(ends, np.array([0, 100.0]), -np.inf, 4, TableShape(16, 32, 66), np.dtype(float)))
    assert stop.value.value.starts[:, 0, 1].any() == has_chain


@pytest.mark.slow
def test_a_light_mode_gets_no_chain_for_the_many_coordinates_that_it_shares():
    def model(m):
        m.param("x", mixture([1e-8, 1.0], D.Normal(-2, 0.1), D.Normal(2, 0.1)))
        m.param("shared", D.Normal(0, 1), shape=300)

    with planted("may_jump", "return 0;"):  # As where the normals are too poor for jumps.
        assert (cn.sample(model, warmup=100, draws=20, seed=1)["x"] > 0).all()


@pytest.mark.slow
def test_a_mode_whose_many_heavy_tails_hide_its_mass_gets_a_chain():
    def model(m):
        side, x = m.param("side", mixture([0.5, 0.5], D.Normal(-5, 0.1), D.Normal(5, 0.1))), m.param("x", shape=100)
        m.add(torch.where(side > 0, D.Normal(0, 1).log_prob(x), D.StudentT(3, 0, 1).log_prob(x)))

    fit = cn.sample(model, warmup=100, draws=20, seed=1)
    assert set((fit["side"] > 0).flatten().tolist()) == {False, True}


@pytest.mark.slow
def test_far_peaks_of_no_mass_do_not_push_out_a_near_mode(device):
    centres = torch.tensor([-0.45, 0.45, *range(8, 64, 8), *range(-56, 0, 8)])
    log_weights = torch.tensor([math.log(0.6), math.log(0.4), *[-30] * 14])

    def model(m):
        m.add((log_weights + D.Normal(centres, 0.1).log_prob(m.param("x", D.Normal(0, 30)))).logsumexp(0))

    for seed in range(3):
        assert_mean((cn.sample(model, seed=seed, device=device)["x"] > 0).double(), 0.4, largest_error=0.02)


@pytest.mark.slow
def test_a_peak_of_no_mass_that_differs_in_many_coordinates_hides_no_mode():
    def model(m):
        m.param("x", mixture([0.2, 0.8], D.Normal(-2, 0.2), D.Normal(2, 0.2)))
        side = m.param("side", mixture([1e-30, 1.0], D.Normal(-1, 0.1), D.Normal(1, 0.1)))
        m.add(D.Normal(torch.where(side > 0, 0, 100.0), 1).log_prob(m.param("far", D.Normal(50, 100), shape=40)))

    assert_mean((cn.sample(model, chains=16, draws=200, seed=1)["x"] < 0).double(), 0.2, largest_error=0.02)


@pytest.mark.slow
def test_peaks_that_trajectories_cross_are_not_called_modes():
    fit = cn.sample(lambda m: m.param("x", mixture([0.5, 0.5], D.Normal(-1.4, 1), D.Normal(1.4, 1))), seed=1)
    assert not fit.warnings and "often cross" in fit.choices["modes"]


def beside_a_spike(log_density, size):
    """A round, narrow mode of mass 1, and one with this density where `side` is positive."""

    def model(m):
        side, x = m.param("side"), m.param("x", shape=size)
        spike = D.Normal(-3, 0.1).log_prob(side) + D.Normal(0, 0.1).log_prob(x).sum()
        m.add(torch.logaddexp(spike, D.Normal(5, 0.1).log_prob(side) + log_density(x)))

    return model


def ridge(x):
    across = x.sum() / 8**0.5
    along = (across**2 - x.square().sum()) / 2e6 - 7 * math.log(1000 * math.sqrt(2 * math.pi))
    return D.Normal(0, 0.01).log_prob(across) + along


def ripples(x):
    return (D.Normal(0, 10).log_prob(x) + 2 * torch.cos(3 * x) - torch.tensor(2.0).i0().log()).sum()


def corner(x):
    return torch.where(x.min() > -2, (-(x + 2) / 30 - math.log(30)).sum(), -1e5)


@pytest.mark.slow
@pytest.mark.parametrize(("log_density", "size"), [(ridge, 8), (ripples, 5), (corner, 30)])
def test_half_of_the_mass_that_no_normal_describes_is_not_lost_in_silence(log_density, size):
    fit = cn.sample(beside_a_spike(log_density, size), chains=16, draws=100, seed=1)
    is_visited = 0.1 < (fit["side"] > 1).double().mean() < 0.9
    assert is_visited or has_warning(fit, "so many peaks")
    assert has_warning(fit, "R-hat") or has_warning(fit, "several modes") or has_warning(fit, "so many peaks")


def test_chains_stay_where_init_puts_them():
    fit = cn.sample(three_shapes, init={"x": [-8.0, 0]}, draws=100, seed=1)
    assert fit["is_in"][..., 0].all() and "init was given" in fit.choices["modes"]


@pytest.mark.slow
def test_each_of_many_fits_weighs_its_own_modes(device):
    def model(m, y, hint):
        x = m.param("x", D.Normal(0, 10))
        m.observe("y", D.Normal(x.abs(), 0.1), y)
        m.add(torch.where(x > 0, hint.sum(), 0))

    hints = [-1.0, 0, 2, 60]
    data = {"set": range(4), "y": [3.0, 4, 5, 6], "hint": hints}
    fits = cn.sample_many(model, data, by="set", chains=8, seed=1, device=device)
    for label, hint in enumerate(hints[:3]):
        assert_mean((fits[label]["x"] > 0).double(), 1 / (1 + math.exp(-hint)), largest_error=0.01)
        assert has_warning(fits[label], "several modes")
    assert (fits[3]["x"] > 0).all() and dict(fits.problems) == dict.fromkeys(range(3), "several modes")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fused", "batched"])
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_run_resumes_in_the_middle_of_its_survey(stop, engine, tmp_path, monkeypatch):
    def interrupted(self, steps, advance=type):
        if len(rounds) == stop:
            raise KeyboardInterrupt
        advance(self, steps)

    def counted(self, chains, synchronise=cn._inference.starts.search.Search.synchronise):
        rounds.append(synchronise(self, chains))

    rounds, options = [], {"chains": 2, "warmup": 400, "draws": 30, "seed": 1, "engine": engine, "device": "cpu"}
    whole = cn.sample(three_shapes, **options)
    with monkeypatch.context() as patch:
        patch.setattr("cobnut._inference.starts.search.Search.synchronise", counted)
        patch.setattr("cobnut._inference.run.checkpoints._SHORTEST_INTERVAL", 0)
        patch.setattr("cobnut._inference.run.checkpoints._SHARE", math.inf)
        for kind in Engine.__subclasses__():
            patch.setattr(kind, "advance", lambda self, steps, own=kind.advance: interrupted(self, steps, own))
        assert not cn.sample(three_shapes, store=tmp_path, **options).complete
    resumed = cn.sample(three_shapes, store=tmp_path, resume=True, **options)
    assert torch.equal(resumed["x"], whole["x"]) and resumed.choices["modes"] == whole.choices["modes"]
