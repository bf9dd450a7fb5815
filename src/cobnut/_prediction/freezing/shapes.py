"""Records the shapes in each call of a model, above all when every fitted row is given twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.calls import Call, CallSite, CallWatcher
from cobnut._prediction.freezing.fitted_rows import FittedRows, twice
from cobnut._prediction.replay.dry_run import DryRun
from cobnut._support.torch_internals import untraced


class Shapes(NamedTuple):
    operands: list[Shape | None]  # None for what is no array.
    results: list[Shape]

    @classmethod
    def of(cls, call: Call, result: Any) -> "Shapes":
        operands = [tuple(each.shape) if isinstance(each, Tensor | np.ndarray) else None for each in call.operands]
        return cls(operands, [tuple(each.shape) for each in results_of(call, result)])


def results_of(call: Call, result: Any) -> list[Tensor]:
    """The tensors that the call returns, or the one that it changes in place."""
    return tensors_in(result) if call.target is None else [call.target]


def changed_axes(one: Shape | None, other: Shape | None) -> list[int]:
    """The axes whose lengths differ. All of them, if the numbers of axes do."""
    if one is None or other is None:
        return []
    return [axis for axis in range(len(one)) if len(one) != len(other) or one[axis] != other[axis]]


class ShapeRecorder(CallWatcher):
    """Makes a dry run, and records the shapes in each call up to its end or its first error."""

    def __init__(
        self, bound: BoundModel, with_values: bool = False, held: Mapping[tuple[CallSite, int], Tensor] | None = None
    ) -> None:
        """`held` gives some calls a fixed result. `with_values` also records each call's external operands."""
        super().__init__()
        self._held = held or {}
        self.thinned: dict[tuple[CallSite, int], Tensor] = {}  # What each call such as `x[::10]` gave.
        self.shapes: dict[tuple[CallSite, int], Shapes] = {}
        self.values: dict[tuple[CallSite, int], list[Any]] = {}  # None for an operand that is not external.
        self._with_values = with_values
        self.dry_run = DryRun(self.watching(bound))

    def see(self, call: Call) -> Any:
        if self._with_values:
            self.values[call.key] = [copied(each) if is_external(self, each) else None for each in call.operands]
        result = call.run()
        if call.key in self._held:
            with untraced():
                result = self.run.tracer.data(self._held[call.key], Origin("constant", "held"))
        if self._thins(call):
            self.thinned[call.key] = copied(result)
        self.shapes[call.key] = Shapes.of(call, result)
        return result

    def _thins(self, call: Call) -> bool:
        """Whether it takes elements by their positions, at a stride or by an index that does not come from the data."""
        return call.name == "getitem" and any(
            each.step not in (None, 1)
            if isinstance(each, slice)
            else isinstance(each, Tensor | np.ndarray) and each.ndim and is_external(self, each)
            for each in call.operands[1:]
        )


def shapes_on_doubled_rows(rows: FittedRows) -> ShapeRecorder:
    """The shapes with each fitted row followed by its copy.

    A model may fail on that for two reasons. If it thins its rows to knots, each with a weight of its own, the knots
    are held at their fitted values. If it divides by a step in time, the whole table is repeated instead.
    """
    first = ShapeRecorder(rows.with_rows(twice))
    if not first.dry_run.error:
        return first
    if first.thinned:
        thinned = ShapeRecorder(rows.fitted).thinned
        grown = {key: each for key, each in thinned.items() if each.shape != first.thinned.get(key, each).shape}
        call_sites = dict.fromkeys(call_site for call_site, _ in grown)
        trials = [[call_site] for call_site in call_sites] + ([list(call_sites)] if len(call_sites) > 1 else [])
        for some in trials:
            held = ShapeRecorder(
                rows.with_rows(twice), held={key: each for key, each in grown.items() if key[0] in some}
            )
            if held.dry_run.succeeded:
                return held
    second = ShapeRecorder(rows.with_rows(lambda count: torch.arange(count).repeat(2)))
    return second if len(second.shapes) > len(first.shapes) or not second.dry_run.error else first


def is_external(watcher: CallWatcher, operand: Any) -> bool:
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
