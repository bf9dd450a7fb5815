"""Linear algebra, sparse matrices and covariance kernels."""

from cobnut._stan.library.rules import for_each, signatures, table

_POINTS = "real[] vector[]"
_STATIONARY = "gp_exp_quad_cov gp_exponential_cov gp_matern32_cov gp_matern52_cov"

ALGEBRA = table(
    ("dot_product distance squared_distance", signatures("either_vector either_vector -> real")),
    ("dot_product", signatures("real[] real[] -> real")),
    ("squared_distance", signatures("real real -> real")),
    ("dot_self", signatures("either_vector -> real")),
    ("columns_dot_product", for_each("vector row_vector matrix", "T T -> row_vector")),
    ("rows_dot_product", for_each("vector row_vector matrix", "T T -> vector")),
    ("columns_dot_self", signatures("either_vector|matrix -> row_vector")),
    ("rows_dot_self", signatures("either_vector|matrix -> vector")),
    (
        "crossprod tcrossprod multiply_lower_tri_self_transpose symmetrize_from_lower_tri",
        signatures("matrix -> matrix"),
    ),
    ("inverse inverse_spd generalized_inverse chol2inv matrix_exp", signatures("matrix -> matrix")),
    ("cholesky_decompose eigenvectors_sym qr_Q qr_R qr_thin_Q qr_thin_R svd_U svd_V", signatures("matrix -> matrix")),
    ("diagonal eigenvalues_sym singular_values csr_extract_w", signatures("matrix -> vector")),
    ("trace determinant log_determinant log_determinant_spd", signatures("matrix -> real")),
    ("qr qr_thin", signatures("matrix -> matrix matrix")),
    ("eigendecompose_sym", signatures("matrix -> matrix vector")),
    ("svd", signatures("matrix -> matrix vector matrix")),
    ("diag_matrix", signatures("vector -> matrix")),
    ("add_diag", signatures("matrix real|either_vector -> matrix")),
    ("diag_pre_multiply", signatures("either_vector matrix -> matrix")),
    ("diag_post_multiply quad_form_diag", signatures("matrix either_vector -> matrix")),
    ("quad_form quad_form_sym matrix_exp_multiply", signatures("matrix matrix -> matrix")),
    ("quad_form quad_form_sym trace_quad_form", signatures("matrix vector -> real")),
    ("trace_quad_form trace_dot", signatures("matrix matrix -> real")),
    ("trace_gen_quad_form", signatures("matrix matrix matrix -> real")),
    ("scale_matrix_exp_multiply", signatures("real matrix matrix -> matrix")),
    ("matrix_power", signatures("matrix int -> matrix")),
    ("csr_extract", signatures("matrix -> vector int[] int[]")),
    ("csr_extract_u csr_extract_v", signatures("matrix -> int[]")),
    ("csr_to_dense_matrix", signatures("int int vector int[] int[] -> matrix")),
    ("csr_matrix_times_vector", signatures("int int vector int[] int[] vector -> vector")),
    ("gp_dot_prod_cov", for_each(_POINTS, "T real -> matrix", "T T real -> matrix")),
    (_STATIONARY, for_each(_POINTS, "T real real -> matrix", "T T real real -> matrix")),
    (_STATIONARY, signatures("vector[] real real[] -> matrix", "vector[] vector[] real real[] -> matrix")),
    ("gp_periodic_cov", for_each(_POINTS, "T real real real -> matrix", "T T real real real -> matrix")),
)
