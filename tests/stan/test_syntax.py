"""From text to a tree: precedence, includes, limits, and the places that errors show."""

import random
import re
from collections import defaultdict

import pytest

from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.builder import MOST_DEPTH
from cobnut._stan.syntax.parser import grammar, parse_file, parse_text
from cobnut._stan.syntax.positions import StanError
from cobnut._stan.syntax.tokens import MOST_CHARACTERS
from tests.stan.cases import EVERYTHING, SYNTAX_MISTAKES
from tests.stan.oracle import our_error

RULES = defaultdict(list)
for rule in grammar().rules:
    RULES[rule.origin.name].append([each.name for each in rule.expansion])
WORDS = {each.name: [each.pattern.value] for each in grammar().terminals}
WORDS |= {"NAME": ["a", "b", "T", "exp", "normal"], "NUMBER": ["1", "2.5"], "DOTTED": [".1"], "STRING": ['"a"']}


def bracketed(node):
    match node:
        case n.Operation(operator=operator, operands=operands):
            return f"({operator} {' '.join(map(bracketed, operands))})"
        case n.Choice():
            return f"(? {' '.join(map(bracketed, (node.condition, node.if_true, node.if_false)))})"
        case n.Indexing():
            return f"{bracketed(node.container)}[{', '.join(map(bracketed, node.indices))}]"
        case n.Slice():
            return ":".join(bracketed(each) if each else "" for each in (node.first, node.last))
        case n.Member():
            return f"{bracketed(node.container)}#{node.number}"
    return node.name if isinstance(node, n.Variable) else repr(node.value)


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("a - b - c * d", "(- (- a b) (* c d))"),
        ("-a ^ -b ^ c'", "(- (^ a (- (^ b (' c)))))"),
        ("a / b \\ c .* d %/% e", "(.* (/ a (\\ b c)) (%/% d e))"),
        ("a || !b && c == d < e", "(|| a (&& (! b) (== c (< d e))))"),
        ("a ? b : c ? d : e", "(? a b (? c d e))"),
        ("a[b ? c : d, :e, f:, , :]", "a[(? b c d), :e, f:, :, :]"),
        ("a.1.2[3].4 + .5", "(+ a#1#2[3]#4 0.5)"),
        ("1_000 + 1e3 + 2.*.1e1 /* a * b */ // c", "(+ (+ 1000 1000.0) (* 2.0 1.0))"),
    ],
)
def test_operators_bind_as_in_the_manual(text, tree):
    (statement,) = parse_text(f"model {{ target += {text}\n; }}").blocks["model"]
    assert bracketed(statement.value) == tree


def test_an_else_belongs_to_the_nearest_if():
    (outer,) = parse_text("model { if (a) if (b) break; else continue; }").blocks["model"]
    assert outer.if_false is None and outer.if_true.statements[0].if_false.statements[0].kind == "continue"


@pytest.mark.parametrize(("text", "words"), SYNTAX_MISTAKES.items())
def test_a_mistake_is_explained(text, words):
    with pytest.raises(StanError, match=words):
        parse_text(text)


def test_an_error_shows_its_line_without_control_characters():
    lines = our_error("model {\r\n\treal a = b; // \x1b[2J\r\n}").splitlines()
    assert lines[1:] == ["  at the program, line 2, column 11:", "     real a = b; //  [2J", " " * 14 + "^"]


def test_an_included_file_has_its_own_lines(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "model.stan").write_bytes(b'\xef\xbb\xbf// caf\xe9\nmodel {\n  #include "parts/a.stan" // b\n}')
    (tmp_path / "parts/a.stan").write_text("real a;\n/* #include missing.stan */\n#include b.stan")
    (tmp_path / "parts/b.stan").write_text("\n  real b;")
    places = [str(each.position) for each in parse_file(tmp_path / "model.stan").blocks["model"]]
    assert places == [f"{tmp_path}/parts/a.stan, line 1, column 6", f"{tmp_path}/parts/b.stan, line 2, column 8"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["#include 1.stan"], "no file '1.stan'"),
        (["#include 1.stan", "#include 0.stan"], "'0.stan' includes itself"),
        ([f"#include {number + 1}.stan" for number in range(40)], "32 deep"),
        ([*(f"#include {number + 1}.stan\n" * 2 for number in range(30)), ""], "1,000 includes"),
        (["#include 1.stan\n" * 2, " " * (MOST_CHARACTERS // 2)], "over 1,000,000 characters"),
    ],
)
def test_includes_meet_their_limits(tmp_path, files, words):
    for number, text in enumerate(files):
        (tmp_path / f"{number}.stan").write_text(text)
    with pytest.raises(StanError, match=words):
        parse_file(tmp_path / "0.stan")


@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: "target += 1" + " + 1" * depth + ";",
        lambda depth: "target += " + "exp(" * depth + "1" + ")" * depth + ";",
        lambda depth: "print(" + "{" * depth + "1" + "}" * depth + ");",
        lambda depth: "print(" + "(1, " * depth + "1" + ")" * depth + ");",
        lambda depth: "if (1) ; else " * depth + ";",
        lambda depth: "while (1) " * depth + ";",
        lambda depth: "{" * depth + "}" * depth,
        lambda depth: "tuple(real, " * (depth // 2) + "real" + ")" * (depth // 2) + " a; print(a); a = a;",
    ],
)
def test_nesting_is_checked_up_to_its_limit_and_refused_beyond(nested):
    assert not our_error(f"model {{ {nested(MOST_DEPTH - 5)} }}")
    assert f"over {MOST_DEPTH} deep" in our_error(f"model {{ {nested(2000)} }}")


def sentence(symbol, choose, depth=0):
    """A random one of the grammar. Deep down, each rule takes its shortest form, which ends the recursion."""
    if symbol in WORDS:
        return choose(WORDS[symbol])
    shortest = min(RULES[symbol], key=len)
    parts = shortest if depth > 30 or (len(shortest) == 1 and choose([0, 1, 1, 1])) else choose(RULES[symbol])
    return " ".join(sentence(each, choose, depth + 1) for each in parts)


def test_whatever_the_grammar_makes_is_checked_or_refused_with_its_place():
    choose, errors = random.Random(1).choice, []
    for _ in range(300):
        body = f"data {{ int a; vector[a] b; }} model {{ {sentence('statement', choose)} }}"
        errors += map(our_error, [sentence("program", choose), body])
    assert all(re.fullmatch(r"|.*\n  at the program, line 1, .*\^", each, re.DOTALL) for each in errors)
    assert not any("expects" in each and "truncation" not in each for each in errors)
    assert len({each[:15] for each in errors}) > 20


def test_a_program_that_is_cut_short_anywhere_gets_a_place():
    for length in range(2, len(EVERYTHING), 61):
        assert re.fullmatch(r"|.*\n  at the program, line .*\^", our_error(EVERYTHING[:length]), re.DOTALL)
