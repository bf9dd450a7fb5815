"""The CPU's kernel against ArviZ, and against its twin in torch."""

import math

import pytest
import torch

from cobnut._results.diagnostics import compiled, measures
from cobnut._results.diagnostics.measures import USUAL, Chunk, measure
from cobnut._results.warnings.multimodality import MultimodalityCheck
from tests.results.builders import autoregressive
from tests.results.diagnostics.test_diagnostics import ORACLES, assert_matches_arviz, assorted

SHAPES = [(4, 500), (3, 101), (2, 4), (2, 7), (3, 10), (2, 13), (64, 20)]


@pytest.fixture(autouse=True)
def always_compiled(monkeypatch):
    monkeypatch.setattr(measures, "FEWEST_COMPILED", 0)


def finished(x):
    """Which elements the kernel measures by itself."""
    rows = x.flatten(2).permute(2, 0, 1).contiguous()
    found = compiled.CompiledMeasures(*x.shape[:2], keeps_scores=False)(rows)
    return ~found.columns[:, compiled.KERNEL_COLUMNS.index("ess_bulk")].isnan()


def assert_matches_torch(x, statistics, monkeypatch):
    actual = measure([x], statistics)
    monkeypatch.setattr(measures, "FEWEST_COMPILED", math.inf)
    torch.testing.assert_close(actual, measure([x], statistics), rtol=1e-9, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_matches_arviz_and_torch(shape, monkeypatch):
    x = assorted(*shape)
    assert finished(x).all()
    for name in ORACLES:
        assert_matches_arviz(name, x)
    assert_matches_torch(x, USUAL, monkeypatch)


@pytest.mark.parametrize("draws", [1200, 1201])
def test_awkward_elements_are_finished_by_one_or_the_other(draws, monkeypatch):
    a = autoregressive(16, draws, phi=0.3)
    last_bits = a.argsort(1).double() * 2.0**-52
    spoilt = [a.where(a < 3, value) for value in (math.nan, math.inf)]
    left = [*spoilt, torch.full_like(a, 0.1), 1 + last_bits, a + 9 * torch.arange(16)[:, None]]
    done = [1e200 * a, 1e-200 * a, 1e8 + a, (a > 2).double(), a.round() * 0.5, a.clamp(max=0)]
    x = torch.stack([*left, *done], 2)
    assert finished(x).tolist() == [False] * len(left) + [True] * len(done)
    others = {"lasting": Chunk.lasting_rhat, "apart": MultimodalityCheck(16, [])}
    by_rank = {name: USUAL[name] for name in ("lowest", "q5", "q50", "r_hat", "ess_bulk", "ess_tail")}
    assert_matches_torch(x, by_rank | others, monkeypatch)


def test_threads_change_nothing(monkeypatch):
    x = assorted(4, 500)
    alone = measure([x], USUAL)
    monkeypatch.setattr(compiled, "_VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    torch.testing.assert_close(measure([x], USUAL), alone, rtol=0, atol=0)


def test_no_compiler_is_needed(monkeypatch):
    compiled._kernels.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert_matches_arviz("rhat", assorted(4, 100))
