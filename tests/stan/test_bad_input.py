"""Mistakes that show only when a program meets its data are named, at their line, before anything is compiled."""

import math

import pytest
import torch

import cobnut as cn
from cobnut._stan.interpreter import loops
from cobnut.integrations.stan import StanError, from_stan
from tests.stan.reference import InTorch

DATA = "data {\n int<lower=1> N;\n array[N] int<lower=0, upper=1> y;\n matrix[N, 2] X;\n simplex[2] p;\n}"
GOOD = {"N": 3, "y": [0, 1, 1], "X": [[1, 2], [3, 4], [5, 6]], "p": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("change", "words", "line"),
    [
        ({"y": None}, "The data have no 'y'", 3),
        ({"N": 0}, "N is 0, and must be at least 1", 2),
        ({"N": 2.5}, "N is 2.5, and is declared int", 2),
        ({"y": [0, 1]}, "'y' has size [2] in the data, and is declared [3]", 3),
        ({"y": [0, 2, 1]}, "y[2] is 2, and must be at most 1", 3),
        ({"y": [0, None, 1]}, "y[2] is blank", 3),
        ({"X": [[1, 3, 5], [2, 4, 6]]}, "Transpose it", 4),
        ({"X": [[1, 2], [3], [5, 6]]}, "'X'", 4),
        ({"p": [0.5, 0.6]}, "p must be a simplex", 5),
        ({"p": ["a", "b"]}, "'p' holds labels", 5),
    ],
)
def test_bad_data_are_named(change, words, line):
    with pytest.raises(StanError) as error:
        cn.sample(from_stan(DATA + "parameters { real a; }"), GOOD | change)
    assert words in str(error.value) and f"line {line}," in str(error.value)


@pytest.mark.parametrize(
    ("statements", "words"),
    [
        ("for (n in 1:N) target += a * X[y[n], 1];", "An index is 0, and must be from 1 to 3"),
        ("int k; target += a * p[k];", "an int that has no value yet"),
        ("vector[N] v; for (n in 1:N) v[n] = v[n + 1] * a;", "An index is 4"),
        ("target += a * sum(X[2:4]);", "An index is 4"),
        ("vector[2] v = X[:, 1] * a;", "The left side has size [2], and the right side [3]"),
        ("y ~ bernoulli(a * p);", "cannot take the sizes [3] and [2]"),
        ("target += sum(X * (a * X));", "The sizes [3, 2] and [3, 2] do not suit"),
        ("vector[-N] v;", "A size is -3"),
        ("a ~ normal(0, p - 0.5);", "In normal_lpdf, the scale[1] is 0, and must be positive"),
        ("N ~ bernoulli(inv_logit(a));", "the outcome is 3"),
        ("target += a * (N %/% y[1]);", "the divisor must be other than 0"),
        ('for (n in 1:N) if (y[n]) reject("row ", n, "\x1b[2J");', "The program rejects with: row 2 [2J"),
        ("vector[a > 0] v;", "A size depends on a parameter"),
        ("matrix[100000, 100000] big;", "and the limit is 134,217,728"),
        ("for (i in 1:100000) for (j in 1:100000) target += a;", "and the limit is 134,217,728"),
        ("int k = 0; while (k >= 0) k += 1;", "has not ended after 1,000 turns"),
        ("target += forever(a);", "call each other over 50 deep"),
        ("target += bessel_first_kind(1, a);", "cobnut does not support bessel_first_kind"),
    ],
)
def test_a_statement_that_cannot_run_is_refused(statements, words, monkeypatch):
    monkeypatch.setattr(loops, "MOST_TURNS", 1000)
    functions = "functions { real forever(real x) { return forever(x); } }"
    text = f"{functions} {DATA} parameters {{ real a; }} model {{ {statements} }}"
    with pytest.raises(StanError) as error:
        cn.sample(from_stan(text), GOOD)
    assert words in str(error.value) and "\n  at the program, line" in str(error.value)


@pytest.mark.parametrize(
    "blocks",
    [
        "transformed parameters { real<lower=0> b = a; }",
        "transformed parameters { simplex[2] b = [a, 1 - a]'; }",
        "model { target += log_sum_exp(0, normal_lpdf(0 | 0, a)); }",
        "model { target += log_sum_exp(0, exponential_lpdf(a | 1)); }",
        "model { 0 ~ bernoulli(a); }",
        "model { a ~ normal(0, 1) T[0, ]; }",
        "model { a ~ uniform(0, 1); }",
        'model { for (i in 1:2) if (a < 0) { if (i == 2) reject("no"); } }',
        "model { array[2] real x = {1, 2}; if (a < 0) target += x[3]; }",
        "model { real x = 1; while (x > 0.3) x -= a; }",
    ],
)
def test_stans_checks_are_part_of_the_density(blocks):
    density = InTorch(from_stan(f"parameters {{ real a; }} {blocks}"))
    inside, outside = (density.log_density_and_gradient(torch.tensor([a]).double())[0] for a in (0.5, -0.5))
    assert inside.isfinite() and not outside > -math.inf


def test_a_program_with_no_start_names_the_check_and_its_line():
    model = from_stan("parameters { real a; }\ntransformed parameters {\nreal<upper=-1> b = a ^ 2;\n}")
    with pytest.raises(ValueError, match=r"b must be at most -1.*\n.*line 3: real<upper=-1> b"):
        cn.sample(model, seed=1, device="cpu")


def test_a_programs_words_never_reach_a_kernel():
    model = from_stan(
        'parameters { real secret; } model { if (secret > 9) reject("*/ hidden"); print("shown", secret); }'
    )
    source = cn.compile(model, device="cpu").source
    assert not any(word in source for word in ("secret", "hidden", "shown"))


def test_a_missing_file_and_a_wrong_type_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no Stan program"):
        cn.sample(tmp_path / "none.stan")
    with pytest.raises(TypeError, match="Give the path"):
        from_stan(3)


def test_numbers_written_as_text_are_not_taken_for_labels():
    model = from_stan("data { array[3] int k; } parameters { real a; } model { target += a * k[3]; }")
    with pytest.raises(StanError, match=r"'k' holds numbers written as text.*factors=\['k'\]"):
        InTorch(model, {"k": ["1", "2", "30"]})
    labels = InTorch(model, cn.Data({"k": ["1", "2", "30"]}, factors="k"))
    assert labels.log_density_and_gradient(torch.ones(1, dtype=torch.float64))[0] == 3
