"""Writes matrix products as the macros that `simd_products.h` and `team_products.h` define.

MULTIPLY stores one. PRODUCT_SUMS declares a team's running total of several, ADD_PRODUCT adds one to it, less its first
few terms, and STORE_SUMS stores it. None has a barrier.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cobnut._compiler.emit.emit_values import Memory
from cobnut._compiler.emit.template import hole
from cobnut._compiler.ir.expr import Axis, Expr
from cobnut._compiler.ir.positions import flatten, row_major, terms_of
from cobnut._compiler.schedule.steps import Multiply
from cobnut._runtime import kernel_source


class Matrix(NamedTuple):
    array: str
    offset: str
    strides: dict[Axis, int]

    def along(self, *axes: Axis) -> str:
        """As arguments: its address, and its stride along each of `axes`."""
        # The host's code for a product depends on which stride is 1.
        strides = ("1" if self.strides[axis] == 1 else hole(self.strides[axis]) for axis in axes)
        return ", ".join([f"{self.array} + {self.offset}", *strides])


def support(simd: bool) -> str:
    return kernel_source("cobnut._compiler.emit.tiles", "simd_products.h" if simd else "team_products.h", "tiles.h")


def strided(array: str, place: Expr) -> Matrix:
    terms, offset = terms_of(place)
    return Matrix(array, hole(offset), {atom.attr: factor for atom, factor in terms})


def in_buffer(memory: Memory, source: Expr, indices: Sequence[Expr]) -> Matrix:
    array, start = memory.start(source)
    return strided(array, flatten(indices, row_major(source.shape), start))


def in_memory(memory: Memory, factor: Expr, axes: Sequence[Axis]) -> Matrix:
    """If it is data, it is laid out along `axes`."""
    if factor.varies:
        return in_buffer(memory, factor.args[0], factor.args[1:])
    array, start = memory.tables.of_expression(factor, axes)
    return Matrix(array, hole(start), {axes[0]: axes[1].extent, axes[1]: 1})


def arguments(step: Multiply, left: Matrix, right: Matrix, extents: dict[Axis, int]) -> str:
    """The two factors and the three sizes. An axis in `extents` has that length instead of its own."""
    row, inner, column = step.order
    sizes = (str(extents.get(axis, axis.extent)) for axis in (row, column, inner))
    return ", ".join([left.along(row, inner), right.along(inner, column), *sizes])


def whole_product(step: Multiply, memory: Memory) -> str:
    (row, inner, column), (write,), (left, right) = step.order, step.writes, step.factors
    factors = in_memory(memory, left, [row, inner]), in_memory(memory, right, [inner, column])
    return f"MULTIPLY({in_buffer(memory, write.target, write.indices).along(row)}, {arguments(step, *factors, {})});"
