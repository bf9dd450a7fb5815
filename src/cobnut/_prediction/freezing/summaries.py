"""Learns what a model computes across its rows, by running it again on the data of the fit.

A call *summarises* if an operand has rows and its result has none. That takes no list of functions: `mean`, `quantile`,
`index_add` and `X.T @ X` all do, and `X.sum(1)` and `cumsum` do not. What leaves torch, as `len(x)` or through NumPy,
is known where it comes back: as an operand that has no rows and no origin.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.origins import Origin, data_names
from cobnut._prediction.freezing.calls import ODE_ARGUMENT, Call, CallWatcher, Place, is_in_an_ode
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.kinds import ARITHMETIC, PICKS, Kind, Kinds, is_count, is_pick, sorts_rows
from cobnut._prediction.freezing.notes import Doubt, Kept, Note, Notes, Setting
from cobnut._prediction.freezing.picks import RUNNING, SCANNED, Picks, only_picked, runs_down_the_rows
from cobnut._prediction.freezing.row_formulas import ROW_FORMULAS
from cobnut._prediction.freezing.settings import constant_column, picks_alike, written_alike
from cobnut._prediction.freezing.shapes import Shapes, Survey, are_equal, changed_axes, copied, is_foreign, results_of
from cobnut._prediction.freezing.totals import Totals
from cobnut._prediction.replay.rehearsal import Rehearsal
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import untraced

_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "setitem", "diff", "pad"}
_TAKES_ONLY_A_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "type_as", "to"}
_READS_OUT = {"numpy", "array", "tolist", "dlpack"}
_REDUCTIONS = {
    "mean", "nanmean", "sum", "nansum", "std", "var", "std_mean", "var_mean", "min", "max", "amin", "amax", "aminmax",
    "median", "nanmedian", "quantile", "nanquantile", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp",
}  # fmt: skip
_CONTRACTIONS = {"matmul", "rmatmul", "mm", "mv", "dot", "einsum", "cov", "index_add", "scatter_add", "bincount"}

_CELLS = (
    "The model spreads its rows over a table, and reads cells that only the fitted rows fill. Those may be meant to "
    "keep their fitted values, or to be empty. For the former, give those rows again. For the latter, give the new "
    "rows groups of their own."
)


class Summaries(CallWatcher):
    def __init__(self, rows: FittedRows, doubled: Survey, resettled: Survey | None) -> None:
        """The surveys are of every row twice, and of `rows.in_new_setting` if that differs from the fit's."""
        super().__init__()
        self._rows, self._doubled, self._resettled = rows, doubled, resettled
        self._kinds, self._picks, self._totals = Kinds(), Picks(self._keep), Totals(rows.lengths)
        self._gathered: list[tuple[Call, Note, list[str], Line | None]] = []  # Picks by an index, with their columns.
        self._over_levels: list[tuple[Call, Note, set[tuple[str, int]]]] = []  # If the rows turn out to index those.
        self._indexed: set[tuple[str, int]] = set()  # The data behind each table that the rows index, and its length.
        self._tags: dict[Place, Origin] = {}
        self._read_out: dict[float, frozenset[Origin]] = {}
        self._in_loops: set[Place] = set()
        self._starts_from_a_row = False  # Of the latest ODE.
        self.notes: Notes = defaultdict(dict)
        self.spread: set[Origin] = set()  # Whatever has been broadcast to the rows.
        self.ranks: dict[Origin, Line | None] = {}
        self.opaque: list[Line | None] = []  # Where rows may meet in a way that cannot be followed.
        self.reads_out = False  # Whether rows leave torch.
        self.order: Tensor | None = None  # Into which the model sorts its rows.
        self.rehearsal = Rehearsal(self.watching(rows.fitted))
        self._settle()

    def tag(self, place: Place) -> Origin:
        """Is among the origins of whatever has been computed from that place's notes."""
        return self._tags.setdefault(place, Origin("call", str(len(self._tags))))

    def see(self, call: Call) -> Any:
        operands, tracer = call.operands, self.run.tracer
        result = call.run()
        shapes, results = Shapes.of(call, result), results_of(call, result)
        axes, has_rows = self._row_axes(call, shapes)
        if call.name in _READS_OUT and any(axes):
            self.opaque.append(current_line())
            self.reads_out = True
        if isinstance(result, float):
            self._read_out[result] = frozenset(each for each in tracer.origins(operands) if each.kind == "call")
        if call.name in _READS_OUT or (call.name in ("item", "float", "int") and not results):
            self._picks.read_out(call, result)
        if not results:
            return result
        if call.name == ODE_ARGUMENT and self._restarts(call):
            return result
        if in_loop := bool(tracer.loops(results)):
            self._in_loops.add(call.place)
        note = None if in_loop else self._summary(call, result, shapes, axes, has_rows)
        note = note or Note(self._fixed_operands(call, results, axes, has_rows or in_loop))
        is_kept = bool(note.result or note.summary)
        self._kinds.follow(
            call, results, axes, has_rows, is_kept, any(is_foreign(self, each) for each in operands[-1:])
        )
        self._note_doubts(call, results, axes, has_rows)
        self._follow_picks(call, result, axes, has_rows, note)
        self._totals.follow(tracer, call, results)
        if is_kept and any(axes):
            self._qualify(call, results, note, axes)
        elif not (is_kept or in_loop):
            self._follow_levels(call, result, axes, has_rows)
        if is_pick(call) and any(axes) and not has_rows and not tracer.is_traced(results[0]):
            note.spare = self._keep(results[0])
        if note.operands or note.spare or is_kept:
            self.notes[call.place][call.turn] = note
            self._mark(call, results)
        if has_rows:
            without_rows = [each for each, own in zip(operands, axes, strict=True) if not own]
            self.spread |= {self.tag(call.place), *tracer.origins(without_rows)}
        return result

    def _restarts(self, call: Call) -> bool:
        """An ODE whose `y0` is a row's value is a recurrence, which starts at the first of the rows at hand."""
        if call.func is torch.as_tensor and not call.kwargs:
            picked = [each for each in call.operands if self._kinds.of(each) is Kind.PICKED]
            self._starts_from_a_row = not all(map(self._picks.are_settings, picked))
        return self._starts_from_a_row

    def _follow_picks(self, call: Call, result: Any, axes: list[list[int]], has_rows: bool, note: Note) -> None:
        tracer, results = self.run.tracer, results_of(call, result)
        if self._kinds.of(results[0]) is Kind.PICKED and not has_rows:
            if not (is_pick(call) and any(axes)):
                self._picks.add_others(call, results)
            elif isinstance(result, Tensor) and self._can_keep(results):
                self._picks.add(tracer, call, result, axes)
        if has_rows or note.operands:
            self._picks.follow(tracer, call, results[0], axes, note.operands)
        if runs_down_the_rows(call, axes) or self._picks.accumulates(call):
            self._add_origins(call, results, {RUNNING})
        elif tracer.loops(results) and not is_in_an_ode():
            self._add_origins(call, results, {SCANNED})

    def _qualify(self, call: Call, results: list[Tensor], note: Note, axes: list[list[int]]) -> None:
        """Of a summary of rows, which may yet prove to be of the rows at hand."""
        if any(kept.snapshot for kept in note.result or note.summary or ()):
            self._totals.add(self.run.tracer, call, results, axes)
        else:
            note.constant = constant_column(call, axes)
        if note.result:
            self._note_settings(call, note, axes)

    def _note_settings(self, call: Call, note: Note, axes: list[list[int]]) -> None:
        """Of a call that summarises, and may only hand on what is the same in every row, or in each group's."""
        assert note.result
        if call.name in ("getitem", "index_select") and axes[0] and not any(axes[1:]):
            if (extent := call.operands[0].shape[axes[0][0]]) > 1 and picks_alike(call, axes):
                note.setting = Setting(note.result[0], axes, extent)
            else:
                self._gathered.append((call, note, data_names(self.run.tracer, call.operands[0]), current_line()))
        elif (written := written_alike(call, axes)) is not None:
            note.setting = Setting(note.result[0], axes, 0, written)
            if int(written.sum()) == tensors_in(call.operands)[-1].numel():  # Each row has a cell of its own.
                note.doubt = Doubt(_CELLS, current_line())

    def _follow_levels(self, call: Call, result: Any, axes: list[list[int]], has_rows: bool) -> None:
        """A predictor with a value for each level is summed up as a column is. A share among the levels is not."""
        tracer, table = self.run.tracer, call.operands[0] if call.operands else None
        if not isinstance(table, Tensor) or not table.dim() or axes[0]:
            return
        names = {(name, len(table)) for name in data_names(tracer, table)}
        if call.name in ("getitem", "index_select", "gather", "take") and has_rows:
            self._indexed |= names
        elif (
            call.name in _REDUCTIONS and names and not has_rows and self._can_keep(results := results_of(call, result))
        ):
            is_share = tracer.is_traced(table) and call.name in ("sum", "logsumexp")
            is_size = not results[0].is_floating_point()
            if not (is_share or is_size or _keeps_the_first_axis(call, tuple(table.shape))):
                container = result if isinstance(result, tuple | list) else None
                self._over_levels.append(
                    (call, Note(result=list(map(self._keep, results)), container=container), names)
                )
                self._mark(call, results)

    def _settle(self) -> None:
        for call, note, names in self._over_levels:
            if names & self._indexed:
                self.notes[call.place][call.turn] = note
        for notes in self.notes.values():  # One group's rows may agree by chance.
            settings, constants = (
                all(getattr(each, key) for each in notes.values()) for key in ("setting", "constant")
            )
            for note in notes.values():
                note.setting, note.constant = note.setting if settings else None, note.constant if constants else None
        self._picks.settle(self.notes)
        events = [self.rehearsal.statements[name].tensors for name in self.single_events]
        self._totals.settle(self.notes, self.tag, self.run.tracer.origins(events) if events else ())
        self._settle_loops()

    @property
    def single_events(self) -> list[str]:
        """The observations whose classes are the rows, as in a multinomial with a count in each."""
        doubled = self._doubled.rehearsal.statements
        statements = self.rehearsal.statements.items()
        return [name for name, each in statements if each.classes != doubled.get(name, each).classes]

    def doubt_unused(self, amounts: Collection[str], unused: Callable[[], Collection[str]]) -> None:
        """`unused` gives those of the predictors `amounts` that reach the rows only by what keeps its fitted value."""
        self._picks.doubt_unused(self.notes, amounts, unused)
        for call, note, names, line in self._gathered:
            columns = set(names) & set(amounts)
            if columns and self.tag(call.place) in self.spread and columns <= set(unused()):
                note.doubt = only_picked(columns, line)

    def _row_axes(self, call: Call, shapes: Shapes) -> tuple[list[list[int]], bool]:
        """Those of each operand, and whether a result has any."""
        if (doubled := self._doubled.shapes.get(call.key)) is None:
            return self._guessed_axes(call, shapes)
        if len(doubled.operands) != len(shapes.operands):  # A list with an item for each row.
            return [[0] for _ in shapes.operands], True
        has_rows = doubled.results != shapes.results or all(0 in shape for shape in shapes.results)
        return list(map(changed_axes, shapes.operands, doubled.operands)), has_rows

    def _guessed_axes(self, call: Call, shapes: Shapes) -> tuple[list[list[int]], bool]:
        """The model fails on more rows before it gets here, so only their number can tell. Rows that are folded into a
        panel lie along its first axis, as they do after `view(-1, T)`."""

        def along(shape: tuple[int, ...] | None) -> list[int]:
            if found := [axis for axis, extent in enumerate(shape or ()) if extent in self._rows.lengths]:
                return found
            return [0] if shape and shape[0] > 1 and math.prod(shape[:2]) in self._rows.lengths else []

        axes, in_results = list(map(along, shapes.operands)), any(map(along, shapes.results))
        if call.name in _CONTRACTIONS:
            keeps_the_first = any(each[:1] == (shapes.operands[0] or ())[:1] for each in shapes.results)
            return axes, in_results or (axes[0] == [0] and keeps_the_first)
        if call.name not in {*_REDUCTIONS, *PICKS, ODE_ARGUMENT} or not (first := shapes.operands[0]):
            return axes, any(axes) or in_results
        if call.name in _REDUCTIONS and axes[0] == [0] and first[0] not in self._rows.lengths:
            return axes, _keeps_the_first_axis(call, first)
        shrinks = all(len(each) < len(first) or 1 in each for each in shapes.results)
        return axes, in_results or (any(axes) and not shrinks)

    def _summary(self, call: Call, result: Any, shapes: Shapes, axes: list[list[int]], has_rows: bool) -> Note | None:
        results, first = results_of(call, result), self._kinds.of(call.operands[0]) if call.operands else None
        formula = ROW_FORMULAS.get(call.name)
        if formula and (axes[0] or has_rows) and (summary := formula.summary(call, result, axes[0])):
            return Note(summary=list(map(self._keep, summary))) if self._can_keep(summary) else None
        if has_rows or call.name in _TAKES_ONLY_A_TYPE or not self._can_keep(results):
            return None
        resettled = self._resettled.shapes.get(call.key, shapes) if self._resettled else shapes
        is_by_level = self._grows(shapes.results, resettled.results)
        over_levels = self._grows(shapes.operands, resettled.operands) and not is_by_level and call.name != "getitem"
        if not (any(axes) or over_levels or (first is Kind.DISTINCT and call.name in _REDUCTIONS)):
            return None
        if is_pick(call) or is_count(call, results) or (first is Kind.BLANKS and call.name in ("any", "all")):
            return None
        container = result if isinstance(result, tuple | list) else None
        return Note(result=list(map(self._keep, results)), container=container, is_by_level=is_by_level)

    def _grows(self, shapes: Collection[Any], others: Collection[Any]) -> bool:
        """Whether an axis of any is one of levels, and has more of them in the other."""
        pairs = zip(shapes, others, strict=False)
        return any(not self._rows.growths.isdisjoint(zip(a or (), b or (), strict=False)) for a, b in pairs)

    def _fixed_operands(
        self, call: Call, results: list[Tensor], axes: list[list[int]], spreads: bool
    ) -> dict[int, Any]:
        tracer, found = self.run.tracer, {}
        is_amount = results[0].is_floating_point()
        for number, each in enumerate(call.operands):
            kind = self._kinds.of(each)
            if each is call.target or not self._can_keep(tensors_in(each)) or tracer.loops(each):
                continue
            if axes[number]:
                is_fixed = kind is Kind.SORTED and (call.name, number) in (("searchsorted", 0), ("bucketize", 1))
            elif kind is Kind.PICKED:
                by_position = call.name == "where" and is_foreign(self, call.operands[0])
                is_fixed = call.name == ODE_ARGUMENT or (spreads and call.name not in _JOINS and not by_position)
            elif kind is Kind.COUNT and is_amount and not spreads:
                is_fixed = True
            elif kind is Kind.COUNT or isinstance(each, int):
                from_rows = spreads and any(origin.kind == "data" for origin in tracer.origins(results))
                is_fixed = call.name in ARITHMETIC and (is_amount or from_rows) and bool(kind or is_foreign(self, each))
            else:
                is_size = call.name == "arange" or (isinstance(each, np.integer) and call.name not in ARITHMETIC)
                is_fixed = is_foreign(self, each) and not is_size
            if is_fixed and (kind or not self._is_a_setting(call, number)):
                found[number] = self._keep(each) if kind else copied(each)
        return found

    def _is_a_setting(self, call: Call, number: int) -> bool:
        """Whether the operand follows an entry that has no rows, and that the new data change."""
        if not (self._resettled and self._rows.changed_settings):
            return False
        others = self._resettled.values.get(call.key, [])
        return number >= len(others) or not are_equal(others[number], call.operands[number])

    def _note_doubts(self, call: Call, results: list[Tensor], axes: list[list[int]], has_rows: bool) -> None:
        """What the replay of some rows alone must know."""
        is_fixed = not self.run.tracer.is_traced(results[-1])
        if self._kinds.takes_ranks(call, results):
            self.ranks[self.tag(call.place)] = current_line()
            self._mark(call, results)
        if sorts_rows(call, axes) and self.order is None and results[-1].dim() == 1 and is_fixed:
            self.order = copied(results[-1])
        if has_rows and is_fixed and max(map(len, axes), default=0) > 1 and results[0].dim() < 2:  # Rows meet in pairs.
            self.opaque.append(current_line())

    def _can_keep(self, tensors: list[Tensor]) -> bool:
        """A loop's step is traced several times, and each must give the same graph."""
        return not (self.run.tracer.open_loops and any(map(self.run.tracer.is_traced, tensors)))

    def _keep(self, tensor: Tensor) -> Kept:
        tracer = self.run.tracer
        return Kept(
            copied(tensor), Snapshot(tracer, tensor) if tracer.is_traced(tensor) else None, self.run.codes.find(tensor)
        )

    def _mark(self, call: Call, results: list[Tensor]) -> None:
        numbers = [each for each in call.operands if isinstance(each, float)]
        self._add_origins(
            call, results, {self.tag(call.place)}.union(*(self._read_out.get(each, ()) for each in numbers))
        )

    def _add_origins(self, call: Call, results: list[Tensor], tags: set[Origin]) -> None:
        with untraced():
            for each in results:
                if each is call.target or not each._is_view():
                    self.run.tracer._storage(each).origins |= tags

    def _settle_loops(self) -> None:
        """A place that is reached once for each row has nothing to keep, unless it is the same summary every time."""
        for place, notes in list(self.notes.items()):
            follows_rows = self._doubled.turns[place] > self.turns[place]
            if place in self._in_loops:
                self.notes[place] = {turn: dataclasses.replace(each, result=None) for turn, each in notes.items()}
            if follows_rows:
                first = notes.get(0, Note())
                is_one = len(notes) == self.turns[place] and all(_is_same(first, each) for each in notes.values())
                self.notes[place] = defaultdict(lambda first=first: first) if is_one else {}  # type: ignore[misc]


def _keeps_the_first_axis(call: Call, shape: tuple[int, ...]) -> bool:
    """The extents of a square panel cannot tell, so the reduction is tried on a longer one."""
    with untraced():
        longer = call.with_operands({0: torch.ones(max(shape) + 1, *shape[1:], dtype=call.operands[0].dtype)})
        try:
            return any(max(shape) + 1 in each.shape for each in tensors_in(longer.run()))
        except RuntimeError:  # As in `torch.max(a, b)`, which reduces nothing.
            return True


def _is_same(one: Note, other: Note) -> bool:
    if one.result is None or other.result is None:
        return False
    return all(are_equal(a.value, b.value) for a, b in zip(one.result, other.result, strict=True))
