"""Everything that a prediction for new data takes from the fitted rows, and the checks of what it takes."""

import functools
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from torch import Tensor

from cobnut._density.draws import ResultBuffer, chunk_of
from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin, data_names
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing import row_parameters
from cobnut._prediction.freezing.fitted_calls import FittedCall, FittedCalls
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.freezer import Conflict, Freezer, OtherValue, RisingMaxima
from cobnut._prediction.freezing.outside_torch import (
    check_external_columns,
    check_path,
    first_to_combine_levels,
    unfreeze_repeated_values,
    without_external_operands,
    without_loop_variables,
)
from cobnut._prediction.freezing.row_independence import (
    changed_rows,
    check_other_path,
    check_repeated_values,
    check_rows_alone,
    is_changed,
)
from cobnut._prediction.freezing.shapes import ShapeRecorder, changed_axes, shapes_on_doubled_rows
from cobnut._prediction.freezing.summaries.finder import SummaryFinder
from cobnut._prediction.replay.dry_run import CANNOT_RUN, DryRun, StatementKind
from cobnut._prediction.replay.replay import TracedRun
from cobnut._results.fit import Fit, observed_data, sample_shape
from cobnut._runtime import Target
from cobnut._support.source_lines import Line, located

T = TypeVar("T")


def _quietly() -> Any:
    return warnings.catch_warnings(action="ignore")


class FittedState:
    """Finds the model's summaries on `fitted_data`, so as to freeze them on the `new` data."""

    def __init__(self, fit: Fit, fitted_data: BoundModel, new: BoundModel, panel: Shape = ()) -> None:
        self._fit, self._fitted_data = fit, fitted_data
        with _quietly():
            self.rows = rows = FittedRows(fit, fitted_data, new, panel)
            self._doubled = shapes_on_doubled_rows(rows)
            has_new_context = rows.level_growth or rows.changed_context
            in_new_context = ShapeRecorder(rows.in_new_context, with_values=True) if has_new_context else None
            self._finder = SummaryFinder(rows, self._doubled, in_new_context)
        self._fitted = self._finder.dry_run
        self._fitted_calls = self._calls_to_freeze()
        if self._finder.leaves_torch:
            with _quietly():
                self._fitted_calls = without_loop_variables(rows, self._fitted_calls)
        with _quietly():
            self._finder.flag_unused_predictors(self.rows.real_predictors, lambda: self._unused_predictors)
            if any(saved.repeated_value for saved in self._all_fitted_calls()):
                unfreeze_repeated_values(rows, self._fitted_calls)
            self._freezer = Freezer(self._fitted_calls, self._group_counts())
        self.enlarged: dict[str, int] = {}  # The parameters that have grown with an index, each with that axis.

    def _all_fitted_calls(self) -> list[FittedCall]:
        return [saved for by_visit in self._fitted_calls.values() for saved in by_visit.values()]

    @functools.cached_property
    def _unused_predictors(self) -> set[str]:
        """The real-valued predictors that reach no statement once the summaries are frozen."""
        frozen = DryRun(Freezer(self._fitted_calls).watching(self.rows.fitted))
        tensors = [tensor for each in frozen.statements.values() for tensor in each.tensors]
        return set(self.rows.real_predictors).difference(*(data_names(frozen.run.tracer, each) for each in tensors))

    def _group_counts(self) -> dict[Any, Tensor]:
        """The maxima that may rise since they size a table of the new rows' groups, and no parameter."""
        if not any(saved.normalises or saved.repeated_value for saved in self._all_fitted_calls()):
            return {}

        def tables(maxima: dict[Any, Tensor]) -> Any:
            dry_run = DryRun((freezer := Freezer(self._fitted_calls, maxima)).watching(self.rows.fitted))
            return None if self._resized(dry_run) else freezer.tables

        DryRun((maxima := RisingMaxima(self._fitted_calls)).watching(self.rows.new))
        before = tables({}) if maxima.risen else None
        return {key: value for key, value in maxima.risen.items() if tables({key: value}) not in (None, before)}

    def replayed(self, replay: Callable[[BoundModel], T], may_grow: bool = False) -> T:
        """Calls `replay` with the frozen model on the new data, and returns its result.

        With `may_grow`, a parameter whose size comes from the largest value of an index may gain elements.
        """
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
                widened = self._run_frozen(self.rows.fitted)
            is_resized = self._resized(widened) != self.enlarged
            if widened.error or is_resized or self._first_changed(widened):
                raise self._freezer.unseen
        return result

    def _enlarge(self) -> bool:
        """Lets the maxima that size a parameter rise, and says whether any did. The others stay frozen."""

        def resized(maxima: dict[Any, Tensor]) -> dict[str, int]:
            return self._resized(DryRun(Freezer(self._fitted_calls, maxima).watching(self.rows.fitted)))

        with _quietly():
            DryRun((maxima := RisingMaxima(self._fitted_calls)).watching(self.rows.new))
            sizes = {key: value for key, value in maxima.risen.items() if resized({key: value})}
            if sizes:
                self._freezer = Freezer(self._fitted_calls, self._freezer.distinct | sizes)
                self.enlarged = resized(sizes)
        return bool(sizes)

    def _resized(self, other: DryRun) -> dict[str, int]:
        """The parameters that have another shape than in the fit, each with the last axis that differs."""
        statements = self._fitted.statements.items()
        before = {name: each.shape for name, each in statements if each.kind is StatementKind.PARAMETER}
        axes = {name: changed_axes(before.get(name), each.shape) for name, each in other.statements.items()}
        return {name: changed[-1] for name, changed in axes.items() if changed}

    def _run_frozen(
        self, bound: BoundModel, perturbed: dict[str, int] | None = None, calls: FittedCalls | None = None
    ) -> DryRun:
        freezer = Freezer(calls or self._fitted_calls, self._freezer.distinct, freezes_totals=True)
        return self._fitted.in_full(freezer.watching(bound), perturbed)

    @functools.cached_property
    def _in_full(self) -> DryRun:
        """The run on the fitted data, with every step of its scans and ODEs."""
        with _quietly():
            return self._fitted.in_full(self.rows.fitted) if self._fitted.has_a_loop else self._fitted

    @functools.cached_property
    def _statements_with_rows(self) -> list[str]:
        """The observations and recorded quantities that have a value for each row."""
        observed = observed_data(self._fit)

        def has_rows(name: str, shape: Shape) -> bool:
            if (doubled := self._doubled.dry_run.statements.get(name)) is None:
                return not self.rows.lengths.isdisjoint(shape)
            # A distribution that is the same for every row has fewer axes than the value.
            whole = tuple(observed[name].shape) if name in observed else shape
            return doubled.shape != shape or (math.prod(whole) > math.prod(shape))

        statements = self._fitted.statements.items()
        return [
            name for name, each in statements if each.kind is not StatementKind.PARAMETER and has_rows(name, each.shape)
        ]

    def _calls_to_freeze(self) -> FittedCalls:
        """Leaves out the totals that feed no row, such as a recorded population mean. Those are the new rows'."""
        finder, statements = self._finder, self._fitted.statements
        if not statements:
            return {}
        origins = {name: finder.run.tracer.origins([each.tensors, each.value]) for name, each in statements.items()}
        totals = [
            name
            for name, each in statements.items()
            if each.kind is not StatementKind.PARAMETER and name not in self._statements_with_rows
        ]
        in_rows = frozenset().union(*(origins[name] for name in statements if name not in totals))
        of_draws = {
            finder.marks.tag(call_site)
            for call_site, by_visit in finder.fitted_calls.items()
            if any(fitted.snapshot for saved in by_visit.values() for fitted in saved.result or ())
        }
        unfrozen: set[Origin] = set()
        for name in totals:
            if statements[name].kind is StatementKind.OBSERVATION:
                unfrozen |= origins[name] - in_rows - finder.broadcast
            elif (origins[name] - in_rows) & of_draws:
                unfrozen |= origins[name] - in_rows
        return {
            call_site: by_visit
            for call_site, by_visit in finder.fitted_calls.items()
            if finder.marks.tag(call_site) not in unfrozen
        }

    def check_rows(self, names: Collection[str]) -> None:
        """Raises ValueError if, in one of these statements, a row's distribution would depend on the other rows."""
        statements = self._fitted.statements
        priors = [name for name in names if name in statements and statements[name].kind is StatementKind.PARAMETER]
        with _quietly():
            if self._finder.leaves_torch:
                check_external_columns(self.rows, self._fitted_calls)
                check_path(self.rows, self._finder, self._freezer)
            self._check_ambiguities(names)
            self._check_row_axis(names)
            events = self._finder.single_events
            by_row = [name for name in self._statements_with_rows if name in names and name not in events]
            check_rows_alone(self.rows, self._finder, self._run_frozen, [*by_row, *priors])
            self._check_predictors_of_levels([*by_row, *priors])
            if self._all_fitted_calls():
                check_repeated_values(self.rows, lambda: self._in_full, self._run_frozen, by_row)
            if fork := self._first_other_branch():
                check_other_path(self.rows, self._run_frozen, by_row, fork)

    def _check_predictors_of_levels(self, names: Collection[str]) -> None:
        """Raises ValueError if a level's rows would depend on a predictor's new values at the other levels."""
        rows, lines = self.rows, self._finder.maybe_combined
        for entry in (each for each in rows.new_predictors_of_levels(self._finder.levels.lengths) if each in lines):
            if rows.changed_context:
                run = functools.partial(self._run_frozen, calls=without_external_operands(self._fitted_calls))
                name = first_to_combine_levels(rows, entry, run, names)
            else:  # It has only gained levels, which must leave the fitted ones as they were.
                wider = self._run_frozen(rows.in_new_context)
                name = next((name for name in names if is_changed(self._in_full, wider, name)), None)
            if name:
                message = (
                    f"The model reads {entry!r}, which has a value for each level, and combines the levels in a way "
                    f"that cannot keep its fitted value, as outside torch. So {name!r} at one level would depend on "
                    "the new values of the others. Write it with torch's reductions, such as mean, std or sum, which "
                    "keep their fitted values; put it in m.constant; or give the result as an entry of the data. "
                    "A sum that holds parameters is not kept: write (w * v).sum() as (len(v) * w * v).mean()."
                )
                raise ValueError(located(message, lines[entry]))

    def _run_on_new_rows(self) -> tuple[Freezer, DryRun]:
        freezer = Freezer(self._fitted_calls, self._freezer.distinct)
        return freezer, self._fitted.in_full(freezer.watching(self.rows.new))

    def _check_row_axis(self, names: Collection[str]) -> None:
        """Raises ValueError if a matrix of the fitted series and shape may be at other times, and that matters."""
        has_classes = any(each.classes for each in self._fitted.statements.values())
        if has_classes or not (panel := self.rows.panel_of_fitted_series()) or self.by_row:
            return
        later = FittedState(self._fit, self._fitted_data, self.rows.new, panel)._run_on_new_rows()[1]
        frozen = self._run_on_new_rows()[1]
        for name in (name for name in names if name in self._statements_with_rows and is_changed(frozen, later, name)):
            message = (
                f"{name!r} uses a summary or an origin along one axis of a matrix of shape {panel}. The new one has "
                "that shape too, so it may hold other rows or other columns, such as later times. For the fitted "
                "value, use m.constant. For the new one, compute it outside the model, and give it as data."
            )
            raise ValueError(located(message, self._fitted.run.lines[name]))

    def _check_ambiguities(self, names: Collection[str]) -> None:
        """Raises ValueError if a call could mean the fitted rows or the new ones, and the two give other numbers."""
        for pick in self._finder.unsaved_picks:
            if not all(self.rows.are_unchanged(name, pick.rows) for name in pick.columns):
                raise ValueError(located(*pick.refusal))
        fitted_calls = self._all_fitted_calls()
        if not any(saved.ambiguity or saved.repeated_value or saved.constant for saved in fitted_calls):
            return
        freezer, frozen = self._run_on_new_rows()
        used = frozen.run.tracer.origins([each.tensors for each in frozen.statements.values()])
        for origin, conflict in freezer.conflicts.items():
            if origin in used or not frozen.run.constants or self._escapes_the_constants(conflict):
                raise conflict.error
        ambiguities = list(dict.fromkeys(saved.ambiguity for saved in fitted_calls if saved.ambiguity))
        for ambiguity in ambiguities:
            other_meaning = Freezer(self._fitted_calls, self._freezer.distinct, ambiguities=[ambiguity])
            fresh = self._fitted.in_full(other_meaning.watching(self.rows.new))
            if fresh.error or any(is_changed(frozen, fresh, name) for name in names):
                raise ValueError(located(*ambiguity))

    def _escapes_the_constants(self, conflict: Conflict) -> bool:
        """Whether the value matters other than through `m.constant`. A Python number has no origins to show that."""
        for value in conflict.extremes:
            other = self._fitted.in_full(OtherValue(conflict, value).watching(self.rows.fitted))
            if other.error or any(is_changed(self._in_full, other, name) for name in other.statements):
                return True
        return False

    def _first_other_branch(self) -> Line | None:
        """A line that the new rows reach more or less often than the fitted ones, other than once for each row."""
        old, new, doubled = self._finder.visits, self._freezer.visits, self._doubled.visits
        forks = (
            call_site
            for call_site in [*new, *old]
            if new[call_site] != old[call_site] and not 0 < old[call_site] < doubled[call_site]
        )
        return next((Line(path, span[0]) for _, *callers in forks for path, span in callers), None)

    def check_levels(self, grown: list[str]) -> None:
        """Raises ValueError if the new levels of these parameters would change the fitted rows' distributions."""
        if not grown or self.rows.changed_context:
            return
        with _quietly():
            name = self._first_changed(self._run_frozen(self.rows.in_new_context))
        if name:
            behind = self._fitted.run.tracer.origins(self._fitted.statements[name].tensors)
            cause = next((each for each in grown if Origin("parameter", each) in behind), grown[0])
            message = (
                f"A new level of {cause!r} would change {name!r} for the levels that were fitted, since the model ties "
                "the levels together. Make each level's effect a function of its own parameters, and fit again."
            )
            raise ValueError(located(message, self._fitted.run.lines[cause]))

    def _first_changed(self, other: DryRun) -> str | None:
        """The first statement with rows in which `other` differs from the run on the fitted data."""
        return next((name for name in self._statements_with_rows if is_changed(self._in_full, other, name)), None)

    @functools.cached_property
    def by_row(self) -> dict[str, int]:
        """The parameters whose size follows the rows, each with that axis. Their draws say nothing of other rows."""
        return row_parameters.row_axes(self.rows, self._fitted, self._doubled.dry_run, set(self._fit.coords))

    @functools.cached_property
    def series(self) -> str | None:
        """A parameter of `by_row` that carries over from row to row, as a latent random walk does, if there is one."""
        run_frozen = functools.partial(self._run_frozen, self.rows.fitted)
        with _quietly():
            found = (
                name
                for name, axis in self.by_row.items()
                if row_parameters.is_a_series(self._in_full, name, axis, run_frozen)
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
            other = self._run_frozen(self.rows.fitted, {name: axis})
        changes = (each for key in self._statements_with_rows for each in changed_rows(self._in_full, other, key))
        return any(each.shape == codes.shape and (each & (codes > 0)).any() for each in changes)

    def further_prior(self, name: str) -> str | None:
        """Why the parameter's own distribution is not its whole prior, if it is not."""
        return row_parameters.further_prior(self.rows, self._fitted, name)

    def parameters_behind(self, needs: Collection[str]) -> set[str]:
        """`needs`, with the fit's parameters in the place of the summaries among them."""
        inputs = self._freezer.inputs
        return set().union(*(inputs[name].snapshot.needs if name in inputs else {name} for name in needs))  # type: ignore[union-attr]

    def summaries(self, needs: Collection[str], target: Target) -> dict[str, Tensor]:
        """The summaries among `needs`, which depend on parameters, computed at each of the fit's draws."""
        fit, dtype = self._fit, self.rows.new.dtype
        wanted = {name: each for name, each in self._freezer.inputs.items() if name in needs}
        if not wanted:
            return {}
        behind = self.parameters_behind(wanted)
        if lacking := sorted(behind - fit.keys()):
            raise ValueError(f"The fit has no parameter {lacking[0]!r}. Leave it in keep=.")
        leaves = [each.snapshot.leaves[0] for each in wanted.values() if each.snapshot]
        function = TracedRun(self.rows.fitted, self._fitted.run).function(leaves, target)
        kinds = {name: (tuple(each.value.shape), dtype) for name, each in wanted.items()}
        results = ResultBuffer(sample_shape(fit), kinds, target)
        for chunk in results.chunks(function.row_values):
            parameters = {name: chunk_of(fit[name], chunk, target.device) for name in behind}
            results.put(chunk, dict(zip(wanted, function(parameters, chunk.stop - chunk.start), strict=True)))
        return results.whole()
