"""Everything that predictions for other data take from the fitted rows."""

import functools
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from torch import Tensor

from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin, data_names
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing import row_parameters
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.freezer import Freezer, Maxima
from cobnut._prediction.freezing.guard import check_other_path, check_rows_alone, check_settings_count, moved_rows
from cobnut._prediction.freezing.notes import Note, Notes
from cobnut._prediction.freezing.outside_torch import (
    check_imports,
    check_path,
    release_settings,
    without_loop_variables,
)
from cobnut._prediction.freezing.shapes import Survey, changed_axes, survey_twice
from cobnut._prediction.freezing.summaries import Summaries
from cobnut._prediction.replay.rehearsal import CANNOT_RUN, Rehearsal
from cobnut._prediction.replay.replay import Graphed, Results, rows_of
from cobnut._results.fit import Fit, observed_data, sample_shape
from cobnut._runtime import Target
from cobnut._support.source_lines import Line, located

T = TypeVar("T")


def _quietly() -> Any:
    return warnings.catch_warnings(action="ignore")


class FittedState:
    def __init__(self, fit: Fit, own: BoundModel, new: BoundModel) -> None:
        self._fit = fit
        with _quietly():
            self.rows = rows = FittedRows(fit, own, new)
            self._doubled = survey_twice(rows)
            resettled = Survey(rows.in_new_setting, True) if rows.growths or rows.changed_settings else None
            self._summaries = Summaries(rows, self._doubled, resettled)
        self._fitted = self._summaries.rehearsal
        self._notes = self._notes_to_keep()
        if self._summaries.reads_out:
            with _quietly():
                self._notes = without_loop_variables(rows, self._notes)
        with _quietly():
            self._summaries.doubt_unused(self._amounts, lambda: self._unused)
            if any(note.setting for note in self._every_note()):
                release_settings(rows, self._notes)
            self._freezer = Freezer(self._notes, self._further_groups())
        self.enlarged: dict[str, int] = {}  # The parameters that have grown with an index, each with that axis.

    def _every_note(self) -> list[Note]:
        return [note for notes in self._notes.values() for note in notes.values()]

    @property
    def _amounts(self) -> list[str]:
        """The predictors that are neither labels nor whole numbers, which may index."""
        columns = {name: self.rows.fitted.entries[name].value for name in self.rows.axes.keys() - self.rows.outcomes}
        return [name for name, each in columns.items() if isinstance(each, Tensor) and each.is_floating_point()]

    @functools.cached_property
    def _unused(self) -> set[str]:
        frozen = Rehearsal(Freezer(self._notes).watching(self.rows.fitted))
        tensors = [tensor for each in frozen.statements.values() for tensor in each.tensors]
        return set(self._amounts).difference(*(data_names(frozen.run.tracer, each) for each in tensors))

    def _further_groups(self) -> dict[Any, Tensor]:
        """The maxima that count the groups of a table that is of the rows at hand, and that size no parameter."""
        if not any(note.normalises or note.setting for note in self._every_note()):
            return {}

        def tables(maxima: dict[Any, Tensor]) -> Any:
            rehearsal = Rehearsal((freezer := Freezer(self._notes, maxima)).watching(self.rows.fitted))
            return None if self._resized(rehearsal) else freezer.tables

        Rehearsal((maxima := Maxima(self._notes)).watching(self.rows.new))
        before = tables({}) if maxima.risen else None
        return {key: value for key, value in maxima.risen.items() if tables({key: value}) not in (None, before)}

    def replayed(self, replay: Callable[[BoundModel], T], may_grow: bool = False) -> T:
        """What `replay` makes of one run of the model on the new data. With `may_grow`, so may a parameter whose size
        comes from the largest value of an index."""
        try:
            result = replay(self._freezer.watching(self.rows.new))
        except CANNOT_RUN as error:
            if self._freezer.unseen:
                raise self._freezer.unseen from error
            if may_grow and self._enlarge():
                return self.replayed(replay)
            if "out of range" in str(error):
                error.add_note(
                    "  A size that the model computes from its rows keeps its fitted value. cn.predict with "
                    'new_levels="sample" draws further elements of a parameter that is sized by dims= or by a max().'
                )
            raise
        if self._fitted.error:
            self._fitted.error.add_note("  This was on the fitted data, on which a prediction runs the model again.")
            raise self._fitted.error
        if self._freezer.unseen:
            with _quietly():
                widened = self._rehearse(self.rows.fitted)
            if widened.error or self._resized(widened) != self.enlarged or self._first_moved(widened, self._with_rows):
                raise self._freezer.unseen
        return result

    def _enlarge(self) -> bool:
        """Lets those maxima rise that size a parameter. The others are amounts, and keep their values."""

        def resized(maxima: dict[Any, Tensor]) -> dict[str, int]:
            return self._resized(Rehearsal(Freezer(self._notes, maxima).watching(self.rows.fitted)))

        with _quietly():
            Rehearsal((maxima := Maxima(self._notes)).watching(self.rows.new))
            sizes = {key: value for key, value in maxima.risen.items() if resized({key: value})}
            if sizes:
                self._freezer, self.enlarged = Freezer(self._notes, self._freezer.distinct | sizes), resized(sizes)
        return bool(sizes)

    def _resized(self, other: Rehearsal) -> dict[str, int]:
        """The parameters that have another shape than in the fit, each with the last axis that differs."""
        before = {name: each.shape for name, each in self._fitted.statements.items() if each.kind == "parameter"}
        axes = {name: changed_axes(before.get(name), each.shape) for name, each in other.statements.items()}
        return {name: changed[-1] for name, changed in axes.items() if changed}

    def _rehearse(self, bound: BoundModel, moved: dict[str, int] | None = None) -> Rehearsal:
        return Rehearsal(Freezer(self._notes, self._freezer.distinct, holds_groups=True).watching(bound), moved)

    @functools.cached_property
    def _with_rows(self) -> list[str]:
        """The observations and recorded quantities that have a value for each row."""
        observed = observed_data(self._fit)

        def has_rows(name: str, shape: Shape) -> bool:
            if (doubled := self._doubled.rehearsal.statements.get(name)) is None:
                return not self.rows.lengths.isdisjoint(shape)
            # A distribution that is the same for every row has fewer axes than the value.
            whole = tuple(observed[name].shape) if name in observed else shape
            return doubled.shape != shape or (math.prod(whole) > math.prod(shape))

        statements = self._fitted.statements.items()
        return [name for name, each in statements if each.kind != "parameter" and has_rows(name, each.shape)]

    def _notes_to_keep(self) -> Notes:
        """A total that goes only into a statement without rows, as a population's mean, is that of the new rows."""
        summaries, statements = self._summaries, self._fitted.statements
        if not statements:
            return {}
        origins = {name: summaries.run.tracer.origins([each.tensors, each.value]) for name, each in statements.items()}
        totals = [name for name, each in statements.items() if each.kind != "parameter" and name not in self._with_rows]
        in_rows = frozenset().union(*(origins[name] for name in statements if name not in totals))
        of_draws = {
            summaries.tag(place)
            for place, notes in summaries.notes.items()
            if any(kept.snapshot for note in notes.values() for kept in note.result or ())
        }
        afresh: set[Origin] = set()
        for name in totals:
            if statements[name].kind == "observation":
                afresh |= origins[name] - in_rows - summaries.spread
            elif (origins[name] - in_rows) & of_draws:
                afresh |= origins[name] - in_rows
        return {place: notes for place, notes in summaries.notes.items() if summaries.tag(place) not in afresh}

    def check_rows(self, names: Collection[str]) -> None:
        """Refuses if what is said of a row, by one of these statements, would depend on the other rows."""
        statements = self._fitted.statements
        priors = [name for name in names if name in statements and statements[name].kind == "parameter"]
        with _quietly():
            if self._summaries.reads_out:
                check_imports(self.rows, self._notes)
                check_path(self.rows, self._summaries, self._freezer)
            self._check_meanings(names)
            events = self._summaries.single_events
            by_row = [name for name in self._with_rows if name in names and name not in events]
            check_rows_alone(self.rows, self._summaries, self._rehearse, [*by_row, *priors])
            if self._every_note():
                check_settings_count(self.rows, self._fitted, self._rehearse, by_row)
            if fork := self._fork():
                check_other_path(self.rows, self._rehearse, by_row, fork)

    def _check_meanings(self, names: Collection[str]) -> None:
        """Refuses if a call may be meant of the fitted rows or of the new ones, and the two give different numbers."""
        notes = self._every_note()
        if not any(note.doubt or note.setting or note.constant for note in notes):
            return
        frozen = Rehearsal((freezer := Freezer(self._notes, self._freezer.distinct)).watching(self.rows.new))
        used = frozen.run.tracer.origins([each.tensors for each in frozen.statements.values()])
        for origin, error in freezer.conflicts.items():
            if origin in used or not frozen.run.constants:  # Otherwise m.constant has put the fitted value there.
                raise error
        doubts = list(dict.fromkeys(note.doubt for note in notes if note.doubt))
        for doubt in doubts:
            fresh = Rehearsal(Freezer(self._notes, self._freezer.distinct, doubts=[doubt]).watching(self.rows.new))
            if fresh.error or any(moved.any() for name in names for moved in moved_rows(frozen, fresh, name)):
                raise ValueError(located(*doubt))

    def _fork(self) -> Line | None:
        """A line that the new rows reach more or less often than the fitted ones, and not for their number."""
        old, new, doubled = self._summaries.turns, self._freezer.turns, self._doubled.turns
        forks = (place for place in [*new, *old] if new[place] != old[place] and not 0 < old[place] < doubled[place])
        return next((Line(path, span[0]) for _, *callers in forks for path, span in callers), None)

    def check_levels(self, grown: list[str]) -> None:
        """Refuses if the new levels of these parameters would change what is said of the fitted rows."""
        if not grown or self.rows.changed_settings:
            return
        with _quietly():
            name = self._first_moved(self._rehearse(self.rows.in_new_setting), self._with_rows)
        if name:
            behind = self._fitted.run.tracer.origins(self._fitted.statements[name].tensors)
            cause = next((each for each in grown if Origin("parameter", each) in behind), grown[0])
            message = (
                f"A new level of {cause!r} would change {name!r} for the levels that were fitted, since the model ties "
                "the levels together. Make each level's effect a function of its own parameters, and fit again."
            )
            raise ValueError(located(message, self._fitted.run.lines[cause]))

    def _first_moved(self, other: Rehearsal, names: list[str]) -> str | None:
        return next((name for name in names if any(each.any() for each in moved_rows(self._fitted, other, name))), None)

    @functools.cached_property
    def by_row(self) -> dict[str, int]:
        """The parameters whose size follows the rows, each with that axis. Their draws say nothing of other rows."""
        return row_parameters.row_axes(self.rows, self._fitted, self._doubled.rehearsal, set(self._fit.coords))

    @functools.cached_property
    def series(self) -> str | None:
        """One of `by_row` that carries over from row to row."""
        rehearse = functools.partial(self._rehearse, self.rows.fitted)
        with _quietly():
            found = (
                name
                for name, axis in self.by_row.items()
                if row_parameters.is_a_series(self._fitted, name, axis, rehearse)
            )
            return next(found, None)

    def runs_along(self, name: str, axis: int, dim: str) -> bool:
        """Whether the parameter's first level bears on the rows of other levels, as a step of a walk does."""
        codes = self.rows.fitted.entries[dim].value if dim in self.rows.fitted.entries else None
        if row_parameters.feeds_a_loop(self._fitted, name, self._fitted.statements[name].shape[axis]):
            return True
        if not isinstance(codes, Tensor) or codes.dim() != 1:
            return False
        with _quietly():
            other = self._rehearse(self.rows.fitted, {name: axis})
        moved = (each for key in self._with_rows for each in moved_rows(self._fitted, other, key))
        return any(each.shape == codes.shape and (each & (codes > 0)).any() for each in moved)

    def further_prior(self, name: str) -> str | None:
        return row_parameters.further_prior(self.rows, self._fitted, name)

    def parameters_behind(self, needs: Collection[str]) -> set[str]:
        """`needs`, with the fit's parameters in the place of the summaries among them."""
        inputs = self._freezer.inputs
        return set().union(*(inputs[name].snapshot.needs if name in inputs else {name} for name in needs))  # type: ignore[union-attr]

    def summaries(self, needs: Collection[str], target: Target) -> dict[str, Tensor]:
        """Those among `needs`, at each of the fit's draws."""
        fit, dtype = self._fit, self.rows.new.dtype
        kept = {name: each for name, each in self._freezer.inputs.items() if name in needs}
        if not kept:
            return {}
        behind = self.parameters_behind(kept)
        if lacking := sorted(behind - fit.keys()):
            raise ValueError(f"The fit has no parameter {lacking[0]!r}. Leave it in keep=.")
        leaves = [each.snapshot.leaves[0] for each in kept.values() if each.snapshot]
        function = Graphed(self.rows.fitted, self._fitted.run).function(leaves, target)
        kinds = {name: (tuple(each.value.shape), dtype) for name, each in kept.items()}
        results = Results(sample_shape(fit), kinds, target)
        for chunk in results.chunks([function]):
            parameters = {name: rows_of(fit[name], chunk, target.device) for name in behind}
            results.put(chunk, dict(zip(kept, function(parameters, chunk.stop - chunk.start), strict=True)))
        return results.whole()
