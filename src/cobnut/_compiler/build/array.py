"""A tensor, as a shape and the expression for one element."""

from collections.abc import Sequence
from typing import NamedTuple

from cobnut._compiler.build.buffers import stored
from cobnut._compiler.ir.expr import Axis, Expr
from cobnut._compiler.ir.positions import Position, axes_of, flatten, row_major, unflatten, variable, variables
from cobnut._compiler.ir.substitute import load, substitute


class Array(NamedTuple):
    shape: tuple[int, ...]
    element: Expr  # In `axes_of(shape)`. It leaves out the axes along which it is broadcast.

    @classmethod
    def of_buffer(cls, source: Expr) -> "Array":
        return cls(source.shape, load(source, variables(source.shape)))

    @classmethod
    def over(cls, axes: Sequence[Axis], element: Expr) -> "Array":
        """The array with one dimension for each of `axes`, whatever their names."""
        shape = tuple(axis.extent for axis in axes)
        return cls(shape, substitute(element, dict(zip(axes, variables(shape), strict=True))))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.shape)

    def at(self, indices: Sequence[Position]) -> Expr:
        """The element at `indices`, which broadcast: spare leading ones are ignored."""
        return substitute(self.element, dict(zip(reversed(self.axes), reversed(indices), strict=False)))

    def along(self, axes: Sequence[Axis]) -> Expr:
        return self.at([variable(axis) for axis in axes])

    def broadcast(self, shape: Sequence[int]) -> Expr:
        return self.at(variables(shape))

    def reshape(self, shape: Sequence[int]) -> "Array":
        flat = flatten(variables(shape), row_major(shape))
        return Array(tuple(shape), self.at(unflatten(flat, self.shape, row_major(self.shape))))

    def in_memory(self) -> "Array":
        return Array(self.shape, stored(self.element))
