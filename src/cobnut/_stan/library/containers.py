"""Functions that build, measure, cut, reorder or reduce arrays, vectors and matrices."""

from cobnut._stan.library.rules import for_each, of_any, over_arrays, signatures, table

_CONTAINER = "sequence|matrix"
_VECTORS, _SEQUENCES = "vector row_vector", "int[] real[] vector row_vector"
_NAMED = {"array": "real[]", "int_array": "int[]", "vector": "vector", "row_vector": "row_vector"}

CONTAINERS = table(
    ("dims", of_any("T* -> int[]")),
    ("size", of_any("T* -> int")),
    ("num_elements", of_any("T[]* -> int")),
    ("num_elements rows cols", signatures("either_vector|matrix -> int")),
    ("sum prod min max", signatures("int[] -> int")),
    ("sum prod min max mean sd variance log_sum_exp", signatures(f"{_CONTAINER} -> real")),
    ("norm1 norm2", signatures("sequence -> real")),
    ("quantile", for_each("real real[]", "sequence T -> T")),
    ("cumulative_sum sort_asc sort_desc", for_each(_SEQUENCES, "T -> T")),
    ("sort_indices_asc sort_indices_desc", signatures("sequence -> int[]")),
    ("rank", signatures("sequence int -> int")),
    ("softmax log_softmax", signatures("vector -> vector")),
    ("reverse", of_any("T[]* -> T[]*") + for_each(_VECTORS, "T -> T")),
    ("head tail", of_any("T[]* int -> T[]*") + for_each(_VECTORS, "T int -> T")),
    ("segment", of_any("T[]* int int -> T[]*") + for_each(_VECTORS, "T int int -> T")),
    ("block", signatures("matrix int int int int -> matrix")),
    ("col", signatures("matrix int -> vector")),
    ("row", signatures("matrix int -> row_vector")),
    ("sub_col", signatures("matrix int int int -> vector")),
    ("sub_row", signatures("matrix int int int -> row_vector")),
    ("append_array", of_any("T[]* T[]* -> T[]*")),
    ("append_row", signatures("matrix|row_vector matrix|row_vector -> matrix")),
    ("append_row", signatures("real|vector vector -> vector", "vector real -> vector")),
    ("append_col", signatures("matrix|vector matrix|vector -> matrix")),
    ("append_col", signatures("real|row_vector row_vector -> row_vector", "row_vector real -> row_vector")),
    ("rep_array", of_any("T* int -> T[]*", "T* int int -> T[,]*", "T* int int int -> T[,,]*")),
    ("rep_vector", signatures("real int -> vector")),
    ("rep_row_vector", signatures("real int -> row_vector")),
    ("rep_matrix", signatures("real int int -> matrix", "either_vector int -> matrix")),
    *((f"zeros_{name} ones_{name}", signatures(f"int -> {result}")) for name, result in _NAMED.items()),
    *((f"one_hot_{name}", signatures(f"int int -> {result}")) for name, result in _NAMED.items()),
    ("linspaced_int_array", signatures("int int int -> int[]")),
    ("linspaced_array", signatures("int real real -> real[]")),
    *((f"linspaced_{name}", signatures(f"int real real -> {name}")) for name in _VECTORS.split()),
    ("uniform_simplex", signatures("int -> vector")),
    ("identity_matrix", signatures("int -> matrix")),
    *((f"to_{name}", signatures(f"{_CONTAINER} -> {name}")) for name in _VECTORS.split()),
    ("to_matrix", signatures("either_vector|matrix|real[,]|row_vector[] -> matrix")),
    ("to_matrix", signatures(f"{_CONTAINER} int int -> matrix", f"{_CONTAINER} int int int -> matrix")),
    ("to_array_1d", over_arrays("int[]* -> int[]", "real[]* -> real[]") + signatures("either_vector|matrix -> real[]")),
    ("to_array_2d", signatures("matrix -> real[,]")),
)
