"""Operators, and functions of numbers."""

import functools
import math
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cobnut import distributions as D
from cobnut._special.logarithms import log1mexp, log_diff_exp
from cobnut._special.tails import log_beta_tail, log_gamma_tail
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, is_all, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions import special
from cobnut._stan.functions.use import PROBABILITY, ZERO, Builtin, Use, pointwise, table
from cobnut._stan.value_types import INT

LOG, EXP, ROOT = Op(torch.log, in_numpy=np.log), Op(torch.exp, in_numpy=np.exp), Op(torch.sqrt, in_numpy=np.sqrt)
SQUARE, LOG1M = ops.arithmetic(lambda x: x**2), Op(lambda x: (-x).log1p())
LOGISTIC = Op(torch.sigmoid)
LOG_ADD_EXP, LOG_DIFF_EXP = Op(torch.logaddexp), Op(log_diff_exp)
LOG_SUM_EXP = Op(lambda x: x.logsumexp(-1), "(n)->()", padding=(-math.inf,))

_POWER = Op(torch.pow, in_numpy=np.power)
_QUOTIENT = Op(lambda a, b: (a / b).trunc(), in_numpy=lambda a, b: np.trunc(a / b) + 0.0)
_REMAINDER = Op(torch.fmod, in_numpy=lambda a, b: np.fmod(a, b) + 0.0)
_AS_IN_TORCH = (
    "floor ceil trunc exp2 expm1 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc lgamma "
    "digamma abs fmin fmax fmod hypot atan2"
)


def _constant(value: float, function: Callable[[Tensor], Tensor] | None = None) -> Builtin:
    otherwise = pointwise(function or torch.clone)
    return lambda use, *args: otherwise(use, *args) if args else number(value)


def _whole(op: Op) -> Builtin:
    def divided(use: Use, first: Array, second: Array) -> Array:
        use.require(use(ops.UNEQUAL, second, ZERO), "the divisor", "other than 0")
        return use(op, first, second)

    return divided


def _divide(use: Use, first: Array, second: Array) -> Array:
    return (_whole(_QUOTIENT) if use.types == (INT, INT) else pointwise(ops.DIVIDE))(use, first, second)


def _power(use: Use, base: Array, exponent: Array) -> Array:
    return use(SQUARE, base) if exponent.ndim == 1 and is_all(exponent, 2) else use.elementwise(_POWER, base, exponent)


def _flipped(op: Op) -> Builtin:
    return lambda use, first, second: use(op, second, first)


def _log_mix(use: Use, weight: Array, *logs: Array) -> Array:
    use.within("the weight", weight, PROBABILITY)
    if len(logs) == 2:
        return use(LOG_ADD_EXP, use(ops.ADD, use(LOG, weight), logs[0]), use(ops.ADD, use(LOG1M, weight), logs[1]))
    if weight.shape[1] != logs[0].shape[-1]:
        raise use.mismatch(weight.shape[1:], logs[0].shape[1:])
    weights = use(LOG, weight)
    return use.total(use(LOG_SUM_EXP, use(ops.ADD, weights if logs[0].ndim == 2 else weights[:, None], logs[0])))


def _round(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return x.trunc() + torch.where((x - x.trunc()).abs() >= 0.5, x.sign(), 0.0)


def _gamma(x: Tensor) -> Tensor:
    return x.lgamma().exp() * torch.where((x < 0) & (x.floor() % 2 == 1), -1.0, 1.0)


def _log_multivariate_gamma(use: Use, size: Array, x: Array) -> Array:
    count = int(use.machine.known(size, "The first argument of lmgamma").max(initial=0))
    terms = [use.elementwise(_GAMMA_TERM, size, x, number(each)) for each in range(max(count, 1))]
    return functools.reduce(functools.partial(use, ops.ADD), terms)


_GAMMA_TERM = Op(lambda k, x, j: torch.where(j < k, (x - j / 2).lgamma() + j / 2 * math.log(math.pi), 0.0))


def _normal_quantile(log_p: Tensor) -> Tensor:
    return D.Normal(log_p.new_zeros(()), 1.0)._quantile(log_p, log1mexp(log_p))


_POINTWISE: dict[str, Callable[..., Tensor] | Op] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "add": ops.ADD,
    "subtract": ops.SUBTRACT,
    "elt_multiply": ops.MULTIPLY,
    "minus": ops.NEGATE,
    "logical_eq": ops.EQUAL,
    "logical_neq": ops.UNEQUAL,
    "logical_lt": ops.LESS,
    "logical_lte": ops.AT_MOST,
    "logical_and": ops.AND,
    "logical_or": ops.OR,
    "logical_negation": ops.NOT,
    "log": LOG,
    "exp": EXP,
    "sqrt": ROOT,
    "square": SQUARE,
    "log1m": LOG1M,
    "round": _round,
    "to_int": torch.trunc,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "inv": torch.reciprocal,
    "inv_sqrt": torch.rsqrt,
    "inv_square": lambda x: 1 / x**2,
    "log1p_exp": lambda x: -logsigmoid(-x),
    "log1m_exp": log1mexp,
    "log_diff_exp": LOG_DIFF_EXP,
    "lambert_w0": functools.partial(special.lambert_w, is_principal=True),
    "lambert_wm1": functools.partial(special.lambert_w, is_principal=False),
    "logit": lambda p: (p / (1 - p)).log(),
    "inv_logit": LOGISTIC,
    "log_inv_logit": logsigmoid,
    "log1m_inv_logit": lambda x: logsigmoid(-x),
    "log_inv_logit_diff": lambda a, b: logsigmoid(a) + logsigmoid(-b) + log1mexp(b - a),
    "inv_cloglog": lambda x: -(-x.exp()).expm1(),
    "inv_erfc": lambda x: -torch.special.ndtri(x / 2) * math.sqrt(0.5),
    "Phi": special.normal_cdf,
    "Phi_approx": lambda x: (0.07056 * x**3 + 1.5976 * x).sigmoid(),
    "inv_Phi std_normal_qf": torch.special.ndtri,
    "std_normal_log_qf": _normal_quantile,
    "tgamma": _gamma,
    "trigamma": lambda x: torch.polygamma(1, x),
    "fdim": lambda a, b: (a - b).clamp(min=0),
    "lmultiply": torch.xlogy,
    "beta": lambda a, b: special.log_beta(a, b).exp(),
    "lbeta": special.log_beta,
    "lchoose": special.log_choose,
    "choose": lambda n, k: torch.where(k > n, 0.0, special.log_choose(n, k.minimum(n)).exp().round()),
    "gamma_p": lambda a, x: log_gamma_tail(a, x, upper=False).exp(),
    "gamma_q": lambda a, x: log_gamma_tail(a, x, upper=True).exp(),
    "inc_beta": lambda a, b, x: log_beta_tail(a, b, x.logit(), upper=False).exp(),
    "inv_inc_beta": lambda a, b, p: D.Beta(a, b).icdf(p),
    "owens_t": special.owens_t,
    "log_falling_factorial": lambda x, n: (x + 1).lgamma() - (x - n + 1).lgamma(),
    "log_rising_factorial": lambda x, n: (x + n).lgamma() - x.lgamma(),
    "rising_factorial": special.rising_factorial,
    "falling_factorial": lambda x, n: special.rising_factorial(x - n + 1, n),
    "log_modified_bessel_first_kind": special.log_bessel_i,
    "modified_bessel_first_kind": special.bessel_i,
    "modified_bessel_second_kind": special.bessel_k,
    "binary_log_loss": lambda y, p: -torch.where(y != 0, p.log(), (-p).log1p()),
    "ldexp": lambda x, n: x * n.exp2(),
    "fma": lambda a, b, c: a * b + c,
    "hypergeometric_1F0": lambda a, z: (1 - z) ** -a,
    "step": ops.arithmetic(lambda x: x >= 0),
    "int_step": ops.arithmetic(lambda x: x > 0),
    "is_inf": ops.arithmetic(lambda x: abs(x) == math.inf),
    "is_nan": Op(torch.isnan, in_numpy=np.isnan),
}

SCALARS = table(
    *((names, pointwise(function)) for names, function in _POINTWISE.items()),
    ("plus", lambda _, x: x),
    ("divide elt_divide", _divide),
    ("%/%", _whole(_QUOTIENT)),
    ("modulus", _whole(_REMAINDER)),
    ("pow", _power),
    ("logical_gt", _flipped(ops.LESS)),
    ("logical_gte", _flipped(ops.AT_MOST)),
    ("log_mix", _log_mix),
    ("lmgamma", _log_multivariate_gamma),
    ("pi", _constant(math.pi)),
    ("e", _constant(math.e)),
    ("sqrt2", _constant(math.sqrt(2))),
    ("log2", _constant(math.log(2), torch.log2)),
    ("log10", _constant(math.log(10), torch.log10)),
    ("machine_precision", _constant(sys.float_info.epsilon)),
    ("not_a_number", _constant(math.nan)),
    ("positive_infinity", _constant(math.inf)),
    ("negative_infinity", _constant(-math.inf)),
)
