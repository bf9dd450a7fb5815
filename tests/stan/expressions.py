"""A call of each built-in function. After `=` comes an equal expression, where Stan's own is only approximate.

`expressions.json` holds what CmdStan makes of each. `python -m tests.stan.expressions` writes it again.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_suffix(".json")
POINTS = np.random.default_rng(1).uniform(-1, 1, (2, 42))
DIRECTION = np.cos(np.arange(42))

DECLARATIONS = """
functions {
  real weigh(real x) { return x; }
  real weigh(vector x) { return dot_product(x, sin(linspaced_vector(rows(x), 1, 2 * rows(x)))); }
  real weigh(row_vector x) { return weigh(x'); }
  real weigh(matrix x) { return weigh(to_vector(x)); }
  vector decay(real t, vector y, real k) { return -k * y + [sin(t), 0]'; }
  array[] real old_decay(real t, array[] real y, array[] real k, array[] real r, array[] int i) {
    return {-k[1] * y[1] * i[1]};
  }
  real bell(real x, real xc, array[] real k, array[] real r, array[] int i) { return exp(-k[1] * square(x - r[1])); }
  vector cubic(vector y, real k) { return y .^ 3 + [y[2], 0]' - k; }
  vector shard(vector shared, vector own, array[] real r, array[] int i) { return head(shared, i[1]) * own[1] + r[1]; }
  real part(array[] real x, int first, int last, vector v) { return dot_product(to_vector(x), v[first:last]); }
}
data { int which; }
transformed data {
  array[3] int n = {2, 0, 5};
  array[3] int y = {1, 0, 1};
  array[3] int k = {3, 1, 2};
  matrix[3, 3] X = [[1, 0, 2], [0.5, 3, 0], [0, -1, 1]];
}
parameters {
  real a, b;
  real<lower=0> s, t;
  real<lower=0, upper=1> p;
  vector[3] v, w;
  vector<lower=0>[3] u;
  array[3] row_vector[3] by_rows;
  simplex[3] theta;
  ordered[2] c;
  cov_matrix[3] S, V;
  cholesky_factor_corr[3] L;
}
transformed parameters { matrix[3, 3] M = to_matrix(by_rows); }
"""


def _each(names, *forms):
    return [form.replace("#", name) for name in names.split() for form in forms]


def _with_tails(family, outcome, arguments, suffix="lpdf"):
    return [f"{family}_{each}({outcome} | {arguments})" for each in (suffix, "cdf", "lcdf", "lccdf")]


SCALARS = [
    *_each("pi e sqrt2 log2 log10 machine_precision", "#() * a"),
    "exp(a + negative_infinity()) + fmin(a, positive_infinity()) + is_nan(not_a_number()) + is_inf(a)",
    *_each("floor ceil round trunc step int_step", "a * #(3 * b)"),
    "a * round(2.5) + b * round(-0.5) + a * to_int(2.7)",
    *_each("square inv inv_square exp exp2 expm1 cbrt log1p_exp sin cos tan atan sinh cosh tanh asinh abs", "#(v)"),
    *_each("inv_logit log_inv_logit log1m_inv_logit inv_cloglog erf erfc Phi Phi_approx tgamma", "#(v)"),
    *_each("sqrt inv_sqrt log log2 log10 log1p lgamma digamma trigamma lambert_w0", "#(u)"),
    *_each("log1m asin acos atanh logit inv_erfc inv_Phi std_normal_qf", "#(p)"),
    *_each("log1m_exp std_normal_log_qf", "#(-s)"),
    "acosh(1 + s)",
    "lambert_wm1(-p / 3)",
    *_each("fdim fmin fmax fmod hypot atan2 log_sum_exp", "#(a, b)", "#(v, a)"),
    *_each("log_diff_exp log_inv_logit_diff", "#(a + s, a)"),
    *_each("lmultiply beta lbeta gamma_p gamma_q log_rising_factorial", "#(s, t)"),
    *_each("lchoose log_falling_factorial", "#(s + t, t)"),
    "owens_t(a, 3 * b)",
    "log_modified_bessel_first_kind(2, 30 * s)",
    *_each("modified_bessel_first_kind modified_bessel_second_kind lmgamma", "#(2, 1 + s)"),
    "binary_log_loss(1, p) + 2 * binary_log_loss(0, p)",
    *_each("ldexp rising_factorial falling_factorial", "#(3 + a, 3)"),
    "a * choose(7, 3) + b * choose(2, 3) + s * rising_factorial(2, 3)",
    "fma(a, b, s)",
    "inc_beta(s, t, p)",
    "inv_inc_beta(s, t, p)",
    "hypergeometric_1F0(a, p)",
    "log_mix(p, a, b)",
    "log_mix(theta, v)",
    "log_mix(theta, {v, w})",
    "a * (-7 %/% 2) + b * (-7 % 2) + s * (7 / -2) + t * 2 ^ -1",
    "-s ^ a + (+b) + u .^ v ./ w .* u",
    "a * (a < b) + b * (a >= b) + s * !(a > 0 && b <= 0 || a == b) + t * (a != b)",
]

CONTAINERS = [
    *_each("sum prod min max mean sd variance log_sum_exp", "#(v)", "#(M)"),
    *_each("norm1 norm2 cumulative_sum sort_asc sort_desc softmax log_softmax reverse", "#(v)"),
    *_each("sort_indices_asc sort_indices_desc", "w[#(v)]"),
    "a * rank(v, 2)",
    "a * quantile(col(X, 1), 0.3)",
    "a * (min(n) + max(n) + min(1, 2) + size(M) + size(n) + num_elements(M) + rows(v') + cols(v') + dims(M)[2])",
    *_each("head tail", "#(v, 2)"),
    "segment(v, 2, 2)",
    "block(M, 2, 1, 2, 3)",
    *_each("col row", "#(M, 2)"),
    *_each("sub_col sub_row", "#(M, 2, 1, 2)"),
    *_each("append_row", "#(M, v')", "#(a, v)", "#(v', w')"),
    *_each("append_col", "#(M, v)", "#(v', a)", "#(v, w)"),
    "to_vector(append_array({a}, {b, s}))",
    "to_vector(rep_array(a, 2, 3)[2])",
    *_each("rep_vector rep_row_vector", "#(a, 2)"),
    *_each("rep_matrix", "#(a, 2, 3)", "#(v, 2)", "#(v', 2)"),
    *_each("array int_array vector row_vector", "a * to_vector(zeros_#(2)) + b * to_vector(ones_#(2))"),
    *_each(
        "array int_array vector row_vector", "a * to_vector(one_hot_#(3, 2))", "a * to_vector(linspaced_#(4, 1, 8))"
    ),
    "a * to_vector(linspaced_int_array(5, 2, 3))",
    "a * uniform_simplex(3) + b * identity_matrix(3)[2]'",
    *_each("to_vector to_row_vector", "#(M)"),
    *_each("to_matrix", "#(v')", "#(M[1:2], 3, 2)", "#(M[1:2], 3, 2, 0)", "#(to_array_2d(M))", "#({v', w'})"),
    "to_vector(to_array_1d(M)) + to_vector(to_array_1d(to_array_2d(M))) * 2",
    "M[k, 2:][2] + M[:2, k][:, 1]'",
]

ALGEBRA = [
    *["M * v", "v' * M", "v * w'", "v' * w", "M * S", "M'", "M \\ v", "v' / M", "M / S", "a / v"],
    *_each("dot_product distance squared_distance", "#(v, w)"),
    "dot_self(v)",
    *_each("columns_dot_product rows_dot_product", "#(M, S)", "#(v, w)[1]"),
    *_each("columns_dot_self rows_dot_self crossprod tcrossprod multiply_lower_tri_self_transpose", "#(M)"),
    *_each("symmetrize_from_lower_tri inverse generalized_inverse matrix_exp diagonal trace determinant", "#(M)"),
    *_each("log_determinant singular_values qr_Q qr_R qr_thin_Q qr_thin_R", "#(M)"),
    *_each("inverse_spd cholesky_decompose eigenvalues_sym log_determinant_spd", "#(S)"),
    "square(eigenvectors_sym(S))",
    "eigendecompose_sym(S).2",
    *_each("qr qr_thin", "#(M).1 * #(M).2 = M"),
    "diag_post_multiply(svd_U(M), svd(M).2) * svd_V(M)' = M",
    "matrix_exp(20 * (M - M'))",
    "chol2inv(L)",
    *_each("left_spd left_tri_low", "mdivide_#(S, v)", "mdivide_#(S, M)"),
    *_each("right_spd right_tri_low", "mdivide_#(v', S)", "mdivide_#(M, S)"),
    "diag_matrix(v)",
    *_each("add_diag", "#(M, a)", "#(M, v)"),
    "diag_pre_multiply(v, M)",
    *_each("diag_post_multiply quad_form_diag quad_form trace_quad_form", "#(M, v)"),
    *_each("quad_form quad_form_sym trace_quad_form matrix_exp_multiply", "#(S, M)"),
    "trace_dot(S, M)",
    "trace_gen_quad_form(V, S, M)",
    "scale_matrix_exp_multiply(a, M, S)",
    *_each("0 1 5", "matrix_power(M, #)"),
    "csr_matrix_times_vector(3, 3, csr_extract_w(X) * a, csr_extract_v(X), csr_extract_u(X), v)",
    "csr_to_dense_matrix(3, 3, csr_extract(X).1 * a, csr_extract(X).2, csr_extract(X).3)",
    *_each("exp_quad exponential matern32 matern52", "gp_#_cov({0.1, 0.5, 2}, s, t)"),
    "gp_exp_quad_cov({v, w}, {u}, s, t)",
    "gp_exponential_cov({v, w}, s, to_array_1d(u))[1]",
    "gp_periodic_cov({a, b}, s, t, p)[1, 2]",
    "gp_dot_prod_cov({v, w}, s)[1]",
]

UNIVARIATE = [
    "std_normal_lpdf(v)",
    "std_normal_lcdf(a) + std_normal_lccdf(b) + std_normal_cdf(v) = log(Phi(a)) + log(Phi(-b)) + prod(Phi(v))",
    "normal_lpdf(v | w, s)",
    "normal_lcdf(a | b, s) + 2 * normal_lccdf(a | b, t) = log(Phi((a - b) / s)) + 2 * log(Phi((b - a) / t))",
    *(
        each
        for name in ("cauchy", "logistic", "double_exponential", "gumbel")
        for each in _with_tails(name, "v", "a, s")
    ),
    *_with_tails("student_t", "v", "1 + t, a, s"),
    *_with_tails("skew_normal", "v", "a, 1 + s, b"),
    *_with_tails("exp_mod_normal", "v", "a, 1 + s, t"),
    *_with_tails("skew_double_exponential", "v", "a, s, p"),
    *_with_tails("lognormal", "u", "a, 1 + s"),
    *(
        each
        for name in ("exponential", "chi_square", "inv_chi_square", "rayleigh")
        for each in _with_tails(name, "u", "s")
    ),
    *(
        each
        for name in ("gamma", "inv_gamma", "scaled_inv_chi_square", "weibull", "frechet")
        for each in _with_tails(name, "u", "s, t")
    ),
    *_each("lpdf cdf", "loglogistic_#(u | s, t)"),
    *_with_tails("pareto", "u + s", "s, t"),
    *_with_tails("pareto_type_2", "u + a", "a, s, t"),
    *_with_tails("beta", "theta", "s, t"),
    *_each("lpdf lcdf lccdf", "beta_proportion_#(theta | p, t)"),
    *_with_tails("uniform", "v", "-1 - s, 1 + t"),
    "log_sum_exp(a, uniform_lpdf(2 + s | 0, 1)) + log_sum_exp(b, pareto_lpdf(p | 1, t))",
    "von_mises_lpdf(v | a, s)",
    "wiener_lpdf(u + p | 1 + s, p, theta[1], a)",
    "wiener_lpdf(t + p | 1 + s, p, theta[1], a, u[1])",
    *_with_tails("bernoulli", "y", "theta", "lpmf")[:3],
    "bernoulli_lccdf(0 | p) + bernoulli_lpmf(y | inv_logit(v))",
    "bernoulli_logit_lpmf(y | v)",
    *_with_tails("binomial", "n", "7, p", "lpmf"),
    "binomial_logit_lpmf(n | 7, v)",
    *_with_tails("beta_binomial", "n", "7, s, t", "lpmf"),
    *_with_tails("poisson", "n", "u", "lpmf"),
    "poisson_log_lpmf(n | v) + poisson_lpmf(n | exp(w))",
    *_with_tails("neg_binomial", "n", "s, t", "lpmf"),
    *_with_tails("neg_binomial_2", "n", "u, t", "lpmf"),
    "neg_binomial_2_log_lpmf(n | v, t)",
    *_with_tails("beta_neg_binomial", "n", "u, 2 + s, t", "lpmf"),
    *_with_tails("yule_simon", "k", "s", "lpmf"),
    "a * hypergeometric_lpmf(2 | 5, 4, 6)",
    *_each("lpmf cdf lcdf lccdf", "a * discrete_range_#(k | 0, 6)"),
]

MULTIVARIATE = [
    "categorical_lpmf(k | theta) + categorical_lpmf(2 | softmax(v))",
    "categorical_logit_lpmf(k | v)",
    *_each("logistic probit", "ordered_#_lpmf(k | v, c)", "ordered_#_lpmf(2 | a, c)"),
    "multinomial_lpmf(n | theta)",
    "multinomial_logit_lpmf(n | v)",
    "dirichlet_multinomial_lpmf(n | u)",
    "dirichlet_lpdf(theta | u)",
    *_each("multi_normal multi_normal_prec", "#_lpdf(v | w, S)", "#_lpdf({v, u} | w, S)"),
    "multi_normal_cholesky_lpdf({v, u} | {w, v}, L)",
    "multi_student_t_lpdf(v | s, w, S)",
    "multi_student_t_cholesky_lpdf(v | s, w, L)",
    "multi_gp_lpdf(M | S, u)",
    "multi_gp_cholesky_lpdf(M | L, u)",
    *_each("wishart inv_wishart", "#_lpdf(S | 2 + s, V)", "#_cholesky_lpdf(cholesky_decompose(S) | 2 + s, L)"),
    "lkj_corr_lpdf(L * L' | s)",
    "lkj_corr_cholesky_lpdf(L | s)",
    "lkj_cov_lpdf(S | v, u, s)",
    "normal_id_glm_lpdf(v | X, a, w, s)",
    "bernoulli_logit_glm_lpmf(y | X, a, w)",
    "binomial_logit_glm_lpmf(n | {5, 6, 7}, X, a, w)",
    "poisson_log_glm_lpmf(n | X, v, w)",
    "neg_binomial_2_log_glm_lpmf(n | X, a, w, s)",
    "categorical_logit_glm_lpmf(k | X, v, M)",
    "ordered_logistic_glm_lpmf(k | X, w, c)",
    "hmm_marginal(M[:2], [[p, 1 - p], [0.3, 0.7]], [0.4, 0.6]')",
    "hmm_hidden_state_prob(X[:2], [[0.2, 0.8], [0.3, 0.7]], [0.4, 0.6]') * a",
    "gaussian_dlm_obs_lpdf(M[:2] | X[:, :2], M, u[:2], S, v, V)",
]

TRANSFORMS = [
    *_each("lower_bound upper_bound", "#_constrain(v, a)", "#_unconstrain(#_constrain(v, a), a) = v"),
    *_each(
        "lower_upper_bound offset_multiplier",
        "#_constrain(v, -t, s)",
        "#_unconstrain(#_constrain(v, -t, s), -t, s) = v",
    ),
    *_each("ordered positive_ordered simplex sum_to_zero", "#_constrain(v)", "#_unconstrain(#_constrain(v)) = v"),
    "unit_vector_unconstrain(unit_vector_constrain(v)) = v / norm2(v)",
    *_each("stochastic_column stochastic_row sum_to_zero", "#_unconstrain(#_constrain(M[:2])) = M[:2]"),
    "stochastic_row_constrain(M)[2] + stochastic_column_constrain(M)[:, 1]'",
    "sum_to_zero_constrain(M)",
    *_each(
        "cholesky_factor_corr corr_matrix", "#_constrain(append_row(v, w), 4)", "#_unconstrain(#_constrain(v, 3)) = v"
    ),
    "cov_matrix_constrain(v, 2)",
    "cov_matrix_unconstrain(cov_matrix_constrain(v, 2)) = v",
    "cholesky_factor_cov_constrain(append_row(v, c), 3, 2)",
    "cholesky_factor_cov_unconstrain(cholesky_factor_cov_constrain(append_row(v, c), 3, 2)) = append_row(v, c)",
]

_SOLUTION = "[(a + 1 / (1 + s ^ 2)) * exp(-2 * s) + (s * sin(2) - cos(2)) / (1 + s ^ 2), b * exp(-2 * s)]'"
SOLVERS = [
    *_each("rk45 bdf", f"ode_#_tol(decay, [a, b]', 0, {{1, 2}}, 1e-11, 1e-11, 10000, s)[2] = {_SOLUTION}"),
    "integrate_ode_rk45(old_decay, {a}, 0, {t}, {s}, {1.0}, {2}, 1e-11, 1e-11, 1e4)[1, 1] = a * exp(-2 * s * t)",
    "integrate_1d(bell, negative_infinity(), positive_infinity(), {s}, {1.0}, n) = sqrt(pi() / s)",
    "integrate_1d(bell, a, positive_infinity(), {s}, {1.0}, n) = sqrt(pi() / s) * erfc(sqrt(s) * (a - 1)) / 2",
    "integrate_1d(bell, negative_infinity(), a, {s}, {1.0}, n) = sqrt(pi() / s) * erfc(sqrt(s) * (1 - a)) / 2",
    "integrate_1d(bell, 1, 1 + t, {s}, {1.0}, n, 1e-10) = sqrt(pi() / s) * erf(sqrt(s) * t) / 2",
    "solve_newton(cubic, [1, 1]', 2 + s) = [cbrt(2 + s - cbrt(2 + s)), cbrt(2 + s)]'",
    "map_rect(shard, v, {w, u}, {{1.0}, {2.0}}, {{1}, {3}})",
    "reduce_sum(part, to_array_1d(w), 1, v)",
]

GROUPS = {
    "scalars": SCALARS,
    "containers": CONTAINERS,
    "algebra": ALGEBRA,
    "univariate": UNIVARIATE,
    "multivariate": MULTIVARIATE,
    "transforms": TRANSFORMS,
    "solvers": SOLVERS,
}


def program_of(expressions):
    """`which` picks one from 1, or with 0 adds them all."""
    lines = (
        f"if (which == 0 || which == {number}) target += weigh({each});" for number, each in enumerate(expressions, 1)
    )
    return DECLARATIONS + "model {\n" + "\n".join(lines) + "\n}"


def _ask_cmdstan():
    expressions, found = [each for group in GROUPS.values() for each in group], {}
    with tempfile.TemporaryDirectory() as name:
        program, data, points, output = (Path(name, each) for each in ("all.stan", "data.json", "q.json", "out.csv"))
        program.write_text(program_of(each.rpartition(" = ")[2] for each in expressions))
        points.write_text(json.dumps({"params_r": POINTS.tolist()}))
        subprocess.run(["make", "O=0", program.with_suffix("")], check=True, cwd=os.environ["CMDSTAN"])
        for number, expression in enumerate(expressions, 1):
            data.write_text(json.dumps({"which": number}))
            files = [
                f"unconstrained_params={points}",
                "data",
                f"file={data}",
                "output",
                f"file={output}",
                "sig_figs=17",
            ]
            subprocess.run([program.with_suffix(""), "log_prob", "jacobian=0", *files], check=True, capture_output=True)
            table = np.loadtxt([line for line in output.read_text().splitlines() if line[0] not in "#l"], delimiter=",")
            found[expression] = [float(f"{each:.13g}") for row in table for each in (row[0], row[1:] @ DIRECTION)]
    RESULTS.write_text("{\n" + ",\n".join(f"{json.dumps(key)}: {value}" for key, value in found.items()) + "\n}\n")


if __name__ == "__main__":
    _ask_cmdstan()
