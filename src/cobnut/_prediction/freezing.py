"""Gives a model that runs on other rows the summaries that it had on the fitted ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.source_lines import error_here
from cobnut._compiler.torch_internals import untraced
from cobnut._model.data_values import brief
from cobnut._model.origins import Origin, from_data
from cobnut._prediction.calls import Call, CallWatcher, Place, refilled
from cobnut._prediction.row_formulas import ROW_FORMULAS
from cobnut._prediction.shapes import are_equal, copied
from cobnut._prediction.summaries import Kept, Note

Notes = dict[Place, dict[int, Note]]


class Freezer(CallWatcher):
    """A summary that depends on parameters becomes an input of the graph, as if it were one."""

    def __init__(self, notes: Notes, distinct: dict[tuple[Place, int], Tensor] | None = None) -> None:
        """`distinct` are those of another run."""
        super().__init__()
        self._notes = notes
        self._tensors: dict[int, Tensor] = {}
        self.inputs: dict[str, Kept] = {}
        self.distinct = dict(distinct or {})  # What each `unique` gave, or `max` as a size, if more than in the fit.
        self.unseen: ValueError | None = None  # To be raised if those new values disturb the old ones' codes.

    def see(self, call: Call) -> Any:
        try:
            note = self._notes[call.place][call.turn]
        except KeyError:
            return call.run()
        if note.is_by_level:
            raise error_here(
                "The model sums up the rows of each level, and a new level has no fitted rows, so each new row would "
                "depend on the others. Compute that quantity outside the model, and give it as a column of the data."
            )
        if note.summary:
            summary = list(map(self._restored, note.summary))
            return ROW_FORMULAS[call.name].rows(
                call, *(self._widened(call, *summary) if call.name.startswith("unique") else summary)
            )
        if note.result is not None and (size := self._size(call, note.result[0])) is not None:
            return self._restored(Kept(size, None))
        if note.result is not None:
            result = refilled(note.container, map(self._restored, note.result))
            return result if call.target is None else self._written(call, result)
        operands = call.operands
        changed = {
            number: self._restored(old)
            for number, old in note.operands.items()
            if number < len(operands) and self._differs(old, operands[number])
        }
        try:
            return call.with_operands(changed).run() if changed else call.run()
        except IndexError:
            if not note.spare:
                raise
            return self._restored(note.spare)

    def _size(self, call: Call, kept: Kept) -> Tensor | None:
        return self.distinct.get(call.key)

    def _differs(self, old: Any, new: Any) -> bool:
        if isinstance(old, Kept):
            return True
        is_alike = isinstance(old, Tensor) == isinstance(new, Tensor) and np.shape(old) == np.shape(new)
        return is_alike and not self.run.tracer.is_traced(new) and not are_equal(old, new)

    def _restored(self, kept: Any) -> Any:
        tracer = self.run.tracer
        if not isinstance(kept, Kept):
            return kept.clone() if isinstance(kept, Tensor) else kept
        if not kept.snapshot:
            with untraced():
                value = tracer.data(kept.value, Origin("constant", "summary of the fitted rows"))
            if kept.labelled:
                self.run.codes.mark(value, kept.labelled)
            return value
        if id(kept) not in self._tensors:
            name = f"\0summary {len(self.inputs)}"  # No parameter's.
            self.inputs[name] = kept
            with untraced():
                self._tensors[id(kept)] = tracer.input(
                    kept.value.to(torch.get_default_dtype()), Origin("parameter", name)
                )
        return self._tensors[id(kept)].to(kept.value.dtype, copy=True)

    @staticmethod
    def _written(call: Call, value: Tensor) -> Tensor | None:
        assert call.target is not None
        call.target.copy_(value)
        return None if call.name == "setitem" else call.target

    def _widened(self, call: Call, values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The fit's distinct values and those of these rows. The latter do no harm in a grid of times, for one."""
        column = call.operands[0]
        if len(unseen := column[~torch.isin(column, values)].unique()):
            self.distinct[call.key] = torch.cat([values, unseen]).sort().values
            self.unseen = error_here(
                f"The model numbers the distinct values of a column{from_data(self.run.tracer, column)}, and the fit "
                f"has not seen {brief(unseen.tolist())}. Leave out those rows; or fit with cn.Data(..., factors=[...]) "
                'and dims=, and pass new_levels="sample".'
            )
        if (every := self.distinct.get(call.key)) is None:
            return values, counts
        with untraced():
            wide = counts.new_zeros(len(every)).index_copy(0, torch.searchsorted(every, values.to(every.dtype)), counts)
        return self._restored(Kept(every, None)), self._restored(Kept(wide, None))


class Maxima(Freezer):
    """Lets each `max` of data rise above its fitted value. Some may be sizes, as in `int(t.max()) + 1`."""

    def __init__(self, notes: Notes) -> None:
        super().__init__(notes)
        self.risen: dict[tuple[Place, int], Tensor] = {}

    def _size(self, call: Call, kept: Kept) -> Tensor | None:
        is_maximum = call.name in ("max", "amax") and len(call.operands) == 1 and call.operands[0].numel()
        if is_maximum and not kept.snapshot and (now := call.run()) > kept.value:
            self.risen[call.key] = copied(now)
        return self.risen.get(call.key)
