"""Loops give what they would give in order, however they are run, and their code does not grow with the data."""

import functools

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut._stan.machine import journal
from cobnut._stan.machine.machine import Machine
from cobnut.integrations.stan import from_stan
from tests.stan.random_programs import SIZE, InOrder, random_program
from tests.stan.reference import InTorch, disagreement


def error_of(seed, compile=InTorch):
    model = from_stan(random_program(seed))
    density, errors = compile(model), []
    for q in torch.from_numpy(np.random.default_rng(seed).uniform(-1, 1, (2, SIZE + 1))):
        value, gradient = density.log_density_and_gradient(q.to(getattr(density, "device", "cpu")))
        expected = InOrder(model._program, q.requires_grad_()).target
        errors += [value.cpu() - expected, *(gradient.cpu() - torch.autograd.grad(expected, q)[0])]
    return torch.stack(errors).abs().nan_to_num(torch.inf).max().item()


@pytest.mark.parametrize("seed", [1, 4, 46])
def test_a_random_program_gives_what_it_gives_in_order(seed):
    assert error_of(seed) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 106))
def test_a_random_program_compiles(seed, device):
    assert error_of(seed, functools.partial(cn.compile, device=device)) < 1e-10


def test_trusting_the_first_guesses_is_caught(monkeypatch):
    check = journal.Journal.check
    monkeypatch.setattr(journal.Journal, "check", lambda self: check(self)._replace(is_exact=True))
    assert error_of(46) > 1e-3


_HEAD = """
functions {
  real sign_of(real x) { if (x > 0.2) return 1; else if (x < -0.2) return -x; return x * x; }
  real power(real x, int n) { return n == 0 ? 1 : x * power(x, n - 1); }
  vector piece(vector x, int n) { if (n == 1) return x[1:1]; return x[1:n] * 2; }
  tuple(real, vector) both(vector x) { return (sum(x), x * 2); }
  void prior_lp(real x) { x ~ normal(1, 2); }
}
data { int N, G; vector[N] y; array[N] int g; array[G] int sizes; }
parameters { real a; real<lower=0, upper=1> r; vector[G] b; }
"""

MODELS = {
    "scratch": "real m; for (n in 1:N) { m = a + b[g[n]]; y[n] ~ normal(m, 1); }",
    "scratch_array": """vector[3] lp;
        for (n in 1:N) { for (k in 1:3) lp[k] = normal_lpdf(y[n] | k * a, r); target += log_sum_exp(lp); }""",
    "running_position": "int at = 1; for (j in 1:G) { segment(y, at, sizes[j]) ~ normal(b[j], r); at += sizes[j]; }",
    "lags": """vector[N] e = y; for (n in 3:N) e[n] = y[n] - r * e[n - 1] + 0.1 * a * e[n - 2]; e ~ normal(0, 1);""",
    "backwards": "vector[N] e; e[N] = a; for (n in 1:N - 1) e[N - n] = r * e[N - n + 1] + y[n]; e ~ normal(0, 9);",
    "series_that_restart": """real level;
        for (n in 1:N) { if (n == 1 || g[n] != g[n - 1]) level = b[g[n]]; y[n] ~ normal(level, 1);
                         level += r * (y[n] - level); }""",
    "ragged_series": """int at = 0;
        for (j in 1:G) { real level = b[j];
          for (t in 1:sizes[j]) { level = tanh(r * level + a); y[at + t] ~ normal(level, 1); } at += sizes[j]; }""",
    "forward_algorithm": """vector[2] now = [a, 0]';
        for (n in 1:N) { vector[2] next;
          for (k in 1:2) next[k] = log_sum_exp(now + log([r, 1 - r]')) + normal_lpdf(y[n] | b[k], k); now = next; }
        target += log_sum_exp(now);""",
    "branch_on_a_parameter": """real m;
        for (n in 1:N) { if (y[n] > a) m = sqrt(y[n] - a); else m = log1p(a - y[n]);
                         target += m * sign_of(b[g[n]]); }""",
    "sums_by_group": "vector[G] s = b; for (n in 1:N) s[g[n]] += r * y[n]; s ~ normal(a, 9);",
    "ragged_results": "for (j in 1:G) target += sum(sin(piece(y * b[j], sizes[j]))) + power(r, g[j]);",
    "truncation": "for (n in 1:N) { y[n] ~ cauchy(a, r) T[-9, 9]; g[n] ~ poisson(3 * r) T[1, ]; prior_lp(b[g[n]]); }",
}

# stanli cannot run these, so each has the same density written in another way.
REWRITTEN = {
    "while_on_a_parameter": (
        "real term = 1; real total = 0; int k = 0; while (abs(term) > 1e-18) { total += term; k += 1; term *= a / k; }"
        "target += total;",
        "target += exp(a);",
    ),
    "break_on_a_parameter": (
        "real s = 0; for (n in 1:N) { s += r; if (s > 2) break; target += a * y[n]; }",
        "for (n in 1:N) target += a * y[n] * step(2 - n * r);",
    ),
    "index_from_a_parameter": (
        "int k = 1; vector[G] v = b; for (j in 2:G) if (b[j] > b[k]) k = j; v[k] = a; target += v' * b + y[k] * b[k];",
        "for (j in 1:G) target += b[j] * (step(b[j] - max(b)) * (a + y[j] - b[j]) + b[j]);",
    ),
    "target": ("a ~ normal(0, 1); real before = target(); b ~ normal(a, 1); target += target() - before;",
               "a ~ normal(0, 1); target += 2 * normal_lpdf(b | a, 1);"),
    "tuples": ("""real s; vector[G] v; (s, v) = both(b); array[2] tuple(real, int) t;
        for (i in 1:2) { t[i].1 = v[i] * s; t[i].2 = i + 1; } for (each in t) target += sin(each.1) * each.2;""",
               "for (i in 1:2) target += sin(2 * b[i] * sum(b)) * (i + 1);"),
    "break_on_data": (
        """for (i in 1:N) { real s = 1; for (j in 1:N) { if (g[j] >= g[i]) break; s += exp(a * y[j]); }
                           target += log(s); }""",
        "for (i in 1:N) { real s = 1; for (j in 1:N) s += (g[j] < g[i]) * exp(a * y[j]); target += log(s); }",
    ),
    "by_rows": ("real s = 0; for (u in [[1, 2], [3, 4]]) s = 10 * s + u; target += s * a;", "target += 1234 * a;"),
    "moving_end": ("int last = 2; for (n in 1:last) { target += a * n; if (n == 2) last = 4; }", "target += 10 * a;"),
    "vector_truncation": ("y ~ cauchy(a, r) T[, 9]; y ~ logistic(b[g], 2) T[-9, 9];",
                          "for (n in 1:N) { y[n] ~ cauchy(a, r) T[, 9]; y[n] ~ logistic(b[g[n]], 2) T[-9, 9]; }"),
}  # fmt: skip


def data_of(groups):
    sizes = 1 + np.arange(groups) % 7 * 3
    g = np.repeat(np.arange(1, groups + 1), sizes)
    return {"N": len(g), "G": groups, "y": np.sin(np.arange(len(g))).tolist(), "g": g.tolist(), "sizes": sizes.tolist()}


def text_of(model):
    return f"{_HEAD}model {{ {model} }}"


# Only a kernel keeps the NaN of an untaken branch out of the gradient.
@pytest.mark.parametrize("name", [name for name in MODELS | REWRITTEN if name != "branch_on_a_parameter"])
def test_the_density_is_stans(name):
    ours, theirs = REWRITTEN.get(name) or [MODELS[name]] * 2
    assert disagreement(text_of(ours), data_of(5), their_text=text_of(theirs), same_order=True, points=1) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS | REWRITTEN)
def test_so_is_the_kernels(name, device):
    ours, theirs = REWRITTEN.get(name) or [MODELS[name]] * 2
    options = {"same_order": True, "compiled": {"device": device, "engine": "fused"}}
    assert disagreement(text_of(ours), data_of(8), their_text=text_of(theirs), **options) < 1e-10


@pytest.mark.parametrize("name", [name for name in MODELS if name != "ragged_results"])
def test_neither_the_graph_nor_the_interpreters_work_grows_with_the_data(name, monkeypatch):
    ticks, site = [], Machine.site
    monkeypatch.setattr(Machine, "site", lambda self: ticks.append(0) or site(self))

    def sizes(groups):
        ticks.clear()
        return len(InTorch(from_stan(text_of(MODELS[name])), data_of(groups)).traced.graph.calls), len(ticks)

    assert (np.array(sizes(280)) <= 1.2 * np.array(sizes(28))).all()
