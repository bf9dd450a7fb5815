"""All the tables as one."""

import re

from cobnut._stan.library.algebra import ALGEBRA
from cobnut._stan.library.containers import CONTAINERS
from cobnut._stan.library.distributions import DISTRIBUTIONS
from cobnut._stan.library.operators import OPERATORS
from cobnut._stan.library.rules import Match, table
from cobnut._stan.library.scalars import SCALARS
from cobnut._stan.library.transforms import TRANSFORMS
from cobnut._stan.value_types import Type

BUILTINS = table(
    *(row for each in (OPERATORS, SCALARS, CONTAINERS, ALGEBRA, TRANSFORMS, DISTRIBUTIONS) for row in each.items())
)

_UNSUPPORTED = {
    "complex numbers": r"arg|conj|get_imag|get_real|norm|polar|proj|to_complex|(inv_)?fft2?"
    r"|complex_schur_decompose(_[tu])?|eigenvalues|eigenvectors|eigendecompose",
    "embedded Laplace approximations": r"laplace_(marginal|latent)\w*|generate_laplace_options",
}

REMOVED = {
    "fabs": "abs", "multiply_log": "lmultiply", "binomial_coefficient_log": "lchoose", "get_lp": "target()",
    "cov_exp_quad": "gp_exp_quad_cov", "increment_log_prob": "target +=", "if_else": "condition ? a : b",
}  # fmt: skip
"""What has taken the place of the functions that Stan no longer has."""


def unsupported_feature(name: str) -> str | None:
    return next((feature for feature, names in _UNSUPPORTED.items() if re.fullmatch(names, name)), None)


def match_builtin(name: str, given: tuple[Type, ...]) -> Match | None:
    """Of its signatures that take those types, the first with the fewest promotions."""
    matches = filter(None, (rule.match(given) for rule in BUILTINS.get(name, ())))
    return min(matches, key=lambda each: each.promotions, default=None)
