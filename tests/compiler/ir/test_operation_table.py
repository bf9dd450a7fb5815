"""The table of operations lists what the source makes, and nothing else."""

import ast
from pathlib import Path

import pytest

import cobnut
from cobnut._compiler.ir.expr import Kind
from cobnut._compiler.ir.functions import FUNCTIONS
from cobnut._compiler.ir.operations import OPERATIONS, operation_of

CONSTRUCTORS = {"make", "buffer", "Expr"}
FORWARDING = {("expr.py", "op"), ("algebra.py", "name")}  # `make` and `buffer` themselves, and a key of FUNCTIONS.


def spelled(node):
    """The strings that an argument may be, or the text of one that is computed."""
    if isinstance(node, ast.IfExp):
        return spelled(node.body) + spelled(node.orelse)
    if isinstance(node, ast.Tuple | ast.Set):
        return [each for item in node.elts for each in spelled(item)]
    return [node.value if isinstance(node, ast.Constant) else ast.unparse(node)]


def ops_in(file, source):
    """Those that `source` makes; and those that it applies, or compares an `op` with."""
    made, named = set(), set()
    for node in ast.walk(ast.parse(source)):
        called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) and node.args else None
        if called in CONSTRUCTORS:
            made.update(op for op in spelled(node.args[0]) if (file, op) not in FORWARDING)
        elif called in ("apply", "_plain") and isinstance(node.args[0], ast.Constant):
            named.add(node.args[0].value)
        elif isinstance(node, ast.Compare) and getattr(node.left, "attr", None) == "op":
            literals = (each for each in node.comparators if isinstance(each, ast.Constant | ast.Tuple))
            named.update(op for each in literals for op in spelled(each))
    return made, named


@pytest.fixture(scope="module")
def in_source():
    texts = {path: path.read_text(encoding="utf-8") for path in Path(cobnut.__file__).parent.rglob("*.py")}
    found = [ops_in(path.name, text) for path, text in texts.items() if "_compiler.ir" in text or "class Expr" in text]
    return [set().union(*column) for column in zip(*found, strict=True)]


def test_the_source_makes_the_ops_of_the_table_and_no_others(in_source):
    made, _ = in_source
    assert made - FUNCTIONS.keys() == OPERATIONS.keys() - FUNCTIONS.keys()


def test_every_op_that_the_source_names_has_a_row(in_source):
    _, named = in_source
    assert {"exp", "load"} <= named and [op for op in named if operation_of(op) is None] == []


def test_the_search_finds_a_new_op_however_it_is_spelled():
    source = 'make("a", ()); expr.buffer("b" if x else "c"); make(op); apply("d", x); x.op in ("e", "f")'
    assert ops_in("new.py", source) == ({"a", "b", "c", "op"}, {"d", "e", "f"})


@pytest.mark.parametrize(
    ("op", "operands", "gives"),
    [
        ("exp", [Kind.REAL], Kind.REAL),
        ("shifted_log", [Kind.REAL] * 2, Kind.REAL),
        ("lt", [Kind.REAL] * 2, Kind.BOOL),
        ("not", [Kind.BOOL], Kind.BOOL),
        ("guard", [Kind.BOOL, Kind.REAL], Kind.REAL),
        ("numbered", [Kind.REAL] * 2, Kind.REAL),
    ],
)
def test_an_elementary_function_takes_its_row_from_its_own_table(op, operands, gives, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "numbered", FUNCTIONS["mul"]._replace(template="{0} * {0} * {1}"))
    assert (list(operation_of(op).operands.values()), operation_of(op).gives) == (operands, gives)
