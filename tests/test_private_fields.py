"""Only the package that defines `Fit`, `Data` or `Model` may use its private attributes. Others call its functions."""

import ast
from pathlib import Path

import pytest

import cobnut
from tests.test_public_surface import declared

SOURCE = Path(cobnut.__file__).parent


def private_uses(source, cls):
    """The private attributes of `cls` that `source` uses.

    Types are not inferred, so any attribute of the same name counts, unless it is on the `self` of an unrelated class.
    """
    private = {name for name in declared(cls) if name.startswith("_") and not name.endswith("__")}
    nodes = list(ast.walk(ast.parse(source)))
    heirs = [node for node in nodes if isinstance(node, ast.ClassDef) and cls.__name__ in map(ast.unparse, node.bases)]
    in_heirs = {node for heir in heirs for node in ast.walk(heir)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in private:
            if ast.unparse(node.value) != "self" or node in in_heirs:
                yield f"{node.lineno}: {ast.unparse(node)}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if name in private:
                yield f"{node.lineno}: {ast.unparse(node)}"


@pytest.mark.parametrize("cls", [cobnut.Fit, cobnut.Data, cobnut.Model])
def test_no_other_package_uses_them(cls):
    home = SOURCE / cls.__module__.split(".")[1]
    others = [path for path in SOURCE.rglob("*.py") if not path.is_relative_to(home)]
    assert len(others) > 100
    assert not [f"{path}:{use}" for path in others for use in private_uses(path.read_text(), cls)]


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("m._run.terms", 1),
        ("self._m._run = None", 1),
        ("getattr(m, '_run')", 1),
        ("class Heir(Model):\n    def f(self): return self._run", 1),
        ("class Other:\n    def f(self): return self._run", 0),
    ],
)
def test_what_counts_as_a_use(source, count):
    assert len(list(private_uses(source, cobnut.Model))) == count
