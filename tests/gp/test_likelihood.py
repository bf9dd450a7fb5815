import math

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut.gp import _chunks, _system, covariance, log_marginal_likelihood
from tests.gp import dense
from tests.gp.dense import assert_agrees, observations

KERNELS = ["rbf", "matern12", "matern32", "matern52"]


def hyperparameters(tasks, device="cpu", seed=1):
    """Length scales, a root of B, the noise and the mean."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (2,), (tasks, tasks), (tasks,), (tasks,)
    values = [torch.rand(shape, dtype=torch.float64, generator=generator) + 0.1 for shape in shapes]
    return [each.to(device).requires_grad_() for each in values]


def ours(x, y, lengths, root, noise, mean, kernel="rbf"):
    return log_marginal_likelihood(covariance(x, x, lengths, kernel=kernel), root @ root.mT, noise, y, mean=mean)


def twin(x, y, lengths, root, noise, mean, kernel="rbf"):
    return dense.log_likelihood(dense.kernel(x, x, lengths, kernel), root @ root.mT, noise, y, mean)


def assert_matches_the_twin(x, y, *values, kernel="rbf"):
    leaves = x.requires_grad_(), y.requires_grad_(), *values
    found, expected = ours(*leaves, kernel), twin(*leaves, kernel)
    assert_agrees(found, expected)
    for pair in zip(*(torch.autograd.grad(each, leaves) for each in (found, expected)), strict=True):
        torch.testing.assert_close(*pair, rtol=0, atol=1e-8 * max(1e-3, pair[1].abs().max().item()))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("points", "tasks", "missing"), [(17, 3, 0), (17, 4, 0.3), (6, 1, 0), (1, 2, 0)])
def test_value_and_gradient(device, kernel, points, tasks, missing):
    data = observations(points, tasks, missing=missing, device=device)
    assert_matches_the_twin(*data, *hyperparameters(tasks, device), kernel=kernel)


def test_the_comparison_rejects_ignoring_the_determinant_of_the_missing_entries(monkeypatch):
    exact = _system.System.log_density

    def without_missing_entries(system, noise):
        system.missing_entries = None
        return exact(system, noise)

    monkeypatch.setattr(_system.System, "log_density", without_missing_entries)
    with pytest.raises(AssertionError):
        assert_matches_the_twin(*observations(17, 4, missing=0.05), *hyperparameters(4))


def test_in_pieces(monkeypatch):
    monkeypatch.setattr(_chunks, "_ELEMENTS", 150)
    assert_matches_the_twin(*observations(17, 4, missing=0.3), *hyperparameters(4))


@pytest.mark.parametrize("kernel", ["rbf", "matern12"])
@pytest.mark.parametrize("spacing", [0.0, 1e3])
@pytest.mark.parametrize("root", [torch.eye(3), torch.ones(3, 3)])
def test_repeated_eigenvalues(device, kernel, spacing, root):
    """K is all ones or the identity, and so is B."""
    x, y = observations(8, 3, device=device)
    lengths, _, noise, mean = hyperparameters(3, device)
    root, noise = root.to(x).requires_grad_(), torch.ones_like(noise, requires_grad=True)
    assert_matches_the_twin(x * spacing, y, lengths, root, noise, mean, kernel=kernel)


@pytest.mark.parametrize("own_masks", [False, True])
def test_batches_and_transforms(device, own_masks):
    x = observations(7, 3, device=device)[0]
    y = torch.stack([observations(7, 3, missing=0.2, seed=own_masks * k, device=device)[1] + k for k in range(2)])
    members = [hyperparameters(3, device, seed) for seed in range(2)]
    expected = torch.stack([twin(x, y[k], *members[k]) for k in range(2)])
    slopes = torch.stack([torch.autograd.grad(expected[k], members[k][0], retain_graph=True)[0] for k in range(2)])
    lengths, root, noise, mean = (torch.stack(each).detach() for each in zip(*members, strict=True))
    assert_agrees(ours(x, y, lengths, root, noise, mean.unsqueeze(1)), expected)
    mapped = torch.vmap(torch.func.grad(ours, argnums=2), in_dims=(None, 0, 0, 0, 0, 0))
    assert_agrees(mapped(x, y, lengths, root, noise, mean), slopes)
    forward = torch.func.jvp(lambda each: ours(x, y, each, root, noise, mean.unsqueeze(1)), (lengths,), (lengths,))[1]
    assert_agrees(forward, (slopes * lengths).sum(1))


def test_a_bad_member_gives_nan_and_spoils_no_other(device):
    x, y = observations(5, 2, device=device)
    points, tasks = covariance(x, x, 1.0), torch.eye(2).to(x)
    noise = torch.tensor([[1, 1], [-1, 1], [math.nan, 1], [0, 1]]).to(x)
    found = log_marginal_likelihood(points, tasks, noise, y)
    assert_agrees(found[0], dense.log_likelihood(points, tasks, noise[0], y, 0))
    assert found[1:].isnan().all()
    assert log_marginal_likelihood(-points, tasks, 1.0, y).isnan()


def test_float32_is_computed_in_float64():
    x, y = (each.float() for each in observations(40, 2))
    points, tasks = covariance(x, x, 0.2, kernel="matern32"), torch.eye(2)
    found = log_marginal_likelihood(points, tasks, 0.01, y)
    expected = dense.log_likelihood(points.double(), tasks.double(), torch.full((2,), 0.01).double(), y.double(), 0)
    assert found.dtype == torch.float32
    assert_agrees(found, expected, 2e-7)


def test_bad_shapes():
    y = torch.zeros(4, 2)
    good = {"data_covariance": torch.eye(4), "task_covariance": torch.eye(2), "noise": 1.0, "y": y, "mean": 0.0}
    for name, value in [(name, torch.ones(3, 3)) for name in good if name != "y"] + [("y", torch.zeros(4))]:
        with pytest.raises(ValueError, match=rf"{name} has shape \((3, 3|4,)\).*Give"):
            log_marginal_likelihood(**good | {name: value})
    with pytest.raises(ValueError, match=r"x2 has shape \(4, 3\)"):
        covariance(y, torch.zeros(4, 3), 1.0)
    with pytest.raises(ValueError, match=r"lengthscale has shape \(3,\)"):
        covariance(y, y, torch.ones(3))


def test_too_many_gaps_are_refused(monkeypatch):
    monkeypatch.setattr(_system, "MOST_MISSING", 5)
    x, y = observations(17, 4, missing=0.3)
    for call in (lambda: ours(x, y, *hyperparameters(4)), lambda: cn.gp.KroneckerMultiTaskGP(x, y)):
        with pytest.raises(ValueError, match="at most 5 can be marginalised"):
            call()


def test_the_fused_engine_names_what_it_cannot_compile():
    x, y = observations(5, 2)

    def model(m):
        noise = m.param("noise", D.HalfNormal(1.0), shape=2)
        m.add(log_marginal_likelihood(covariance(x, x, 1.0), torch.eye(2), noise, y))

    with pytest.raises(ValueError, match="kronecker_likelihood"):
        cn.sample(model, seed=1, engine="fused")
