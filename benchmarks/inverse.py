"""The triangular inverse and what is built on it, beside torch."""

import functools
from statistics import median

import torch

import cobnut as cn
from benchmarks.results import attempt
from benchmarks.timing import time_call, time_sides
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
    element = median(time_call(functools.partial(torch.empty_like(source).copy_, source), device)) / (2 * len(source))
    operation = median(time_call(lambda: square @ square, device)) / (2 * side**3)
    return lambda count, size: count * max(1.5 * size**2 * element, size**3 / 3 * operation)


def normal_gradient(module, matrices, value):
    distribution = module.MultivariateNormal(torch.zeros_like(value), matrices, validate_args=False)
    return torch.autograd.grad(distribution.log_prob(value).sum(), matrices)


def inverse_row(count, size, dtype, least, device):
    lower, identity = factors(count, size, device, dtype), torch.eye(size, device=device, dtype=dtype)
    calls = {
        "cobnut": lambda: cn.linalg.tri_inverse(lower),
        "torch": lambda: torch.linalg.solve_triangular(lower, identity, upper=False),
    }
    return {"seeds": [1], "size": size, "floor_seconds": least(count, size)} | time_sides(calls, device)


def rows(options):
    for kind in ("float64", "float32"):
        torch.manual_seed(1)
        dtype = getattr(torch, kind)
        least = floor(options.device, dtype)
        for count, size in SHAPES[options.device]:
            yield attempt(f"{count:,} x {size:,}, {kind}", inverse_row, count, size, dtype, least, options.device)


def cholesky_inverse_row(matrices, device):
    lower, sides = torch.linalg.cholesky(matrices), {"cobnut": cn.linalg, "torch": torch}
    calls = {name: functools.partial(side.cholesky_inverse, lower) for name, side in sides.items()}
    return {"seeds": [1]} | time_sides(calls, device)


def normal_row(matrices, device):
    value, sides = torch.randn_like(matrices[..., 0]), {"cobnut": D, "torch": torch.distributions}
    matrices = matrices.detach().requires_grad_()
    calls = {name: functools.partial(normal_gradient, side, matrices, value) for name, side in sides.items()}
    return {"seeds": [1]} | time_sides(calls, device)


def derived_rows(options):
    torch.manual_seed(1)
    for count, size in NORMAL_SHAPES[options.device]:
        shape, matrices = f"{count:,} x {size:,}", covariances(count, size, options.device, torch.float64)
        yield attempt(f"cholesky_inverse, {shape}", cholesky_inverse_row, matrices, options.device)
        yield attempt(f"MultivariateNormal log density, with backward, {shape}", normal_row, matrices, options.device)
