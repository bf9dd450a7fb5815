"""Public names are kept for good, so public_surface.txt lists them all, and a change to any fails here.

To add one, document it and add its line. Never change or remove a line, unless only to give a signature a new option.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import pytest
import torch
import typer

import cobnut
from cobnut._cli import app
from cobnut._many.fits import Fits
from cobnut.gp._posterior import Posterior

SECTIONS = (Path(__file__).parent / "public_surface.txt").read_text().split("\n\n")
PINNED = {title.strip("[]"): lines for title, *lines in map(str.splitlines, SECTIONS)}
MODULES = [title for title in PINNED if title.split(".")[0] == "cobnut"]
RETURNED = [Fits, Posterior]  # Classes that users get but cannot name.
MADE_BY_COBNUT = {cobnut.Density, cobnut.Fit, cobnut.Model, *RETURNED}  # Their constructors are private.
PROTOCOLS = {"__getitem__", "__iter__", "__contains__", "__len__", "__call__"}


def is_ours(item):
    return str(getattr(item, "__module__", "")).startswith("cobnut")


def arguments(function):
    """Without `self` and the annotations."""
    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"]))


@functools.cache
def declared(cls):
    """The names in the class's body, and those that its methods assign to `self`."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    assigned = (node.attr for node in stores if getattr(node.value, "id", None) == "self")
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def members(cls):
    """What it adds to other libraries' classes."""
    bases = [base for base in cls.__mro__ if not is_ours(base)]
    names = set().union(*(declared(base) for base in cls.__mro__ if is_ours(base)))
    for name in sorted(names):
        if name in PROTOCOLS or not (name.startswith("_") or any(hasattr(base, name) for base in bases)):
            member = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(member):
                assert name in PROTOCOLS or member.__doc__, f"{cls.__name__}.{name} needs a docstring."
            yield f".{name}{arguments(member) if inspect.isfunction(member) else ''}"


def described(name, item):
    if not (is_ours(item) and (inspect.isclass(item) or inspect.isfunction(item))):
        return [name]
    assert item.__doc__, f"{name} needs a docstring."
    if inspect.isfunction(item):
        return [name + arguments(item)]
    is_made_by_users = is_ours(item.__init__) and item not in MADE_BY_COBNUT
    return [name + (arguments(item.__init__) if is_made_by_users else ""), *(name + each for each in members(item))]


def surface(module):
    # Which transforms there are is up to torch's version.
    names = set(getattr(module, "__all__", ())) - set(torch.distributions.transforms.__all__)
    return [line for name in sorted(names) for line in described(name, getattr(module, name))]


def returned():
    return [line for cls in RETURNED for line in described(cls.__name__, cls)]


def command_line():
    commands = typer.main.get_command(app).commands
    return [
        " ".join([name, *each.opts, *([] if each.default is None else [f"= {each.default}"])])
        for name, command in commands.items()
        for each in command.params
    ] + [name for name, command in commands.items() if not command.params]


def public_modules(name, folder):
    yield name
    for found in pkgutil.iter_modules([folder]):
        if not found.name.startswith("_"):
            yield from public_modules(f"{name}.{found.name}", f"{folder}/{found.name}")


def test_the_public_modules():
    assert sorted(public_modules("cobnut", cobnut.__path__[0])) == MODULES


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_names(name):
    if name.startswith("cobnut.integrations.") and name != "cobnut.integrations.stan":
        pytest.importorskip(name.rpartition(".")[2])
    module = importlib.import_module(name)
    assert surface(module) == PINNED[name]
    exported = {*getattr(module, "__all__", ()), *cobnut.distributions.__all__}
    assert not [key for key, item in vars(module).items() if is_ours(item) and key[0] != "_" and key not in exported]


def test_what_functions_return():
    assert returned() == PINNED["returned"]


def test_the_command_line():
    assert command_line() == PINNED["command line"]
