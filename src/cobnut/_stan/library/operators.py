"""The built-in functions for which the operators stand."""

from cobnut._stan.library.rules import elementwise, for_each, of_any, signatures, table
from cobnut._stan.value_types import REAL

_ALGEBRA = "vector row_vector matrix"

PREFIX = {"-": ["minus"], "+": ["plus"], "!": ["logical_negation"], "'": ["transpose"]}
INFIX = {
    "+": ["add"], "-": ["subtract"], "*": ["multiply"], "/": ["divide", "mdivide_right"], "\\": ["mdivide_left"],
    "%": ["modulus"], "%/%": ["%/%"], ".*": ["elt_multiply"], "./": ["elt_divide"], "^": ["pow"], ".^": ["pow"],
    "||": ["logical_or"], "&&": ["logical_and"], "==": ["logical_eq"], "!=": ["logical_neq"], "<": ["logical_lt"],
    "<=": ["logical_lte"], ">": ["logical_gt"], ">=": ["logical_gte"],
}  # fmt: skip

OPERATORS = table(
    ("add subtract multiply divide elt_multiply elt_divide", for_each("int real", "T T -> T")),
    ("add subtract multiply divide elt_multiply elt_divide", for_each(_ALGEBRA, "T real -> T", "real T -> T")),
    ("add subtract elt_multiply elt_divide", for_each(_ALGEBRA, "T T -> T")),
    ("multiply", signatures("vector row_vector -> matrix", "row_vector vector -> real")),
    ("multiply mdivide_left mdivide_left_spd mdivide_left_tri_low", for_each("vector matrix", "matrix T -> T")),
    ("multiply", signatures("row_vector matrix -> row_vector")),
    ("mdivide_right mdivide_right_spd mdivide_right_tri_low", for_each("row_vector matrix", "T matrix -> T")),
    ("pow", elementwise(REAL, REAL)),
    ("modulus %/% logical_and logical_or", signatures("int int -> int")),
    ("logical_eq logical_neq logical_lt logical_lte logical_gt logical_gte", signatures("real real -> int")),
    ("logical_negation", signatures("int -> int")),
    ("minus", of_any("T* -> T*")),
    ("plus", for_each(f"int real {_ALGEBRA}", "T -> T")),
    ("transpose", signatures("vector -> row_vector", "row_vector -> vector", "matrix -> matrix")),
)
