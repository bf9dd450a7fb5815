"""Implicit reparameterisation gradients: how a draw moves with its parameter, at a fixed quantile.

A *slope* is that derivative for the logarithm of a gamma draw, or for the logit of a beta draw. On those scales it
stays accurate where the draw itself rounds to 0 or 1.
"""

import torch
from torch import Tensor

from cobnut._operators.arguments import Number, broadcast_floating
from cobnut._operators.pointwise import define_pointwise, pointwise_kernel
from cobnut.random._sampler import negative_message

_MESSAGES = {
    "log_gamma_slope": (),
    "logit_beta_slope": (),
    "gamma_grad": (negative_message("gamma_grad", "a"), negative_message("gamma_grad", "x")),
    "beta_grad": (
        negative_message("beta_grad", "a"),
        negative_message("beta_grad", "b"),
        "cobnut.random.beta_grad: x holds {}. Give values from 0 to 1.",
    ),
}
_HEADERS = ("_special/incomplete.h", "_special/simd_slopes.h", "random/implicit_gradients.h")
# incomplete.h computes in the type `num`. For the gradients that is the kernel's own precision. On the host it runs
# inside SIMD loops, so its short loops must be unrolled, and its functions be those that vectorise.
_PREAMBLE = """
typedef real num;
#define NUM_IS_DOUBLE DOUBLE
#define IS_BETA (OPERANDS == 3)
#define point {name}_point
#if LANES == 1
#undef UNROLLED
#undef exp
#undef log
#undef log1p
#define UNROLLED PRAGMA(GCC unroll 32)
#define exp lane_exp
#define log lane_log
#define log1p lane_log1p
#endif
"""
KERNELS = {
    name: pointwise_kernel(
        *_HEADERS, element=f"{name}_element", messages=messages, preamble=_PREAMBLE.format(name=name)
    )
    for name, messages in _MESSAGES.items()
}

log_gamma_slope = define_pointwise("log_gamma_slope(Tensor a, Tensor log_x) -> Tensor", KERNELS["log_gamma_slope"])
logit_beta_slope = define_pointwise(
    "logit_beta_slope(Tensor a, Tensor b, Tensor logit) -> Tensor", KERNELS["logit_beta_slope"]
)
_gamma_grad = define_pointwise("gamma_grad(Tensor a, Tensor x) -> Tensor", KERNELS["gamma_grad"])
_beta_grad = define_pointwise("beta_grad(Tensor a, Tensor b, Tensor x) -> Tensor", KERNELS["beta_grad"])


def capped(slope: Tensor) -> Tensor:
    """`slope`, which grows as 1 / a^2, kept finite.

    Its product with a draw that was clamped to the smallest positive number then stays negligible.
    """
    return slope.clamp(max=1e290 if slope.dtype == torch.float64 else 1e30)


def gamma_grad(a: Number, x: Number) -> Tensor:
    """dx/da = -(dF/da) / pdf for a draw `x` of Gamma(a, 1). It is 0 at x = 0."""
    return _gamma_grad(*broadcast_floating("cobnut.random.gamma_grad", {"a": a, "x": x}))


def beta_grad(a: Number, b: Number, x: Number) -> Tensor:
    """dx/da = -(dF/da) / pdf for a draw `x` of Beta(a, b). It is 0 at both ends. dx/db is -beta_grad(b, a, 1 - x)."""
    return _beta_grad(*broadcast_floating("cobnut.random.beta_grad", {"a": a, "b": b, "x": x}))
