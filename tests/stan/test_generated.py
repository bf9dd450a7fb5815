"""Generated quantities have Stan's values, or its distributions."""

import numpy as np
import pytest
import scipy.stats as st
import torch

from cobnut._density.generating import NO_INTEGER
from cobnut._stan.functions.builtins import IMPLEMENTED
from cobnut._stan.library.builtins import BUILTINS
from tests.stan.reference import generated

COUNT = 20_000

DRAWS = {
    "std_normal_rng()": st.norm(),
    "normal_rng(1, 2)": st.norm(1, 2),
    "cauchy_rng(1, 2)": st.cauchy(1, 2),
    "logistic_rng(1, 2)": st.logistic(1, 2),
    "double_exponential_rng(1, 2)": st.laplace(1, 2),
    "gumbel_rng(1, 2)": st.gumbel_r(1, 2),
    "student_t_rng(3, 1, 2)": st.t(3, 1, 2),
    "skew_normal_rng(1, 2, 3)": st.skewnorm(3, 1, 2),
    "exp_mod_normal_rng(1, 2, 0.25)": st.exponnorm(2, 1, 2),
    "skew_double_exponential_rng(1, 2, 0.2)": st.laplace_asymmetric(0.5, 1, 2.5),
    "lognormal_rng(0, 2)": st.lognorm(2),
    "loglogistic_rng(2, 3)": st.fisk(3, scale=2),
    "exponential_rng(2)": st.expon(scale=0.5),
    "gamma_rng(3, 2)": st.gamma(3, scale=0.5),
    "chi_square_rng(3)": st.chi2(3),
    "inv_gamma_rng(3, 2)": st.invgamma(3, scale=2),
    "inv_chi_square_rng(3)": st.invgamma(1.5, scale=0.5),
    "scaled_inv_chi_square_rng(3, 2)": st.invgamma(1.5, scale=6),
    "weibull_rng(3, 2)": st.weibull_min(3, scale=2),
    "frechet_rng(3, 2)": st.invweibull(3, scale=2),
    "rayleigh_rng(2)": st.rayleigh(scale=2),
    "beta_rng(3, 2)": st.beta(3, 2),
    "beta_proportion_rng(0.6, 5)": st.beta(3, 2),
    "von_mises_rng(0, 2)": st.vonmises(2),
    "uniform_rng(1, 3)": st.uniform(1, 2),
    "pareto_rng(2, 3)": st.pareto(3, scale=2),
    "pareto_type_2_rng(1, 2, 3)": st.lomax(3, 1, 2),
    "bernoulli_rng(0.2)": st.bernoulli(0.2),
    "bernoulli_logit_rng(logit(0.2))": st.bernoulli(0.2),
    "bernoulli_logit_glm_rng([[1, 2]], [logit(0.2) - 5]', [1, 2]')[1]": st.bernoulli(0.2),
    "binomial_rng(9, 0.2)": st.binom(9, 0.2),
    "beta_binomial_rng(9, 3, 2)": st.betabinom(9, 3, 2),
    "poisson_rng(3)": st.poisson(3),
    "poisson_log_rng(log(3))": st.poisson(3),
    "neg_binomial_rng(3, 0.25)": st.nbinom(3, 0.2),
    "neg_binomial_2_rng(12, 3)": st.nbinom(3, 0.2),
    "neg_binomial_2_log_rng(log(12), 3)": st.nbinom(3, 0.2),
    "beta_neg_binomial_rng(4, 5, 2)": st.betanbinom(4, 5, 2),
    "yule_simon_rng(3)": st.yulesimon(3),
    "hypergeometric_rng(5, 4, 6)": st.hypergeom(10, 4, 5),
    "discrete_range_rng(-1, 3)": st.randint(-1, 4),
    "categorical_rng([0.25, 0.5, 0.25]') - 1": st.binom(2, 0.5),
    "categorical_logit_rng(log([1, 4, 4]')) - 1": st.binom(2, 2 / 3),
    "ordered_logistic_rng(1, 1 + logit([1, 5]' / 9)) - 1": st.binom(2, 2 / 3),
    "ordered_probit_rng(1, 1 + inv_Phi([1, 5]' / 9)) - 1": st.binom(2, 2 / 3),
    "multinomial_rng([0.5, 0.2, 0.3]', 9)[2]": st.binom(9, 0.2),
    "multinomial_logit_rng(log([5, 2, 3]'), 9)[2]": st.binom(9, 0.2),
    "dirichlet_multinomial_rng([1, 3, 1]', 9)[2]": st.betabinom(9, 3, 2),
    "dirichlet_rng([1, 3, 1]')[2]": st.beta(3, 2),
    "sum(multi_normal_rng([1, 2]', S))": st.norm(3, 7**0.5),
    "sum(multi_normal_cholesky_rng({[0, 0]', [1, 2]'}, cholesky_decompose(S))[2])": st.norm(3, 7**0.5),
    "sum(multi_student_t_rng(3, [1, 2]', S))": st.t(3, 3, 7**0.5),
    "sum(multi_student_t_cholesky_rng(3, [1, 2]', cholesky_decompose(S)))": st.t(3, 3, 7**0.5),
    "sum(wishart_rng(4, S))": st.chi2(4, scale=7),
    "sum(tcrossprod(wishart_cholesky_rng(4, cholesky_decompose(S))))": st.chi2(4, scale=7),
    "sum(inv_wishart_rng(5, S))": st.invgamma(2, scale=3.5),
    "sum(tcrossprod(inv_wishart_cholesky_rng(5, cholesky_decompose(S))))": st.invgamma(2, scale=3.5),
    "lkj_corr_rng(3, 2)[2, 3]": st.beta(2.5, 2.5, -1, 2),
    "lkj_corr_cholesky_rng(3, 2)[2, 1]": st.beta(2.5, 2.5, -1, 2),
    # The first state is 2 with the odds 0.5 * 2 * (0.3 + 0.7 * 3) to 0.5 * 1 * (0.9 + 0.1 * 3).
    "hmm_latent_rng(log([[1, 1], [2, 3]]), [[0.9, 0.1], [0.3, 0.7]], [0.5, 0.5]')[1] - 1": st.bernoulli(0.8),
}


def distance(draws, law):
    """Kolmogorov's, in units in which a right sampler stays under 2.5 in all but one run of 100,000."""
    levels = np.quantile(draws, np.linspace(0.01, 0.99, 99))
    return np.abs((draws[:, None] <= levels).mean(0) - law.cdf(levels)).max() * len(draws) ** 0.5


def test_every_generator_has_its_distribution(device):
    lines = "".join(f"real x{number} = {each};\n" for number, each in enumerate(DRAWS))
    text = f"transformed data {{ matrix[2, 2] S = [[2, 1], [1, 3]]; }} generated quantities {{ {lines} }}"
    values, messages = generated(text, {}, COUNT, device=device)
    found = {
        each: distance(draws.numpy(), law) for (each, law), draws in zip(DRAWS.items(), values.values(), strict=True)
    }
    assert not messages and not {each: value for each, value in found.items() if value > 2.5}
    assert distance(values["x1"].numpy(), st.norm(1, 2.5)) > 5
    assert all(f"{name}(" in lines for name in BUILTINS.keys() & IMPLEMENTED.keys() if name.endswith("_rng"))


def test_each_turn_and_each_call_draws_afresh(device):
    text = """generated quantities {
      array[50] real x; real walk = 0; real twice = normal_rng(0, 1) - normal_rng(0, 1); int count = 0;
      for (n in 1:50) { x[n] = normal_rng(0, 1); walk = 0.5 * walk + normal_rng(0, 1); if (x[n] > 0) count += 1; } }"""
    values, _ = generated(text, {}, COUNT, device=device)
    laws = {"walk": st.norm(0, (4 / 3) ** 0.5), "twice": st.norm(0, 2**0.5), "count": st.binom(50, 0.5)}
    assert max(distance(values[name].numpy(), law) for name, law in laws.items()) < 2.5
    assert values["count"].dtype == torch.int64 and torch.equal(values["count"], (values["x"] > 0).sum(1))


def test_loops_and_sizes_may_depend_on_the_draws(device):
    text = """functions { real above_rng(real mu) { real x = -1; while (x < 0) x = normal_rng(mu, 1); return x; } }
    parameters { real mu; }
    generated quantities {
      array[3] real x; int thinned = 0; int n = poisson_rng(4); real total;
      for (i in 1:3) x[i] = above_rng(mu);
      for (i in 1:n) thinned += bernoulli_rng(0.25);
      { vector[n + 1] parts; for (i in 1:n + 1) parts[i] = normal_rng(0, 1); total = sum(parts) / sqrt(n + 1); }
    }"""
    values, messages = generated(text, {"mu": [-1.0] * COUNT}, COUNT, device=device)
    laws = {"x": st.truncnorm(1, np.inf, -1), "thinned": st.poisson(1), "total": st.norm()}
    assert not messages and max(distance(values[name].numpy().ravel(), law) for name, law in laws.items()) < 2.5


def test_a_drawn_index_reads_and_writes(device):
    text = """parameters { vector[3] v; }
    generated quantities { array[9] int z; array[3] int counts = zeros_int_array(3); array[9] real x;
      for (n in 1:9) { z[n] = categorical_logit_rng(v); counts[z[n]] += 1; x[n] = v[z[n]]; } }"""
    v = torch.randn(50, 3, generator=torch.Generator().manual_seed(1)).double()
    values, _ = generated(text, {"v": v}, 50, device=device)
    assert torch.equal(values["x"], v.gather(1, values["z"] - 1))
    assert torch.equal(values["counts"], torch.nn.functional.one_hot(values["z"] - 1).sum(1))


@pytest.mark.parametrize("on_host", ["", "while (k < 0) k = poisson_rng(1);"])
def test_a_draw_that_fails_loses_only_its_own_quantities(on_host, device):
    draws = "real x = normal_rng(0, s); int k = poisson_rng(1);"
    text = f"parameters {{ real s; }} generated quantities {{ {draws} {on_host} }}"
    values, (message,) = generated(text, {"s": [1.0, -1.0, 2.0]}, 3, device=device)
    assert values["x"].isnan().tolist() == (values["k"] == NO_INTEGER).tolist() == [False, True, False]
    assert "1 of 3 draws" in message and "the scale" in message and "line 1" in message


def test_a_masked_draw_need_not_have_valid_arguments(device):
    text = "parameters { real s; } generated quantities { int k = s > 0 ? poisson_rng(s) : -1; }"
    values, messages = generated(text, {"s": [1e-9, -1.0]}, 2, device=device)
    assert values["k"].tolist() == [0, -1] and not messages


@pytest.mark.slow
def test_an_ode_is_solved_for_every_draw_and_subject(device):
    text = """functions { vector f(real t, vector y, real k, real dose) { return -k * y + (t < 1 ? dose : 0); } }
    parameters { real k; }
    generated quantities { array[5] real y;
      for (j in 1:5) y[j] = ode_rk45_tol(f, [0]', 0, linspaced_array(j, 1, 2), 1e-9, 1e-9, 1000, k, j * 1.0)[j, 1]; }"""
    k = torch.linspace(0.5, 2, 200).double()
    expected = ((1 - (-k).exp()) / k * (-k).exp())[:, None] * torch.arange(1, 6)
    torch.testing.assert_close(generated(text, {"k": k}, 200, device=device)[0]["y"], expected)
