"""The built-in functions that take a user's function. This class completes the interpreter."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, bits, compact, has_boxes, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions import quadrature
from cobnut._stan.functions.equations import Callback, Tolerances, ode_op, root_op
from cobnut._stan.functions.use import Use, joined
from cobnut._stan.interpreter.loops import Loops
from cobnut._stan.interpreter.tuples import Value, each_member, members
from cobnut._stan.library.solvers import PARTIAL_SUMS
from cobnut._stan.machine.lanes import Lanes, Ragged
from cobnut._stan.machine.machine import Machine, NeedsValues, flattened
from cobnut._stan.syntax import nodes as n


class Interpreter(Loops):
    def __init__(self, machine: Machine, prints: bool = False) -> None:
        super().__init__(machine, prints)
        self._ops: dict[Hashable, Op] = {}

    def solve(self, call: n.Call) -> Value:
        named, name = call.arguments[0], call.name
        assert isinstance(named, n.Variable)
        assert named.function
        values: list[Any] = list(map(self.evaluate, call.arguments[1:]))
        self.machine.at(call)
        if name in PARTIAL_SUMS:
            return self._call(call, named.function, values[0], number(1), number(values[0].shape[1]), *values[2:])
        if name == "map_rect":
            return self._map(call, named.function, *values)
        if name == "integrate_1d":
            return self._integral(call, named.function, *values)
        if name.startswith(("ode_", "integrate_ode")):
            return self._ode(call, named.function, values)
        if name.startswith(("solve_", "algebra_solver")):
            count = 3 if name.endswith("_tol") else 0
            others = values[1:4] if name.startswith("algebra") else values[1 + count :]
            return self._solved(call, named.function, [values[0]], others, root_op, [values[0].shape[1:]])
        raise self.machine.error(f"cobnut does not support {name}. Differentiate the constraint, and use ode_bdf.")

    def _call(self, call: n.Call, function: n.Function, *values: Value) -> Array:
        return self.invoke(call, function, list(map(self.held, values)))  # type: ignore[return-value]

    def _for_each(
        self, call: n.Call, function: n.Function, count: int, own: list[Array], *shared: Array
    ) -> list[tuple[Lanes, Array]]:
        """Calls it in `count` lanes for each of ours. `own` have an axis of those, and `shared` come between them."""
        machine, outer, results = self.machine, self.machine.lanes, []
        inner, _ = outer.nested(np.full(len(outer), count), machine.tick(), call)
        common = list(map(self.held, shared))
        machine.lanes = inner
        try:
            spread = (np.broadcast_to(each, (len(outer), *each.shape[1:])) for each in own)
            held = [self.held(each.reshape(len(inner), *each.shape[2:])) for each in spread]
            arguments = [*common, *held] if call.name == "map_rect" else [*held, *common]
            self.by_size(lambda: results.append((machine.lanes, self.invoke(call, function, arguments))))
        finally:
            machine.lanes = outer
        return results  # type: ignore[return-value]

    def _map(self, call: n.Call, function: n.Function, shared: Array, *own: Array) -> Array:
        machine, count = self.machine, own[0].shape[1]
        if len({each.shape[1] for each in own}) > 1:
            raise Use(machine, call.name).mismatch(*(each.shape[1:] for each in own))
        if not count:
            return np.zeros((1, 0))
        results, sizes = (
            self._for_each(call, function, count, list(own), shared),
            np.zeros(len(machine.lanes) * count, int),
        )
        for lanes, value in results:
            sizes[lanes.numbers] = value.shape[1]
        machine.at(call, "result")
        size = machine.size(sizes.reshape(-1, count).sum(1) + 0.0)
        flat, starts = np.empty(sizes.sum()), np.cumsum(sizes) - sizes
        for lanes, value in results:
            flat[starts[lanes.numbers, None] + np.arange(value.shape[1])] = value
        return flat.reshape(len(machine.lanes), size)

    def _integral(self, call: n.Call, function: n.Function, low: Array, high: Array, *others: Array) -> Array:
        machine, use = self.machine, Use(self.machine, call.name)
        points, gaps, weights = quadrature.nodes(use, low, high)
        values = np.empty(len(machine.lanes) * points.shape[1])
        for lanes, value in self._for_each(call, function, points.shape[1], [points, gaps], *others[:3]):
            values[lanes.numbers] = value
        machine.at(call, "result")
        return quadrature.total(use, weights, values.reshape(len(machine.lanes), -1), *others[3:])

    def _ode(self, call: n.Call, function: n.Function, values: list[Any]) -> Array:
        machine, name, (start, origin, times, *rest) = self.machine, call.name, values
        is_stiff = any(each in name for each in ("bdf", "adams", "adjoint"))
        if name == "ode_adjoint_tol_ctl":
            given, others = [rest[0], rest[1].min(1), rest[6]], rest[11:]
        elif name.startswith("integrate"):
            given, others = rest[3:], rest[:3]
        else:
            given, others = (rest[:3], rest[3:]) if name.endswith("_tol") else ([], rest)
        tolerances = Tolerances.of(is_stiff, [machine.uniform(each, "A tolerance") for each in given])
        if not (min(tolerances[:3]) > 0 and times.shape[1] and start.shape[1]):
            raise machine.error(f"{name} needs positive tolerances, a time and a state. Correct its arguments.")
        use, steps = Use(machine, name), joined([origin[:, None], times], 1)
        use.require(use(ops.AT_MOST, steps[:, :-1], steps[:, 1:]), "the time", "no earlier than the one before it")
        make = functools.partial(ode_op, tolerances)
        return self._solved(call, function, [start, origin, times], others, make, [(), start.shape[1:]], tolerances)

    def _solved(
        self,
        call: n.Call,
        function: n.Function,
        own: list[Array],
        others: list[Value],
        make: Any,
        given: list[tuple[int, ...]],
        options: Hashable = None,
    ) -> Array:
        """Makes a graph of the function, whose first arguments have the shapes `given`, and applies the solver's op.

        Its other arguments are inputs of that graph, so that one serves every lane. Only those whose values the
        function needs, as for a size, are fixed in it.
        """
        machine = self.machine
        leaves = [leaf for each in others for leaf in members(each)]
        is_int = [type_ for each in function.argument_types[len(given) :] for type_ in _integer_leaves(each)]
        is_known = [not has_boxes(each) for each in leaves]
        are_uniform = [
            whole and known and len(compact(each, [0])) == 1
            for each, whole, known in zip(leaves, is_int, is_known, strict=True)
        ]
        for are_fixed in (are_uniform, is_known):
            fixed = [each if flag or not each.size else None for each, flag in zip(leaves, are_fixed, strict=True)]
            if any(each is not None and len(compact(each, [0])) > 1 for each in fixed):
                rows = joined([flattened(each) for each in fixed if each is not None], 1)
                raise Ragged(machine.lanes, np.unique(bits(rows), axis=0, return_inverse=True)[1])
            spelled = tuple(
                (leaf.shape[1:], None if each is None else each[0].tobytes())
                for leaf, each in zip(leaves, fixed, strict=True)
            )
            if (key := (function, call, options, *given, spelled)) not in self._ops:
                try:
                    self._ops[key] = make(self._callback(call, function, given, others, fixed))
                except NeedsValues:
                    if are_fixed is is_known:
                        raise
                    continue
            break
        machine.at(call, "solver")
        result = machine.apply(
            self._ops[key], *own, *(leaf for leaf, each in zip(leaves, fixed, strict=True) if each is None)
        )
        if not has_boxes(result) or machine.leaves_draws_open:
            message = f"{call.name} has found no solution. Check its function and its start, or allow it more steps."
            machine.require(machine.apply(ops.EQUAL, *[flattened(result)[:, -1]] * 2), message)
        return result

    def _callback(
        self,
        call: n.Call,
        function: n.Function,
        given: list[tuple[int, ...]],
        others: list[Value],
        fixed: Sequence[Array | None],
    ) -> Callback:
        machine, inputs, known = Machine(), [], iter(fixed)
        machine.calls = self.machine.calls
        machine.at(call)

        def new_input(shape: tuple[int, ...]) -> Array:
            inputs.append(machine.graph.add(ops.INPUT, [], (), shape, machine.site()))
            return inputs[-1].elements()[None]

        arguments: list[Any] = list(map(new_input, given))
        arguments += [
            each_member(lambda x: new_input(x.shape[1:]) if next(known) is None else x[:1], each) for each in others
        ]
        result = Interpreter(machine)._call(call, function, *arguments)
        machine.at(call, "result")
        if result.shape[1:] != given[-1]:
            raise machine.error(
                f"{function.name} returns {result.shape[1]} values, for {given[-1][0]} unknowns. Make them agree."
            )
        for check in machine.checks:  # The solver takes a shorter step, or fails.
            result = machine.select(
                machine.apply(ops.ALL, check.holds.reshape(1, -1)), result, np.full((1, 1), math.nan)
            )
        return Callback(machine.graph, inputs, result[0])


def _integer_leaves(type_: Any) -> list[bool]:
    return [leaf for each in type_.members for leaf in _integer_leaves(each)] or [type_.base == "int"]
