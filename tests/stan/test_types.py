"""The type checker, on our own programs, on real ones, and on mutations whose verdict stanc gives."""

import os
import random
import re
from pathlib import Path

import pytest

from cobnut._stan.syntax.parser import grammar, parse_file, parse_text
from cobnut._stan.types.program import check_program
from tests.stan.cases import EVERYTHING, SYNTAX_MISTAKES, TYPE_MISTAKES, UNSUPPORTED, VALID
from tests.stan.oracle import needs_stanc, our_error, their_error

DECLARED = """
functions { real f(real x) { return x; } int f(int n) { return n; } }
data { int n; array[2] int rows; vector[2] v; array[2, 2] matrix[2, 2] m; tuple(int, vector[2]) t; }
parameters { real theta; }
"""


def checked(text):
    return check_program(parse_text(f"{DECLARED} model {{ print({text}); }}")).blocks["model"][0].parts[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n / 2", "int"),
        ("n ^ 2", "real"),
        ("f(n)", "int"),
        ("f(theta)", "real"),
        ("v * v'", "matrix"),
        ("v' / m[1, 1]", "row_vector"),
        ("m[1]", "array[] matrix"),
        ("m[rows, 1, 1]", "array[] row_vector"),
        ("m[1, 1, :, 1]", "vector"),
        ("m[:, :, 1, 1]", "array[,] real"),
        ("m[1, 1][rows][1]", "row_vector"),
        ("{t, (0.5, v)}", "array[] tuple(real, vector)"),
        ("n ? rows : {theta}", "array[] real"),
        ("fmax(rows, 0.5)", "array[] real"),
        ("rep_array(t.2, 2, 3)", "array[,] vector"),
    ],
)
def test_an_expression_has_its_type(text, expected):
    assert str(checked(text).type) == expected


def test_calls_and_operators_know_what_they_mean():
    assert str(checked("f(n)").function.result) == "int" and checked("exp(n)").function is None
    assert [checked(text).name for text in ("v / 2", "v' / m[1, 1]", "-v")] == ["divide", "mdivide_right", "minus"]
    assert checked("exp(v)").is_data and not checked("v * theta").is_data


@pytest.mark.parametrize(
    ("bounds", "tails"),
    [("1, ", {"lower": "lccdf"}), (", 5", {"upper": "lcdf"}), ("1, 5", {"lower": "lcdf", "upper": "lcdf"})],
)
def test_a_truncation_names_the_tails_that_it_needs(bounds, tails):
    (tilde,) = check_program(parse_text(f"model {{ 2 ~ poisson(3) T[{bounds}]; }}")).blocks["model"]
    assert tilde.call.name == "poisson_lupmf"
    assert {side: call.name.removeprefix("poisson_") for side, call in tilde.tails.items()} == tails


@pytest.mark.parametrize("text", VALID, ids=range(len(VALID)))
def test_a_valid_program_passes(text):
    assert not our_error(text)


@pytest.mark.parametrize(("text", "words"), (TYPE_MISTAKES | UNSUPPORTED).items())
def test_a_mistake_is_explained(text, words):
    assert re.search(words, our_error(text))


@needs_stanc
@pytest.mark.slow
def test_stanc_agrees_on_those_programs(tmp_path):
    assert not [text for text in (*VALID, *UNSUPPORTED) if their_error(text, tmp_path)]
    assert not [text for text in SYNTAX_MISTAKES | TYPE_MISTAKES if not their_error(text, tmp_path)]


def mutations(text, seed):
    """Each time one token is dropped, or replaced by another of the program. Half of those are of its own kind."""
    tokens, choose = list(grammar().lex(text)), random.Random(seed).choice
    while True:
        old = choose(tokens)
        alike = [each for each in tokens if each.isidentifier() == old.isidentifier() and each != old]
        new = choose([choose(alike), choose(alike), choose(tokens), ""])
        yield f"{text[: old.start_pos]} {new} {text[old.end_pos :]}"


def disagreements(text, count, folder):
    tried = [mutation for mutation, _ in zip(mutations(text, 1), range(count), strict=False)]
    verdicts = [(our_error(each), their_error(each, folder)) for each in tried]
    return [ours or theirs for ours, theirs in verdicts if bool(ours) != bool(theirs)]


@needs_stanc
@pytest.mark.slow
def test_a_mutation_is_refused_just_if_stanc_refuses_it(tmp_path):
    assert not disagreements(EVERYTHING, 200, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif("COBNUT_STAN_PROGRAMS" not in os.environ, reason="COBNUT_STAN_PROGRAMS is not set")
def test_real_programs_pass():
    paths = sorted(Path(os.environ["COBNUT_STAN_PROGRAMS"]).rglob("*.stan"))
    assert paths and all(check_program(parse_file(path)).blocks["parameters"] for path in paths)
