"""From a traced graph to one expression for each output."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.buffers import is_tiny
from cobnut._compiler.build.externals import Window, can_be_external, external, window
from cobnut._compiler.ir.algebra import argument, as_bool, as_real, mul, neg, select, within
from cobnut._compiler.ir.expr import EXPENSIVE, Kind, buffer, constant, literal
from cobnut._compiler.ir.finiteness import parameter_values
from cobnut._compiler.ir.graph import Call, Constant, Graph, Value, View, map_leaves, needed_calls, views_of
from cobnut._compiler.ir.passes import after_pass
from cobnut._compiler.ir.positions import flatten, row_major, unflatten, variables
from cobnut._compiler.lowering.chain_rule import guarded_operand, pointwise_product
from cobnut._compiler.lowering.exactness import exact_result, exact_values
from cobnut._compiler.lowering.integers import may_outgrow
from cobnut._compiler.lowering.lowerings import COMPARES_WITH_RESULT, LOWERINGS, Unsupported
from cobnut._compiler.lowering.lowerings.pointwise import is_exact_integer
from cobnut._compiler.lowering.symmetry import by_symmetry
from cobnut._support.source_lines import Line, located

_LARGE_SQUARE = 2**10


class CannotFuse(ValueError):
    """A call that no kernel of ours can make. `subject` names it."""

    def __init__(self, subject: str, line: Line | None, in_loop: bool) -> None:
        self.subject = subject + ("" if line else " in the model's gradient")
        remedy = "Inside a loop, use only" if in_loop else 'Use engine="batched", or write this step with'
        message = f"cobnut cannot compile {self.subject}. {remedy} the operations listed in docs/models.md."
        super().__init__(located(message, line))


def lower(graph: Graph, offsets: Sequence[int], outputs: Sequence[View]) -> list[Array]:
    """The outputs, for inputs that start at `offsets` in one vector."""
    after_pass("trace", graph, outputs)
    calls = needed_calls(graph, outputs)
    lowering = _Lowering(exact_values(graph, calls))
    for value, offset in zip(graph.inputs, offsets, strict=True):
        lowering.arrays[value] = Array.of_buffer(buffer("input", (), offset, value.shape))
    for call in by_symmetry(calls):
        lowering.call(call)
        parameter_values().update(
            {lowering.arrays[value].element: None for value in call.results if value.is_parameter}
        )
    arrays = [lowering.read(view) for view in outputs]
    after_pass("lower", arrays)
    return arrays


def _typed(array: Array, dtype: torch.dtype) -> Array:
    return Array(array.shape, (as_bool if dtype == torch.bool else as_real)(array.element))


def _constant_array(source: Constant) -> Array:
    tensor = source.tensor
    if not tensor.numel():
        return _typed(Array(tuple(tensor.shape), literal(0)), tensor.dtype)
    first = tensor.flatten()[0]
    # The source may depend on what the model's code spells out, but never on values from the data.
    if not source.from_data and bool((tensor == first).all()):
        return _typed(Array(tuple(tensor.shape), argument(first.item())), tensor.dtype)
    return _typed(Array.of_buffer(constant(tensor)), tensor.dtype)


def _window(array: Array, view: View) -> Window:
    dtype = view.base.dtype if isinstance(view.base, Value) else view.base.tensor.dtype
    return window(array, dtype.to_complex() if view.is_complex else dtype)


class _Lowering:
    def __init__(self, exact: set[Value]) -> None:
        self._exact = exact
        self.arrays: dict[Value | Constant, Array] = {}

    def call(self, call: Call) -> None:
        try:
            results = self._by_lowering(call)
        except Unsupported as error:
            if not can_be_external(*map(self.read, views_of(call))):
                raise CannotFuse(str(error), call.line, bool(call.loops)) from None
            args, kwargs = self._operands(call, _window)
            results = external(call.name, args, kwargs, [value.shape for value in call.results])
        arrays = [results] if isinstance(results, Array) else results
        after_pass("call", call, arrays)
        for value, array in zip(call.results, arrays, strict=True):
            self.arrays[value] = _typed(array, value.dtype)
            if may_outgrow(call):
                self.arrays[value] = Array(
                    array.shape, select(is_exact_integer(array.element), array.element, math.nan)
                )

    def _by_lowering(self, call: Call) -> Array | Sequence[Array]:
        if call.is_complex:
            raise Unsupported(f"the operation {call.name!r} on complex numbers")
        if call.name not in LOWERINGS:
            raise Unsupported(f"the operation {call.name!r} on a value that depends on parameters")
        if call.name in COMPARES_WITH_RESULT:
            base = call.args[0].base
            pinned = self.arrays[base].in_memory()
            self.arrays[base] = _typed(pinned, base.dtype)
        args, kwargs = self._operands(call, lambda array, view: array)
        special = exact_result(call, args, kwargs) if call.results[0] in self._exact else pointwise_product(call, args)
        return special or LOWERINGS[call.name](call.results[0], *args, **kwargs)

    def _operands(self, call: Call, convert: Callable[[Array, View], Any]) -> Any:
        """The call's arguments and keywords, with each view read and converted."""
        gradients = [call.args[place] for place in call.cotangents]

        def operand(view: View) -> Any:
            array = self._read_in_loop(view) if call.loops else self.read(view)
            is_factor = gradients and view not in gradients
            return convert(guarded_operand(call, array) if is_factor else array, view)

        return map_leaves(View, operand, (call.args, call.kwargs))

    def _read_in_loop(self, view: View) -> Array:
        """Stores a costly operand that is the same in every iteration. A tiny one is hoisted as scalars."""
        array = self.read(view)
        element = array.element
        once = not element.loops and element.cost >= EXPENSIVE and element.kind is Kind.REAL
        return array.in_memory() if once and not is_tiny(array.shape) else array

    def read(self, view: View) -> Array:
        array = self._as_stored(view)
        if view.is_conjugate:
            array = Array(view.shape, mul(array.element, select(within(variables(view.shape)[-1], 0, 0), 1, -1)))
        return Array(view.shape, neg(array.element)) if view.is_negative else array

    def _as_stored(self, view: View) -> Array:
        base = view.base
        if base not in self.arrays and isinstance(base, Constant):
            self.arrays[base] = _constant_array(base)
        array = self.arrays[base]
        strides = base.strides if isinstance(base, Value) else row_major(array.shape)
        if not array.element.axes or (view.shape, view.strides, view.offset) == (array.shape, strides, 0):
            return Array(view.shape, array.element)
        indices = unflatten(flatten(variables(view.shape), view.strides, view.offset), array.shape, strides)
        # A large square's transpose shares no expression with it, unlike that of any other matrix.
        is_turned = (
            len(array.shape) > 1 and len(set(array.shape[-2:])) == 1 and indices[-2:] == variables(array.shape)[:-3:-1]
        )
        shifted = any(index.args for index in indices) or (is_turned and math.prod(array.shape[-2:]) >= _LARGE_SQUARE)
        if shifted and array.element.cost >= EXPENSIVE and array.element.kind is Kind.REAL:
            array = array.in_memory()  # Each new index would compute it again.
        return Array(view.shape, array.at(indices))
