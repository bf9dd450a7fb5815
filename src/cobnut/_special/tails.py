"""Logarithms of the regularised incomplete gamma and beta functions, accurate in both tails. See tails.h.

Relative accuracy is lost in one case: a tail that is small because a shape parameter is small. The error is then about
1e-14 divided by that shape.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.ir.algebra import apply
from cobnut._compiler.ir.functions import FUNCTIONS, Function
from cobnut._compiler.lowering.lowerings.pointwise import exp, pointwise
from cobnut._operators.arguments import Number, broadcast_floating
from cobnut._operators.define import by_partials
from cobnut._operators.pointwise import define_pointwise, pointwise_kernel
from cobnut._operators.strided import StridedKernel
from cobnut._runtime import kernel_source

_HEADERS = ("_special/incomplete.h", "_special/tails.h")
# incomplete.h computes in the type `num`. For the tails that is float64, whatever the kernel's precision.
_IN_FLOAT64 = """
typedef wide num;
#define NUM_IS_DOUBLE 1
"""


def kernel_with_tails(header: str, element: str) -> StridedKernel:
    """A pointwise kernel whose `header` may call the functions of tails.h."""
    return pointwise_kernel(*_HEADERS, header, element=element, preamble=_IN_FLOAT64)


def _define(family: str, names: tuple[str, ...]) -> Callable[..., Tensor]:
    """The operation, a second one for its partial derivatives, and their lowerings."""
    name, kernel = f"log_{family}_tail", kernel_with_tails("_special/tail_elements.h", f"{family}_tail_element")
    signature = f"({', '.join('Tensor ' + each for each in names)}, int option) -> Tensor"
    derivative = define_pointwise(f"{name}_derivative{signature}", kernel, torch.float64)

    def partial(part: int, *args: Any) -> Tensor:
        return derivative(*args[:-1], 2 * part + args[-1])

    partials = [functools.partial(partial, place + 1) for place in range(len(names))]
    value = define_pointwise(name + signature, kernel, torch.float64, by_partials(*partials))

    def in_torch(option: int, *args: Tensor) -> Tensor:
        return derivative(*torch.broadcast_tensors(*args), option)

    source = _IN_FLOAT64 + kernel_source("cobnut", *_HEADERS)
    for option in range(2 * len(names) + 2):
        template = f"{name}({'{}, ' * len(names)}{option})"
        FUNCTIONS[f"{name}_{option}"] = Function(template, functools.partial(in_torch, option), 600, source=source)
    pointwise(f"cobnut::{name} cobnut::{name}_derivative", lambda *args: apply(f"{name}_{args[-1]}", *args[:-1]), 1)
    return value


_gamma, _beta = _define("gamma", ("a", "x")), _define("beta", ("a", "b", "logit"))
pointwise("igamma", lambda a, x: exp(apply("log_gamma_tail_0", a, x)))
pointwise("igammac", lambda a, x: exp(apply("log_gamma_tail_1", a, x)))


def log_gamma_tail(a: Number, x: Number, upper: bool) -> Tensor:
    """log P(a, x), or with `upper` log Q(a, x) = log(1 - P). NaN if an argument is negative."""
    return _gamma(*broadcast_floating("log_gamma_tail", {"a": a, "x": x}), int(upper))


def log_beta_tail(a: Number, b: Number, logit: Number, upper: bool) -> Tensor:
    """log I_x(a, b), or with `upper` log(1 - I_x), at x = sigmoid(logit). NaN if a shape is negative."""
    return _beta(*broadcast_floating("log_beta_tail", {"a": a, "b": b, "logit": logit}), int(upper))
