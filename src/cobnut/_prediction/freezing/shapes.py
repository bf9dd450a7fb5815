"""Finds the axes along which a model's tensors follow the rows: those that grow when every row is given twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.calls import Call, CallWatcher, Place
from cobnut._prediction.freezing.fitted_rows import FittedRows, twice
from cobnut._prediction.replay.rehearsal import Rehearsal
from cobnut._support.torch_internals import untraced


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

    def __init__(
        self, bound: BoundModel, with_values: bool = False, held: Mapping[tuple[Place, int], Tensor] | None = None
    ) -> None:
        """`held` are the results of some calls, whatever their operands."""
        super().__init__()
        self._held = held or {}
        self.thinned: dict[tuple[Place, int], Tensor] = {}  # What each call such as `x[::10]` gave.
        self.shapes: dict[tuple[Place, int], Shapes] = {}
        self.values: dict[tuple[Place, int], list[Any]] = {}  # Of the operands that come from outside torch.
        self._with_values = with_values
        self.rehearsal = Rehearsal(self.watching(bound))

    def see(self, call: Call) -> Any:
        if self._with_values:
            self.values[call.key] = [copied(each) if is_foreign(self, each) else None for each in call.operands]
        result = call.run()
        if call.key in self._held:
            with untraced():
                result = self.run.tracer.data(self._held[call.key], Origin("constant", "held"))
        if self._thins(call):
            self.thinned[call.key] = copied(result)
        self.shapes[call.key] = Shapes.of(call, result)
        return result

    def _thins(self, call: Call) -> bool:
        """Whether it takes elements by their positions, at a stride or by an index that is no data."""
        return call.name == "getitem" and any(
            each.step not in (None, 1)
            if isinstance(each, slice)
            else isinstance(each, Tensor | np.ndarray) and each.ndim and is_foreign(self, each)
            for each in call.operands[1:]
        )


def survey_twice(rows: FittedRows) -> Survey:
    """If the model cannot take a row straight after itself, as when it divides by a step in time, the table follows
    itself. If it cannot take more of the rows that it thins out, as when each has a weight, those are knots."""
    first = Survey(rows.taken(twice))
    if not first.rehearsal.error:
        return first
    if first.thinned:
        thinned = Survey(rows.fitted).thinned
        grown = {key: each for key, each in thinned.items() if each.shape != first.thinned.get(key, each).shape}
        places = dict.fromkeys(place for place, _ in grown)
        for some in [*([place] for place in places), *[list(places)] * (len(places) > 1)]:
            held = Survey(rows.taken(twice), held={key: each for key, each in grown.items() if key[0] in some})
            if held.rehearsal.is_sound:
                return held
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
