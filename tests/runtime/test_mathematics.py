"""The functions that kernels call, against mpmath over their whole range."""

import math

import mpmath
import pytest
import torch

from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._runtime import kernel_source
from tests.kernels import run_elementwise

mpmath.mp.dps = 60
EDGES = [
    0.0,
    1.0,
    -1.0,
    -2.0,
    5e-324,
    1e-310,
    1.7e308,
    -1.7e308,
    709.7,
    710.0,
    -745.0,
    -746.0,
    math.inf,
    -math.inf,
    math.nan,
]


def spread(low, high, count=150):
    return torch.logspace(math.log10(low), math.log10(high), count, dtype=torch.float64)


def both_signs(low, high):
    return torch.cat([spread(low, high), -spread(low, high)])


def compute(device, name, x, first=None):
    call = FUNCTIONS[name].in_c([*([] if first is None else [repr(first)]), "in[i]"], in_loop=True)
    return run_elementwise(
        device, f"out[i] = {call};", x, torch.empty_like(x), kernel_source("cobnut._compiler.emit", "special.h")
    )


def normal_quantile(p):
    start = torch.special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item()
    return mpmath.findroot(lambda x: mpmath.log(mpmath.ncdf(x) / p), start)


CASES = [
    ("reciprocal", None, lambda x: 1 / x, torch.cat([both_signs(1e-307, 1e307), spread(1, 2, 999)]), 2.3e-16),
    ("exp", None, mpmath.exp, torch.cat([both_signs(1e-20, 700), torch.linspace(-2, 2, 999).double()]), 4e-16),
    ("expm1", None, mpmath.expm1, torch.cat([both_signs(1e-320, 709.7), both_signs(0.01, 40)]), 4e-16),
    ("tanh", None, mpmath.tanh, torch.cat([both_signs(1e-320, 1e300), both_signs(0.01, 25)]), 4e-16),
    ("log", None, mpmath.log, torch.cat([spread(1e-320, 1e308), torch.linspace(0.5, 2, 998).double()]), 4e-16),
    ("log1p", None, mpmath.log1p, torch.cat([spread(1e-300, 1e308), torch.linspace(-0.9999, 3, 999).double()]), 4e-16),
    ("digamma", None, mpmath.digamma, torch.cat([spread(1e-10, 1e15), -spread(1e-3, 30.5, 20)]), 1e-13),
    (
        "trigamma",
        None,
        lambda x: mpmath.polygamma(1, x),
        torch.cat([spread(1e-10, 1e15), -spread(1e-3, 30.5, 20)]),
        1e-13,
    ),
    ("zeta", 3.0, lambda x: mpmath.zeta(3, x), spread(1e-3, 1e6, 40), 1e-13),
    (
        "erfcx",
        None,
        lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
        torch.cat([spread(1e-5, 1e9), -spread(1e-5, 25)]),
        1e-12,
    ),
    ("log_ndtr", None, lambda x: mpmath.log(mpmath.ncdf(x)), torch.cat([-spread(1e-5, 1e8), spread(1e-5, 9)]), 1e-13),
    (
        "ndtri",
        None,
        normal_quantile,
        torch.cat([spread(1e-300, 0.49, 40), torch.linspace(0.01, 0.99, 40).double()]),
        1e-13,
    ),
    ("erfinv", None, mpmath.erfinv, torch.cat([both_signs(1e-30, 0.999), 1 - spread(1e-15, 0.9, 40)]), 1e-13),
    ("i0e", None, lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), both_signs(1e-5, 1e5), 1e-13),
    ("i1e", None, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), both_signs(1e-5, 1e5), 1e-13),
]


@pytest.mark.slow_in("erfinv", "ndtri", "trigamma", "i0e")
@pytest.mark.parametrize("name, first, exact, x, tolerance", CASES, ids=[case[0] for case in CASES])
def test_relative_error(name, first, exact, x, tolerance, device):
    got = compute(device, name, x, first)
    errors = [abs(value / exact(mpmath.mpf(point)) - 1) for point, value in zip(x.tolist(), got.tolist(), strict=True)]
    assert all(error < tolerance for error in errors), max(errors)


@pytest.mark.parametrize(
    "name", ["reciprocal", "exp", "expm1", "tanh", "log", "log1p", "erfinv", "ndtri", "digamma", "erfcx", "i0e"]
)
def test_edges_agree_with_torch(name, device):
    x = torch.tensor(EDGES, dtype=torch.float64)
    torch.testing.assert_close(
        compute(device, name, x), FUNCTIONS[name].in_torch(x), rtol=1e-12, atol=1e-300, equal_nan=True
    )
