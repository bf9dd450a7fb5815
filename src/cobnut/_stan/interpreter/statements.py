"""Runs statements and users' functions, for all the present lanes at once."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, has_boxes, number
from cobnut._stan.functions.builtins import call_builtin
from cobnut._stan.functions.truncation import log_mass, outside_bounds
from cobnut._stan.interpreter.effects import addends_of
from cobnut._stan.interpreter.expressions import Expressions
from cobnut._stan.interpreter.tuples import Value, Variables, each_member, members
from cobnut._stan.machine.lanes import Lanes, Ragged
from cobnut._stan.machine.machine import Machine, along
from cobnut._stan.machine.places import UNSET_INT, Place
from cobnut._stan.machine.variables import Variable
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import printable
from cobnut._stan.types.calls import types_of
from cobnut._stan.value_types import REAL, VOID

MOST_CALLS = 50
"""That may be open at once."""

_SQUARE = ("cholesky_factor_corr", "cholesky_factor_cov", "corr_matrix", "cov_matrix")
_addends_of = functools.lru_cache(4096)(addends_of)


class Statements(Expressions):
    def __init__(self, machine: Machine, prints: bool = False) -> None:
        super().__init__(machine)
        self.prints = prints
        self.returns: list[tuple[Lanes, Value]] = []
        self.jumps: dict[str, list[Lanes]] = {}

    @abc.abstractmethod
    def run_loop(self, loop: n.For | n.While) -> None: ...

    def run_block(self, statements: Sequence[n.Statement]) -> None:
        count = len(self.scope)
        try:
            self.run_all(statements)
        finally:
            while len(self.scope) > count:
                self.scope.popitem()

    def run_all(self, statements: Sequence[n.Statement]) -> None:
        """Its variables stay in scope."""
        machine = self.machine
        for place, statement in enumerate(statements):
            if not machine.lanes:
                return
            if isinstance(statement, n.Declaration):
                outer = machine.lanes
                try:
                    self.declare(statement)
                except Ragged as ragged:  # The variable has a size of its own in each part, for as long as it lives.
                    return self._by_parts(outer, ragged.parts(outer), lambda: self.run_block(statements[place:]))  # noqa: B023
            self.by_size(functools.partial(self._execute, statement))

    def by_size(self, run: Callable[[], None]) -> None:
        """Runs it for all the lanes or, where a size differs between them, for those of each size."""
        machine = self.machine
        outer, mark, draws = machine.lanes, machine.mark(), machine.random_draws
        try:
            run()
        except Ragged as ragged:
            machine.undo(mark)
            # If the sizes were drawn, they would be drawn again in each part.
            is_random = machine.random_draws > draws
            parts = list(map(outer.at, np.arange(len(outer))[:, None])) if is_random else ragged.parts(outer)
            self._by_parts(outer, parts, lambda: self.by_size(run))

    def _by_parts(self, outer: Lanes, parts: list[Lanes], run: Callable[[], None]) -> None:
        machine, ends = self.machine, []
        for machine.lanes in parts:
            run()
            ends.append(machine.lanes)
        machine.lanes = outer if ends == parts else machine.join(outer, ends)

    def shape_of(self, sized: n.SizedType) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes of the array, and those of each element."""
        outer, own = (tuple(map(self._size, each)) for each in (sized.array_sizes, sized.sizes))
        return outer, own * 2 if sized.kind in _SQUARE and len(own) == 1 else own

    def _size(self, size: n.Expression) -> int:
        value = self.array(size)
        self.machine.at(size, "size")
        return self.machine.size(value)

    def declare(self, declaration: n.Declaration) -> None:
        def variables(sized: n.SizedType, around: tuple[int, ...], name: Hashable) -> Variables:
            outer, own = self.shape_of(sized)
            if sized.members:
                return tuple(variables(each, around + outer, (name, at)) for at, each in enumerate(sized.members))
            self.machine.check_size(shape := (1, *around, *outer, *own))
            unset = np.broadcast_to(UNSET_INT if sized.kind == "int" else np.nan, shape)
            return Variable(unset, self.machine.lanes, name)

        self.scope[declaration.name] = variables(declaration.sized, (), (self.machine.calls, declaration))

    def _execute(self, statement: n.Statement) -> None:
        machine = self.machine
        match statement:
            case n.Declaration(name=name, value=n.Expression() as value):
                self._store(statement, each_member(Place.of, self.scope[name]), self.evaluate(value))
            case n.Assignment():
                self._assign(statement)
            case n.CallStatement(call=call):
                self.evaluate(call)
            case n.Tilde():
                self._tilde(statement)
            case n.Increment(total=total, value=value):
                for each in members(self.evaluate(value)):
                    machine.at(statement)
                    machine.add_term(total, each)
            case n.Jump(kind=kind):
                self.jumps[kind].append(machine.lanes)
                machine.lanes = machine.lanes.none()
            case n.Return(value=value):
                self.returns.append((machine.lanes, self.evaluate(value) if value else ()))
                machine.lanes = machine.lanes.none()
            case n.Message():
                self._message(statement, number(0))
            case n.Block(statements=statements):
                self.run_block(statements)
            case n.If():
                self._branch(statement)
            case n.For() | n.While():
                self.run_loop(statement)

    def _targets(self, target: n.Expression) -> Any:
        return tuple(map(self._targets, target.elements)) if isinstance(target, n.Collection) else self.locate(target)

    def _store(self, statement: n.Statement, places: Any, value: Value) -> None:
        self.machine.at(statement, "store")
        each_member(lambda place, array: place.store(self.machine, array), places, value)

    def _assign(self, assignment: n.Assignment) -> None:
        machine, place, addends = self.machine, self._targets(assignment.target), _addends_of(assignment)
        if addends and place.variable.addends is not None:
            for (sign, term), value in zip(addends, [self.array(term) for _, term in addends], strict=True):
                machine.at(term, "accumulate")
                place.accumulate(machine, term, value if sign == "+" else machine.apply(ops.NEGATE, value))
            return
        new = self.evaluate(assignment.value)
        if not (assignment.operator or (addends and place.variable.journal)):
            return self._store(assignment, place, new)
        assert not isinstance(new, tuple)
        machine.at(assignment)
        old = place.load(machine) if assignment.operator or not has_boxes(new) else new
        if assignment.operator:
            types = types_of([assignment.target, assignment.value])
            new = call_builtin(machine, assignment.name, types, [old, new])
        machine.at(assignment, "store")
        is_known_step = addends and not (has_boxes(old) or has_boxes(new)) and old.shape[1:] == new.shape[1:]
        place.store(machine, new, new - old if is_known_step else None)

    def _tilde(self, tilde: n.Tilde) -> None:
        machine, call = self.machine, tilde.call
        if not tilde.tails:
            value = self.array(call)
            machine.at(tilde)
            return machine.add_term("target", value)
        outcome, *others = values = list(map(self.evaluate, call.arguments))
        bounds = {side: self.array(each.arguments[0]) for side, each in tilde.tails.items()}
        assert not isinstance(outcome, tuple)

        def apply(callee: n.Call, arguments: list[Any], by_element: bool) -> Array:
            machine.at(callee)
            if callee.function:
                return self.invoke(callee, callee.function, list(map(self.held, arguments)))  # type: ignore[return-value]
            types = (REAL, *types_of(callee.arguments[1:])) if by_element else types_of(callee.arguments)
            return call_builtin(machine, callee.name, types, arguments, by_element)

        density = apply(call, values, by_element=False)
        tails = {}
        for side, callee in tilde.tails.items():
            machine.at(callee, "bound")
            is_included = side == "lower" and call.name.endswith("mf")
            bound = machine.apply(ops.SUBTRACT, bounds[side], number(is_included))
            tails[side] = apply(callee, [bound, *others], by_element=True)
        machine.at(tilde)
        mass = log_mass(machine, tails)
        if mass.ndim == 1:
            mass = np.broadcast_to(along(mass, outcome), (len(mass), *outcome.shape[1:]))
        for each in (density, machine.apply(ops.NEGATE, mass), *outside_bounds(machine, outcome, bounds)):
            machine.add_term("target", each)

    def _message(self, message: n.Message, holds: Array) -> None:
        """A `reject` is a check that `holds`."""
        machine = self.machine
        if message.kind == "print":
            if self.prints:
                print(self._text(message, 0))
            return
        is_known = (holds == 0).any() and machine.lanes.guard is None
        spelled = "".join(printable(each) if isinstance(each, str) else "..." for each in message.parts)
        text = self._text(message, int((holds == 0).argmax())) if is_known else spelled
        machine.at(message)
        machine.require(holds, f"The program rejects with: {text}")
        machine.lanes = machine.lanes.where(np.broadcast_to(holds != 0, len(machine.lanes)))

    def _text(self, message: n.Message, lane: int) -> str:
        one = self.machine.lanes.at(np.array([lane]))
        parts = (
            each if isinstance(each, str) else self._in(one, functools.partial(self.evaluate, each))
            for each in message.parts
        )
        return "".join(printable(each) if isinstance(each, str) else _shown(each) for each in parts)

    def _branch(self, statement: n.If) -> None:
        machine, outer = self.machine, self.machine.lanes
        condition = self.array(statement.condition)
        machine.at(statement)
        branches = [statement.if_true, statement.if_false]
        for side, branch in enumerate(branches):
            # The density is zero where it rejects, so the other branch needs no mask.
            if has_boxes(condition) and branch and (rejection := _only_rejection(branch)):
                holds = machine.negation(condition)
                self._message(rejection, machine.negation(holds) if side else holds)
                return self.run_block(other.statements if (other := branches[1 - side]) else [])
        starts, ends = list(machine.fork(condition)), []
        for machine.lanes, branch in zip(starts, branches, strict=True):
            if branch and machine.lanes:
                self.run_block(branch.statements)
            ends.append(machine.lanes)
        machine.at(statement, "join")
        machine.lanes = outer if ends == starts else machine.join(outer, ends)

    def invoke(self, call: n.Node, function: n.Function, arguments: Sequence[Variables]) -> Value:
        machine = self.machine
        machine.at(call)
        if len(machine.calls) == MOST_CALLS:
            raise machine.error(
                f"Functions call each other over {MOST_CALLS} deep. Write a loop, or let the data end the recursion."
            )
        assert function.body
        saved = self.scope, self.returns, machine.calls, machine.lanes
        self.scope = {each.name: value for each, value in zip(function.arguments, arguments, strict=True)}
        self.returns, machine.calls = [], (*machine.calls, call)
        try:
            self.run_all(function.body.statements)
            results = self.returns
            machine.at(function)
            if function.result != VOID and machine.lanes:
                machine.require(number(0), f"{function.name} ends without a value. Give it a last return.")
        finally:
            self.scope, self.returns, machine.calls, machine.lanes = saved
        machine.at(call, "result")
        if function.result == VOID:
            return ()
        if not results and not function.result.is_scalar:
            raise machine.failures[0].error if machine.failures else machine.error(f"{function.name} always rejects.")
        return self.merged(results) if results else number(np.nan)


def _only_rejection(block: n.Block) -> n.Message | None:
    messages = [each for each in block.statements if isinstance(each, n.Message)]
    is_all = len(messages) == len(block.statements)
    return next((each for each in messages if is_all and each.kind != "print"), None)


def _shown(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_shown, value))})"
    spelled = {"all": lambda each: "..." if has_boxes(np.asarray(each)) else f"{each:g}"}
    return np.array2string(np.asarray(value[0]), 10**6, separator=",", formatter=spelled).replace("\n", "")  # type: ignore[arg-type]
