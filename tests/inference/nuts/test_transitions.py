"""Single transitions against the recursive twin, and invariance of exact draws."""

import numpy as np
import pytest
import torch
from scipy import stats

from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.fused import FusedEngine
from cobnut._inference.engines.settings import Settings
from cobnut._inference.nuts.sampler import Nuts
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.warmup.metric_choice import plan_metric
from cobnut._runtime import open_target, parse_device
from tests.devices import needs_cuda
from tests.inference.nuts.recursive_nuts import Transition
from tests.planted import planted
from tests.statistics import assert_distributed

SEED = 2**63 + 11
ON_CPU = {"engine": "fused", "device": "cpu"}


def run(
    model, runner, starts, dtype=torch.float64, chunk=50, metric="diagonal", fixed_step=0.0, max_depth=10, **options
):
    traced = TracedModel(model, None, dtype)
    settings = Settings(**{"chains": len(starts), "warmup": 0, "draws": 1, "seed": SEED, **options})
    target, plan = open_target(parse_device(runner["device"])), plan_metric(metric, traced.dim, 1, 0)
    kind = FusedEngine if runner["engine"] == "fused" else BatchedEngine
    sampler = Nuts(traced, NutsSettings(max_depth, fixed_step=fixed_step), plan)
    engine = kind(traced, target, settings, sampler, list(traced.shapes), starts)
    while not engine.progress().finished:
        engine.advance(chunk)
    return [{name: value.cpu() for name, value in group.items()} for group in engine.results()]


def uneven(dim):
    """A skewed, coupled target whose scales differ tenfold, as a model and as a NumPy function."""
    scales = np.geomspace(0.3, 3, dim)

    def model(m):
        x = m.param("x", shape=dim) / torch.tensor(scales)
        m.add(-(x**2).sum() / 2 - (x[0] - x[-1] / 2).exp())

    def density(position):
        x = position / scales
        coupling, gradient = np.exp(x[0] - x[-1] / 2), -x
        gradient[0] -= coupling
        gradient[-1] += coupling / 2
        return -x @ x / 2 - coupling, gradient / scales

    return model, density


def autoregressive(dim):
    """A normal with the eigenvalues of an AR(1) series whose correlation is 0.5."""
    precisions = (1.25 - np.cos(np.linspace(0, np.pi, dim))) / 1.25

    def model(m):
        m.add(-torch.tensor(precisions) * m.param("x", shape=dim).square() / 2)

    return model, lambda x: (-precisions @ x**2 / 2, -precisions * x)


def necked(dim):
    """Neal's funnel, with a wall at x[1] = 3 and a drop of 5 in the log density at x[1] = -1."""

    def model(m):
        x = m.param("x", shape=dim)
        m.add(-(x[0] ** 2) / 18 - (x[1:].square() * (-x[0]).exp() + x[0]).sum() / 2 - 5 * (x[1] < -1))
        m.add(torch.where(x[1] < 3, 0, -torch.inf))

    def density(x):
        squares, gradient = x[1:] ** 2 * np.exp(-x[0]), -x * np.exp(-x[0])
        gradient[0] = -x[0] / 9 + (squares - 1).sum() / 2
        return -(x[0] ** 2) / 18 - (squares + x[0]).sum() / 2 - 5 * (x[1] < -1) if x[1] < 3 else -np.inf, gradient

    return model, density


def compare_with_twin(runner, dim, step, max_depth, spread=1.0, chains=60, target=uneven, **bugs):
    model, density = target(dim)
    starts = spread * torch.randn(chains, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    if target is necked:
        starts[:, 0] = torch.linspace(-15, 2, chains)
        starts[:, 1:] = starts[:, 1:].clamp(-1, 1) * (starts[:, :1] / 2).exp()
    values, statistics = run(model, runner, starts, fixed_step=step, max_depth=max_depth)
    twins = []
    for chain, start in enumerate(starts.numpy()):
        with np.errstate(all="ignore"):
            twin = Transition(density, start, step, max_depth, SEED, chain, **bugs)
        twins.append(twin)
        expected = {
            "lp": twin.draw.log_density,
            "energy": twin.draw.energy,
            "diverging": twin.diverged,
            "n_steps": twin.gradients,
            "n_refinements": twin.refinements,
            "tree_depth": twin.depth,
            "reached_max_treedepth": twin.reached_limit,
            "step_size": twin.step_size,
            "acceptance_rate": twin.acceptance / twin.steps,
        }
        assert {name: value[chain, 0].item() for name, value in statistics.items()} == pytest.approx(
            expected, rel=1e-7, abs=1e-9
        )
        np.testing.assert_allclose(values["x"][chain, 0], twin.draw.position, rtol=1e-7, atol=1e-9)
    return statistics | {"irreversible": torch.tensor([twin.is_irreversible for twin in twins])}


@pytest.mark.slow_except("37")
@pytest.mark.parametrize("dim", [2, 37, 5000])  # The last leaves shared memory, for a wide team or several blocks.
@pytest.mark.not_on_pocl
def test_u_turns(dim, runner):
    statistics = compare_with_twin(runner, dim, 0.15, 10, spread=0.5, chains=60 if dim < 100 else 4)
    assert (~statistics["reached_max_treedepth"] & ~statistics["diverging"] & (statistics["tree_depth"] >= 3)).any()


def test_depth_limit(runner):
    assert compare_with_twin(runner, 2, 0.01, 4)["reached_max_treedepth"].sum() > 30


def test_refined_steps(runner):
    statistics = compare_with_twin(runner, 3, 0.7, 4, chains=150, target=necked)
    assert (statistics["n_refinements"] > 1).sum() > 20 and statistics["n_steps"].max() > 1000
    for ending in "irreversible", "diverging", "reached_max_treedepth":
        assert statistics[ending].any()


@pytest.mark.slow
@pytest.mark.parametrize("dim", [37, 5000])
@pytest.mark.not_on_pocl
def test_refined_steps_of_a_large_team(dim, runner):
    assert compare_with_twin(runner, dim, 0.7, 3, spread=0.5, chains=6)["n_refinements"].sum() > 3


def test_the_twin_notices_missing_checks_of_three_quarters():
    compare_with_twin(ON_CPU, 1000, 0.4, 10, spread=1.3, chains=12, target=autoregressive)
    with pytest.raises(AssertionError):
        compare_with_twin(ON_CPU, 1000, 0.4, 10, spread=1.3, chains=12, target=autoregressive, quarters=False)


@pytest.mark.slow
def test_weights_survive_a_huge_fall_in_energy(runner):
    statistics = compare_with_twin(runner, 37, 0.3, 5, spread=4.0)
    assert not statistics["diverging"].all()


def test_the_twin_notices_missing_checks_across_subtrees():
    with pytest.raises(AssertionError):
        compare_with_twin(ON_CPU, 2, 0.15, 10, chains=300, cross_checks=False)


@pytest.mark.slow
@pytest.mark.not_on_pocl
def test_energy_error_is_of_second_order(runner):
    starts = torch.full((200, 2), 0.3, dtype=torch.float64)
    rejection = [
        1 - run(uneven(2)[0], runner, starts, fixed_step=step, max_depth=1)[1]["acceptance_rate"].mean()
        for step in (0.004, 0.002)
    ]
    assert rejection[0] / rejection[1] == pytest.approx(8, rel=0.05)  # One step's error is cubic.


def skewed(m, jacobian=True):
    rate = m.param("rate", D.Gamma(2, 1))
    m.param("x", D.Normal(0, rate.rsqrt()))
    m.param("p", D.Beta(2, 5))
    if not jacobian:
        m.add(-rate.log())


def check_invariance(model, runner, dtype):
    generator, chains = np.random.default_rng(4), 40_000
    rate, p = generator.gamma(2, size=chains), generator.beta(2, 5, size=chains)
    starts = torch.tensor(np.stack([np.log(rate), generator.normal(size=chains) / rate**0.5, np.log(p / (1 - p))], 1))
    # A step this long makes large energy errors, so wrong weights would show.
    values, statistics = run(model, runner, starts, dtype, fixed_step=0.65, draws=6)
    assert 0.5 < statistics["acceptance_rate"].mean() < 0.9
    last = {name: value[:, -1] for name, value in values.items()}
    assert abs(np.corrcoef(last["p"], p)[0, 1]) < 0.1, "the chains have not moved"
    assert_distributed(last["rate"], stats.gamma(2).cdf)
    assert_distributed(last["x"] * last["rate"].sqrt(), stats.norm.cdf)
    assert_distributed(last["p"], stats.beta(2, 5).cdf)


@pytest.mark.slow_except("fused-cpu-dtype0")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_exact_draws_stay_exact(runner, dtype):
    check_invariance(skewed, runner, dtype)


def test_invariance_rejects_a_missing_jacobian():
    with pytest.raises(AssertionError, match="wrong distribution"):
        check_invariance(lambda m: skewed(m, jacobian=False), ON_CPU, torch.float64)


def funnel(m):
    m.param("x", D.Normal(0, (m.param("v", D.Normal(0, 3)) / 2).exp()), shape=2)


FEWER_CHAINS = 10_000  # For the runners that are slow with so many. The planted bug is still rejected at p = 1e-100.


def check_invariance_in_a_funnel(runner, dtype=torch.float64, chains=40_000):
    """Two draws in three have a refined step."""
    generator = np.random.default_rng(5)
    v = 3 * generator.normal(size=(chains, 1))
    starts = torch.tensor(np.hstack([v, generator.normal(size=(chains, 2)) * np.exp(v / 2)]))
    values, statistics = run(funnel, runner, starts, dtype, fixed_step=1.5, max_depth=4, draws=12)
    last = {name: value[:, -1] for name, value in values.items()}
    assert_distributed(last["v"], stats.norm(0, 3).cdf)
    assert_distributed(last["x"][:, 0] / (last["v"] / 2).exp(), stats.norm.cdf)
    assert (statistics["n_refinements"] > 0).double().mean() > 0.5
    assert np.corrcoef(last["v"], v[:, 0])[0, 1] < 0.7, "the chains have not moved"


@pytest.mark.slow
def test_exact_draws_stay_exact_where_steps_are_refined(runner):
    is_quick = runner["device"] == "cuda" or runner == ON_CPU
    check_invariance_in_a_funnel(runner, chains=40_000 if is_quick else FEWER_CHAINS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner",
    ["fused-cpu", *(pytest.param(f"{each}-cuda", marks=needs_cuda) for each in ("fused", "batched"))],
    indirect=True,
)
def test_they_do_in_float32_too(runner):
    """The other runners have the same source, and take two minutes each."""
    check_invariance_in_a_funnel(runner, torch.float32)


@pytest.mark.slow
def test_invariance_rejects_refined_steps_that_are_not_checked_backwards():
    unchecked = """
        if (c->refining == BACKWARDS) return TAKEN;
        const int ends = settled || c->rare->halvings == c->most_halvings;
        if (ends && blew_up) return DIVERGED;
        if (ends) c->rare->chosen_halvings = c->rare->halvings, c->refining = BACKWARDS;
        begin_attempt(c, ends ? 0 : c->rare->halvings + 1, error);
        return UNDER_WAY;
    """
    with planted("judge_attempt", unchecked), pytest.raises(AssertionError, match="wrong distribution"):
        check_invariance_in_a_funnel(ON_CPU, chains=FEWER_CHAINS)


@pytest.mark.slow
def test_a_tree_does_not_step_over_its_u_turn():
    def steps_a_draw():
        starts = torch.randn(20, 1000, dtype=torch.float64, generator=torch.Generator().manual_seed(6))
        return run(autoregressive(1000)[0], ON_CPU, starts, fixed_step=0.4, draws=10)[1]["n_steps"].double().mean()

    assert steps_a_draw() < 45
    with planted("turns_in_three_quarters", "return 0;"):
        assert steps_a_draw() > 90


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["diagonal", "low_rank"])
def test_chunks_do_not_change_the_bits(metric, runner):
    starts, options = torch.full((3, 37), torch.nan), {"warmup": 40, "draws": 150, "metric": metric}
    whole, stepwise = (run(uneven(37)[0], runner, starts, chunk=chunk, **options) for chunk in (2000, 1))
    torch.testing.assert_close(stepwise, whole, rtol=0, atol=0)
