import math
import runpy
from pathlib import Path

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.sampling import SobolQMCNormalSampler

from cobnut.integrations.botorch import KroneckerMultiTaskGP
from tests.gp import dense
from tests.gp.dense import assert_agrees, observations


@pytest.fixture(autouse=True)
def without_botorchs_extension(monkeypatch):
    """BoTorch takes 40 s to compile it, and without it computes the same hypervolumes in torch."""
    monkeypatch.setattr(logei, "_try_load_fused_kernel", lambda: None)


@pytest.fixture(params=[0, 0.2], ids=["complete", "gaps"])
def problem(request, device):
    torch.manual_seed(0)
    x, y = observations(12, 3, missing=request.param, device=device)
    return KroneckerMultiTaskGP(x, y), x, y, observations(4, 1, seed=5, device=device)[0]


def test_a_refit_after_conditioning_keeps_what_is_frozen(problem):
    model, x, y, _ = problem
    model._raw_log_lengthscale.requires_grad_(False)
    model._raw_log_noise.requires_grad_(False)
    wider = model.condition_on_observations(3 * x[:4], 3 * y[:4]).fit()
    assert torch.equal(wider.lengthscale, model.lengthscale) and torch.equal(wider.noise, model.noise)
    assert not torch.allclose(wider.task_covariance, model.task_covariance, rtol=0.05)


def covariance_of_draws(posterior):
    """Exact, since a draw is linear in its base samples."""
    shape = posterior.base_sample_shape
    base = torch.eye(shape.numel()).to(posterior.mean).view(-1, *shape)
    errors = (posterior.rsample_from_base_samples(base.shape[:1], base) - posterior.mean).flatten(1)
    return errors.mT @ errors


def assert_is_normal(posterior, mean, covariance):
    assert_agrees(posterior.mean, mean)
    assert_agrees(posterior.variance.flatten(), covariance.diagonal())
    assert_agrees(posterior.distribution.covariance_matrix, covariance)
    assert_agrees(covariance_of_draws(posterior), covariance)
    assert posterior.rsample(torch.Size([5])).shape == (5, *mean.shape)


@pytest.mark.parametrize("outputs", [None, [2, 0], [1], [1, 2, 0]])
def test_outputs_and_noise(problem, outputs):
    model, x, y, at = problem
    mean, covariance = dense.posterior(model, x, y, at)
    chosen = outputs or [0, 1, 2]
    kept, given = torch.arange(12).view(4, 3)[:, chosen].flatten(), torch.rand_like(mean)
    for noise, added in ((False, 0 * given), (True, model.noise.expand(4, -1)), (given, given)):
        expected = covariance[kept][:, kept] + added[:, chosen].flatten().diag()
        assert_is_normal(model.posterior(at, outputs, noise), mean[:, chosen], expected)


def test_a_posterior_transform(problem):
    model, x, y, at = problem
    (mean, covariance), weights = dense.posterior(model, x, y, at), torch.tensor([1, -2, 0.5]).to(x)
    found = model.posterior(at, posterior_transform=ScalarizedPosteriorTransform(weights, offset=1.0))
    mixing = torch.block_diag(*[weights] * 4)
    assert_is_normal(found, mean @ weights[:, None] + 1, mixing @ covariance @ mixing.mT)


def test_conditioning(problem):
    model, x, y, at = problem
    new_x, new_y = observations(3, 3, seed=7, device=x.device)
    new_y[0, 1] = math.nan
    before, all_x, all_y = model.posterior(at).mean, torch.cat([x, new_x]), torch.cat([y, new_y])
    expected = dense.posterior(model, all_x, all_y, at)
    assert_is_normal(model.condition_on_observations(new_x, new_y).posterior(at), *expected)

    noise = torch.rand_like(new_y)
    stepwise = model.condition_on_observations(new_x[:2], new_y[:2], noise=noise[:2])
    stepwise = stepwise.condition_on_observations(new_x[2:], new_y[2:], noise=noise[2:])
    noise = torch.cat([model.noise.detach().expand_as(y), noise])
    assert_is_normal(stepwise.posterior(at), *dense.posterior(model, all_x, all_y, at, noise=noise))

    batched = model.condition_on_observations(new_x, torch.stack([new_y + 1, new_y]))
    assert batched.batch_shape == (2,)
    assert_agrees(batched.posterior(at).mean[1], expected[0])
    assert_agrees(batched.posterior(at).distribution.covariance_matrix[1], expected[1])
    assert torch.equal(model.posterior(at).mean, before)


def test_a_fit_after_conditioning_takes_new_scales():
    x, y = observations(30, 2)
    grown = KroneckerMultiTaskGP(1e3 * x[:1], y[:1]).condition_on_observations(1e3 * x[1:], y[1:]).fit()
    assert_agrees(grown.posterior(1e3 * x).mean, KroneckerMultiTaskGP(x, y).fit().posterior(x).mean, 1e-5)


@pytest.mark.parametrize("outputs", [[0, 1], [1]])
def test_a_fantasy_has_no_floor_in_the_units_of_the_data(device, outputs):
    x, y = observations(12, 2, device=device)
    found = []
    for scale in (1.0, 1e-8):
        model = KroneckerMultiTaskGP(x[:10], scale * y[:10]).condition_on_observations(x[10:], scale * y[None, 10:])
        posterior = model.posterior(x[[0, 0, 11]], outputs)
        torch.manual_seed(0)
        found.append(torch.cat([posterior.variance.sqrt(), posterior.rsample()[0] - posterior.mean]) / scale)
    assert_agrees(*found, 1e-5)


def test_a_conditioned_model_owns_its_data():
    x, y = observations(12, 2)
    with torch.inference_mode():
        model = KroneckerMultiTaskGP(x[:10], y[:10]).condition_on_observations(x[10:], y[None, 10:])
    at = x[:2].clone().requires_grad_()
    before = model.posterior(at).mean
    y += 5
    assert torch.equal(model.posterior(at).mean, before)
    assert torch.autograd.grad(before.sum(), at)[0].abs().min() > 0


def acquisitions(model, x):
    weights, sampler = torch.tensor([10, 1, 0.1]).to(x), lambda: SobolQMCNormalSampler(torch.Size([8]), seed=1)
    scalar, objective = ScalarizedPosteriorTransform(weights), LinearMCObjective(weights)
    reference = model.posterior(x).mean.amin(0)
    yield logei.qLogNoisyExpectedHypervolumeImprovement(model, reference, x, sampler(), prune_baseline=True), 2
    yield acquisition.qLogNoisyExpectedImprovement(model, x, sampler(), objective), 2
    yield acquisition.qLogNoisyExpectedImprovement(model, x, sampler(), posterior_transform=scalar), 2
    yield acquisition.LogExpectedImprovement(model, 9.0, scalar), 1
    yield acquisition.qKnowledgeGradient(model, 3, posterior_transform=scalar), 4


@pytest.mark.filterwarnings("ignore")
def test_acquisition_functions_have_the_right_gradients(problem):
    model, x, _, _ = problem
    for function, q in acquisitions(model, x):
        at = observations(3 * q, 1, seed=9, device=x.device)[0].view(3, q, 2).requires_grad_()
        values, step = function(at), 1e-6 * torch.randn_like(at)
        slopes = (torch.autograd.grad(values.sum(), at)[0] * step).sum((1, 2))
        assert_agrees(slopes, (function(at + step) - function(at - step)) / 2, 1e-3)


def test_bad_arguments():
    x, y = observations(5, 2)
    model = KroneckerMultiTaskGP(x, y)
    with pytest.raises(ValueError, match=r"output_indices is \[2\]"):
        model.posterior(x, [2])
    with pytest.raises(ValueError, match=r"observation_noise has shape \(3,\)"):
        model.posterior(x, observation_noise=torch.ones(3))
    with pytest.raises(ValueError, match=r"Y has shape \(4, 2\)"):
        model.condition_on_observations(x, y[:4])
    with pytest.raises(ValueError, match="noise holds -1"):
        model.condition_on_observations(x, y, noise=-torch.ones(2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_example_improves_and_plots(device, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--rounds", "4", "--device", device, "--plot", str(tmp_path / "progress.png")])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/bayesian_optimisation.py"), run_name="__main__")
    assert names["hypervolume"](names["problem"], names["tried"]) > 30  # As many Sobol points reach about 10.
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
