"""Evaluates expressions, for all the present lanes at once."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, has_boxes, number
from cobnut._stan.functions.builtins import call_builtin
from cobnut._stan.interpreter.tuples import Places, Value, Variables, each_member, members
from cobnut._stan.interpreter.windows import MEASURES, WINDOWS
from cobnut._stan.machine.lanes import Lanes, Ragged
from cobnut._stan.machine.machine import Machine, flattened
from cobnut._stan.machine.places import Index, Place, Span
from cobnut._stan.machine.variables import Variable
from cobnut._stan.syntax import nodes as n
from cobnut._stan.types.calls import is_solver, types_of

_LOGICAL = {"logical_and": 0, "logical_or": 1}  # The value of the left operand that settles each.


class Expressions(abc.ABC):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scope: dict[str, Variables] = {}

    @abc.abstractmethod
    def invoke(self, call: n.Node, function: n.Function, arguments: Sequence[Variables]) -> Value: ...

    @abc.abstractmethod
    def solve(self, call: n.Call) -> Value: ...

    def array(self, expression: n.Expression) -> Array:
        value = self.evaluate(expression)
        assert not isinstance(value, tuple)
        return value

    def evaluate(self, expression: n.Expression) -> Value:
        machine = self.machine
        match expression:
            case n.Number(value=value):
                return number(value)
            case n.Operation(name=name) if name in _LOGICAL:
                return self._short_circuit(expression)
            case n.Operation(name=name, operands=operands):
                return self._builtin(expression, name, operands)
            case n.Call(function=n.Function() as function):
                return self.invoke(expression, function, list(map(self.bound, expression.arguments)))
            case n.Call(name=name) if is_solver(name):
                return self.solve(expression)
            case n.Call(name=name, arguments=arguments) if name in MEASURES:
                return MEASURES[name](next(members(self.locate(arguments[0]))).shape, arguments[0].type)
            case n.Call(name=name) if name not in WINDOWS:
                return self._builtin(expression, name, expression.arguments)
            case n.Choice():
                return self._choice(expression)
            case n.Collection():
                return self._collection(expression)
            case n.Target():
                return self._target(expression)
        places = self.locate(expression)
        machine.at(expression, "load")
        return each_member(lambda place: place.load(machine), places)

    def _builtin(self, use: n.Expression, name: str, arguments: list[n.Expression]) -> Value:
        values = list(map(self.array, arguments))
        self.machine.at(use)
        return call_builtin(self.machine, name, types_of(arguments), values)

    def held(self, value: Value) -> Any:
        """A variable that holds the value."""
        return each_member(lambda array: Variable(array, self.machine.lanes), value)

    def bound(self, argument: n.Expression) -> Variables:
        """A function cannot change its arguments, so a variable is passed as it is."""
        is_variable = isinstance(argument, n.Variable)
        return self.scope[argument.name] if is_variable else self.held(self.evaluate(argument))  # type: ignore[attr-defined]

    def locate(self, expression: n.Expression) -> Any:
        """Its `Places`."""
        machine, indices = self.machine, list[Index]()
        match expression:
            case n.Member(container=container, number=member):
                return self.locate(container)[member - 1]
            case n.Indexing(container=container):
                places: Places = self.locate(container)
                indices = list(map(self._index, expression.indices))
                machine.at(expression)
            case n.Call(name=name, function=None, arguments=[container, *others]) if name in WINDOWS:
                places, values = self.locate(container), list(map(self.array, others))
                machine.at(expression)
                if name not in ("row", "col"):
                    values = [machine.known(each, f"An argument of {name}") for each in values]
                indices = WINDOWS[name](next(members(places)).shape, *values)
            case _:
                return each_member(Place.of, self.bound(expression))
        return each_member(lambda place: place.indexed(machine, indices), places)

    def _index(self, index: n.Expression | n.Slice) -> Index:
        if isinstance(index, n.Slice):
            return Span(*(None if each is None else self.array(each) for each in (index.first, index.last)))
        return self.array(index)

    def _short_circuit(self, operation: n.Operation) -> Array:
        machine, outer, decisive = self.machine, self.machine.lanes, _LOGICAL[operation.name]
        left = self._truth(operation.operands[0])
        machine.at(operation)
        right = np.zeros(len(outer))
        if undecided := machine.fork(left)[decisive]:
            right[outer.places_of(undecided)] = self._in(undecided, lambda: self._truth(operation.operands[1]))
        machine.at(operation, "result")
        return (machine.either if decisive else machine.both)(left, right)

    def _truth(self, condition: n.Expression) -> Array:
        """As 0 or 1."""
        value = self.array(condition)
        if isinstance(condition, n.Operation) and condition.name.startswith("logical_"):
            return value
        self.machine.at(condition, "truth")
        return self.machine.apply(ops.UNEQUAL, value, number(0))

    def _in(self, lanes: Lanes, compute: Callable[[], Any]) -> Any:
        outer, self.machine.lanes = self.machine.lanes, lanes
        try:
            return compute()
        finally:
            self.machine.lanes = outer

    def _choice(self, choice: n.Choice) -> Value:
        condition = self.array(choice.condition)
        self.machine.at(choice)
        yes, no = self.machine.fork(condition)
        results = [(no, self._in(no, lambda: self.evaluate(choice.if_false)))] if no else []
        results += [(yes, self._in(yes, lambda: self.evaluate(choice.if_true)))] if yes else []
        self.machine.at(choice, "result")
        return self.merged(results)

    def merged(self, results: list[tuple[Lanes, Value]]) -> Value:
        """One value from those of several paths. Where they overlap, their guards exclude each other."""
        machine, outer = self.machine, self.machine.lanes
        if len(results) == 1 and len(results[0][0]) == len(outer):
            return results[0][1]
        paths = [(lanes, outer.places_of(lanes)) for lanes, _ in results]

        def merge(*arrays: Array) -> Array:
            if len(shapes := list(dict.fromkeys(each.shape[1:] for each in arrays))) > 1:
                labels = np.full(len(outer), -1)
                for (_, places), array in zip(paths, arrays, strict=True):
                    if (labels[places] >= 0).any() and (labels[places] != shapes.index(array.shape[1:])).any():
                        machine.known(
                            np.concatenate([each.guard for each, _ in paths if each.guard is not None]), "A size"
                        )
                    labels[places] = shapes.index(array.shape[1:])
                raise Ragged(outer, labels)
            whole, is_filled = np.full((len(outer), *shapes[0]), np.nan), np.zeros(len(outer), bool)
            for (lanes, places), array in zip(paths, arrays, strict=True):
                if lanes.guard is not None and is_filled[places].any():
                    guard, before = np.where(is_filled[places], lanes.guard, 1.0), whole[places]
                    array = self._in(lanes, lambda: machine.select(guard, array, before))  # noqa: B023
                whole[places], is_filled[places] = array, True
            return whole

        return each_member(merge, *(value for _, value in results))

    def _collection(self, collection: n.Collection) -> Value:
        values = list(map(self.evaluate, collection.elements))
        if collection.kind == "tuple":
            return tuple(values)
        self.machine.at(collection)

        def stacked(*arrays: Array) -> Array:
            if len({each.shape[1:] for each in arrays}) > 1:
                raise self.machine.error("These elements differ in size. Give them one size.")
            return np.stack(np.broadcast_arrays(*arrays), 1)

        return each_member(stacked, *values) if values else np.zeros((1, 0))

    def _target(self, use: n.Target) -> Array:
        """A loop that reads it takes its turns one by one, so there is one lane."""
        machine = self.machine
        machine.at(use)
        if machine.lanes.frame is not machine.root:
            raise machine.error("cobnut does not support target() in a function that is given to a solver.")
        parts = [np.tile(flattened(each.values).ravel(), each.times) for each in machine.terms]
        known = [each.sum(keepdims=True) for each in parts if not has_boxes(each)]
        return machine.apply(ops.SUM, np.concatenate([number(0), *known, *filter(has_boxes, parts)])[None])
