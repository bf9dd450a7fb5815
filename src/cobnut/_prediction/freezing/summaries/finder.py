"""Finds what a model computes across its rows, by running it again on the fitted data.

A call is a *summary* if an operand has rows and its result has none. That needs no list of functions: `mean`,
`quantile`, `index_add` and `X.T @ X` are all summaries, and `X.sum(1)` and `cumsum` are not. A value that leaves torch,
as `len(x)` or through NumPy, is caught where it comes back, as an operand that has no rows and no origin.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.origins import Origin, data_names
from cobnut._prediction.freezing.calls import ODE_ARGUMENT, Axes, Call, CallSite, CallWatcher, is_in_an_ode
from cobnut._prediction.freezing.fitted_calls import Ambiguity, FittedCall, FittedCalls, FittedValue, RepeatedValue
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.normalising_totals import Totals
from cobnut._prediction.freezing.repeated_values import constant_column, picks_alike, written_alike
from cobnut._prediction.freezing.row_formulas import ROW_FORMULAS
from cobnut._prediction.freezing.shapes import (
    ShapeRecorder,
    Shapes,
    are_equal,
    copied,
    is_external,
    results_of,
)
from cobnut._prediction.freezing.summaries.level_tables import LevelTables
from cobnut._prediction.freezing.summaries.marks import Marks
from cobnut._prediction.freezing.summaries.picked_rows import (
    CUMULATIVE,
    SCANNED,
    Picks,
    UnsavedPick,
    is_cumulative,
    only_picked,
)
from cobnut._prediction.freezing.summaries.roles import ARITHMETIC, Role, Roles, is_count, is_pick, sorts_rows
from cobnut._prediction.freezing.summaries.row_axes import REDUCTIONS, RowAxes, folds_by_count
from cobnut._prediction.replay.dry_run import DryRun, StatementKind
from cobnut._support.source_lines import Line, current_line

_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "setitem", "diff", "pad"}
_TAKES_ONLY_A_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "type_as", "to"}
_LEAVES_TORCH = {"numpy", "array", "tolist", "dlpack"}

_FITTED_CELLS = (
    "The model spreads its rows over a table, and reads cells that only the fitted rows fill. Those may be meant to "
    "keep their fitted values, or to be empty. For the former, give those rows again. For the latter, give the new "
    "rows groups of their own."
)
_OTHER_BLOCK_LENGTH = (
    "The model sums up each block of a panel, and the new blocks have another length. They may be further rows of the "
    "fitted blocks, or blocks of their own. For the fitted summaries, fold with x.view(blocks, -1), or use m.constant. "
    "For the new ones, fold with x.view(-1, length), or compute them outside the model, and give them as a column."
)
_OTHER_WIDTH = (
    "The model takes a summary or an origin from each series of a matrix, and the new matrix has another number of "
    "columns. It may hold the fitted series at other times, or other series. For the fitted values, name the series, "
    'with dims="series" in m.observe and their labels in coords; or use m.constant. For the new ones, give the matrix '
    "flat and fold it with x.view(-1, length), or compute them outside the model."
)


class SummaryFinder(CallWatcher):
    """Makes a dry run on the fitted rows. Its main result is `fitted_calls`, which a `Freezer` applies to new rows."""

    def __init__(self, rows: FittedRows, doubled: ShapeRecorder, in_new_context: ShapeRecorder | None) -> None:
        """`doubled` ran with every row twice. `in_new_context` is None unless the context has changed."""
        super().__init__()
        self._rows, self._doubled, self._in_new_context = rows, doubled, in_new_context
        self.marks = Marks(self)
        self.levels = LevelTables(rows, self.marks)
        self._roles, self._picks, self._totals = Roles(), Picks(self.marks.save), Totals(rows.lengths, rows.columns)
        self._row_axes = RowAxes(rows.lengths)
        # The summaries that take rows by an index, each with the names of its columns.
        self._gathered: list[tuple[Call, FittedCall, list[str], Line | None]] = []
        # The number of blocks in each panel whose blocks have changed in length, with the error if that matters.
        self._blocks = dict.fromkeys(rows.unidentified_series(), _OTHER_WIDTH)
        self._in_loops: set[CallSite] = set()
        self._starts_from_a_row = False  # Whether the latest ODE's `y0` is a row's value.
        self.fitted_calls: FittedCalls = defaultdict(dict)
        self.broadcast: set[Origin] = set()  # The origins of whatever has been broadcast to the rows.
        self.ranks: dict[Origin, Line | None] = {}  # The tag and line of each call that uses the rows' ranks.
        self.opaque: list[Line | None] = []  # Where rows may be combined in a way that cannot be followed.
        self.leaves_torch = False  # Whether rows leave torch.
        self.read_outside: dict[str, Line | None] = {}  # Each entry that leaves torch in any form, and where.
        self.order: Tensor | None = None  # The order into which the model sorts its rows, if it does.
        self.dry_run = DryRun(self.watching(rows.fitted))
        self._finish()

    def see(self, call: Call) -> Any:
        operands, tracer = call.operands, self.run.tracer
        result = call.run()
        shapes, results = Shapes.of(call, result), results_of(call, result)
        axes, has_rows = self._row_axes.of(call, shapes, results, self._doubled.shapes.get(call.key))
        self._follow_out_of_torch(call, result, axes)
        if not results:
            return result
        counts = (self._rows.fitted.entries[name].value for name in self._rows.counts)
        if folds_by_count(call, shapes, self._doubled.shapes.get(call.key), list(counts)):
            self._blocks[len(results[0])] = _OTHER_BLOCK_LENGTH
        if call.name == ODE_ARGUMENT and self._restarts(call):
            return result
        if in_loop := bool(tracer.loops(results)):
            self._in_loops.add(call.site)
        saved = None if in_loop else self._summary(call, result, shapes, axes, has_rows)
        # A solver also calls f before its loop, for the slope of the first step.
        spreads = has_rows or in_loop or bool(tracer.open_loops) or (call.name != ODE_ARGUMENT and is_in_an_ode())
        saved = saved or FittedCall(self._frozen_operands(call, results, axes, spreads))
        is_summary = bool(saved.result or saved.summary)
        last_is_external = any(is_external(self, each) for each in operands[-1:])
        self._roles.follow(call, results, axes, has_rows, is_summary, last_is_external)
        self._follow_row_order(call, results, axes, has_rows)
        self._follow_picks(call, result, axes, has_rows, saved)
        self._totals.follow(tracer, call, results)
        self.levels.follow_totals(call, results)
        if is_summary and any(axes):
            self._classify_summary(call, results, saved, axes)
        elif not (is_summary or in_loop):
            self.levels.follow(call, result, axes, has_rows)
        self._doubt_the_blocks(saved, [each.value for each in saved.operands.values() if isinstance(each, FittedValue)])
        if is_pick(call) and any(axes) and not has_rows and not tracer.is_traced(results[0]):
            saved.fallback = self.marks.save(results[0])
        if saved.operands or saved.fallback or is_summary:
            self.fitted_calls[call.site][call.visit] = saved
            self.marks.tag_results(call, results)
        if has_rows:
            without_rows = [each for each, own in zip(operands, axes, strict=True) if not own]
            self.broadcast |= {self.marks.tag(call.site), *tracer.origins(without_rows)}
            self.levels.follow_masks(operands, without_rows)
        return result

    def _follow_out_of_torch(self, call: Call, result: Any, axes: Axes) -> None:
        """Records the values that the call hands to Python or NumPy."""
        if call.name in _LEAVES_TORCH and any(axes):
            self.opaque.append(current_line())
            self.leaves_torch = True
        if isinstance(result, float):
            self.marks.follow_number(call, result)
        if call.name in _LEAVES_TORCH or (call.name in ("item", "float", "int") and not results_of(call, result)):
            self._picks.follow_out_of_torch(call, result)
            for name in data_names(self.run.tracer, call.operands[0]):
                self.read_outside.setdefault(name, current_line())

    def _restarts(self, call: Call) -> bool:
        """An ODE whose `y0` is a row's value is a recurrence, which starts again at the first new row."""
        if call.func is torch.as_tensor and not call.kwargs:
            picked = [each for each in call.operands if self._roles.of(each) is Role.PICKED]
            self._starts_from_a_row = not all(map(self._picks.are_repeated_values, picked))
        return self._starts_from_a_row

    def _follow_picks(self, call: Call, result: Any, axes: Axes, has_rows: bool, saved: FittedCall) -> None:
        tracer, results = self.run.tracer, results_of(call, result)
        if self._roles.of(results[0]) is Role.PICKED and not has_rows:
            if not (is_pick(call) and any(axes)):
                self._picks.pass_on(call, results)
            elif isinstance(result, Tensor) and self.marks.can_save(results):
                self._picks.add(tracer, call, result, axes)
            elif axes[0] and not tracer.loops(results):
                self._picks.add_unsaved(tracer, call, axes)
        if tracer.open_loops:
            self._picks.follow_into_a_loop([x for x in call.operands if tracer.is_traced(x) and not tracer.loops(x)])
        if has_rows or saved.operands:
            self._picks.follow(tracer, call, results[0], axes, saved.operands)
        if is_cumulative(call, axes) or self._picks.accumulates(call):
            self.marks.add_origins(call, results, {CUMULATIVE})
        elif tracer.loops(results) and not is_in_an_ode():
            self.marks.add_origins(call, results, {SCANNED})

    def _classify_summary(self, call: Call, results: list[Tensor], saved: FittedCall, axes: Axes) -> None:
        """Records why a summary might not be frozen after all: as a normalising total, or as a repeated value."""
        if any(fitted.snapshot for fitted in saved.result or saved.summary or ()):
            self._totals.add(self.run.tracer, call, results, axes)
        else:
            saved.constant = constant_column(call, axes)
        if saved.result:
            self._mark_repeated_values(call, saved, axes)
        of_a_panel = any(
            own and each.dim() > 1 for each, own in zip(call.operands, axes, strict=True) if torch.is_tensor(each)
        )
        if of_a_panel and not saved.repeated_value:
            self._doubt_the_blocks(saved, results[:1])

    def _doubt_the_blocks(self, saved: FittedCall, frozen: list[Tensor]) -> None:
        """Marks the call as ambiguous if what it freezes has an element for each block."""
        for blocks in self._blocks.keys() & {extent for each in frozen for extent in each.shape}:
            saved.ambiguity = Ambiguity(self._blocks[blocks], current_line())

    def _mark_repeated_values(self, call: Call, saved: FittedCall, axes: Axes) -> None:
        """Marks a summary that only passes on a value that is the same in every row, or in all of a group's."""
        assert saved.result
        if call.name in ("getitem", "index_select") and axes[0] and not any(axes[1:]):
            if (extent := call.operands[0].shape[axes[0][0]]) > 1 and picks_alike(call, axes):
                saved.repeated_value = RepeatedValue(saved.result[0], axes, extent)
            else:
                self._gathered.append((call, saved, data_names(self.run.tracer, call.operands[0]), current_line()))
        elif (written := written_alike(call, axes)) is not None:
            saved.repeated_value = RepeatedValue(saved.result[0], axes, 0, written)
            if int(written.sum()) == tensors_in(call.operands)[-1].numel():  # Each row has a cell of its own.
                saved.ambiguity = Ambiguity(_FITTED_CELLS, current_line())

    @property
    def unsaved_picks(self) -> list[UnsavedPick]:
        return self._picks.unsaved

    @property
    def maybe_combined(self) -> dict[str, Line | None]:
        """The entries whose elements the model may combine unseen, each with the line."""
        return self.levels.maybe_combined | self.read_outside

    def _finish(self) -> None:
        """Makes the decisions that need the whole run."""
        observed = [each.tensors for each in self.dry_run.statements.values() if each.kind is StatementKind.OBSERVATION]
        self.levels.finish(self.fitted_calls, lambda: self.broadcast | self.run.tracer.origins(observed))
        for by_visit in self.fitted_calls.values():  # One group's rows may agree by chance, so every visit must agree.
            always_repeated = all(each.repeated_value for each in by_visit.values())
            always_constant = all(each.constant for each in by_visit.values())
            for saved in by_visit.values():
                saved.repeated_value = saved.repeated_value if always_repeated else None
                saved.constant = saved.constant if always_constant else None
        self._picks.finish(self.fitted_calls)
        events = [self.dry_run.statements[name].tensors for name in self.single_events]
        self._totals.finish(self.fitted_calls, self.marks.tag, self.run.tracer.origins(events) if events else ())
        self._finish_loops()

    @property
    def single_events(self) -> list[str]:
        """The observations whose classes are the rows, as in a multinomial with a count in each."""
        doubled = self._doubled.dry_run.statements
        statements = self.dry_run.statements.items()
        return [name for name, each in statements if each.classes != doubled.get(name, each).classes]

    def flag_unused_predictors(self, predictors: Collection[str], unused: Callable[[], Collection[str]]) -> None:
        """Marks a pick as ambiguous if its columns among `predictors` would be `unused` once it is frozen."""
        self._picks.flag_unused_predictors(self.fitted_calls, predictors, unused)
        for call, saved, names, line in self._gathered:
            columns = set(names) & set(predictors)
            if columns and self.marks.tag(call.site) in self.broadcast and columns <= set(unused()):
                saved.ambiguity = only_picked(columns, line)

    def _summary(self, call: Call, result: Any, shapes: Shapes, axes: Axes, has_rows: bool) -> FittedCall | None:
        """What to save if the call is a summary, or has a row formula. Otherwise None."""
        results = results_of(call, result)
        first = self._roles.of(call.operands[0]) if call.operands else None
        formula = ROW_FORMULAS.get(call.name)
        if formula and (axes[0] or has_rows) and (summary := formula.summary(call, result, axes[0])):
            return FittedCall(summary=list(map(self.marks.save, summary))) if self.marks.can_save(summary) else None
        if has_rows or call.name in _TAKES_ONLY_A_TYPE or not self.marks.can_save(results):
            return None
        in_new_context = self._in_new_context.shapes.get(call.key, shapes) if self._in_new_context else shapes
        is_by_level = self._grows(shapes.results, in_new_context.results)
        reads_levels = self._grows(shapes.operands, in_new_context.operands)
        over_levels = reads_levels and not is_by_level and call.name != "getitem"
        if not (any(axes) or over_levels or (first is Role.DISTINCT and call.name in REDUCTIONS)):
            return None
        if is_pick(call) or is_count(call, results) or (first is Role.BLANKS and call.name in ("any", "all")):
            return None
        container = result if isinstance(result, tuple | list) else None
        return FittedCall(result=list(map(self.marks.save, results)), container=container, is_by_level=is_by_level)

    def _grows(self, shapes: Collection[Any], others: Collection[Any]) -> bool:
        """Whether an axis of one of `shapes` runs over levels, and has gained new ones in `others`."""
        pairs = zip(shapes, others, strict=False)
        return any(not self._rows.level_growth.isdisjoint(zip(a or (), b or (), strict=False)) for a, b in pairs)

    def _frozen_operands(self, call: Call, results: list[Tensor], axes: Axes, spreads: bool) -> dict[int, Any]:
        """The operands that must keep their fitted values, by position. `spreads` says that the result has rows."""
        tracer, found = self.run.tracer, {}
        is_real = results[0].is_floating_point()
        for number, each in enumerate(call.operands):
            role = self._roles.of(each)
            if each is call.target or not self.marks.can_save(tensors_in(each)) or tracer.loops(each):
                continue
            if axes[number]:
                is_fixed = role is Role.SORTED and (call.name, number) in (("searchsorted", 0), ("bucketize", 1))
            elif role is Role.PICKED:
                by_position = call.name == "where" and is_external(self, call.operands[0])
                is_fixed = call.name == ODE_ARGUMENT or (spreads and call.name not in _JOINS and not by_position)
            elif role is Role.COUNT and is_real and not spreads:
                is_fixed = True
            elif role is Role.COUNT or isinstance(each, int):
                from_rows = spreads and any(origin.kind == "data" for origin in tracer.origins(results))
                is_fixed = call.name in ARITHMETIC and (is_real or from_rows) and bool(role or is_external(self, each))
            else:
                is_size = call.name == "arange" or (isinstance(each, np.integer) and call.name not in ARITHMETIC)
                is_fixed = is_external(self, each) and not is_size
            if is_fixed and (role or not self._follows_the_context(call, number)):
                found[number] = self.marks.save(each) if role else copied(each)
        return found

    def _follows_the_context(self, call: Call, number: int) -> bool:
        """Whether the operand follows an entry that has no rows, and that the new data change."""
        if not (self._in_new_context and self._rows.changed_context):
            return False
        others = self._in_new_context.values.get(call.key, [])
        return number >= len(others) or not are_equal(others[number], call.operands[number])

    def _follow_row_order(self, call: Call, results: list[Tensor], axes: Axes, has_rows: bool) -> None:
        """Records the ranks, sorts and pairs of rows that `check_rows_alone` must know of."""
        is_fixed = not self.run.tracer.is_traced(results[-1])
        if self._roles.takes_ranks(call, results):
            self.ranks[self.marks.tag(call.site)] = current_line()
            self.marks.tag_results(call, results)
        if sorts_rows(call, axes) and self.order is None and results[-1].dim() == 1 and is_fixed:
            self.order = copied(results[-1])
        if has_rows and is_fixed and max(map(len, axes), default=0) > 1 and results[0].dim() < 2:  # Rows meet in pairs.
            self.opaque.append(current_line())

    def _finish_loops(self) -> None:
        """A call site that is visited once for each row is not frozen, unless it is the same summary every time."""
        for call_site, by_visit in list(self.fitted_calls.items()):
            follows_rows = self._doubled.visits[call_site] > self.visits[call_site]
            if call_site in self._in_loops:
                self.fitted_calls[call_site] = {
                    visit: dataclasses.replace(each, result=None) for visit, each in by_visit.items()
                }
            if follows_rows:
                first = by_visit.get(0, FittedCall())
                is_always_saved = len(by_visit) == self.visits[call_site]
                is_one = is_always_saved and all(_is_same(first, each) for each in by_visit.values())
                self.fitted_calls[call_site] = defaultdict(lambda first=first: first) if is_one else {}  # type: ignore[misc]


def _is_same(one: FittedCall, other: FittedCall) -> bool:
    if one.result is None or other.result is None:
        return False
    return all(are_equal(a.value, b.value) for a, b in zip(one.result, other.result, strict=True))
