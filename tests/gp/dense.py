"""The slow, obvious twin: the whole covariance in float64, differentiated by autograd."""

import math

import torch


def kernel(x1, x2, lengthscale, name):
    squares = ((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / lengthscale).square().sum(-1)
    if name == "rbf":
        return (-squares / 2).exp()
    r = (squares + 1e-300).sqrt() * math.sqrt({"matern12": 1, "matern32": 3, "matern52": 5}[name])
    return {"matern12": 1, "matern32": 1 + r, "matern52": 1 + r + r * r / 3}[name] * (-r).exp()


def kron(points, tasks):
    return torch.kron(points.contiguous(), tasks.contiguous())


def log_likelihood(points, tasks, noise, y, mean):
    seen = ~y.isnan().flatten()
    covariance = (kron(points, tasks) + noise.repeat(len(y)).diag())[seen][:, seen]
    residuals = (y.nan_to_num() - mean).flatten()[seen]
    distance = residuals @ torch.linalg.solve(covariance, residuals)
    return -(distance + covariance.logdet() + len(residuals) * math.log(2 * math.pi)) / 2


def posterior(model, x, y, at, name="rbf", noise=None):
    """The mean, (q, tasks), and covariance at `at`, under the hyperparameters that `model` reports."""
    lengths, tasks, mean = (each.detach() for each in (model.lengthscale, model.task_covariance, model.mean))
    noise = model.noise.detach().expand_as(y) if noise is None else noise
    seen = ~y.isnan().flatten()
    among = (kron(kernel(x, x, lengths, name), tasks) + noise.flatten().diag())[seen][:, seen]
    between = kron(kernel(at, x, lengths, name), tasks)[:, seen]
    gain = torch.linalg.solve(among, between.mT).mT
    shift = gain @ (y - mean).flatten()[seen]
    return mean + shift.view(len(at), -1), kron(kernel(at, at, lengths, name), tasks) - gain @ between.mT


def observations(points, tasks, *, inputs=2, missing=0.0, seed=0, device="cpu"):
    """Mixtures of two smooth functions plus noise, on unlike scales."""
    generator = torch.Generator().manual_seed(seed)
    options = {"dtype": torch.float64, "generator": generator}
    mixing, x = torch.randn(2, tasks, **options), torch.rand(points, inputs, **options)
    y = torch.stack([(5 * x[:, 0]).sin(), (3 * x.sum(1)).cos()], 1) @ mixing + 0.1 * torch.randn(
        points, tasks, **options
    )
    y = (y + 3) * 10.0 ** (torch.arange(tasks) % 3 - 1)
    y[torch.rand(points, tasks, **options) < missing] = math.nan
    return (100 + x * torch.arange(1, inputs + 1)).to(device), y.to(device)


def assert_agrees(found, expected, tolerance=1e-8):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= tolerance * expected.norm()
