"""Finds the axes along which a model's tensors follow the rows: those that grow when every row is given twice."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.graph import tensors_in
from cobnut._compiler.torch_internals import untraced
from cobnut._model.dimensions import Shape
from cobnut._model.running import BoundModel
from cobnut._prediction.calls import Call, CallWatcher, Place
from cobnut._prediction.fitted_rows import FittedRows, twice
from cobnut._prediction.rehearsal import Rehearsal


class Shapes(NamedTuple):
    operands: list[Shape | None]  # None for what is no array.
    results: list[Shape]

    @classmethod
    def of(cls, call: Call, result: Any) -> "Shapes":
        operands = [tuple(each.shape) if isinstance(each, Tensor | np.ndarray) else None for each in call.operands]
        return cls(operands, [tuple(each.shape) for each in results_of(call, result)])


def results_of(call: Call, result: Any) -> list[Tensor]:
    return tensors_in(result) if call.target is None else [call.target]


def changed_axes(one: Shape | None, other: Shape | None) -> list[int]:
    if one is None or other is None:
        return []
    return [axis for axis in range(len(one)) if len(one) != len(other) or one[axis] != other[axis]]


class Survey(CallWatcher):
    """The shapes in each call of one run, as far as it gets."""

    def __init__(self, bound: BoundModel, with_values: bool = False) -> None:
        super().__init__()
        self.shapes: dict[tuple[Place, int], Shapes] = {}
        self.values: dict[tuple[Place, int], list[Any]] = {}  # Of the operands that come from outside torch.
        self._with_values = with_values
        self.rehearsal = Rehearsal(self.watching(bound))

    def see(self, call: Call) -> Any:
        if self._with_values:
            self.values[call.key] = [copied(each) if is_foreign(self, each) else None for each in call.operands]
        result = call.run()
        self.shapes[call.key] = Shapes.of(call, result)
        return result


def survey_twice(rows: FittedRows) -> Survey:
    """If the model cannot take a row straight after itself, as when it divides by a step in time, the table follows
    itself."""
    first = Survey(rows.taken(twice))
    if not first.rehearsal.error:
        return first
    second = Survey(rows.taken(lambda count: torch.arange(count).repeat(2)))
    return second if len(second.shapes) > len(first.shapes) or not second.rehearsal.error else first


def is_foreign(watcher: CallWatcher, operand: Any) -> bool:
    """Whether it is a number or an array that, for all the tracer knows, has nothing to do with the data."""
    if isinstance(operand, Tensor):
        return all(origin.kind == "call" for origin in watcher.run.tracer.origins(operand))
    return isinstance(operand, int | float | np.number | np.ndarray) and not isinstance(operand, bool)


def copied(value: Any) -> Any:
    with untraced():
        return value.detach().clone() if isinstance(value, Tensor) else np.copy(value) if np.ndim(value) else value


def are_equal(one: Any, other: Any) -> bool:
    with untraced():
        a, b = [each.detach().numpy() if isinstance(each, Tensor) else each for each in (one, other)]
        return one is not None and other is not None and np.array_equal(a, b, equal_nan=True)
