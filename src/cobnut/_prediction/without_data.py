"""For a fit that holds no data, as files before version 3 do not: refuses a model that would need the fitted rows."""

import warnings
from collections.abc import Collection

from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.fitted_calls import FittedCall, FittedValue
from cobnut._prediction.freezing.fitted_rows import FittedRows, twice
from cobnut._prediction.freezing.outside_torch import check_external_columns
from cobnut._prediction.freezing.row_independence import changed_rows, check_rows_alone
from cobnut._prediction.freezing.row_parameters import row_axes
from cobnut._prediction.freezing.shapes import shapes_on_doubled_rows
from cobnut._prediction.freezing.summaries.finder import SummaryFinder
from cobnut._prediction.same_model import gives_the_fitted_density
from cobnut._results.fit import Fit, inputs_of
from cobnut._support.source_lines import located


def check_needs_no_fitted_rows(bound: BoundModel, fit: Fit, names: Collection[str]) -> None:
    """The rows at hand stand in for the fitted ones, to show whether these statements compute anything across them."""
    if inputs_of(fit) or gives_the_fitted_density(bound, fit):
        return
    with warnings.catch_warnings(action="ignore"):
        rows = FittedRows(fit, bound, bound)
        doubled = shapes_on_doubled_rows(rows)
        finder = SummaryFinder(rows, doubled, None)
        tied = row_axes(rows, finder.dry_run, doubled.dry_run, set(fit.coords)) if not finder.dry_run.error else {}
        statements, longer = finder.dry_run.statements, doubled.dry_run.statements
        for name in (name for name in statements if name in names):
            may_have_rows = name not in longer or longer[name].shape != statements[name].shape
            if _uses_a_summary(finder, name, tied) or (may_have_rows and _moves(rows, finder, name)):
                message = (
                    f"{name!r} depends on the rows as a whole, as through a mean, and must use the fitted ones. This "
                    "fit holds no data, as files before version 3 do not. Give exactly the fitted data, with their "
                    "outcomes; write the fitted summaries into the model as numbers; or fit again."
                )
                raise ValueError(located(message, finder.run.lines[name]))


def _uses_a_summary(finder: SummaryFinder, name: str, tied: Collection[str]) -> bool:
    """Or one of the parameters that are `tied` to the rows."""
    origins = finder.run.tracer.origins(finder.dry_run.statements[name].tensors)
    return any(each.kind == "parameter" and each.name in tied for each in origins) or any(
        finder.marks.tag(call_site) in origins and any(map(_is_of_the_rows, by_visit.values()))
        for call_site, by_visit in finder.fitted_calls.items()
    )


def _is_of_the_rows(saved: FittedCall) -> bool:
    is_frozen = not (saved.normalises or saved.repeated_value) and (saved.result or saved.summary)
    return bool(is_frozen) or any(isinstance(each, FittedValue) for each in saved.operands.values())


def _moves(rows: FittedRows, finder: SummaryFinder, name: str) -> bool:
    """Whether a summary that has left torch, and so has no origins, makes a row depend on the others."""
    if any(saved.normalises for by_visit in finder.fitted_calls.values() for saved in by_visit.values()):
        return bool(finder.read_outside.keys() & rows.real_predictors)  # Shares always move.
    run = finder.dry_run.in_full
    if not all(map(rows.varies, finder.read_outside.keys() & rows.real_predictors)):
        return True  # Rows that are all alike would show nothing.
    if rows.observed == {1}:
        return any(each.any() for each in changed_rows(run(rows.fitted), run(rows.with_rows(twice)), name))
    try:
        check_rows_alone(rows, finder, run, [name])
        if finder.leaves_torch:
            check_external_columns(rows, {})
    except ValueError:
        return True
    return False
