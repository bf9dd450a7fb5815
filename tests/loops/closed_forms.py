"""Compares the logarithm of an ODE's solution, and its gradient, with a closed form."""

import torch

import cobnut as cn
from cobnut._model.running import torch_settings


def check(solve, exact, centre, device, engine="fused", dtype=torch.float64, tolerance=2e-5):
    """In plain torch at `centre` if `device` is None; else compiled, and at many points near it too."""
    centre = torch.tensor(centre, dtype=dtype)
    noise = torch.rand(40, len(centre), dtype=dtype, generator=torch.Generator().manual_seed(1))
    points = torch.cat([centre[None], centre * (0.95 + 0.1 * noise)])

    def in_torch(function, point):
        point = point.clone().requires_grad_()
        with torch_settings(point.dtype):
            value = function(point).log().sum()
        return value.detach(), torch.autograd.grad(value, point)[0]

    def model(m):
        m.add(solve(m.param("p", shape=len(centre))).log())

    if device:
        density = cn.compile(model, device=device, dtype=dtype, engine=engine)
        found = list(zip(*density.log_density_and_gradient(points.to(density.device)), strict=True))
    else:
        found = [in_torch(solve, centre)]
    for point, (value, gradient) in zip(points.double(), found, strict=False):
        expected, expected_gradient = in_torch(exact, point)
        torch.testing.assert_close(value.cpu().double(), expected, rtol=tolerance / 10, atol=tolerance)
        torch.testing.assert_close(gradient.cpu() * point, expected_gradient * point, rtol=tolerance, atol=tolerance)
