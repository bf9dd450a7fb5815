"""Which mode a fit finds, and what it leaves alone."""

import math

import pytest
import torch

from cobnut.gp import KroneckerMultiTaskGP, _mode, _screening
from cobnut.gp._hyperparameters import Raw
from cobnut.gp._screening import screen_inputs
from tests.gp.dense import observations


def waves(phase):
    return torch.stack([phase.sin(), (phase + 1).sin()], 1)


def sampled(signal, points, inputs, noise=0.05, device="cpu"):
    """Inputs and noisy outputs, then 200 new inputs and their true values."""
    generator = torch.Generator().manual_seed(1)
    x = torch.rand(points + 200, inputs, dtype=torch.float64, generator=generator)
    y = signal(x)
    noisy = y[:points] + noise * torch.randn(y[:points].shape, generator=generator)
    return [each.to(device) for each in (x[:points], noisy, x[points:], y[points:])]


def error_of_fit(x, y, new, truth, **options):
    return (KroneckerMultiTaskGP(x, y, **options).fit().predict(new).mean - truth).square().mean().sqrt()


HIDDEN = {
    "the only input": (lambda x: waves(60 * x[:, 0]), 100, 1, {}),
    "one of twelve": (lambda x: waves(40 * x[:, 7]), 80, 12, {"kernel": "matern52", "rank": 1}),
    "two at once": (lambda x: waves(14 * x[:, 1]) * waves(14 * x[:, 4]), 150, 10, {}),
    "beneath a trend": (lambda x: waves(40 * x[:, 3]) + 8 * x[:, :1], 100, 6, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HIDDEN)
def test_a_short_length_scale_is_not_taken_for_noise(name, device, monkeypatch):
    signal, points, inputs, options = HIDDEN[name]
    data = sampled(signal, points, inputs, device=device)
    assert error_of_fit(*data, **options) < 0.15
    monkeypatch.setattr(_mode, "screen_inputs", lambda x, values: None)
    assert error_of_fit(*data, **options) > 0.4


@pytest.mark.slow
def test_the_signal_is_found_in_any_units_with_missing_outputs_by_the_search_for_many_points(monkeypatch):
    monkeypatch.setattr(_mode, "_PROFILE_FROM", 0)
    x, y, new, truth = sampled(lambda x: waves(40 * x[:, 2]), 80, 5)
    y[::4, 0] = y[1::4, 1] = math.nan
    units = torch.logspace(-6, 6, 5)
    assert error_of_fit(x * units, 1e4 * y + 1e6, new * units, 1e4 * truth + 1e6) < 0.15e4


@pytest.mark.parametrize(
    "arranged",
    [lambda x: x, lambda x: x[:300].repeat(4, 1), lambda x: (12 * x).floor() / 12, lambda x: x * (torch.arange(6) > 0)],
    ids=["scattered", "repeated", "on a grid", "beside a constant"],
)
def test_screening_names_the_inputs_of_a_signal_and_none_of_noise(arranged, device):
    x, noise, _, _ = sampled(lambda x: 0 * x[:, :2], 1200, 6, noise=1)
    x, noise = arranged(x).to(device), noise.to(device)
    signal = screen_inputs(x, waves(12 * (x[:, 1] - x[:, 4])) + noise / 4)
    assert signal.inputs == [1, 4] and signal.is_significant
    assert ((signal.distances > 0.01) & (signal.distances < 0.2)).all()
    assert not screen_inputs(x, noise).is_significant


@pytest.mark.slow
@pytest.mark.parametrize("points, inputs, subset", [(200, 60, [5, 31, 59]), (400, 16, [0, 3, 4, 11])])
def test_screening_names_a_pure_interaction_among_dozens_of_inputs(points, inputs, subset, device):
    x, y, _, _ = sampled(lambda x: 3 * (2 * math.pi * x[:, subset]).sin().prod(1, True), points, inputs, device=device)
    signal = screen_inputs(x, y - y.mean())
    assert signal.inputs == subset and signal.is_significant
    assert not screen_inputs(x, (y - y.mean()).roll(1)).is_significant


@pytest.mark.slow
def test_a_pure_interaction_is_not_taken_for_noise(monkeypatch):
    data = sampled(lambda x: (2 * math.pi * x[:, [3, 11, 19]].sum(1, True)).sin(), 200, 24)
    assert error_of_fit(*data) < 0.15
    monkeypatch.setattr(_screening, "_MOST_PRODUCTS", 0)
    assert error_of_fit(*data) > 0.4


def test_a_sound_fit_is_optimised_once(monkeypatch):
    runs, optimise = [], _mode._optimise_profile
    monkeypatch.setattr(_mode, "_PROFILE_FROM", 0)
    monkeypatch.setattr(_mode, "_optimise_profile", lambda *given: runs.append(1) or optimise(*given))
    KroneckerMultiTaskGP(*sampled(lambda x: waves(2 * x.sum(1)), 60, 3)[:2]).fit()
    assert len(runs) == 1


def meanings(model):
    sds = model.task_covariance.diagonal().sqrt()
    return Raw(model.lengthscale, model.mean, sds, model.task_covariance / sds.outer(sds), model.noise)._asdict()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "frozen, rank, profile_from",
    [
        *(([name], None, 1000) for name in Raw._fields),
        (["log_task_sd"], 1, 1000),
        (["loadings"], 1, 0),
        (Raw._fields[1:], None, 0),
        (Raw._fields, None, 1000),
    ],
    ids=str,
)
def test_frozen_parameters_stay_and_the_rest_reach_their_mode(frozen, rank, profile_from, device, monkeypatch):
    monkeypatch.setattr(_mode, "_PROFILE_FROM", profile_from)
    x, y = observations(30, 3, device=device)
    model = KroneckerMultiTaskGP(x, y, rank=rank)
    model.load_state_dict(KroneckerMultiTaskGP(x[:8], y[:8], rank=rank).state_dict())  # Whose scales are others.
    held = {name: model.get_parameter(f"_raw_{name}").requires_grad_(False).clone() for name in frozen}
    before = meanings(model)
    after = meanings(model.fit())
    for name, value in held.items():
        assert torch.equal(model.get_parameter(f"_raw_{name}"), value)
        torch.testing.assert_close(after[name], before[name], rtol=1e-14, atol=0)
    if free := [each for each in model.parameters() if each.requires_grad]:
        slopes = torch.autograd.grad(model.log_marginal_likelihood() + model.log_prior(), free)
        assert max(each.abs().max() for each in slopes) < 0.05


@pytest.mark.slow
def test_a_frozen_noise_stays_through_the_search_for_other_modes():
    x, y, new, truth = sampled(lambda x: waves(40 * x[:, 2]), 80, 8)
    model = KroneckerMultiTaskGP(x, y)
    model._raw_log_noise.requires_grad_(False).fill_(-3)
    noise = model.noise
    assert torch.equal(model.fit().noise, noise) and (model.predict(new).mean - truth).std() < 0.15
