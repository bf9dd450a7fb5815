"""A fit's summary is computed once, and again for whatever has changed."""

import pickle

import pandas as pd
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._results.diagnostics import cache
from tests.results.builders import autoregressive, make_fit, remade


@pytest.fixture
def measured(monkeypatch):
    """The number of variables in each call of `measure`."""
    counts = []

    def counting(variables, statistics, sound=cache.measure):
        counts.append(len(variables))
        return sound(variables, statistics)

    monkeypatch.setattr(cache, "measure", counting)
    return counts


@pytest.fixture
def fit(device):
    x = autoregressive(4, 100, 4).to(device)
    return make_fit({"x": x[..., :3], "y": x[..., 3].float(), "event": x[..., 0] > 0, "empty": x[..., :0]})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_leaves_its_summary_ready(measured, device):
    def model(m):
        m.param("x", D.Normal(0, 1), shape=3)

    options = {"warmup": 50, "draws": 50, "seed": 1, "device": device}
    fits = [cn.sample(model, **options), cn.sample_many(model, {"shop": [0, 1]}, by="shop", **options)[1]]
    tables = [fit.summary() for fit in fits]
    assert not measured
    for fit, table in zip(fits, tables, strict=True):
        pd.testing.assert_frame_equal(table, remade(fit).summary())


def test_changing_the_frame_changes_no_later_one(fit, measured):
    first = fit.summary()
    expected = first.copy()
    first.iloc[:, :] = 0
    assert fit.summary().equals(expected) and measured == [4]
    assert pickle.loads(pickle.dumps(fit)).summary().equals(expected)


def _swap_labels(x):
    x[0] = x[0, :, [1, 0, 2]]


def _through_numpy(x):
    (x.numpy() if x.is_cpu else x)[2, 7, 1] += 1e-9


@pytest.mark.parametrize("values", [2**16, 1000, 50])
@pytest.mark.parametrize(
    "edit",
    [torch.Tensor.neg_, _swap_labels, _through_numpy, lambda x: x.copy_(x.roll(1, 1)), lambda x: x.copy_(x.flip(0))],
)
def test_draws_that_are_changed_in_place_are_measured_again(edit, values, fit, measured, monkeypatch):
    monkeypatch.setattr(cache, "CPU_VALUES", values)
    monkeypatch.setattr(cache, "GPU_VALUES", values)
    fit.summary()
    edit(fit["x"])
    table = fit.summary()
    assert measured == [4, 1]
    pd.testing.assert_frame_equal(table, remade(fit).summary(), rtol=1e-12)
