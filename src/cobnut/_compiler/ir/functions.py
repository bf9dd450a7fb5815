"""The elementary functions: each one's spelling in C, its equivalent in torch for constants, and its cost."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cobnut._compiler.ir.expr import Kind


class Function(NamedTuple):
    template: str  # `{lane}` marks a function that a target spells one way in a loop over lanes, and one way outside.
    in_torch: Callable[..., torch.Tensor]
    cost: int = 1
    takes: Kind = Kind.REAL
    gives: Kind = Kind.REAL
    source: str = ""  # C that it needs, beyond special.h.

    def in_c(self, args: Sequence[str], in_loop: bool) -> str:
        return self.template.format(*args, lane="lane_" if in_loop else "scalar_")


_LOG_TWO = math.log(2)


def _exp_exponent(x: torch.Tensor) -> torch.Tensor:
    return (x / _LOG_TWO).round()


def _exp_fraction(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isinf(), 0, x - _exp_exponent(x) * _LOG_TWO).clamp(-0.36, 0.36).exp()


_OUR_OWN = ("exp", "expm1", "tanh", "log", "log1p")  # In float64; see elementary.h.
_C_LIBRARY = (
    "exp2", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan",
    "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc",
)  # fmt: skip

FUNCTIONS: dict[str, Function] = {
    "add": Function("{} + {}", torch.add),
    "sub": Function("{} - {}", torch.sub),
    "mul": Function("{} * {}", torch.mul),
    # Adding zero keeps a product from fusing with a later sum. OpenCL's float32 quotients are not correctly rounded.
    "exact_mul": Function("{} * {} + 0", torch.mul),
    "exact_div": Function("(wide){} / {}", torch.div, 8),
    "guard": Function("{} ? {} : 0", lambda keep, x: torch.where(keep, x, 0.0)),
    "reciprocal": Function("reciprocal_of({})", torch.reciprocal, 8),
    "sqrt": Function("sqrt({})", torch.sqrt, 8),
    "abs": Function("fabs({})", torch.abs),
    "floor": Function("floor({})", torch.floor),
    "ceil": Function("ceil({})", torch.ceil),
    "trunc": Function("trunc({})", torch.trunc),
    "round": Function("rint({})", torch.round),
    "copysign": Function("copysign({}, {})", torch.copysign),
    **{name: Function("{lane}" + name + "({})", getattr(torch, name), 20) for name in _OUR_OWN},
    **{name: Function(name + "({})", getattr(torch, name), 20) for name in _C_LIBRARY},
    **{name: Function(name + "({}, {})", getattr(torch, name), 40) for name in ("pow", "atan2", "hypot", "fmod")},
    # The last step of a logsumexp, kept whole so that its gradient can reuse the exponentials.
    "shifted_log": Function("{lane}log({}) + {}", lambda total, shift: total.log() + shift, 20),
    # Its second argument bounds the first; see logarithms.py.
    "bounded_log1p": Function("{lane}log1p({})", lambda x, bits: x.log1p(), 20),
    # These are in special.h. exp(x) is its fraction times two to its exponent; see outer_sums.py.
    "exp_exponent": Function("exp_exponent({})", _exp_exponent, 2),
    "exp_fraction": Function("exp_fraction({})", _exp_fraction, 18),
    "power_of_two": Function("power_of_two({})", torch.exp2, 3),
    "log_of_scaled": Function("{lane}log({}) + {} * LOG_TWO", lambda total, shift: total.log() + shift * _LOG_TWO, 20),
    "lgamma": Function("log_gamma({})", torch.lgamma, 80),
    "digamma": Function("digamma({})", torch.digamma, 80),
    "zeta": Function("hurwitz_zeta({}, {})", torch.special.zeta, 200),
    "trigamma": Function("trigamma({})", lambda x: torch.polygamma(1, x), 80),
    "erfcx": Function("scaled_erfc({})", torch.special.erfcx, 50),
    "erfinv": Function("inverse_erf({})", torch.erfinv, 200),
    "log_ndtr": Function("log_normal_cdf({})", torch.special.log_ndtr, 80),
    "ndtri": Function("normal_quantile({})", torch.special.ndtri, 200),
    "i0e": Function("scaled_bessel_i(0, {})", torch.special.i0e, 200),
    "i1e": Function("scaled_bessel_i(1, {})", torch.special.i1e, 200),
    "eq": Function("{} == {}", torch.eq, gives=Kind.BOOL),
    "ne": Function("{} != {}", torch.ne, gives=Kind.BOOL),
    "lt": Function("{} < {}", torch.lt, gives=Kind.BOOL),
    "le": Function("{} <= {}", torch.le, gives=Kind.BOOL),
    # & and | rather than && and ||, which are branches to a vectoriser.
    "and": Function("{} & {}", torch.logical_and, takes=Kind.BOOL, gives=Kind.BOOL),
    "or": Function("{} | {}", torch.logical_or, takes=Kind.BOOL, gives=Kind.BOOL),
    "not": Function("!{}", torch.logical_not, takes=Kind.BOOL, gives=Kind.BOOL),
}
