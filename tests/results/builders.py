"""Draws and fits with known properties."""

import dataclasses

import numpy as np
import torch
from scipy.signal import lfilter

from cobnut._results.contents import Contents, RunFacts
from cobnut._results.fit import Fit, contents_of


def autoregressive(*shape, phi=0.0, seed=0):
    """Stationary unit-variance AR(1) chains, shaped (chain, draw, ...)."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - phi**2)
    return torch.from_numpy(lfilter([1], [1, -phi], noise, axis=1))


def make_fit(draws, *, stats=None, dims=None, coords=None, **facts):
    """A fit whose sampler statistics are healthy, apart from those in `stats`."""
    first = next(iter(draws.values()))
    shape = first.shape[:2]
    healthy = {
        "lp": torch.randn(shape, generator=torch.Generator().manual_seed(99), dtype=torch.float64),
        "diverging": torch.zeros(shape, dtype=torch.bool),
        "reached_max_treedepth": torch.zeros(shape, dtype=torch.bool),
        "n_steps": torch.full(shape, 7),
    }
    stats = {name: values.to(first.device) for name, values in (healthy | (stats or {})).items()}
    facts = RunFacts(**({"seed": 1, "engine": "fused", "device": str(first.device)} | facts))
    return Fit(Contents(draws=draws, stats=stats, dims=dims or {}, coords=coords or {}, facts=facts))


def remade(fit, **changes):
    """A fit with other `Contents`."""
    return Fit(dataclasses.replace(contents_of(fit), **changes))


def assert_same_fit(actual, expected):
    """Equal in values, types and order."""
    for left, right in ((dict(actual), dict(expected)), (actual.stats, expected.stats)):
        assert list(left) == list(right)
        for name in right:
            torch.testing.assert_close(left[name].cpu(), right[name].cpu(), rtol=0, atol=0, equal_nan=True)
    # Compared as text, which tells 1 from 1.0 and True, and lets NaN equal NaN.
    assert contents_of(actual).dims == contents_of(expected).dims
    facts = ("coords", "seed", "warmup", "engine", "device", "metric", "choices", "complete", "warnings")
    for fact in (*facts, "timings"):
        assert repr(getattr(actual, fact)) == repr(getattr(expected, fact))


def assert_same_draws(actual, expected):
    """The same bits, in the variables and the statistics."""
    for left, right in ((dict(actual), dict(expected)), (actual.stats, expected.stats)):
        assert list(left) == list(right)
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True, check_device=False)
