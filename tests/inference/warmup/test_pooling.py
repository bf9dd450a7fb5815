"""Dense and low-rank metrics, and what chains share at their sync points."""

import json
import math

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines.settings import Settings
from cobnut._inference.warmup import fisher, pool
from cobnut._inference.warmup.metric_choice import DIAGONAL, plan_metric
from cobnut._inference.warmup.pool import Broadcast, Pool, Report, sync_points
from cobnut._inference.warmup.slow_coordinates import raised_variances
from cobnut._model.layout import Layout
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIRST = Broadcast(target_accept=0.8, fixed_step=0.0, max_depth=10)


def stretched(dim):
    """A square root of a covariance with uneven scales, one long direction and one short."""
    directions = torch.linalg.qr(torch.randn(dim, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))).Q
    shape = torch.eye(dim) + directions * torch.tensor([30.0, -0.97]) @ directions.T
    return torch.logspace(-2, 2, dim, dtype=torch.float64)[:, None] * shape


def normal(root):
    def model(m):
        x = torch.cat([m.param("first", shape=3), m.param("rest", shape=len(root) - 3)])  # Padding lies between.
        m.add(-m.record("white", root.inverse() @ x).square() / 2)

    return model


def test_the_schedule():
    assert sync_points(1000) == [13, 26, 53, 106, 212, 425, 850] and sync_points(15) == [12] and sync_points(14) == []


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_normal_is_recovered_exactly_from_any_draws(convert):
    root = stretched(6)
    covariance = root @ root.T
    positions = torch.rand(10, 3, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(2)) @ root.T
    positions += torch.arange(3.0)[:, None]  # Chains need not overlap.
    history = convert(torch.stack([positions, -positions @ covariance.inverse()], 2).numpy())
    diagonal = fisher.diagonal(history, slice(6), 100)
    values, vectors = map(torch.as_tensor, fisher.spectrum(*diagonal.scaled_draws(), 6))
    scales = torch.as_tensor(diagonal.variances).sqrt()
    expected = covariance / scales / scales[:, None]
    torch.testing.assert_close(vectors.T * values @ vectors, expected, rtol=1e-3, atol=1e-3)


def first_table(metric, layout, history):
    shared = Pool(Settings(history.shape[1], 1000, 1000, seed=1), FIRST, plan_metric(metric, layout.dim, 1, 0), layout)
    return shared.synchronise(lambda: history, Report(100, np.ones(1)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("align", [4, 32])  # The second leaves gaps.
@pytest.mark.parametrize("metric, dim", [("diagonal", 7), ("dense", 7), ("dense", 30), ("low_rank", 20)])
def test_a_large_history_gives_the_same_table_on_its_device(metric, dim, align, device, monkeypatch):
    layout, root = Layout({"first": 3, "rest": dim - 3}, torch.float32, align), stretched(dim)
    white = torch.randn(9, 12, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    history = layout.pack(torch.stack([white @ root.T, -white @ root.inverse()], 2).float())
    sound = first_table(metric, layout, history[:, 3:])
    history[:, 0], history[:, 1], history[:, 2] = 0, math.inf, math.nan
    on_host = first_table(metric, layout, history)
    monkeypatch.setattr(pool, "_LARGEST_ON_HOST", 0)
    on_device = first_table(metric, layout, history.to(device))
    assert (on_host[1:] != 0).any() == (metric != "diagonal")
    for table in on_host, on_device.cpu():
        torch.testing.assert_close(table[0], sound[0])
        # An eigenvector has either sign, which the product of the two halves loses.
        found, expected = (torch.matmul(each[1:].chunk(2)[0].T, each[1:].chunk(2)[-1]) for each in (table, sound))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert first_table(metric, layout, history[:, :3]) is None


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_both_libraries_fail_alike(convert):
    with pytest.raises(torch.linalg.LinAlgError):
        fisher.spectrum(*convert(np.full((2, 5, 3), np.nan)), 3)


@pytest.mark.slow_except("fused-cpu-dense")
@pytest.mark.parametrize("metric, dim", [("dense", 10), ("low_rank", 45)])
@pytest.mark.not_on_pocl
def test_many_chains_learn_the_correlations_in_a_short_warm_up(metric, dim, runner):
    fit = cn.sample(normal(stretched(dim)), chains=40, warmup=100, draws=100, seed=1, metric=metric, **runner)
    assert fit.metric == metric and fit.stats["n_steps"].double().mean() < 16
    assert_mean(fit["white"], 0, largest_error=0.05)
    assert_mean(fit["white"].square().mean(-1), 1, largest_error=0.015)
    with pytest.raises(AssertionError, match="wrong mean"):
        assert_mean((1.05 * fit["white"]).square().mean(-1), 1, largest_error=0.02)


@pytest.mark.slow
def test_auto_takes_a_metric_only_where_it_pays():
    fits = {
        "dense": cn.sample(normal(stretched(10)), seed=1),
        "low_rank": cn.sample(normal(stretched(100)), seed=1),
        "diagonal": cn.sample(normal(torch.logspace(-2, 2, 10, dtype=torch.float64).diag()), seed=1),
    }
    for metric, fit in fits.items():
        assert fit.metric == metric and fit.choices["metric"].startswith(metric)
    plain = cn.sample(normal(stretched(10)), seed=1, metric="diagonal")
    assert plain.stats["n_steps"].sum() > 20 * fits["dense"].stats["n_steps"].sum()


@pytest.mark.slow
def test_auto_finds_one_slow_direction_among_hundreds(device):
    def model(m, y):
        x = m.param("x", D.Normal(0, 1), shape=400)
        m.add(-((x - x.mean()) ** 2) * y / 2)

    fits = [cn.sample(model, {"y": 99.0}, seed=1, device=device, metric=metric) for metric in ("auto", "diagonal")]
    quick, slow = (cn.diagnostics.ess_bulk(fit["x"].mean(-1)) / fit.stats["n_steps"].sum() for fit in fits)
    assert fits[0].metric == "low_rank" and quick > 5 * slow


def two_modes(weight, scale, dim=3):
    def model(m):
        x = m.param("x", shape=dim)
        left = D.Normal(torch.tensor([-30.0] + [0.0] * (dim - 1)), 1).log_prob(x).sum()
        right = D.Normal(torch.tensor([30.0] + [0.0] * (dim - 1)), scale).log_prob(x).sum()
        m.add(torch.logaddexp(left, right + math.log(weight)))

    return model


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fused", "batched"])
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_one_chain_of_many_stays_in_its_mode_and_is_named(scale, engine, device):
    starts = torch.tensor([[-30.0, 0, 0]] * 63 + [[30, 0, 0]]).roll(6, 0)
    options = {"chains": 64, "warmup": 300, "draws": 300, "seed": 1, "engine": engine, "device": device}
    fit = cn.sample(two_modes(1e-20, scale), init={"x": starts}, **options)
    assert (fit["x"][5, :, 0] > 0).all() and (fit["x"][..., 0] > 0).sum() == 300
    assert fit["x"][5].std(0).cpu() == pytest.approx([scale] * 3, rel=0.25)
    assert fit["x"][6:].std((0, 1)).cpu() == pytest.approx([1] * 3, rel=0.05)
    assert any("Chain 5 " in warning for warning in fit.warnings)


@pytest.mark.parametrize(
    "chains, steps, depths",
    [(16, 3, [4, 4, 4, 4, 4, 10]), (16, 15, [4, 4, 5, 5, 5, 10]), (16, 500, [4, 4, 5, 6, 7, 10]),
     (15, 3, [4, 4, 5, 6, 7, 10])],
)  # fmt: skip
def test_early_trees_are_limited_by_what_the_median_chain_needs(chains, steps, depths):
    arguments = Settings(chains, 1000, 1000, seed=1), FIRST, DIAGONAL, Layout({"x": 1}, torch.float64, 8)
    shared, found = Pool(*arguments), []
    for now in sync_points(1000)[:-1]:
        report = Report(steps * now, np.ones(chains))
        shared.synchronise(lambda: torch.zeros(128, chains, 2, 1), report)
        found.append(shared.broadcast.max_depth)
        saved, shared = json.dumps(shared.state()), Pool(*arguments)
        shared.restore(json.loads(saved))
    assert found == depths


@pytest.mark.slow
def test_a_few_chains_on_a_ridge_do_not_lengthen_early_trees(monkeypatch):
    def model(m):
        x, y = m.param("x"), m.param("y")
        ridge = D.Normal(100, 1).log_prob(x) + D.Normal(x, 1e-3).log_prob(y)
        m.add(torch.logaddexp(D.Normal(0, 1).log_prob(x) + D.Normal(0, 1).log_prob(y), ridge))

    def noting_depth(self, *arguments):
        depths.append(self.broadcast.max_depth)
        return synchronise(self, *arguments)

    depths, synchronise, starts = [], Pool.synchronise, torch.tensor([100.0] * 5 + [0] * 11)
    monkeypatch.setattr(Pool, "synchronise", noting_depth)
    fit = cn.sample(model, init={"x": starts, "y": starts}, chains=16, draws=500, seed=1)
    assert depths == [4] * 6 + [10] * 2
    assert_mean((fit["x"][:5] - 100).square(), 1, largest_error=0.3)


def test_a_dense_metric_has_a_limit():
    with pytest.raises(ValueError, match="at most 4,096 dimensions, and the model has 5,000"):
        cn.sample(lambda m: m.param("x", D.Normal(0, 1), shape=5000), metric="dense")


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("dim", "has_wall", "least", "most"), [(10, False, 1, 1), (2000, False, 3, 5), (2000, True, 1, 1)]
)
def test_a_slow_coordinate_is_sped_up_only_where_others_set_the_step(library, dim, has_wall, least, most):
    random = np.random.default_rng(0)
    history = random.normal(size=(200, 4, 2, dim + 1))
    history[:, :, 0, 1] *= 4
    if has_wall:
        history[:, :, 1, 1] = random.chisquare(1, (200, 4))
    diagonal = fisher.diagonal(library(history), library(np.arange(1, dim + 1)), pool.AGREEMENT)
    factors = raised_variances(diagonal) / np.asarray(diagonal.variances)
    assert least <= factors[0] <= most and (factors[1:] == 1).all()
