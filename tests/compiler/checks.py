"""Compares compiled functions with eager PyTorch, in value and gradient."""

import torch

import cobnut as cn
from cobnut._model.running import torch_settings


def weighted(value):
    """A scalar that depends differently on every element, so that a misplaced one shows."""
    if isinstance(value, list | tuple):
        return sum((place + 1) * weighted(each) for place, each in enumerate(value) if each is not None)
    weights = torch.sin(torch.arange(value.numel()) * 1.7 + 0.3).reshape(value.shape)
    return (value * weights).sum()


def assert_matches_eager(
    function, shapes, device, data=None, dtype=torch.float64, points=3, tolerance=1e-10, engine="fused", twin=None
):
    """`function` takes one tensor for each of `shapes`, then `data` by name. A `twin` takes its place in PyTorch."""
    data = data or {}

    def model(m, **given):
        m.add(weighted(function(*(m.param(f"x{k}", shape=shape) for k, shape in enumerate(shapes)), **given)))

    density = cn.compile(model, data, device=device, dtype=dtype, engine=engine)
    q = torch.randn(points, density.dim, dtype=dtype, generator=torch.Generator().manual_seed(1))
    values, gradients = density.log_density_and_gradient(q.to(density.device))
    for point, value, gradient in zip(q.double(), values.cpu(), gradients.cpu(), strict=True):
        point = point.clone().requires_grad_()
        blocks = point.split([torch.Size(shape).numel() for shape in shapes])
        with torch_settings(torch.float64):
            inputs = [block.reshape(shape).clone() for block, shape in zip(blocks, shapes, strict=True)]
            expected = weighted((twin or function)(*inputs, **data)) + 0 * point.sum()
        (expected_gradient,) = torch.autograd.grad(expected, point)
        assert expected.isfinite() and expected_gradient.isfinite().all(), "the case itself is not finite"
        scale = tolerance * max(1, expected_gradient.abs().max().item())
        torch.testing.assert_close(value.double(), expected.detach(), rtol=tolerance, atol=10 * scale)
        torch.testing.assert_close(gradient.double(), expected_gradient, rtol=tolerance, atol=scale)
