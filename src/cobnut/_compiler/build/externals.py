"""Operations that torch runs for all chains at once, between two kernels, on windows into the kernels' memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import dense, outcome, renaming
from cobnut._compiler.ir.algebra import as_real
from cobnut._compiler.ir.evaluate import evaluate
from cobnut._compiler.ir.expr import Expr, buffer, constant, in_register, scoped_dict
from cobnut._compiler.ir.graph import leaves
from cobnut._compiler.ir.positions import flatten, row_major, terms_of, variable
from cobnut._compiler.ir.substitute import load, substitute


class Window:
    """A strided view of a buffer. A complex one has a last axis of real and imaginary parts."""

    def __init__(self, source: Expr, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype):
        self.source, self.shape, self.strides, self.offset = source, tuple(shape), tuple(strides), offset
        self.dtype = dtype  # What the operation expects; memory holds reals.


class External(NamedTuple):
    name: str  # ATen's, or PRODUCT.
    args: tuple[Any, ...]  # Tensors have become windows.
    kwargs: dict[str, Any]
    results: list[Expr]


PRODUCT = "product"
"""The name of a matrix product, of shapes (..., m, k) and (..., k, n)."""


def allow_externals() -> None:
    scoped_dict("options")["externals"] = True


def can_be_external(*operands: Array) -> bool:
    """Torch can be called only in the batched engine, and not from a sequential loop, which stays in one kernel."""
    return "externals" in scoped_dict("options") and not any(each.element.loops for each in operands)


def window(array: Array, dtype: torch.dtype) -> Window:
    """A window onto `array`, which is first stored unless some buffer already holds it."""
    element = as_real(array.element)
    if not is_strided(element):
        names = renaming(element.axes)
        if element.varies:
            renamed = substitute(element, {old: variable(new) for old, new in names.items()})
            memory = dense(tuple(axis.extent for axis in names), renamed)
        else:
            memory = constant(evaluate(element, list(names)).contiguous())
        element = load(memory, [variable(axis) for axis in names])
    source, *indices = element.args
    terms, offset = terms_of(flatten(indices, row_major(source.shape)))
    strides = {atom.attr: factor for atom, factor in terms}
    return Window(source, array.shape, [strides.get(axis, 0) for axis in array.axes], offset, dtype)


def is_strided(element: Expr) -> bool:
    if element.op != "load" or in_register(element.args[0]):
        return False
    return all(atom.op == "axis" and factor > 0 for index in element.args[1:] for atom, factor in terms_of(index)[0])


def external(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Sequence[tuple[int, ...]]
) -> list[Array]:
    sources = tuple(leaf.source for leaf in leaves([args, kwargs]) if isinstance(leaf, Window))
    node = buffer("external", sources, (name, object()), ())
    results = [outcome(node, place, shape) for place, shape in enumerate(shapes)]
    scoped_dict("externals")[node] = External(name, args, kwargs, results)
    return list(map(Array.of_buffer, results))


def external_of(node: Expr) -> External:
    return scoped_dict("externals")[node]
