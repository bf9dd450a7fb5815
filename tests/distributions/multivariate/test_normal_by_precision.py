import pytest
import torch

from cobnut import distributions as D
from cobnut.distributions._multivariate import normal_by_precision


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setattr(normal_by_precision, "_FASTER_FROM", {"cpu": 1, "cuda": 1})


def leaves(matrices, locs, values, size, device):
    torch.manual_seed(0)
    shapes = (*matrices, size, size), (*locs, size), (*values, size)
    return [torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes]


def log_prob(root, loc, value, family=D.MultivariateNormal):
    return family(loc, root @ root.mT + torch.eye(root.shape[-1], device=root.device)).log_prob(value)


@pytest.mark.parametrize(
    "shapes", [((), (), ()), ((), (), (5,)), ((2, 1), (3,), (4, 1, 1)), ((2,), (), (3, 2)), ((2,), (), (0, 1))]
)
def test_agrees_with_torch_by_another_route(device, shapes, monkeypatch):
    calls, inverse = [], normal_by_precision.cholesky_inverse
    monkeypatch.setattr(normal_by_precision, "cholesky_inverse", lambda factor: calls.append(1) or inverse(factor))
    tensors = leaves(*shapes, 40, device)
    found = log_prob(*tensors)
    if not found.numel():
        assert found.shape == (0, 2)
        return
    pair, weights = (found, log_prob(*tensors, torch.distributions.MultivariateNormal)), torch.randn_like(found)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, tensors, weights)] for each in pair))
    assert calls


def test_derivatives_of_every_kind(device):
    tensors = leaves((2,), (), (2, 1), 3, device)
    assert torch.autograd.gradcheck(log_prob, tensors, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(log_prob, tensors, check_fwd_over_rev=True)
    root, loc, value = tensors
    expected = torch.autograd.grad(log_prob(root, loc, value[0]).sum(), root)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(log_prob), (0, None, None))(root, loc, value[0, 0]), expected)


def test_an_expanded_distribution():
    root, loc, value = leaves((), (), (), 3, "cpu")
    matrix = root @ root.mT
    found, expected = (
        side.MultivariateNormal(loc, matrix).expand((2,)).log_prob(value) for side in (D, torch.distributions)
    )
    torch.testing.assert_close(*([each, *torch.autograd.grad(each.sum(), matrix)] for each in (found, expected)))
