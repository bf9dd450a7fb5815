"""Halves the sums that a backward pass takes over a symmetric matrix, such as the gradient in a kernel matrix.

Autograd sums such a gradient along both axes, and multiplies by it from both sides. Here each of those pairs becomes
one operation. A product with a few columns becomes sums along the rows, so that the gradient is never stored. A matrix
counts as symmetric if its formula is, so the result changes by rounding alone. The forward pass stays as written.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from cobnut._compiler.ir.graph import Call, Constant, Value, View, views_of
from cobnut._compiler.lowering.lowerings.pointwise import POINTWISE

SYMMETRIC_RESULTS: set[str] = set()
"""Operations that always give a symmetric matrix."""
_FEWEST_ROWS = 9  # Sums over fewer are written out.
_MOST_FUSED = 8  # Columns of a product.


def by_symmetry(calls: Sequence[Call]) -> list[Call]:
    rewriter = _Rewriter()
    for call in calls:
        rewriter.add(call)
    return rewriter.calls


def _transposed(view: View) -> View:
    return dataclasses.replace(view, shape=view.shape[::-1], strides=view.strides[::-1])


def _spread(view: View, n: int) -> View:
    """Broadcast to n x n."""
    strides = [stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)]
    return dataclasses.replace(view, shape=(n, n), strides=(0, 0, *strides)[-2:])


class _Rewriter:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._symmetric: set[Value] = set()
        self._multiples: dict[Value | Constant, tuple[Value | Constant, float]] = {}  # Of a matrix that lies alike.
        self._known: dict[tuple[Any, ...], Value] = {}

    def add(self, call: Call) -> None:
        if call.loops or call.is_complex or len(call.results) != 1:
            return self.calls.append(call)
        (result,) = call.results
        if call.name == "mul" and isinstance(call.args[1], int | float) and 0 < abs(call.args[1]) < math.inf:
            view = call.args[0]
            if (
                dataclasses.replace(view, base=result) == result.whole()
                and getattr(view.base, "dtype", None) == result.dtype
            ):
                self._multiples[result] = view.base, call.args[1]
        if len(result.shape) == 2 and result.shape[0] == result.shape[1] >= _FEWEST_ROWS and self._gives_one(call):
            self._symmetric.add(result)
        self.calls.append((call.cotangents and (self._product(call) or self._sum(call))) or call)

    def _gives_one(self, call: Call) -> bool:
        """Whether the call's square result is symmetric."""
        if call.name == "mm":
            return self._unscaled(call.args[0])[0] == _transposed(self._unscaled(call.args[1])[0])
        if call.name not in POINTWISE:
            return call.name in SYMMETRIC_RESULTS
        views = [_spread(view, call.results[0].shape[0]) for view in views_of(call)]
        is_outer = call.name in ("add", "mul") and not call.kwargs and len(views) == len(call.args) == 2
        return (is_outer and views[0] == _transposed(views[1])) or all(map(self._is_symmetric, views))

    def _is_symmetric(self, view: View) -> bool:
        base = view.base
        if len(view.shape) != 2 or view.shape[0] != view.shape[1] or view == _transposed(view):
            return view == _transposed(view)
        if isinstance(base, Value):
            return base in self._symmetric and base.whole() in (view, _transposed(view))
        if base.from_data:  # The source must not depend on the data's values.
            return False
        matrix = base.tensor.flatten()[view.offset :].as_strided(view.shape, view.strides)
        return torch.equal(matrix, matrix.T)

    def _unscaled(self, view: View) -> tuple[View, float]:
        base, factor = self._multiples.get(view.base, (view.base, 1))
        return dataclasses.replace(view, base=base), factor

    def _gradient(self, call: Call) -> View | None:
        """The call's only cotangent, if that is a symmetric matrix."""
        view = call.args[call.cotangents[0]]
        is_one = len(call.cotangents) == 1 and isinstance(view, View) and view.base in self._symmetric
        return view.base.whole() if is_one and view.base.whole() in (view, _transposed(view)) else None

    def _product(self, call: Call) -> Call | None:
        if call.name != "mm" or not (gradient := self._gradient(call)):
            return None
        is_left = call.cotangents == (0,)
        rows, factor = self._unscaled(_transposed(call.args[1]) if is_left else call.args[0])
        if rows.shape[0] > _MOST_FUSED:
            found = self._once(call._replace(args=(rows, gradient), cotangents=(1,)), rows.shape)
        else:
            sums = [self._row_sums(call, self._weighted(call, gradient, rows, k)) for k in range(rows.shape[0])]
            found = self._once(call._replace(name="cat", args=(sums, 0), cotangents=(0,)), rows.shape)
        return call._replace(name="mul", args=(_transposed(found) if is_left else found, factor), cotangents=(0,))

    def _sum(self, call: Call) -> Call | None:
        is_along_one = call.name == "sum" and len(call.args) > 1 and len(call.args[1] or ()) == 1 and not call.kwargs
        if not is_along_one or not (gradient := self._gradient(call)):
            return None
        shape = call.results[0].shape
        return call._replace(
            name="clone", args=(View(self._row_sums(call, gradient).base, shape, (1,) * len(shape), 0),)
        )

    def _weighted(self, call: Call, gradient: View, rows: View, k: int) -> View:
        weights = View(rows.base, rows.shape[1:], rows.strides[1:], rows.offset + k * rows.strides[0])
        return self._once(call._replace(name="mul", args=(gradient, weights), cotangents=(0,)), gradient.shape)

    def _row_sums(self, call: Call, matrix: View) -> View:
        """As one row."""
        summed = call._replace(name="sum", args=(matrix, [1], True), cotangents=(0,))
        return _transposed(self._once(summed, (matrix.shape[0], 1)))

    def _once(self, call: Call, shape: tuple[int, ...]) -> View:
        key = (call.name, *views_of(call))
        if key not in self._known:
            self._known[key] = Value(shape, (shape[1], 1), call.results[0].dtype)
            self.calls.append(call._replace(results=[self._known[key]]))
        return self._known[key].whole()
