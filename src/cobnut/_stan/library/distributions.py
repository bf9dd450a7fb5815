"""Densities, masses, their tails and their random number generators."""

from cobnut._stan.library.rules import Rule, draws, for_each, signatures, table
from cobnut._stan.value_types import INT, REAL

_TAILS = "cdf lcdf lccdf"

# The univariate families, by their parameters.
_CONTINUOUS = {
    "": "std_normal",
    "reals": "chi_square inv_chi_square exponential rayleigh",
    "reals reals": "normal cauchy logistic double_exponential gumbel lognormal loglogistic gamma inv_gamma "
    "scaled_inv_chi_square weibull frechet pareto beta beta_proportion uniform von_mises",
    "reals reals reals": "student_t skew_normal exp_mod_normal skew_double_exponential pareto_type_2",
}
_DISCRETE = {
    "reals": "bernoulli bernoulli_logit poisson poisson_log yule_simon",
    "reals reals": "neg_binomial neg_binomial_2 neg_binomial_2_log",
    "reals reals reals": "beta_neg_binomial",
    "ints ints": "discrete_range",
    "ints reals": "binomial binomial_logit",
    "ints reals reals": "beta_binomial",
}
_LACKING = {
    *(f"{name}_{tail}" for name in ("bernoulli_logit", "binomial_logit") for tail in _TAILS.split()),
    *(f"{name}_{tail}" for name in ("poisson_log", "neg_binomial_2_log") for tail in _TAILS.split()),
    "binomial_logit_rng",
    "beta_proportion_cdf",
    "loglogistic_lcdf",
    "loglogistic_lccdf",
}


def _named(families: str, suffixes: str) -> str:
    names = (f"{family}_{suffix}" for family in families.split() for suffix in suffixes.split())
    return " ".join(name for name in names if name not in _LACKING)


def _real(*arguments: str) -> list[Rule]:
    return signatures(*(f"{each} -> real" for each in arguments))


_MATRICES = "wishart inv_wishart wishart_cholesky inv_wishart_cholesky"
_COUNTS = "multinomial multinomial_logit dirichlet_multinomial"
_ROWS = "matrix|row_vector"

DISTRIBUTIONS = table(
    *((_named(names, f"lpdf {_TAILS}"), _real(f"reals {own}")) for own, names in _CONTINUOUS.items()),
    *((_named(names, f"lpmf {_TAILS}"), _real(f"ints {own}")) for own, names in _DISCRETE.items()),
    *((_named(names, "rng"), draws(own, REAL)) for own, names in _CONTINUOUS.items()),
    *((_named(names, "rng"), draws(own, INT)) for own, names in _DISCRETE.items()),
    ("hypergeometric_lpmf", _real("int int int int")),
    ("hypergeometric_rng", signatures("int int int -> int")),
    ("wiener_lpdf", _real("reals " * 5)),
    ("wiener_lpdf wiener_lcdf_unnorm wiener_lccdf_unnorm", for_each("real vector", "T T T T T T T T -> real")),
    ("wiener_lpdf wiener_lcdf_unnorm wiener_lccdf_unnorm", for_each("real vector", "T T T T T T T T real -> real")),
    ("wiener_lpdf", for_each("real vector", "T T T T T T -> real", "T T T T T T real -> real")),
    ("wiener_lcdf_unnorm wiener_lccdf_unnorm", for_each("real vector", "T T T T T -> real", "T T T T T real -> real")),
    ("categorical_lpmf categorical_logit_lpmf", _real("ints vector")),
    ("categorical_rng categorical_logit_rng", signatures("vector -> int")),
    ("ordered_logistic_lpmf", _real("int real vector", "int[] vector vector|vector[]")),
    ("ordered_probit_lpmf", _real("int real vector", "int[] real|vector vector|vector[]")),
    ("ordered_logistic_rng ordered_probit_rng", signatures("real vector -> int")),
    (_named(_COUNTS, "lpmf"), _real("int[] vector")),
    (_named(_COUNTS, "rng"), signatures("vector int -> int[]")),
    ("dirichlet_lpdf", _real("vectors vectors")),
    ("dirichlet_rng", signatures("vector -> vector")),
    ("multi_normal_lpdf multi_normal_cholesky_lpdf multi_normal_prec_lpdf", _real("vectors vectors matrix")),
    ("multi_student_t_lpdf multi_student_t_cholesky_lpdf", _real("vectors real vectors matrix")),
    *(
        (
            f"{name}_rng {name}_cholesky_rng",
            signatures(f"{own} either_vector matrix -> vector", f"{own} vector[]|row_vector[] matrix -> vector[]"),
        )
        for name, own in (("multi_normal", ""), ("multi_student_t", "real"))
    ),
    ("multi_gp_lpdf multi_gp_cholesky_lpdf hmm_marginal", _real("matrix matrix vector")),
    ("hmm_hidden_state_prob", signatures("matrix matrix vector -> matrix")),
    ("hmm_latent_rng", signatures("matrix matrix vector -> int[]")),
    ("gaussian_dlm_obs_lpdf", _real("matrix matrix matrix matrix|vector matrix vector matrix")),
    (_named(_MATRICES, "lpdf"), _real("matrix real matrix")),
    (_named(_MATRICES, "rng"), signatures("real matrix -> matrix")),
    ("lkj_corr_lpdf lkj_corr_cholesky_lpdf", _real("matrix real")),
    ("lkj_corr_rng lkj_corr_cholesky_rng", signatures("int real -> matrix")),
    ("lkj_cov_lpdf", _real("matrix vector vector real")),
    ("normal_id_glm_lpdf", _real("real|vector matrix real|vector vector real|vector")),
    ("normal_id_glm_lpdf", _real("vector row_vector real|vector vector real|vector")),
    ("bernoulli_logit_glm_lpmf poisson_log_glm_lpmf", _real("ints matrix real|vector vector")),
    ("bernoulli_logit_glm_lpmf poisson_log_glm_lpmf", _real("int[] row_vector real|vector vector")),
    ("bernoulli_logit_glm_rng", signatures(f"{_ROWS} vector vector -> int[]")),
    ("neg_binomial_2_log_glm_lpmf", _real("ints matrix real|vector vector real")),
    ("neg_binomial_2_log_glm_lpmf", _real("int[] row_vector real|vector vector real")),
    ("binomial_logit_glm_lpmf", _real("ints ints matrix real vector", "int int matrix vector vector")),
    ("binomial_logit_glm_lpmf", _real(f"int[] int[] {_ROWS} real|vector vector")),
    ("categorical_logit_glm_lpmf", _real(f"ints {_ROWS} vector matrix")),
    ("ordered_logistic_glm_lpmf", _real(f"ints {_ROWS} vector vector")),
)
