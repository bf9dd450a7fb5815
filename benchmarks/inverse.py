"""The triangular inverse and what is built on it, beside torch."""

import functools

import torch

import cobnut as cn
from benchmarks.operations import milliseconds, seconds_a_call
from cobnut import distributions as D

SHAPES = {
    "cuda": [(262_144, 8), (65_536, 32), (4096, 128), (64, 512), (1, 1024), (1, 4096), (1, 16_384)],
    "cpu": [(4096, 8), (1, 256), (1, 300), (1, 384), (1, 512), (1, 1024), (1, 4096)],
}
NORMAL_SHAPES = {"cuda": [(4096, 32), (1, 512), (1, 4096)], "cpu": [(1, 256), (1, 1024)]}


def covariances(count, size, device, dtype):
    """Wishart matrices with twice as many degrees of freedom as rows."""
    roots = torch.randn(count, size, 2 * size, device=device, dtype=dtype).squeeze(0)
    return roots @ roots.mT / (2 * size)


def factors(count, size, device, dtype):
    """In the column order that torch's Cholesky factorisation gives, and its solver prefers."""
    return torch.linalg.cholesky(covariances(count, size, device, dtype))


def floor(device, dtype):
    """Seconds for (count, size): to read a triangle and write a square, or for size^3 / 3 operations if longer."""
    side = 8192 if device == "cuda" else 2048
    source, square = (torch.randn(shape, device=device, dtype=dtype) for shape in (4 * side**2, (side, side)))
    element = seconds_a_call(functools.partial(torch.empty_like(source).copy_, source), device) / (2 * len(source))
    operation = seconds_a_call(lambda: square @ square, device) / (2 * side**3)
    return lambda count, size: count * max(1.5 * size**2 * element, size**3 / 3 * operation)


def normal_gradient(module, matrices, value):
    distribution = module.MultivariateNormal(torch.zeros_like(value), matrices, validate_args=False)
    return torch.autograd.grad(distribution.log_prob(value).sum(), matrices)


def row(first, dtype, calls, device):
    ours, torchs = (seconds_a_call(call, device) for call in calls)
    times = {"cobnut, ms": milliseconds(ours), "torch, ms": milliseconds(torchs)}
    kind, lead = {"dtype": str(dtype).removeprefix("torch.")}, {"cobnut's lead": f"{torchs / ours:.2f}"}
    return ours, first | kind | times | lead


def rows(device):
    for dtype in (torch.float64, torch.float32):
        torch.manual_seed(1)
        least = floor(device, dtype)
        for count, size in SHAPES[device]:
            lower, identity = factors(count, size, device, dtype), torch.eye(size, device=device, dtype=dtype)
            torchs = functools.partial(torch.linalg.solve_triangular, lower, identity, upper=False)
            calls = functools.partial(cn.linalg.tri_inverse, lower), torchs
            seconds, cells = row({"batch x n": f"{count:,} x {size:,}"}, dtype, calls, device)
            yield cells | {"times the floor": f"{seconds / least(count, size):.1f}"}


def derived_rows(device):
    torch.manual_seed(1)
    for count, size in NORMAL_SHAPES[device]:
        shape, matrices = f"{count:,} x {size:,}", covariances(count, size, device, torch.float64)
        lower, value = torch.linalg.cholesky(matrices), torch.randn_like(matrices[..., 0])
        inverses = [functools.partial(side.cholesky_inverse, lower) for side in (cn.linalg, torch)]
        sides, matrices = (D, torch.distributions), matrices.requires_grad_()
        gradients = [functools.partial(normal_gradient, side, matrices, value) for side in sides]
        for name, calls in (("cholesky_inverse", inverses), ("normal log density, with backward", gradients)):
            yield row({"operation": name, "batch x n": shape}, torch.float64, calls, device)[1]
