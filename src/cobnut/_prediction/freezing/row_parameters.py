"""Finds the parameters that have an element for each row, and tells whether further elements can be drawn."""

import functools
import math

import torch

from cobnut._compiler.ir.graph import needed_calls, views_of
from cobnut._model.origins import Origin, data_names
from cobnut._model.run import Run
from cobnut._model.terms import Term, TermKind
from cobnut._prediction.freezing.fitted_rows import FittedRows
from cobnut._prediction.freezing.row_independence import differences
from cobnut._prediction.freezing.shapes import changed_axes
from cobnut._prediction.replay.dry_run import DryRun


def row_axes(rows: FittedRows, fitted: DryRun, doubled: DryRun, labelled: set[str]) -> dict[str, int]:
    """The parameters whose size follows the rows, each with that axis."""
    found, fixed = {}, {each for each in (rows.fitted.frozen or {}).values() if type(each) is int}
    for name in fitted.run.free_shapes:
        shape, dims = fitted.statements[name].shape, fitted.run.variables[name].dims
        axes = changed_axes(shape, doubled.statements[name].shape) if name in doubled.statements else []
        if not axes and "must match the size" in str(doubled.error):  # It was sized by hand, and meets the rows.
            axes = [axis for axis, extent in enumerate(shape) if extent in rows.lengths - fixed - {1}]
        if axes := [axis for axis in axes if dims[axis] not in labelled]:
            found[name] = axes[0]
    return found


def is_a_series(fitted: DryRun, name: str, axis: int, run_frozen: functools.partial[DryRun]) -> bool:
    """Whether an element of the parameter affects other rows than its own."""
    if not fitted.run.variables[name].value.numel():
        return False
    if feeds_a_loop(fitted, name):
        return True
    changed, length = run_frozen(perturbed={name: axis}), fitted.statements[name].shape[axis]
    for key in fitted.statements.keys() & changed.statements.keys():
        for a, b in zip(fitted.statements[key].tensors, changed.statements[key].tensors, strict=False):
            indices = differences(a, b).nonzero() if a.shape == b.shape else torch.zeros(0, a.dim())
            along = [indices[:, dim].unique() for dim, extent in enumerate(a.shape) if extent >= length]
            if along and all(len(each) > 1 for each in along):
                return True
    return False


def feeds_a_loop(fitted: DryRun, name: str, most_steps: float = math.inf) -> bool:
    """A trace holds only a loop's first step, so whatever is fed to one is taken to be carried along."""
    tracer = fitted.run.tracer
    fed = [view for call in tracer.graph.calls if call.reads_a_series for view in views_of(call)]
    fed = [view for view in fed if view.shape and view.shape[0] <= most_steps]
    behind = [*fed, *(view for call in needed_calls(tracer.graph, fed) for view in views_of(call))]
    return any(view.base is tracer.view(fitted.run.variables[name].value).base for view in behind)


def further_prior(rows: FittedRows, fitted: DryRun, name: str) -> str | None:
    """Why the parameter's own distribution is not its whole prior, if it is not."""
    tracer, origin = fitted.run.tracer, Origin("parameter", name)
    outcomes = rows.outcomes or rows.axes.keys()
    for term in (
        term for term in fitted.run.terms if term.kind is TermKind.ADDED and origin in tracer.origins(term.value)
    ):
        if not _is_a_likelihood(fitted.run, term, origin, set(outcomes)):
            return f"m.add states a part of its prior ({term.line})"
    for key, statement in fitted.statements.items():
        if origin in tracer.origins(statement.value) and not data_names(tracer, statement.value):  # type: ignore[arg-type]
            return f"observation {key!r} states a part of its prior"
    return None


def _is_a_likelihood(run: Run, term: Term, parameter: Origin, outcomes: set[str]) -> bool:
    """Whether the term uses an outcome or takes the `log_prob` of data, and takes none of the parameter."""
    calls = needed_calls(run.tracer.graph, [run.tracer.view(term.value)])
    made, seen = {result for call in calls for result in call.results}, {Origin("data", name) for name in outcomes}
    values = [each.value_origins for each in run.scored if each.result.base in made]
    if any(parameter in origins and seen.isdisjoint(origins) for origins in values):
        return False
    of_data = any({origin.kind for origin in origins} - {"call"} == {"data"} for origins in values)
    return of_data or not seen.isdisjoint(run.tracer.origins(term.value))
