"""The variables that a block declares: their names in a fit, and the checks of their constraints."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cobnut._stan.dataflow.boxes import Array, has_boxes
from cobnut._stan.functions.constraints import SHAPED, check_shaped
from cobnut._stan.functions.use import Use
from cobnut._stan.interpreter.solvers import Interpreter
from cobnut._stan.interpreter.tuples import members
from cobnut._stan.machine.variables import Variable
from cobnut._stan.syntax import nodes as n


class Declared(NamedTuple):
    """A variable, or one member of a tuple."""

    name: str  # A member's is like "pair:1", or "pairs[]:1" in an array of tuples.
    sized: n.SizedType
    variable: Variable
    declaration: n.Declaration

    def value(self, interpreter: Interpreter) -> Array:
        return self.variable.read(interpreter.machine, None)

    def bounds(self, interpreter: Interpreter) -> dict[str, Array]:
        """Each has the variable's axes."""
        found, shape = {}, self.variable.shape
        for name, expression in self.sized.bounds.items():
            bound = interpreter.array(expression)
            if bound.shape[1:] != shape[len(shape) + 1 - bound.ndim :]:
                interpreter.machine.at(expression)
                raise interpreter.machine.error(
                    f"{self.name} has size {list(shape)}, and its {name} {list(bound.shape[1:])}. Make them agree."
                )
            found[name] = np.expand_dims(bound, tuple(range(1, len(shape) + 2 - bound.ndim)))
        return found

    def check(self, interpreter: Interpreter) -> None:
        bounds, value, use = self.bounds(interpreter), self.value(interpreter), Use(interpreter.machine, "")
        interpreter.machine.at(self.declaration, self.name)
        for side in bounds.keys() & {"lower", "upper"} if value.size else ():
            bound = bounds[side]
            words = f"its {side} bound" if has_boxes(bound) or bound.size > 1 else f"{bound.item():.10g}"
            words = f"{'at least' if side == 'lower' else 'at most'} {words}"
            whole = np.broadcast_to(bound, (len(bound), *value.shape[1:]))
            use.at_most(self.name, value, whole, words, is_lower=side == "lower")
        if self.sized.kind in SHAPED:
            check_shaped(use, self.name, value, self.sized.kind)


def leaves_of(name: str, sized: n.SizedType) -> Iterator[tuple[str, n.SizedType]]:
    axes = f"[{',' * (len(sized.array_sizes) - 1)}]" if sized.array_sizes else ""
    for number, member in enumerate(sized.members, 1):
        yield from leaves_of(f"{name}{axes}:{number}", member)
    if not sized.members:
        yield name, sized


def declared_by(interpreter: Interpreter, statements: Sequence[n.Statement]) -> list[Declared]:
    """After they have run."""
    return [
        Declared(name, sized, variable, each)
        for each in statements
        if isinstance(each, n.Declaration)
        for (name, sized), variable in zip(
            leaves_of(each.name, each.sized), members(interpreter.scope[each.name]), strict=True
        )
    ]


def run_block(interpreter: Interpreter, statements: Sequence[n.Statement]) -> list[Declared]:
    """Runs one whose variables are kept, and checks them at its end."""
    machine, lanes = interpreter.machine, interpreter.machine.lanes
    interpreter.run_all(statements)
    machine.lanes = lanes  # Any that a `reject` has ended have failed.
    for each in statements:
        if isinstance(each, n.Declaration) and each.name not in interpreter.scope:
            interpreter.declare(each)
    declared = declared_by(interpreter, statements)
    for variable in declared:
        variable.check(interpreter)
    return declared
