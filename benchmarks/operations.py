"""The samplers, their gradients, LKJ and the Gaussian NLL, beside torch and CuPy."""

import functools
import math
from statistics import median

import torch

import cobnut as cn
from benchmarks.results import attempt, failure
from benchmarks.timing import time_call, time_sides
from benchmarks.workloads import chosen
from cobnut import distributions as D

ELEMENTS = {"cuda": 2**26, "cpu": 2**22}
LKJ_FACTORS, LKJ_SIZE = 65_536, 8


def log_uniform(low, high, device, dtype):
    return torch.empty(ELEMENTS[device], device=device, dtype=dtype).uniform_(math.log(low), math.log(high)).exp_()


def time_cupy(name, *parameters):
    """The faster of CuPy's two interfaces, and its version. They compute in float64, and are handed that."""
    import cupy

    arrays = [cupy.from_dlpack(each.long() if kind is int else each.double()) for kind, each in parameters]
    calls = [functools.partial(getattr(source, name), *arrays) for source in (cupy.random.default_rng(1), cupy.random)]
    return min((time_call(call, "cuda") for call in calls), key=median), f"cupy {cupy.__version__}"


def sampler_workloads(device, dtype):
    """Each has a name, our call, torch's, and the arguments of `time_cupy` if CuPy has the operation."""
    a, b = (log_uniform(0.1, 100, device, dtype) for _ in range(2))
    rows, pairs, total = a.view(-1, 16), torch.stack([a, b], -1), a + b
    yield "gamma", lambda: cn.random.gamma(a), lambda: torch._standard_gamma(a), ("standard_gamma", (float, a))
    yield "beta", lambda: cn.random.beta(a, b), lambda: torch._sample_dirichlet(pairs), ("beta", (float, a), (float, b))
    yield "Dirichlet, 16 parts", lambda: cn.random.dirichlet(rows), lambda: torch._sample_dirichlet(rows), None
    rate = log_uniform(0.1, 1000, device, dtype)
    yield "Poisson", lambda: cn.random.poisson(rate), lambda: torch.poisson(rate), ("poisson", (float, rate))
    n, p = log_uniform(1, 1000, device, dtype).round(), torch.rand_like(a)
    yield "binomial", lambda: cn.random.binomial(n, p), lambda: torch.binomial(n, p), ("binomial", (int, n), (float, p))
    x, y = cn.random.gamma(a), cn.random.beta(a, b)
    yield "gamma gradient", lambda: cn.random.gamma_grad(a, x), lambda: torch._standard_gamma_grad(a, x), None
    yield "beta gradient", lambda: cn.random.beta_grad(a, b, y), lambda: torch._dirichlet_grad(y, a, total), None


def lkj_workloads(device, dtype):
    """Validation is off on both sides, since torch's waits for the device."""
    eta = torch.tensor(1.5, device=device, dtype=dtype, requires_grad=True)
    factors = cn.random.lkj_cholesky(LKJ_SIZE, eta.detach().expand(LKJ_FACTORS)).requires_grad_()
    sides = [module.LKJCholesky(LKJ_SIZE, eta, validate_args=False) for module in (D, torch.distributions)]

    def density_and_gradient(side):
        return torch.autograd.grad(side.log_prob(factors).sum(), (factors, eta), retain_graph=True)

    yield "LKJ sample", *(functools.partial(side.sample, (LKJ_FACTORS,)) for side in sides), None
    yield "LKJ log density, with backward", *(functools.partial(density_and_gradient, side) for side in sides), None


def loss_workloads(device, dtype):
    def both_ways(loss, mean, target, var):
        return torch.autograd.grad(loss(mean, target, var), (mean, var))

    for count in (ELEMENTS[device], 4096):
        mean, target, log_var = (torch.randn(count, device=device, dtype=dtype) for _ in range(3))
        tensors = mean.requires_grad_(), target, log_var.exp().requires_grad_()
        calls = (
            functools.partial(both_ways, side.gaussian_nll_loss, *tensors) for side in (cn.losses, torch.nn.functional)
        )
        yield f"Gaussian NLL of {count:,}, with backward", *calls, None


def memory_floor(device, dtype):
    """Seconds for the loss's six reads and two writes, at the speed of a copy."""
    source = torch.randn(4 * ELEMENTS[device], device=device, dtype=dtype)
    return median(time_call(functools.partial(torch.empty_like(source).copy_, source), device))


def measure(operation, dtype, ours, torchs, device):
    row = {"seeds": [1], "operation": operation, "dtype": str(dtype).removeprefix("torch.")}
    if operation.startswith(f"Gaussian NLL of {ELEMENTS[device]:,}"):
        row["floor_seconds"] = memory_floor(device, dtype)
    return row | time_sides({"cobnut": ours, "torch": torchs}, device)


def operation_rows(operation, ours, torchs, for_cupy, dtype, options):
    device, kind = options.device, str(dtype).removeprefix("torch.")
    row = attempt(f"{operation}, {kind}", measure, operation, dtype, ours, torchs, device)
    if for_cupy and device == "cuda" and chosen(["cupy"], options.peers) and "error" not in row:
        try:
            row["times"]["CuPy"], row["peer_version"] = time_cupy(*for_cupy)
        except Exception as error:
            yield failure(row["name"], error)
    yield row
    if device == "cuda" and operation.endswith("backward"):
        # Autograd hands a GPU's backward pass to another thread, which some hosts are slow to wake.
        operation += " on one thread"
        with torch.autograd.set_multithreading_enabled(False):
            row = attempt(f"{operation}, {kind}", measure, operation, dtype, ours, torchs, device)
        yield row


def rows(options):
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(1)
        for workloads in (sampler_workloads, lkj_workloads, loss_workloads):
            for workload in workloads(options.device, dtype):
                yield from operation_rows(*workload, dtype, options)
