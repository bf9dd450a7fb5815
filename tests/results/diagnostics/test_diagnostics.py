"""The diagnostics against arviz-stats, against theory, and on awkward input."""

import math

import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats as arviz

from cobnut import diagnostics
from cobnut._results.diagnostics import chunks, measures, ranks
from tests.results.builders import autoregressive

AXES = {"chain_axis": 0, "draw_axis": 1}


def reference_mcse_sd(x):
    # arviz-stats 0.8 divides by the ESS of the mean; the variance of a variance needs that of the squares.
    squares = (x - x.mean((0, 1))) ** 2
    error = squares.var((0, 1)) / arviz.ess(x, method="sd", **AXES)
    return np.sqrt(error / squares.mean((0, 1))) / 2


ORACLES = {
    "rhat": lambda x: arviz.rhat(x, **AXES),
    "ess_bulk": lambda x: arviz.ess(x, method="bulk", **AXES),
    "ess_tail": lambda x: arviz.ess(x, method="tail", prob=(0.05, 0.95), **AXES),
    "mcse_mean": lambda x: arviz.mcse(x, method="mean", **AXES),
    "mcse_sd": reference_mcse_sd,
}
EVERY = [getattr(diagnostics, name) for name in ORACLES]


def assorted(chains, draws):
    """Independent, sticky, antithetic, heavy-tailed, tied, shifted and rescaled elements."""
    a, b, c, d = (autoregressive(chains, draws, 3, phi=p, seed=i) for i, p in enumerate((0, 0.5, 0.98, -0.7)))
    chain = torch.arange(chains)[:, None, None]
    return torch.stack([a, b, c, d, a / b, (3 * b).round(), b + chain, a * (1 + chain)], 2)


def assert_matches_arviz(name, x):
    actual = getattr(diagnostics, name)(x)
    assert (actual.device, actual.dtype, actual.shape) == (x.device, torch.float64, x.shape[2:])
    np.testing.assert_allclose(actual.cpu(), ORACLES[name](x.double().cpu().numpy()), rtol=1e-9)


@pytest.mark.parametrize("shape", [(4, 500), (3, 101), (2, 4), (2, 7), (3, 10), (2, 13), (64, 20)])
@pytest.mark.parametrize("name", ORACLES)
def test_matches_arviz(name, shape, device):
    assert_matches_arviz(name, assorted(*shape).to(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("name", ORACLES)
def test_other_dtypes_match_arviz(name, dtype, device):
    assert_matches_arviz(name, (2 * autoregressive(4, 200, 5, phi=0.6)).round().to(device, dtype))


@pytest.mark.parametrize(
    ("name", "owner", "part", "bug"),
    [
        ("rhat", ranks, "folded_scores", ranks.scores),
        ("ess_bulk", ranks, "scores", lambda ordered, table: table[::2].expand_as(ordered)),
        ("ess_tail", ranks, "quantile", lambda ordered, p: ordered[:, int(p * ordered.shape[1]) - 2]),
        ("mcse_mean", measures.Chunk, "_split", lambda self, series: series),
    ],
    ids=["no folding", "ties not averaged", "quantile misplaced", "no splitting"],
)
def test_the_comparison_catches_a_planted_bug(name, owner, part, bug, monkeypatch):
    monkeypatch.setattr(owner, part, bug)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_arviz(name, assorted(4, 500))


def test_standard_errors_match_the_spread_of_repeated_runs(device):
    # Antithetic, as NUTS often is: the ESS of the mean would understate the sd's error threefold.
    runs = autoregressive(4, 500, 600, phi=-0.6).to(device)
    assert diagnostics.mcse_mean(runs).mean().item() == pytest.approx(runs.mean((0, 1)).std().item(), rel=0.2)
    assert diagnostics.mcse_sd(runs).mean().item() == pytest.approx(runs.std((0, 1)).std().item(), rel=0.2)


@pytest.mark.parametrize("elements", [1, 2, 7])
@pytest.mark.parametrize("function", EVERY)
def test_chunks_and_strides_change_nothing(function, elements, device, monkeypatch):
    x = assorted(4, 51).to(device)
    whole = function(x)
    monkeypatch.setattr(chunks, "CPU_VALUES", 4 * 51 * elements)
    monkeypatch.setattr(chunks, "GPU_VALUES", 4 * 51 * elements)
    assert max(len(chunk) for chunk in chunks.chunks([x, x[..., 0, 0]])) <= elements
    torch.testing.assert_close(function(x.transpose(2, 3)), whole.T, rtol=1e-10, atol=0)


@pytest.mark.parametrize("function", [*EVERY, lambda x: diagnostics.nested_rhat(x, 2)])
def test_constant_and_non_finite_elements_give_nan_and_spare_the_rest(function, device):
    x = autoregressive(4, 51, 6).to(device)
    expected = function(x[..., 5])
    x[..., 0], x[..., 1] = 0.1, math.nan
    x[1, 25, 2], x[2, 3, 3], x[0, 0, 4] = math.nan, math.inf, -math.inf
    before = x.clone()
    result = function(x)
    assert result[:5].isnan().all()
    torch.testing.assert_close(result[5], expected)
    torch.testing.assert_close(x, before, equal_nan=True)


@pytest.mark.parametrize("shape", [(4, 0), (4, 1, 2), (4, 2), (1, 3, 2), (0, 9), (4, 9, 0), (4, 9, 2, 0)])
@pytest.mark.parametrize("function", EVERY)
def test_too_little_input_gives_nan(function, shape, device):
    result = function(torch.arange(math.prod(shape), device=device).reshape(shape))
    assert result.shape == shape[2:]
    assert result.isnan().all()


def test_one_chain_is_judged_by_its_halves(device):
    x = autoregressive(1, 1000).to(device)
    assert diagnostics.rhat(x) < 1.01
    assert diagnostics.rhat(x + torch.linspace(0, 3, 1000, device=device)) > 1.1
    assert_matches_arviz("ess_bulk", x)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("function", [diagnostics.mcse_mean, diagnostics.mcse_sd])
def test_extreme_scales_do_not_overflow(function, scale, device):
    x = autoregressive(4, 100, phi=0.5).to(device)
    assert function(x * scale).item() / scale == pytest.approx(function(x).item(), rel=1e-9)


@pytest.mark.parametrize("draws", [4, 31])
def test_nested_rhat_matches_arviz(draws, device):
    x = assorted(12, draws)
    blocks, mixed = np.repeat(np.arange(3), 4), np.tile(np.arange(4), 3)
    names = [f"start {group}" for group in mixed]
    for given, ids in [
        (3, blocks),
        (12, np.arange(12)),
        (mixed, mixed),
        (names, mixed),
        (torch.as_tensor(mixed, device=device), mixed),
    ]:
        expected = arviz.rhat_nested(x.numpy(), ids, **AXES)
        np.testing.assert_allclose(diagnostics.nested_rhat(x.to(device), given).cpu(), expected, rtol=1e-9)


def test_nested_rhat_needs_only_one_draw_a_chain(device):
    x = autoregressive(5 * 255, 1).to(device)
    start = torch.arange(5, device=device).repeat_interleave(255)[:, None]
    assert diagnostics.nested_rhat(x, 5) < 1.01
    assert diagnostics.nested_rhat(x + 0.5 * start, 5) > 1.1
    assert diagnostics.nested_rhat(x * 2**start, 5) > 1.1


@pytest.mark.parametrize("superchains", [0, 1, 3, 2.0, [0, 1], [0, 0, 0, 1], [7, 7, 7, 7]])
def test_bad_superchains_are_refused(superchains):
    with pytest.raises((ValueError, TypeError), match="superchains"):
        diagnostics.nested_rhat(autoregressive(4, 10), superchains)


def test_bad_draws_are_refused():
    with pytest.raises(ValueError, match=r"shape \(9,\).*draws\[None\]"):
        diagnostics.rhat(torch.zeros(9))
    with pytest.raises(TypeError, match="as_tensor"):
        diagnostics.rhat(np.zeros((4, 9)))
