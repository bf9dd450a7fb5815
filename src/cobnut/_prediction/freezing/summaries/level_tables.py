"""Follows the arrays that have a value for each level, such as a predictor `u` that the rows take as `u[group]`.

Their reductions are frozen, as a column's are. A share among the levels is not, since it must add up to 1. Any other
way of combining the levels is noted, for `first_to_combine_levels` to test if the array has changed.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._model.origins import Origin, data_names
from cobnut._prediction.freezing.calls import Axes, Call, CallSite
from cobnut._prediction.freezing.fitted_calls import Ambiguity, FittedCall, FittedCalls
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.normalising_totals import Totals
from cobnut._prediction.freezing.shapes import results_of
from cobnut._prediction.freezing.summaries.marks import Marks
from cobnut._prediction.freezing.summaries.row_axes import REDUCTIONS, keeps_the_first_axis
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import is_view, untraced

Table = tuple[str, int]
"""An entry of the data behind an array, and the array's length."""

_INDEXES = {"getitem", "index_select", "gather", "take", "repeat_interleave"}
_READS_EVERY_LEVEL = {"sort", "argsort", "normalize", "softmax", "log_softmax"}
_POOLS_BY_INDEX = {"index_add", "index_reduce", "scatter_add", "scatter_reduce", "bincount"}

_PERHAPS_LEVELS = (
    "The model sums up an array that has changed, and that seems to have a value for each level, though the rows do "
    "not index it. For the fitted summary, index the result, as in (u - u.mean())[group], or use m.constant. For the "
    "new one, give the summary as an entry of the data."
)


class _Combination(NamedTuple):
    """A call that combines the elements of some arrays."""

    site: CallSite
    tables: set[Table]
    line: Line | None


class LevelTables:
    def __init__(self, rows: FittedRows, marks: Marks) -> None:
        self._rows, self._marks = rows, marks
        self._level_counts = rows.level_counts  # Computed here, before the tracer watches.
        self._indexed: set[Table] = set()  # Those that the rows index.
        self._selected: set[Table] = set()  # Those that meet a mask, as in `(g == j) * u[j]`.
        self._mixed: dict[Table, Line | None] = {}  # Those that may be combined without freezing, as in `u - u[0]`.
        self._reductions: list[tuple[_Combination, int, FittedCall]] = []  # Each with its visit.
        # The rest of the run tells which of these make shares. Each says if its result is a view, which takes no tag.
        self._with_parameters: list[tuple[_Combination, bool]] = []
        self._totals = Totals(())
        self.lengths: set[int] = set()  # Of the arrays that the rows index.

    @property
    def maybe_combined(self) -> dict[str, Line | None]:
        """The entries whose levels torch may combine in a way that is not frozen, each with the line."""
        of_levels = self._indexed | self._selected
        return {table[0]: line for table, line in self._mixed.items() if table in of_levels}

    def follow(self, call: Call, result: Any, axes: Axes, has_rows: bool) -> None:
        """For a call that is no summary of the rows."""
        results = results_of(call, result)
        by_indicators = call.name in ("matmul", "mv", "mm") and axes[:2] == [[0], []] and _is_one_hot(call.operands[0])
        table = call.operands[by_indicators] if call.operands else None
        if not any(axes) and (call.name in _POOLS_BY_INDEX or not results[0].dim()):
            self._note_mixed(call, results, tensors_in(call.operands[1:]))  # As `u` in `weights @ u`.
        if not isinstance(table, Tensor) or not table.dim() or axes[by_indicators]:
            return
        if by_indicators or (call.name in _INDEXES and has_rows):
            self._indexed |= self._tables(table)
            self.lengths.add(len(table))
        elif call.name in REDUCTIONS and self._tables(table) and not has_rows and self._marks.can_save(results):
            self._follow_reduction(call, result, table)
        elif call.name in _READS_EVERY_LEVEL or not results[0].dim():
            self._note_mixed(call, results, [table])

    def follow_totals(self, call: Call, results: list[Tensor]) -> None:
        """For every call, since any may divide by a total."""
        self._totals.follow(self._marks.tracer, call, results)

    def follow_masks(self, operands: list[Any], without_rows: list[Any]) -> None:
        """Records the data that a mask of some levels' rows hands to those rows."""
        tracer, counts = self._marks.tracer, self._level_counts
        masks = [each for each in tensors_in(operands) if each.dtype == torch.bool]
        for column in (name for mask in masks for name in data_names(tracer, mask) if name in counts):
            tables = (name for each in tensors_in(without_rows) for name in data_names(tracer, each))
            self._selected |= {(name, counts[column]) for name in tables}

    def _tables(self, array: Tensor) -> set[Table]:
        return {(name, len(array)) for name in data_names(self._marks.tracer, array)} if array.dim() else set()

    def _follow_reduction(self, call: Call, result: Any, table: Tensor) -> None:
        results = results_of(call, result)
        if keeps_the_first_axis(call, tuple(table.shape)):
            return
        if self._marks.tracer.is_traced(table) and call.name in ("sum", "logsumexp"):
            self._note_mixed(call, results, [table])
            return
        container = result if isinstance(result, tuple | list) else None
        saved = FittedCall(result=list(map(self._marks.save, results)), container=container)
        self._reductions.append((_Combination(call.site, self._tables(table), current_line()), call.visit, saved))
        self._marks.tag_results(call, results)

    def _note_mixed(self, call: Call, results: list[Tensor], arrays: list[Tensor]) -> None:
        tracer = self._marks.tracer
        tables: set[Table] = set()
        for array in arrays:
            if tracer.is_traced(array):
                tables |= self._tables(array)
            else:
                self._mixed = dict.fromkeys(self._tables(array), current_line()) | self._mixed
        if tables:
            self._totals.add(tracer, call, results, [[] for _ in call.operands])
            self._with_parameters.append((_Combination(call.site, tables, current_line()), is_view(results[0])))
            self._marks.tag_results(call, results)

    def finish(self, fitted_calls: FittedCalls, origins_of_rows: Callable[[], Collection[Origin]]) -> None:
        """Freezes the summaries of the arrays that the rows index. Those of another array as long are ambiguous."""
        in_rows = origins_of_rows() if self._reductions or self._with_parameters else ()
        shares = self._totals.shares(self._marks.tag)
        for (site, tables, line), is_untagged in self._with_parameters:
            if (is_untagged or self._marks.tag(site) in in_rows) and site not in shares:
                self._mixed = dict.fromkeys(tables, line) | self._mixed
        for (site, tables, line), visit, saved in self._reductions:
            assert saved.result
            is_indexed, may_be_a_size = bool(tables & self._indexed), not saved.result[0].value.is_floating_point()
            if (may_be_a_size or not is_indexed) and self._marks.tag(site) not in in_rows:
                continue
            if not is_indexed:
                names = {
                    name for name, length in tables if length in {*self._level_counts.values(), *self._rows.widths}
                }
                if names.isdisjoint(self._rows.changed_context):
                    continue
                saved.ambiguity = Ambiguity(_PERHAPS_LEVELS, line)
            fitted_calls[site][visit] = saved


def _is_one_hot(matrix: Tensor) -> bool:
    with untraced():
        return matrix.dim() == 2 and bool(((matrix == 0) | (matrix == 1)).all() and (matrix.sum(1) == 1).all())
