"""One ordinary call of every sampler, for the tests that hold for them all."""

import functools

import pytest
import torch

import cobnut as cn

SAMPLERS = {
    "gamma": (cn.random.gamma, (0.7,)),
    "log_gamma": (cn.random.log_gamma, (0.7,)),
    "beta": (cn.random.beta, (0.7, 3.0)),
    "dirichlet": (cn.random.dirichlet, (0.7,)),
    "lkj_cholesky": (functools.partial(cn.random.lkj_cholesky, 3), (0.7,)),
    "poisson": (cn.random.poisson, (10.0,)),
    "binomial": (cn.random.binomial, (30.0, 0.3)),
}
every_sampler = pytest.mark.parametrize("name", SAMPLERS)
differentiable_samplers = pytest.mark.parametrize("name", list(SAMPLERS)[:5])
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])


def call_of(name, shape, device="cpu", dtype=torch.float64):
    """The sampler, and parameters of this shape that differ from element to element. Counts take both methods."""
    sampler, centres = SAMPLERS[name]
    spread = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    parameters = [(centre * spread).round() if centre == 30 else centre * spread for centre in centres]
    return sampler, [each.to(device, dtype) for each in parameters]


def repeated(value, count, device, dtype):
    value = torch.tensor(value, dtype=dtype, device=device)
    return value.expand(count, *value.shape)
