"""Gamma draws and their logarithms.

A gradient does not start from the result, which may have been rounded or clamped above zero. It draws the logarithm
again from the same key, so the gradient of log(x) is right however small the concentration.
"""

import torch
from torch import Tensor

from cobnut._operators.arguments import Number
from cobnut._operators.define import by_partials
from cobnut._operators.strided import computing_dtype
from cobnut.random._implicit_gradients import capped, log_gamma_slope
from cobnut.random._sampler import Key, define_sampler, negative_message, prepare, sampler_kernel

KERNELS = {
    name: sampler_kernel(
        "marsaglia_tsang.h",
        "gamma.h",
        messages=(negative_message(owner, "concentration"), negative_message(owner, "rate")),
        FORM=form,
    )
    for name, owner, form in (
        ("gamma", "gamma", 0),
        ("log_gamma", "log_gamma", 1),
        ("core", "dirichlet", 2),
        ("shift", "dirichlet", 3),
    )
}


def redrawn(a: Tensor, key: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The concentrations and the logarithms of their draws, in the precision that they were drawn in."""
    a = a.to(computing_dtype(dtype))
    a = torch.where(a < 0, torch.nan, a)  # The draw has already reported a negative value.
    return a, _log_gamma(a, key, a.dtype)


def _slope(a: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    return log_gamma_slope(*redrawn(a, key, dtype))


def _in_concentration(x: Tensor, a: Tensor, *rest: Tensor) -> Tensor:
    return x * capped(_slope(a, rest[-2], x.dtype))


_log_gamma = define_sampler("log_gamma", "a", KERNELS["log_gamma"], by_partials(_slope))
_gamma = define_sampler("gamma", "a", KERNELS["gamma"], by_partials(_in_concentration, keeps_result=True))
_gamma_with_rate = define_sampler(
    "gamma_with_rate",
    "a rate",
    KERNELS["gamma"],
    by_partials(_in_concentration, lambda x, a, rate, *_: -x / rate, keeps_result=True),
)


def gamma(concentration: Number, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """One draw of Gamma(concentration, 1) for each element. Never zero; differentiable."""
    parameters, key, dtype = prepare("gamma", {"concentration": concentration}, generator, key)
    return _gamma(*parameters, key, dtype)


def log_gamma(concentration: Number, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """The logarithm of what `gamma` draws from the same key, exact where that draw underflows. Differentiable."""
    parameters, key, dtype = prepare("log_gamma", {"concentration": concentration}, generator, key)
    return _log_gamma(*parameters, key, dtype)


def gamma_with_rate(concentration: Number, rate: Number) -> Tensor:
    """`gamma(concentration) / rate`, clamped above zero after the division."""
    parameters, key, dtype = prepare("gamma", {"concentration": concentration, "rate": rate}, None, None)
    return _gamma_with_rate(*parameters, key, dtype)
