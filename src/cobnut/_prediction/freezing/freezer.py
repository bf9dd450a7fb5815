"""Gives a model that runs on other rows the summaries that it had on the fitted ones."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._data.data_values import brief
from cobnut._model.origins import Origin, from_data
from cobnut._prediction.freezing.calls import Call, CallWatcher, Place, refilled
from cobnut._prediction.freezing.notes import Doubt, Kept, Note, Notes, Setting
from cobnut._prediction.freezing.row_formulas import ROW_FORMULAS
from cobnut._prediction.freezing.settings import departs, lacks_rows, picks_alike, written_alike
from cobnut._prediction.freezing.shapes import are_equal, copied, results_of
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced

_NOW_SEVERAL = (
    "The model takes one value of a column{} for all of a group's rows, or for all the rows. The fitted ones agreed on "
    "it, and the new ones do not. Predict for each value apart, or use the column row by row. For the fitted value, "
    "put it in m.constant."
)
_NOW_ANOTHER = (
    "The model sums up a column{} that had one value in all of a group's fitted rows, or in all of them, and the new "
    "rows have another. For the fitted value, put the summary in m.constant. For the new one, use the column row by "
    "row, or pick the value, as in x[0] or table[group] = x."
)


class Freezer(CallWatcher):
    """A summary that depends on parameters becomes an input of the graph, as if it were one."""

    def __init__(
        self,
        notes: Notes,
        distinct: dict[tuple[Place, int], Tensor] | None = None,
        holds_groups: bool = False,
        doubts: Collection[Doubt] = (),
    ) -> None:
        """`distinct` are those of another run. With `holds_groups`, even a total that normalises has its fitted value.
        The calls that have one of the `doubts` are of the rows at hand."""
        super().__init__()
        self._notes, self._holds_groups, self._doubts = notes, holds_groups, doubts
        self.settings: dict[tuple[Place, int], Tensor] = {}  # Those that have been picked from these rows.
        self.tables: dict[tuple[Place, int], list[torch.Size]] = {}  # Of what is by group, and of these rows.
        self.conflicts: dict[Origin, ValueError] = {}  # Where these rows give no one value for what was a setting.
        self._tensors: dict[int, Tensor] = {}
        self.inputs: dict[str, Kept] = {}
        self.distinct = dict(distinct or {})  # What each `unique` gave, or `max` as a size, if more than in the fit.
        self.unseen: ValueError | None = None  # To be raised if those new values disturb the old ones' codes.

    def see(self, call: Call) -> Any:
        try:
            note = self._notes[call.place][call.turn]
        except KeyError:
            first = self._notes.get(call.place, {}).get(0)
            return self._of_groups(call) if first and (first.normalises or first.setting) else call.run()
        known = len(self.conflicts)
        result = self._noted(call, note)
        with untraced():
            for each in results_of(call, result) if len(self.conflicts) > known else ():
                self.run.tracer._storage(each).origins |= {next(reversed(self.conflicts))}
        return result

    def _of_groups(self, call: Call) -> Any:
        result = call.run()
        self.tables[call.key] = [each.shape for each in results_of(call, result)]
        return result

    def _noted(self, call: Call, note: Note) -> Any:
        if note.doubt in self._doubts:
            return call.run()
        if note.setting:
            return (self._picked if note.setting.written is None else self._table)(call, note.setting)
        if note.normalises and not self._holds_groups and tensors_in(call.operands)[0].numel():
            return self._of_groups(call)
        if note.constant and departs(call, note.constant):
            self._object(call.operands[note.constant.operand], _NOW_ANOTHER)
        return self._frozen(call, note)

    def _frozen(self, call: Call, note: Note) -> Any:
        if note.is_by_level and not note.normalises:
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
        except (IndexError, ValueError):
            if not note.spare:
                raise
            return self._restored(note.spare)

    def _picked(self, call: Call, setting: Setting) -> Tensor:
        column, axis = call.operands[0], setting.axes[0][0]
        if lacks_rows(column):
            return self._restored(setting.fitted)
        # The call may name a row that these lack, and any other will do.
        rows = torch.arange(max(setting.extent, column.shape[axis])).clamp(max=column.shape[axis] - 1)
        call = call.with_operands({0: column.index_select(axis, rows)})
        if not picks_alike(call, setting.axes):
            self._object(column, _NOW_SEVERAL)
        result = call.run()
        self.settings[call.key] = copied(result)
        return result

    def _table(self, call: Call, setting: Setting) -> Any:
        """A group that has no rows here, or only blank ones, keeps its fitted value."""
        assert setting.written is not None
        if written_alike(call, setting.axes) is None:
            self._object(call.operands[-1], _NOW_SEVERAL)
        before = call.operands[0].clone()
        common = tuple(slice(min(extents)) for extents in zip(before.shape, setting.written.shape, strict=True))
        before[common] = torch.where(setting.written[common], self._restored(setting.fitted)[common], before[common])
        changed = call.with_operands({0: before.clone()})
        (table,) = results_of(changed, changed.run())
        if not self.run.tracer.is_traced(table):
            table = torch.where(table.isnan(), before, table)
        self.tables[call.key] = [table.shape]
        return table if call.target is None else self._written(call, table)

    def _object(self, column: Tensor, message: str) -> None:
        error = error_here(message.format(from_data(self.run.tracer, column)))
        self.conflicts[Origin("call", f"conflict {len(self.conflicts)}")] = error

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
