import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from cobnut import distributions as D
from cobnut.gp import KroneckerMultiTaskGP, _chunks, _mode, _replay
from tests.devices import needs_cuda
from tests.gp import dense
from tests.gp.dense import assert_agrees, observations


def shaken(x, y, **options):
    model, generator = KroneckerMultiTaskGP(x, y, **options), torch.Generator().manual_seed(2)
    for each in model.parameters():
        each.data += 0.3 * torch.randn(each.shape, generator=generator).to(each)
    return model


def log_posterior(model):
    return model.log_marginal_likelihood() + model.log_prior()


@pytest.mark.parametrize(
    ("kernel", "tasks", "missing", "options"),
    [
        ("rbf", 3, 0, {}),
        ("matern52", 4, 0.25, {"rank": 1}),
        ("matern12", 2, 0.1, {"noise": [0.01, 0.5]}),
        ("matern32", 1, 0, {}),
        ("rbf", 3, 0, {"rank": 0}),
    ],
)
def test_agrees_with_the_dense_twin(device, kernel, tasks, missing, options, monkeypatch):
    monkeypatch.setattr(_chunks, "_ELEMENTS", 100)
    x, y = observations(15, tasks, missing=missing, device=device)
    model = shaken(x, y, kernel=kernel, **options)
    points, leaves = (
        dense.kernel(x, x, model.lengthscale, kernel),
        [each for each in model.parameters() if each.numel()],
    )
    pair = (
        model.log_marginal_likelihood(),
        dense.log_likelihood(points, model.task_covariance, model.noise, y, model.mean),
    )
    assert_agrees(*pair)
    assert_agrees(*(torch.cat([each.flatten() for each in torch.autograd.grad(value, leaves)]) for value in pair))

    at = observations(8, 1, seed=5, device=device)[0].view(2, 4, 2).requires_grad_()
    mean, covariance = map(torch.stack, zip(*(dense.posterior(model, x, y, each, kernel) for each in at), strict=True))
    found, noisy, variance = model.predict(at), model(at, observation_noise=True), covariance.diagonal(0, 1, 2)
    for ours, twins in (
        (found.mean, mean),
        (found.variance, variance.view_as(mean)),
        (found.covariance_matrix, covariance),
    ):
        assert_agrees(ours, twins)
        assert_agrees(*(torch.autograd.grad(each.square().sum(), at, retain_graph=True)[0] for each in (ours, twins)))
    assert_agrees(noisy.variance, found.variance + model.noise)
    assert_agrees(noisy.covariance_matrix, covariance + model.noise.repeat(4).diag())


def worst_score(draws, mean, covariance):
    """Of the whitened draws' first and second moments, in standard errors."""
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), (draws - mean).flatten(1).mT, upper=False)
    identity, count = torch.eye(len(white)).to(white), len(draws)
    seconds = (white @ white.mT / count - identity) / (1 + identity).sqrt()
    return max(white.mean(1).abs().max(), seconds.abs().max()) * math.sqrt(count)


@pytest.mark.parametrize(("missing", "noisy"), [(0, False), (0.4, False), (0.4, True)])
def test_draws_are_joint(device, missing, noisy):
    torch.manual_seed(0)
    x, y = observations(10, 3, missing=missing, device=device)
    at = (x[0] + 0.05 * torch.arange(1, 4, device=device).unsqueeze(1)).requires_grad_()
    found = shaken(x, y).predict(at, observation_noise=noisy)
    draws = found.rsample((40_000,))
    assert worst_score(draws, found.mean, found.covariance_matrix) < 4.5
    assert (
        worst_score(found.mean + found.variance.sqrt() * torch.randn_like(draws), found.mean, found.covariance_matrix)
        > 9
    )
    assert torch.autograd.grad(draws[:5].std(), at)[0].abs().min() > 0


def test_draws_at_points_that_coincide(device):
    torch.manual_seed(0)
    x, y = observations(10, 2, device=device)
    draws = shaken(x, y).predict(x[:1].expand(3, 2)).rsample((5,))
    assert_agrees(draws[:, 0], draws[:, 2], 1e-5)


@pytest.mark.parametrize("rank", [None, 1])
def test_the_correlations_have_an_lkj_prior(rank):
    model, differences = shaken(*observations(9, 3), rank=rank), []
    for _ in range(2):
        model._raw_loadings.data *= 2
        sds = model.task_covariance.diagonal().sqrt()
        lkj = D.LKJCorr(3, torch.tensor(1.5).double()).log_prob(model.task_covariance / sds.outer(sds))
        differences.append(model.log_prior() - lkj)
    assert_agrees(*differences)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("options", "missing"), [({}, 0), ({"rank": 2, "kernel": "matern52"}, 0.2)])
def test_a_fit_reaches_the_mode_and_predicts_honestly(device, options, missing):
    x, y = observations(560, 4, device=device)
    seen = observations(560, 4, missing=missing, device=device)[1][:60]
    model = KroneckerMultiTaskGP(x[:60], seen, **options)
    slopes = [
        torch.autograd.grad(log_posterior(each()), list(model.parameters())) for each in (lambda: model, model.fit)
    ]
    before, after = (max(each.abs().max() for each in group) for group in slopes)
    assert after < 0.03 and before > 3
    found = model.predict(x[60:], observation_noise=True)
    scores = (y[60:] - found.mean) / found.variance.sqrt()
    assert 0.9 < (scores.abs() < 1.96).double().mean() < 0.98
    assert ((y[60:] - found.mean).std(0) / 10.0 ** (torch.arange(4, device=device) % 3 - 1)).max() < 0.14


def test_the_search_for_many_points_finds_the_same_mode(device, monkeypatch):
    data = observations(40, 3, device=device)
    plain = KroneckerMultiTaskGP(*data).fit()
    monkeypatch.setattr(_mode, "_PROFILE_FROM", 0)
    assert abs(log_posterior(KroneckerMultiTaskGP(*data).fit()) - log_posterior(plain)) < 2e-3


@pytest.mark.parametrize("profile_from", [0, 1000])
def test_a_fit_that_is_cut_short_warns(profile_from, monkeypatch):
    monkeypatch.setattr(_mode, "_PROFILE_FROM", profile_from)
    with pytest.warns(UserWarning, match="still improving after 2 steps"):
        KroneckerMultiTaskGP(*observations(40, 3)).fit(max_steps=2)


def test_more_tasks_than_points_warns():
    with pytest.warns(UserWarning) as caught:
        KroneckerMultiTaskGP(*observations(3, 4)).fit(max_steps=1)
    assert "overconfident" in str(caught[0].message)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_fit_returns_from_where_rounding_hides_the_noise():
    data = observations(60, 3)
    strayed = KroneckerMultiTaskGP(*data)
    strayed._raw_log_task_sd.data += 14.9
    strayed._raw_log_lengthscale.data += 4
    strayed._raw_log_noise.data -= 4
    assert abs(log_posterior(strayed.fit()) - log_posterior(KroneckerMultiTaskGP(*data).fit())) < 2e-3


def test_a_noise_that_rounding_hides_warns():
    with pytest.warns(UserWarning, match="as float64 can resolve") as caught:
        KroneckerMultiTaskGP(*observations(20, 2), noise=1e-16).predict(X)
    assert caught[0].filename == __file__


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"rank": 1, "noise": 0.3, "kernel": "matern32"}])
def test_replayed_graphs_follow_the_data_and_the_parameters(options):
    def results(device):
        models = [shaken(*observations(n, 3, seed=k, device=device), **options) for k, n in enumerate((9, 9, 8, 7, 9))]
        models[1]._raw_log_task_sd.data += 1
        values = torch.stack([model.log_marginal_likelihood() for model in models])
        leaves = [each for model in models for each in model.parameters() if each.numel()]
        return torch.cat(
            [each.flatten() for each in (values, *torch.autograd.grad(values.square().sum(), leaves))]
        ).cpu()

    expected, hits = results("cpu"), _replay._recording.cache_info().hits
    assert_agrees(results("cuda"), expected)
    assert _replay._recording.cache_info().hits > hits
    for context in (torch.cuda.stream(torch.cuda.Stream()), torch.autograd.graph.save_on_cpu()):
        with context:
            assert_agrees(results("cuda"), expected)
    with torch.autograd.set_detect_anomaly(True):
        assert_agrees(results("cuda"), expected)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(results, ["cuda"] * 2):
            assert_agrees(found, expected)


def test_units_do_not_matter():
    x, y = observations(20, 2)
    plain, scaled = KroneckerMultiTaskGP(x, y).fit(), KroneckerMultiTaskGP(1e6 * x - 5, 1e-7 * y + 1e-5).fit()
    assert_agrees(scaled.predict(1e6 * x - 5).mean, 1e-7 * plain.predict(x).mean + 1e-5, 1e-6)
    assert_agrees(scaled.predict(1e6 * x - 5).variance, 1e-14 * plain.predict(x).variance, 1e-3)


@pytest.mark.filterwarnings("error")
def test_repeated_inputs_a_constant_output_and_a_single_task(device):
    x, y = observations(12, 2, device=device)
    x, y = x.repeat(2, 1), torch.cat([y, y + 0.01 * y.std(0)])
    x[:, 1], y[:, 1] = 7.0, -4.0
    both = KroneckerMultiTaskGP(x, y, kernel="matern12").fit().predict(x)
    alone = KroneckerMultiTaskGP(x[:, 0], y[:, 0], kernel="matern12").fit().predict(x[:, 0])
    assert_agrees(both.mean, y, 1e-3)
    assert_agrees(alone.mean, y[:, :1], 1e-2)
    assert both.variance.max() < 1e-3 and both.rsample().isfinite().all()


def test_frames_lists_and_float32():
    x, y = observations(9, 2, missing=0.2)
    expected = KroneckerMultiTaskGP(x, y).predict(x).mean
    assert_agrees(KroneckerMultiTaskGP(pd.DataFrame(x.numpy()), y.tolist()).predict(x.numpy()).mean, expected)
    for narrow in (KroneckerMultiTaskGP(x.float(), y.float()), KroneckerMultiTaskGP(x, y).float()):
        found = narrow.predict(x.float())
        assert found.mean.dtype == found.rsample().dtype == narrow.log_marginal_likelihood().dtype == torch.float32
        assert_agrees(found.mean, expected, 1e-4)


def test_columns_go_by_name_and_every_kind_of_gap_is_one():
    x, y = observations(9, 2, missing=0.2)
    expected, frame = KroneckerMultiTaskGP(x, y).predict(x).mean, pd.DataFrame(x.numpy(), columns=["a", "b"])
    for outputs in (np.ma.masked_equal(y.nan_to_num(-99).numpy(), -99), pd.DataFrame(y.numpy()).astype("Float64")):
        model = KroneckerMultiTaskGP(frame, outputs)
        assert_agrees(model.predict(frame.assign(c="other")[["c", "b", "a"]]).mean, expected)
    with pytest.raises(ValueError, match="x has no column 'b'"):
        model.predict(frame.rename(columns={"b": "c"}))
    with pytest.raises(TypeError, match="datetime64"):
        KroneckerMultiTaskGP(pd.date_range("2020-01-01", periods=9), y)


def test_a_model_outlives_inference_mode_and_transforms():
    with torch.inference_mode():
        x, y = observations(9, 2)
        model = KroneckerMultiTaskGP(x, y).fit()
    x, y = x.clone(), y.clone()
    twin = KroneckerMultiTaskGP(x, y).fit()
    for point in x[:2]:
        expected = torch.autograd.functional.hessian(lambda at: twin.predict(at[None]).mean.sum(), point)
        assert_agrees(torch.func.hessian(lambda at: model.predict(at[None]).mean.sum())(point), expected)


def test_changing_the_mean_leaves_the_draws():
    found = KroneckerMultiTaskGP(X, Y).predict(X)
    found.mean.fill_(math.nan)
    assert found.rsample().isfinite().all()


def test_predictions_share_one_factorisation_until_something_changes(device, monkeypatch):
    x, y = observations(9, 2)
    model, calls, eigh = shaken(x, y), [], torch.linalg.eigh
    expected = model.predict(x).mean
    first = model.to(device).predict(x.to(device)).mean
    assert_agrees(first.cpu(), expected)
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: calls.append(1) or eigh(matrix))
    assert model.predict(x[:3].to(device)).variance.shape == (3, 2) and not calls
    model._raw_log_noise.data += 1
    assert not torch.allclose(model.predict(x.to(device)).mean, first)


def test_copies_and_state():
    x, y = observations(9, 2)
    model, file = shaken(x, y, kernel="matern32"), io.BytesIO()
    expected = model.predict(x).variance
    torch.save(model.state_dict(), file)
    state, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True), KroneckerMultiTaskGP(x, y)
    loaded.load_state_dict(state)
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.predict(x).variance, expected)
    state["_extra_state"][0] += 1
    with pytest.raises(ValueError, match="format version 2"):
        loaded.load_state_dict(state)


def test_a_state_of_format_version_1():
    values = {
        "_raw_log_lengthscale": [0.0],
        "_raw_mean": [1.0, 0.0],
        "_raw_log_task_sd": [0.0, 0.0],
        "_raw_loadings": [[0.0, 0.0], [0.75, 0.0]],
        "_raw_log_noise": [0.0, 0.0],
        "_x_low": [0.0],
        "_x_range": [2.0],
        "_y_centre": [5.0, 0.0],
        "_y_scale": [3.0, 1.0],
        "_extra_state": [1, 1],
    }
    model = KroneckerMultiTaskGP([0.0, 1.0], [[1.0, 2.0], [3.0, 4.0]])
    model.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    assert (model.lengthscale.tolist(), model.mean.tolist(), model._kernel) == ([2], [8, 0], "matern12")
    assert model.noise.tolist() == pytest.approx([9.000009, 1.000001], rel=1e-12)
    assert_agrees(model.task_covariance, 1.001**2 * torch.tensor([[9, 1.8], [1.8, 1]], dtype=torch.float64))


X, Y = observations(4, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:3]}, "x has 4 rows and y has 3"),
        ({"x": X.index_fill(0, torch.tensor(2), math.nan)}, "x holds nan in row 2, column 0"),
        ({"y": Y.index_fill(1, torch.tensor(1), math.nan)}, "Task 1 has no observations"),
        ({"y": Y / 0}, "y holds inf in row 0"),
        ({"x": X[:0], "y": Y[:0]}, "Task 0 has no observations"),
        ({"x": X[None]}, r"x has shape \(1, 4, 2\)"),
        ({"kernel": "cosine"}, "kernel is 'cosine'. Give one of 'rbf'"),
        ({"rank": 3}, "rank is 3"),
        ({"noise": 0}, "noise holds 0.0"),
        ({"noise": [1, 2, 3]}, r"noise has shape \(3,\)"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        KroneckerMultiTaskGP(**{"x": X, "y": Y} | changes)


def test_bad_points():
    model = KroneckerMultiTaskGP(X, Y)
    with pytest.raises(ValueError, match=r"x has shape \(2,\). Give \(..., q, 2\)"):
        model.predict(X[0])
    with pytest.raises(ValueError, match="x holds nan"):
        model.predict(X * math.nan)
    with pytest.raises(TypeError, match=r"observation_noise is 0\.5"):
        model.predict(X, observation_noise=0.5)
    assert model.predict(X[:0]).variance.shape == model.predict(X[:0]).rsample().shape == (0, 2)
