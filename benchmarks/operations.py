"""The samplers, their gradients, LKJ and the Gaussian NLL, beside torch and CuPy."""

import functools
import math
import statistics
import time

import torch

import cobnut as cn
from cobnut import distributions as D

ELEMENTS = {"cuda": 2**26, "cpu": 2**22}
LKJ_FACTORS, LKJ_SIZE = 65_536, 8


def seconds_a_call(call, device):
    """The median of five batches of about 20 ms. Each includes the host's work, and ends when the device does."""

    def batch(calls):
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    batch(1)
    calls = math.ceil(0.02 / batch(1))
    return statistics.median(batch(calls) for _ in range(5))


def milliseconds(seconds):
    return f"{1e3 * seconds:#.3g}" if seconds < 0.1 else f"{1e3 * seconds:,.0f}"


def log_uniform(low, high, device, dtype):
    return torch.empty(ELEMENTS[device], device=device, dtype=dtype).uniform_(math.log(low), math.log(high)).exp_()


def cupy_calls(name, *parameters):
    """Both of CuPy's interfaces. They compute in float64, and are handed that."""
    import cupy

    arrays = [cupy.from_dlpack(each.long() if kind is int else each.double()) for kind, each in parameters]
    return [functools.partial(getattr(source, name), *arrays) for source in (cupy.random.default_rng(1), cupy.random)]


def sampler_workloads(device, dtype):
    """Each has a name, our call, torch's, and the arguments of `cupy_calls` if CuPy has the operation."""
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
    return seconds_a_call(functools.partial(torch.empty_like(source).copy_, source), device)


def rows(options):
    device = options.device
    with_cupy = device == "cuda" and (options.peers is None or "cupy" in options.peers)
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(1)
        kind = str(dtype).removeprefix("torch.")
        for workloads in (sampler_workloads, lkj_workloads, loss_workloads):
            for name, ours, torchs, for_cupy in workloads(device, dtype):
                times = [seconds_a_call(call, device) for call in (ours, torchs)]
                if with_cupy and for_cupy:
                    times.append(min(seconds_a_call(call, device) for call in cupy_calls(*for_cupy)))
                yield row(name, kind, times, with_cupy)
                if device == "cuda" and name.endswith("backward"):
                    # Autograd hands a GPU's backward pass to another thread, which some hosts are slow to wake.
                    with torch.autograd.set_multithreading_enabled(False):
                        times = [seconds_a_call(call, device) for call in (ours, torchs)]
                    yield row("the same, on one thread", kind, times, with_cupy)
        yield row("the larger NLL's memory floor", kind, [memory_floor(device, dtype)], with_cupy)


def row(name, kind, times, with_cupy):
    lead = f"{min(times[1:]) / times[0]:.2f}" if times[1:] else ""
    columns = ("cobnut, ms", "torch, ms", "CuPy, ms")[: 2 + with_cupy]
    cells = dict.fromkeys(columns, "") | dict(zip(columns, map(milliseconds, times), strict=False))
    return {"operation": name, "dtype": kind, **cells, "cobnut's lead": lead}
