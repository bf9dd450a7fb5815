"""Functions of numbers, most of which also apply to each element of a container."""

from cobnut._stan.library.rules import elementwise, for_each, of_any, over_arrays, signatures, table
from cobnut._stan.value_types import INT, REAL

_FMA = "real|T real|T T -> T", "real|T T real -> T", "T real real -> T"

SCALARS = table(
    ("pi e sqrt2 log2 log10 machine_precision not_a_number positive_infinity negative_infinity", signatures("-> real")),
    ("floor ceil round trunc sqrt cbrt square inv inv_sqrt inv_square exp exp2 expm1", elementwise(REAL)),
    ("log log2 log10 log1p log1m log1p_exp log1m_exp lambert_w0 lambert_wm1", elementwise(REAL)),
    ("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", elementwise(REAL)),
    ("logit inv_logit log_inv_logit log1m_inv_logit inv_cloglog", elementwise(REAL)),
    ("erf erfc inv_erfc Phi inv_Phi Phi_approx std_normal_qf std_normal_log_qf", elementwise(REAL)),
    ("tgamma lgamma digamma trigamma", elementwise(REAL)),
    ("abs", of_any("T* -> T*")),
    ("fdim fmin fmax fmod hypot atan2 lmultiply log_sum_exp log_diff_exp log_inv_logit_diff", elementwise(REAL, REAL)),
    ("beta lbeta lchoose gamma_p gamma_q owens_t log_falling_factorial log_rising_factorial", elementwise(REAL, REAL)),
    ("log_modified_bessel_first_kind", elementwise(REAL, REAL)),
    ("bessel_first_kind bessel_second_kind binary_log_loss lmgamma", elementwise(INT, REAL)),
    ("modified_bessel_first_kind modified_bessel_second_kind", elementwise(INT, REAL)),
    ("ldexp", elementwise(REAL, INT)),
    ("falling_factorial rising_factorial", elementwise(REAL, INT, keeps_integers=True)),
    ("choose", elementwise(INT, INT, keeps_integers=True)),
    ("fma", signatures("real real real -> real") + for_each("vector row_vector matrix", *_FMA)),
    ("min max", signatures("int int -> int")),
    ("step", signatures("real -> real")),
    ("int_step is_inf is_nan", signatures("real -> int")),
    ("to_int", over_arrays("real* -> int*")),
    ("inc_beta inv_inc_beta log_mix", signatures("real real real -> real")),
    ("log_mix", signatures("sequence real[]|vectors -> real")),
    ("hypergeometric_1F0", signatures("real real -> real")),
    ("hypergeometric_2F1", signatures("real real real real -> real")),
    ("hypergeometric_3F2 hypergeometric_pFq", signatures("sequence sequence real -> real")),
)
