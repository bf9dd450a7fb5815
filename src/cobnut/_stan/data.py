"""Gives the data block its values, checks them, and runs the transformed data."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.declared import Declared, declared_by, run_block
from cobnut._stan.interpreter.solvers import Interpreter
from cobnut._stan.interpreter.tuples import each_member
from cobnut._stan.machine.machine import Machine
from cobnut._stan.machine.variables import Variable
from cobnut._stan.syntax import nodes as n

_LARGEST_INT = 2**31 - 1


class KnownValues:
    """The data and the transformed data."""

    def __init__(self, program: n.Program, given: Mapping[str, Array | None], unused: Collection[str] = ()) -> None:
        interpreter = Interpreter(Machine(), prints=True)
        for declaration in (each for each in program.blocks["data"] if getattr(each, "name", "") not in unused):
            interpreter.run_all([declaration])
            for each in declared_by(interpreter, [declaration]):
                interpreter.machine.at(declaration)
                each.variable.write(interpreter.machine, None, _checked(interpreter.machine, each, given)[None])
                each.check(interpreter)
        run_block(interpreter, program.blocks["transformed data"])
        self._values = {
            name: each_member(lambda each: each.read(interpreter.machine, None), variables)
            for name, variables in interpreter.scope.items()
        }

    def interpreter(self, machine: Machine) -> Interpreter:
        """One that has these in its scope."""
        interpreter = Interpreter(machine)
        for name, value in self._values.items():
            interpreter.scope[name] = each_member(lambda array: Variable(array, machine.lanes), value)
        return interpreter


def _checked(machine: Machine, declared: Declared, given: Mapping[str, Any]) -> Array:
    name, shape = declared.name, declared.variable.shape
    if (found := given.get(name)) is None:
        if not math.prod(shape):
            return np.zeros(shape)
        raise machine.error(f"The data have no {name!r}. Add it, spelled as it is here.")
    value = np.array(found, np.float64)
    if value.size == math.prod(shape) <= 1:  # An empty array has no shape in JSON, and R writes one element bare.
        value = value.reshape(shape)
    if value.shape != shape:
        remedy = "Transpose it." if value.shape == shape[::-1] else "Correct it, or the data that give its size."
        raise machine.error(
            f"{name!r} has size {list(value.shape)} in the data, and is declared {list(shape)}. {remedy}"
        )
    if declared.sized.kind == "int" and (bad := (value != value.round()) | (abs(value) > _LARGEST_INT)).any():
        at = np.argwhere(bad)[0]
        place = f"[{', '.join(str(each + 1) for each in at)}]" if len(at) else ""
        found = f"{value[tuple(at)]:.10g}".replace("nan", "blank")
        raise machine.error(
            f"{name}{place} is {found}, and is declared int. Give whole numbers of 32 bits, or declare it real."
        )
    return np.where(np.isnan(value), np.nan, value)  # A NaN's payload must not pass for a reference.
