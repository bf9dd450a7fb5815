"""Beta draws. As for the gamma, a gradient does not start from the result: it draws the logit again."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cobnut._operators.arguments import Number
from cobnut._operators.define import Derivatives
from cobnut._operators.strided import computing_dtype
from cobnut.random._implicit_gradients import capped, logit_beta_slope
from cobnut.random._sampler import Key, define_sampler, negative_message, open_unit_interval, prepare, sampler_kernel

KERNELS = {
    name: sampler_kernel(
        "marsaglia_tsang.h",
        "beta.h",
        messages=(negative_message("beta", "a"), negative_message("beta", "b")),
        FORM=form,
    )
    for form, name in enumerate(("beta", "logit"))
}


def _products(
    factors: Sequence[Tensor | None], a: Tensor, b: Tensor, key: Tensor, dtype: torch.dtype
) -> list[Tensor | None]:
    """The draw's derivatives in a and in b, each times its factor, if it has one."""
    real = computing_dtype(dtype)
    # The draw has already reported a negative value.
    a, b = (torch.where(each < 0, torch.nan, each.to(real)) for each in (a, b))
    logit = _logit(a, b, key, real)
    # The chain rule from the logit to x multiplies by x (1 - x). That x is clamped as the draw was, so that log(x) and
    # log(1 - x) get their true gradients.
    lowest, below_one = open_unit_interval(dtype)
    x, y = torch.sigmoid(logit).clamp(min=lowest), torch.sigmoid(-logit).clamp(min=1 - below_one)
    of_a, of_b = factors[:2]
    return [
        None if of_a is None else of_a * (x * capped(logit_beta_slope(a, b, logit)) * y),
        None if of_b is None else -of_b * (x * capped(logit_beta_slope(b, a, -logit)) * y),
    ]


def _backward(grad: Tensor, wanted: Sequence[bool], *args: Any) -> list[Tensor | None]:
    return _products([grad if wants else None for wants in wanted], *args)


def _jvp(tangents: Sequence[Tensor | None], *args: Any) -> Tensor:
    return functools.reduce(torch.add, [each for each in _products(tangents, *args) if each is not None])


_logit = define_sampler("logit_beta", "a b", KERNELS["logit"])
_beta = define_sampler("beta", "a b", KERNELS["beta"], Derivatives(_backward, _jvp))


def beta(a: Number, b: Number, *, generator: torch.Generator | None = None, key: Key = None) -> Tensor:
    """One draw of Beta(a, b) for each element of the broadcast parameters. Inside (0, 1); differentiable."""
    parameters, key, dtype = prepare("beta", {"a": a, "b": b}, generator, key)
    return _beta(*parameters, key, dtype)
