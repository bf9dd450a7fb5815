"""Densities that grow without bound, because latent values can fit the data exactly."""

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.starts.ends import FALLEN, Ends
from cobnut._inference.starts.funnels import may_have_stalled, start_above_funnels, without_funnels
from cobnut._inference.starts.modes import TableShape, are_modes
from tests.planted import planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def state_space(m, y):
    persistence, step = m.param("persistence", D.Uniform(-1, 1)), m.param("step", D.HalfNormal(1))
    noise, z = m.param("noise", D.HalfNormal(1)), m.param("z", D.Normal(0, 1), shape=len(y))
    first = z[0] * step / (1 - persistence**2).sqrt()
    _, rest = cn.scan(lambda state, shock: (persistence * state + step * shock,) * 2, first, z[1:])
    m.observe("y", D.Normal(torch.cat([first[None], rest]), noise), y)


def series():
    """The series has a noise of 0.5, and a chain in the neck has 1e-10."""
    random, states = np.random.default_rng(0), [0.0]
    for _ in range(199):
        states.append(0.9 * states[-1] + 0.4 * random.normal())
    return {"y": states + 0.5 * random.normal(size=200)}


def check_noise(seeds, **options):
    for seed in seeds:
        noise = cn.sample(state_space, series(), warmup=200, draws=100, seed=seed, **options)["noise"]
        assert (noise.mean(1) - 0.5).abs().max() < 0.2, "A chain is in the neck."


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_chains_start_above_the_neck_of_a_state_space_model(device, dtype):
    check_noise(range(3), device=device, dtype=dtype)


@pytest.mark.slow
def test_that_check_rejects_a_search_that_follows_the_neck():
    with planted("is_in_funnel", "return 0;"), pytest.raises(AssertionError, match="in the neck"):
        check_noise(range(3))


def test_a_peak_that_a_fallen_path_outweighs_must_prove_to_be_a_mode():
    """The density is a standard normal, on which one path has stalled 5 standard deviations out."""
    points, ones = np.array([[[0.0], [5], [0], [9]]]), np.ones((1, 4, 1))
    values, masses = np.array([[0, -12.5, 0, FALLEN]]), np.array([[-1.0, -1, 1, 0]])
    ends = Ends(points, ones, points, ones, values, values > FALLEN, np.ones((1, 4)), masses)
    doubted = may_have_stalled(ends, without_funnels(ends))[0]
    asking = are_modes(ends.at((0, doubted)), TableShape(2, 1, 1), np.dtype(float))
    asked = next(asking)
    with pytest.raises(StopIteration) as stop:
        asking.send((-(asked[:, 0] ** 2) / 2, -asked))
    assert doubted.tolist() == [True, True, False, False] and stop.value.value.tolist() == [True, False]


@pytest.mark.slow
def test_a_neck_hides_neither_sign_of_a_factor():
    def model(m, y):
        loadings, scores = m.param("loadings", D.Normal(0, 1), shape=8), m.param("scores", D.Normal(0, 1), shape=200)
        m.observe("y", D.Normal(scores[:, None] * loadings, m.param("noise", D.HalfNormal(1), shape=8)), y)

    for seed in range(8):
        random = np.random.default_rng(seed)
        y = random.normal(size=(200, 1)) * random.uniform(0.5, 1, 8) + 0.6 * random.normal(size=(200, 8))
        fit = cn.sample(model, {"y": y}, warmup=200, draws=200, seed=1)
        share = (fit["loadings"][..., 0] > 0).double().mean().item()
        # For some data there is no peak to jump from, and the chains must then disagree.
        assert abs(share - 0.5) < (0.15 if "jumped" in fit.choices["modes"] else 0.3)


@pytest.mark.slow
def test_many_ends_that_rounding_has_stopped_do_not_crowd_out_a_funnel():
    def model(m, y):
        level, x = m.param("level", D.Normal(0, 2000)), m.param("x", D.Normal(0, 2000), shape=len(y))
        m.add(D.Normal(level + 0.8 * (x[:-1] - level), m.param("step", D.HalfNormal(2))).log_prob(x[1:]))
        m.observe("y", D.Normal(x, m.param("noise", D.HalfNormal(2))), y)

    random = np.random.default_rng(0)
    data = {"y": np.convolve(random.normal(size=169), 0.8 ** np.arange(20), "valid") + random.normal(size=150)}
    for seed in range(3):
        assert "funnel" in cn.sample(model, data, draws=10, seed=seed, dtype=torch.float32).choices["modes"]


@pytest.mark.slow
def test_a_narrow_peak_beside_many_parameters_is_no_funnel_and_gets_the_chains():
    """The other sign of `s` fits to 0.3, and has e^-100 of the mass."""

    def model(m, x, y, group, u):
        s, b = m.param("s", D.Normal(0, 1)), m.param("b", D.Normal(0, 5), shape=10)
        m.observe(
            "y", D.Normal(x[:, 2:] @ b + s * s * x[:, 0] + 0.2 * s * x[:, 1], m.param("noise", D.HalfNormal(1))), y
        )
        level = m.param("level", D.Normal(m.param("mu", D.Normal(0, 5)), m.param("tau", D.HalfNormal(2))), shape=300)
        m.observe("u", D.Normal(level[group], m.param("sigma", D.HalfNormal(1))), u)

    random, group = np.random.default_rng(0), np.arange(1500) % 300
    u, x = random.normal(3 + random.normal(size=300)[group]), random.normal(size=(30, 12))
    y = random.normal(x[:, 2:] @ random.normal(size=10) + x[:, 0] + 0.2 * x[:, 1], 1e-3)
    for seed in range(8):
        assert (
            cn.sample(model, {"x": x, "y": y, "group": group, "u": u}, warmup=200, draws=20, seed=seed)["s"] > 0
        ).all()


@pytest.mark.slow
def test_a_peak_that_is_nearly_as_narrow_as_rounding_keeps_its_modes():
    """By quadrature, `f` is positive with a probability of 0.880."""

    def model(m, group, y, u):
        level, f = m.param("level", D.Normal(1000, 200), shape=12), m.param("f", D.Normal(0.5, 1))
        m.observe("y", D.Normal(level[group], m.param("noise", D.HalfNormal(1))), y)
        m.observe("u", D.Normal(f * f, 0.2), u)

    random, group = np.random.default_rng(0), np.arange(240) % 12
    data = {"group": group, "y": random.normal(random.normal(1000, 100, 12)[group], 0.01), "u": [4.0]}
    for seed in range(12):
        assert abs((cn.sample(model, data, seed=seed, dtype=torch.float32)["f"] > 0).double().mean() - 0.88) < 0.06


def test_the_chain_above_a_funnel_starts_furthest_from_the_others():
    points, ones = np.array([[[0.0], [1], [-9]]]), np.ones((1, 3, 1))
    facts = np.array([[5, FALLEN, FALLEN]]), np.array([[True, False, False]]), np.ones((1, 3)), np.array([[0.0, 1, 0]])
    ends, starts = Ends(points, ones, points, ones, *facts), np.zeros((1, 4, 2, 1))
    start_above_funnels(starts, ends, without_funnels(ends))
    assert starts[0, :, 0, 0].tolist() == [0, 0, 0, -9]


def test_entries_far_along_a_ridge_leave_a_chain_to_each_sign():
    random = np.random.default_rng(0)
    signs = np.repeat([[1], [-1]], 4, 0) * random.normal(size=50) + 0.1 * random.normal(size=(8, 50))
    points = np.concatenate([100 * random.normal(size=(4, 50)), signs])[None]
    ones, each = np.ones(points.shape), np.ones((1, 12))
    ends, starts = Ends(points, ones, points, ones, FALLEN * each, each < 0, each, each), np.zeros((1, 4, 2, 50))
    start_above_funnels(starts, ends, without_funnels(ends))
    assert all(abs(starts[0, :, 0] - sign * signs[0]).max(1).min() < 1 for sign in (1, -1))


@pytest.mark.parametrize(
    ("peak_mass", "chains", "in_funnel"),
    [(0, 4, [0, 0, 0, 1]), (0, 1, [0]), (100, 4, [0, 0, 0, 0]), (-100, 4, [1, 1, 1, 1])],
)
def test_a_peak_and_a_funnel_share_the_chains_unless_one_is_far_lighter(peak_mass, chains, in_funnel):
    points, ones = np.array([[[0.0], [1]]]), np.ones((1, 2, 1))
    facts = np.array([[5, FALLEN]]), np.array([[True, False]]), np.ones((1, 2)), np.array([[peak_mass, 0.0]])
    ends, starts = Ends(points, ones, points, ones, *facts), np.zeros((1, chains, 2, 1))
    start_above_funnels(starts, ends, without_funnels(ends))
    assert starts[0, :, 0, 0].tolist() == in_funnel
