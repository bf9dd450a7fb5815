"""Modes beside parameters on which L-BFGS is slow: a hierarchy that the data pin down, or a collinear regression."""

import math

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.engine import Engine
from cobnut._inference.starts import prior, recentring, search
from cobnut._inference.starts.ends import Ends, without_overshoots, without_runaways
from tests.planted import planted
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EFFECTS = np.random.default_rng(3).normal(5, 10, 40)


def two_modes(m, weights):
    m.param("x", D.Mixture(D.Categorical(weights), [D.Normal(-4, 0.2), D.Normal(4, 0.2)]))


def groups(m, y, se, weights):
    mu, tau = m.param("mu", D.Normal(0, 5)), m.param("tau", D.HalfCauchy(5))
    m.observe("y", D.Normal(m.param("theta", D.Normal(mu, tau), shape=len(y)), se), y)
    two_modes(m, weights)


def data_of(se, weight=0.2):
    return {"y": EFFECTS, "se": np.resize(se, 40), "weights": [weight, 1 - weight]}


def check_weights(model, data, seeds=(1,), **options):
    """A chain that does not jump has a share of 0 or 1."""
    for seed in seeds:
        fit = cn.sample(model, data, draws=400, seed=seed, **options)
        assert ((fit["x"] < 0).double().mean(1) - 0.2).abs().max() < 0.12, f"A chain did not jump, with seed {seed}."
    return fit


def switched_off(chains, ends, models):
    chains.states["recentrings_left"] = 0
    yield from ()


@pytest.mark.slow_except("fused-cpu")
def test_chains_jump_and_are_centred_beside_a_precise_hierarchy(runner):
    fit = check_weights(groups, data_of(0.03), **runner)
    assert cn.diagnostics.ess_bulk(fit["tau"]) > 400  # Non-centred, it is about 5.
    assert "is 100% centred" in fit.choices["reparameterize"]


@pytest.mark.slow
@pytest.mark.parametrize("se", [20.0, 3.0, 0.3, 0.005, [0.02, 2, 50, 5]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_that_holds_for_any_precision_and_seed(se, dtype, device):
    check_weights(groups, data_of(se), range(4), dtype=dtype, device=device)


@pytest.mark.slow
def test_one_chain_with_a_short_warm_up_searches_as_well():
    """With a search in proportion to the run, one seed in three misses a mode."""
    check_weights(groups, data_of(30.0), range(20), chains=1, warmup=100)


@pytest.mark.slow
def test_that_check_rejects_a_search_that_stays_non_centred(monkeypatch):
    monkeypatch.setattr(search, "recentre", switched_off)
    with pytest.raises(AssertionError, match="did not jump"):
        check_weights(groups, data_of(0.005), range(6))


@pytest.mark.slow
def test_a_mode_of_no_mass_holds_no_chain():
    for seed in range(6):
        assert (cn.sample(groups, data_of(0.3, 1e-8), draws=50, seed=seed)["x"] > 0).all()


@pytest.mark.slow
def test_each_of_many_fits_gets_coordinates_of_its_own(device):
    errors = [20, 0.3, 0.005]
    rows = {"set": np.repeat(errors, 40), "y": np.tile(EFFECTS, 3), "se": np.repeat(errors, 40), "weights": [0.2, 0.8]}
    fits = cn.sample_many(groups, rows, by="set", draws=400, seed=1, device=device)
    for fit in fits.values():
        assert ((fit["x"] < 0).double().mean(1) - 0.2).abs().max() < 0.12


@pytest.mark.slow
def test_a_hierarchy_whose_scale_has_two_modes():
    weights, centres = np.array([1 - 1e-4, 1e-4]), np.array([-4.0, 1.0])

    def model(m, y):
        prior = D.Mixture(D.Categorical(torch.tensor(weights)), [D.LogNormal(centre, 0.3) for centre in centres])
        m.observe("y", D.Normal(m.param("theta", D.Normal(0, m.param("tau", prior)), shape=20), 1), y)

    log_tau = np.linspace(-7, 4, 4000)
    variance = 1 + np.exp(2 * log_tau)
    prior = np.exp(-((log_tau[:, None] - centres) ** 2) / 0.18) @ weights
    density = prior * np.exp(-10 * (np.log(variance) + 1.8**2 / variance))
    fit = cn.sample(model, {"y": np.tile([-1.8, 1.8], 10)}, chains=16, draws=400, seed=1)
    assert_mean((fit["tau"] < 0.3).double(), density[log_tau < math.log(0.3)].sum() / density.sum(), largest_error=0.02)


@pytest.mark.slow
def test_modes_that_differ_in_the_location_of_nested_effects():
    def model(m, y):
        upper = D.Normal(m.param("mu", D.Normal(0, 5)), m.param("between", D.HalfNormal(1)))
        lower = D.Normal(m.param("group", upper, shape=(5, 1)), m.param("within", D.HalfNormal(1)))
        m.observe("y", D.Normal(m.param("unit", lower, shape=(5, 5)) ** 2, 0.3), y)

    random = np.random.default_rng(21)
    y = random.normal(random.normal(random.normal(4, 0.5, (5, 1)), 0.3, (5, 5)) ** 2, 0.3)
    shares = [(cn.sample(model, {"y": y}, draws=100, seed=seed)["mu"] < 0).double().mean() for seed in range(24)]
    # Each unit's sign makes a peak, and 2% of runs warn of that. If effects start round the first location that was
    # found, half of the runs see no other.
    assert sum(0.3 < share < 0.7 for share in shares) >= 20


def measured_with_error(m, w, y):
    """Its density has no peak: as `noise` vanishes, `x` can fit `y` exactly."""
    x = m.param("x", D.Normal(m.param("centre", D.Normal(0, 5)), m.param("spread", D.HalfNormal(3))), shape=len(y))
    m.observe("w", D.Normal(x, 0.5), w)
    m.observe("y", D.Normal(m.param("slope", D.Normal(0, 5)) * x, m.param("noise", D.HalfNormal(2))), y)


@pytest.mark.slow
def test_centred_paths_that_fall_down_a_funnel_give_no_starts(monkeypatch):
    def least_noise():
        fits = (cn.sample(measured_with_error, data, draws=20, max_depth=6, seed=seed) for seed in range(6))
        return min(fit["noise"].min() for fit in fits)

    random = np.random.default_rng(5)
    x = random.normal(1, 1.5, 100)
    data = {"w": random.normal(x, 0.5), "y": random.normal(2 * x, 1.5)}
    assert least_noise() > 0.3
    monkeypatch.setattr(recentring, "ENTROPY_WEIGHT", 0)
    monkeypatch.setattr(recentring, "_BAD_MISFIT", math.inf)
    with planted("is_in_funnel", "return 0;"):
        assert least_noise() < 0.01


@pytest.mark.slow
def test_paths_beside_a_collinear_regression_are_finished(device, monkeypatch):
    def model(m, design, y, weights):
        mean = design @ m.param("b", D.Normal(0, 10), shape=20)
        m.observe("y", D.Normal(mean, m.param("sigma", D.HalfNormal(1))), y)
        two_modes(m, weights)

    random = np.random.default_rng(1)
    design = random.normal(size=(200, 20)) * np.logspace(0, -2, 20) @ np.linalg.qr(random.normal(size=(20, 20)))[0]
    data = {"design": design, "y": random.normal(design @ random.normal(size=20), 0.1), "weights": [0.2, 0.8]}
    check_weights(model, data, range(3), device=device)
    monkeypatch.setattr(search, "finish", lambda *_: False)
    with pytest.raises(AssertionError, match="did not jump"):
        check_weights(model, data, range(3), device=device)


@pytest.mark.slow
def test_a_mode_is_found_although_its_paths_all_stop_far_below_the_best():
    def model(m, x, y):
        mean = x[:, 1:] @ m.param("b", D.Normal(0, 5), shape=11) + m.param("s", D.Normal(0, 1)) ** 2 * x[:, 0]
        m.observe("y", D.Normal(mean, m.param("noise", D.HalfNormal(1))), y)

    random = np.random.default_rng(0)
    x = random.normal(size=(100, 12))
    data = {"x": x, "y": random.normal(x[:, 1:] @ random.normal(size=11) + x[:, 0], 1e-5)}
    for seed in range(30):  # About one in ten has no leading path on one side.
        assert 0.3 < (cn.sample(model, data, warmup=200, draws=100, seed=seed)["s"] > 0).double().mean() < 0.7


@pytest.mark.slow
def test_a_run_resumes_after_any_round_of_its_search(tmp_path, monkeypatch):
    def interrupted(self, steps, advance):
        if len(rounds) == stop:
            raise KeyboardInterrupt
        advance(self, steps)

    def counted(self, chains, synchronise=search.Search.synchronise):
        rounds.append(synchronise(self, chains))

    rounds, stop, options = (
        [],
        None,
        {"warmup": 200, "draws": 10, "max_depth": 3, "seed": 1, "engine": "fused", "device": "cpu"},
    )
    monkeypatch.setattr(search.Search, "synchronise", counted)
    monkeypatch.setattr("cobnut._inference.run.checkpoints._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("cobnut._inference.run.checkpoints._SHARE", math.inf)
    for kind in Engine.__subclasses__():
        monkeypatch.setattr(kind, "advance", lambda self, steps, own=kind.advance: interrupted(self, steps, own))
    whole = cn.sample(groups, data_of(0.3), **options)
    for last in range(1, len(rounds), 5):
        rounds, stop, store = [], last, tmp_path / str(last)
        assert not cn.sample(groups, data_of(0.3), store=store, **options).complete
        stop = None
        assert torch.equal(cn.sample(groups, data_of(0.3), store=store, resume=True, **options)["x"], whole["x"])


def test_an_entry_s_logarithms_and_logits_are_brought_back_and_nothing_else():
    def model(m):
        m.param("mean", D.Normal(0, 1)), m.param("scale", D.HalfNormal(1)), m.param("share", D.Beta(2, 2))
        m.param("cuts", D.Normal(0, 1), shape=2, support=cn.constraints.ordered)

    flags = prior.are_logarithmic(TracedModel(model, None, torch.float64)).numpy()
    peak, entry = np.array([[[0.0, -12, 1, 0, 0]]]), np.array([[[300.0, -300, 300, 300, 3]]])
    ends = Ends(peak, np.ones_like(peak), entry, np.ones_like(peak), *np.ones((4, 1, 1)))
    assert without_overshoots(ends, flags[None]).entry.ravel().tolist() == [300, -14, 4, 300, 3]


@pytest.mark.parametrize(
    ("best", "other", "height", "is_kept"),
    [
        ([0, 1], [0, 35], -50, False),
        ([0, 1], [0, -35], -50, False),
        ([0, 1], [0, 35], -1, True),  # It is high.
        ([0, 1], [35, 1], -50, True),  # That is no logarithm.
        ([0, 34], [0, 35], -50, True),  # The parameter is in large units.
        ([0, -35], [0, 1], -50, True),  # It is the highest that has gone down a funnel.
    ],
)
def test_only_a_low_end_far_out_on_a_logarithm_is_forgotten(best, other, height, is_kept):
    peak = np.array([[best, other]], float)
    ends = Ends(peak, np.ones_like(peak), peak, peak, np.array([[0.0, height]]), *np.ones((3, 1, 2), bool))
    kept = without_runaways(ends, np.array([[False, True]]), np.finfo(float).eps)
    assert kept.value.tolist() == [[0, height if is_kept else -math.inf]]
    assert kept.converged.tolist() == [[True, is_kept]]
