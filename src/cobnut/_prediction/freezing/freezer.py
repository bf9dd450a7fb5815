"""Runs a model on new rows, and gives each summary the value that it had on the fitted rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._data.data_values import brief
from cobnut._model.origins import Origin, from_data
from cobnut._prediction.freezing.calls import Call, CallSite, CallWatcher, refilled
from cobnut._prediction.freezing.fitted_calls import Ambiguity, FittedCall, FittedCalls, FittedValue, RepeatedValue
from cobnut._prediction.freezing.repeated_values import departs_from, lacks_rows, picks_alike, written_alike
from cobnut._prediction.freezing.row_formulas import ROW_FORMULAS
from cobnut._prediction.freezing.shapes import are_equal, copied, results_of
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced

_NEW_ROWS_DISAGREE = (
    "The model takes one value of a column{} for all of a group's rows, or for all the rows. The fitted ones agreed on "
    "it, and the new ones do not. Predict for each value apart, or use the column row by row. For the fitted value, "
    "put it in m.constant."
)
_NEW_ROWS_DIFFER = (
    "The model sums up a column{} that had one value in all of a group's fitted rows, or in all of them, and the new "
    "rows have another. For the fitted value, put the summary in m.constant. For the new one, use the column row by "
    "row, or pick the value, as in x[0] or table[group] = x."
)


class Conflict(NamedTuple):
    """A call at which the new rows depart from what was a repeated value."""

    error: ValueError
    call_key: tuple[CallSite, int]
    operand: int  # The position of the column.
    extremes: list[float]  # Its least and greatest new values.


class Freezer(CallWatcher):
    """Watches one run. A summary that depends on parameters becomes an input of the graph, as a parameter is."""

    def __init__(
        self,
        fitted_calls: FittedCalls,
        distinct: dict[tuple[CallSite, int], Tensor] | None = None,
        freezes_totals: bool = False,
        ambiguities: Collection[Ambiguity] = (),
    ) -> None:
        """`distinct` is that attribute of an earlier run. With `freezes_totals`, normalising totals are frozen too.

        The calls that have one of the `ambiguities` are not frozen, which tries their other meaning.
        """
        super().__init__()
        self._fitted_calls, self._freezes_totals, self._ambiguities = fitted_calls, freezes_totals, ambiguities
        self.repeated_values: dict[tuple[CallSite, int], Tensor] = {}  # As picked from these rows.
        self.tables: dict[tuple[CallSite, int], list[torch.Size]] = {}  # The shapes of unfrozen tables by group.
        # Where these rows disagree on what was a repeated value. Each error is raised only if the value is used.
        self.conflicts: dict[Origin, Conflict] = {}
        self._tensors: dict[int, Tensor] = {}
        # The summaries that depend on parameters, by their names as inputs of the graph.
        self.inputs: dict[str, FittedValue] = {}
        # The result of each `unique`, and of each `max` that is a size, where the new rows have enlarged it.
        self.distinct = dict(distinct or {})
        self.unseen: ValueError | None = None  # To be raised if new distinct values change the old ones' codes.

    def see(self, call: Call) -> Any:
        try:
            saved = self._fitted_calls[call.site][call.visit]
        except KeyError:  # A later visit than any on the fitted rows may be for a further group.
            first = self._fitted_calls.get(call.site, {}).get(0)
            return self._run_on_new_groups(call) if first and (first.normalises or first.repeated_value) else call.run()
        earlier_conflicts = len(self.conflicts)
        result = self._apply(call, saved)
        if len(self.conflicts) > earlier_conflicts:
            newest = next(reversed(self.conflicts))
            with untraced():
                for each in results_of(call, result):
                    self.run.tracer.add_origins(each, {newest})
        return result

    def _run_on_new_groups(self, call: Call) -> Any:
        """Runs the call on the new rows' own groups."""
        result = call.run()
        self.tables[call.key] = [each.shape for each in results_of(call, result)]
        return result

    def _apply(self, call: Call, saved: FittedCall) -> Any:
        if saved.ambiguity in self._ambiguities:
            return call.run()
        if repeated := saved.repeated_value:
            return self._picked(call, repeated) if repeated.written is None else self._group_table(call, repeated)
        if saved.normalises and not self._freezes_totals and tensors_in(call.operands)[0].numel():
            return self._run_on_new_groups(call)
        if saved.constant and departs_from(call, saved.constant):
            self._add_conflict(call, saved.constant.operand, _NEW_ROWS_DIFFER)
        return self._frozen(call, saved)

    def _frozen(self, call: Call, saved: FittedCall) -> Any:
        if saved.is_by_level and not saved.normalises:
            raise error_here(
                "The model sums up the rows of each level, and a new level has no fitted rows, so each new row would "
                "depend on the others. Compute that quantity outside the model, and give it as a column of the data."
            )
        if saved.summary:
            summary = list(map(self._restored, saved.summary))
            if call.name.startswith("unique"):
                summary = list(self._widened(call, *summary))
            return ROW_FORMULAS[call.name].rows(call, *summary)
        if saved.result is not None and (size := self._enlarged_size(call, saved.result[0])) is not None:
            return self._restored(FittedValue(size, None))
        if saved.result is not None:
            result = refilled(saved.container, map(self._restored, saved.result))
            return result if call.target is None else self._written(call, result)
        operands = call.operands
        changed = {
            number: self._restored(old)
            for number, old in saved.operands.items()
            if number < len(operands) and self._differs(old, operands[number])
        }
        try:
            return call.with_operands(changed).run() if changed else call.run()
        except (IndexError, ValueError):
            if not saved.fallback:
                raise
            return self._restored(saved.fallback)

    def _picked(self, call: Call, repeated: RepeatedValue) -> Tensor:
        """Picks a repeated value from the new rows. If they are blank, it is the fitted one."""
        column, axis = call.operands[0], repeated.axes[0][0]
        if lacks_rows(column):
            return self._restored(repeated.fitted)
        # The call may name a row that these lack, and any other will do.
        rows = torch.arange(max(repeated.extent, column.shape[axis])).clamp(max=column.shape[axis] - 1)
        call = call.with_operands({0: column.index_select(axis, rows)})
        if not picks_alike(call, repeated.axes):
            self._add_conflict(call, 0, _NEW_ROWS_DISAGREE)
        result = call.run()
        self.repeated_values[call.key] = copied(result)
        return result

    def _group_table(self, call: Call, repeated: RepeatedValue) -> Any:
        """Writes each group's repeated value. A group with no rows here, or only blank ones, keeps its fitted one."""
        assert repeated.written is not None
        if written_alike(call, repeated.axes) is None:
            self._add_conflict(call, len(call.operands) - 1, _NEW_ROWS_DISAGREE)
        before = call.operands[0].clone()
        common = tuple(slice(min(extents)) for extents in zip(before.shape, repeated.written.shape, strict=True))
        before[common] = torch.where(repeated.written[common], self._restored(repeated.fitted)[common], before[common])
        changed = call.with_operands({0: before.clone()})
        (table,) = results_of(changed, changed.run())
        if not self.run.tracer.is_traced(table):
            table = torch.where(table.isnan(), before, table)
        self.tables[call.key] = [table.shape]
        return table if call.target is None else self._written(call, table)

    def _add_conflict(self, call: Call, operand: int, message: str) -> None:
        column = call.operands[operand]
        error = error_here(message.format(from_data(self.run.tracer, column)))
        with untraced():
            values = torch.as_tensor(column).detach().clone().double().unique()
            values = values[~values.isnan()]
            extremes = [*values[:1].tolist(), *values[1:][-1:].tolist()]
        self.conflicts[Origin("call", f"conflict {len(self.conflicts)}")] = Conflict(error, call.key, operand, extremes)

    def _enlarged_size(self, call: Call, fitted: FittedValue) -> Tensor | None:
        return self.distinct.get(call.key)

    def _differs(self, old: Any, new: Any) -> bool:
        """Whether the fitted operand `old` must take the place of `new`."""
        if isinstance(old, FittedValue):
            return True
        is_alike = isinstance(old, Tensor) == isinstance(new, Tensor) and np.shape(old) == np.shape(new)
        return is_alike and not self.run.tracer.is_traced(new) and not are_equal(old, new)

    def _restored(self, fitted: Any) -> Any:
        """A fitted value, as a fresh tensor of this run."""
        tracer = self.run.tracer
        if not isinstance(fitted, FittedValue):
            return fitted.clone() if isinstance(fitted, Tensor) else fitted
        if not fitted.snapshot:
            with untraced():
                value = tracer.data(fitted.value, Origin("constant", "summary of the fitted rows"))
            if fitted.labelled:
                self.run.codes.mark(value, fitted.labelled)
            return value
        if id(fitted) not in self._tensors:
            name = f"\0summary {len(self.inputs)}"  # The null character keeps it apart from every parameter's name.
            self.inputs[name] = fitted
            with untraced():
                self._tensors[id(fitted)] = tracer.input(
                    fitted.value.to(torch.get_default_dtype()), Origin("parameter", name)
                ).requires_grad_(self.bound.differentiates)
        return self._tensors[id(fitted)].to(fitted.value.dtype, copy=True)

    @staticmethod
    def _written(call: Call, value: Tensor) -> Tensor | None:
        assert call.target is not None
        call.target.copy_(value)
        return None if call.name == "setitem" else call.target

    def _widened(self, call: Call, values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The fit's distinct values and counts, with any further values of these rows, as in a grid of times."""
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
        return self._restored(FittedValue(every, None)), self._restored(FittedValue(wide, None))


class OtherValue(CallWatcher):
    """Freezes nothing, and gives every row this value in the call of a conflict."""

    def __init__(self, conflict: Conflict, value: float) -> None:
        super().__init__()
        self._conflict, self._value = conflict, value

    def see(self, call: Call) -> Any:
        if call.key != self._conflict.call_key:
            return call.run()
        number = self._conflict.operand
        return call.with_operands({number: torch.full_like(call.operands[number], self._value)}).run()


class RisingMaxima(Freezer):
    """Lets each `max` of data rise above its fitted value. Some may be sizes, as in `int(t.max()) + 1`."""

    def __init__(self, fitted_calls: FittedCalls) -> None:
        super().__init__(fitted_calls)
        self.risen: dict[tuple[CallSite, int], Tensor] = {}

    def _enlarged_size(self, call: Call, fitted: FittedValue) -> Tensor | None:
        is_maximum = call.name in ("max", "amax") and len(call.operands) == 1 and call.operands[0].numel()
        if is_maximum and not fitted.snapshot and (now := call.run()) > fitted.value:
            self.risen[call.key] = copied(now)
        return self.risen.get(call.key)
