"""Poisson and binomial draws. See counts.h."""

import math

import torch
from torch import Tensor

from cobnut._operators.arguments import Number
from cobnut.random._sampler import Key, define_sampler, negative_message, prepare, sampler_kernel

# The rejection sampler's hat has the area HAT_HEIGHT + HAT_HEIGHT_TIMES_B / b, where b is its width.
HAT_HEIGHT, HAT_HEIGHT_TIMES_B = 1.127, 1.8
_STIRLING_ERRORS = {z: math.lgamma(z) - (z - 0.5) * math.log(z) + z - math.log(2 * math.pi) / 2 for z in range(1, 16)}
_MESSAGES = {
    "poisson": (negative_message("poisson", "rate"),),
    "binomial": (
        "cobnut.random.binomial: count holds {}. Give whole numbers that are not negative.",
        "cobnut.random.binomial: prob holds {}. Give values from 0 to 1.",
    ),
}
KERNELS = {
    name: sampler_kernel(
        "counts.h",
        messages=messages,
        STIRLING_ERRORS=" ".join(f"LISTED({z}, {error!r})" for z, error in _STIRLING_ERRORS.items()),
        HAT_HEIGHT=repr(HAT_HEIGHT),
        HAT_HEIGHT_TIMES_B=repr(HAT_HEIGHT_TIMES_B),
    )
    for name, messages in _MESSAGES.items()
}
_poisson = define_sampler("poisson", "rate", KERNELS["poisson"])
_binomial = define_sampler("binomial", "count prob", KERNELS["binomial"])


def poisson(rate: Number, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """One Poisson draw for each element, as a floating-point number. It has no derivative."""
    parameters, key, dtype = prepare("poisson", {"rate": rate}, generator, key)
    return _poisson(*parameters, key, dtype)


def binomial(count: Number, prob: Number, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """The successes in `count` trials, for each element of the broadcast parameters, as a floating-point number.

    `count` may have an integer dtype. The result has no derivative.
    """
    parameters, key, dtype = prepare("binomial", {"count": count, "prob": prob}, generator, key)
    return _binomial(*parameters, key, dtype)
