"""The constraining transforms, as functions."""

from cobnut._stan.library.rules import Rule, over_arrays, table


def _forwards(names: str) -> str:
    return " ".join(f"{name}_{way}" for name in names.split() for way in ("constrain", "jacobian"))


def _backwards(names: str) -> str:
    return " ".join(f"{name}_unconstrain" for name in names.split())


def _both(names: str) -> str:
    return f"{_forwards(names)} {_backwards(names)}"


def _bounded(count: int) -> list[Rule]:
    bases = "real", "vector", "row_vector", "matrix"
    return over_arrays(*(f"{base}* {f'real|{base}* ' * count}-> {base}*" for base in bases))


_SQUARE = "cholesky_factor_corr corr_matrix cov_matrix"

TRANSFORMS = table(
    (_both("lower_bound upper_bound"), _bounded(1)),
    (_both("lower_upper_bound offset_multiplier"), _bounded(2)),
    (_both("ordered positive_ordered simplex unit_vector sum_to_zero"), over_arrays("vector* -> vector*")),
    (_both("stochastic_column stochastic_row sum_to_zero"), over_arrays("matrix* -> matrix*")),
    (_forwards(_SQUARE), over_arrays("vector* int -> matrix*")),
    (_forwards("cholesky_factor_cov"), over_arrays("vector* int int -> matrix*")),
    (_backwards(f"{_SQUARE} cholesky_factor_cov"), over_arrays("matrix* -> vector*")),
)
