"""Checks that a model is the one that was fitted. Adding or dropping an `m.record` does not make it another."""

import math
import warnings

import torch
from torch import Tensor

from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data_values import brief
from cobnut._density.traced import TracedModel
from cobnut._inference.run.attach_data import term_sums
from cobnut._model.dimensions import Shape
from cobnut._model.origins import Origin
from cobnut._model.run import Reading, Run
from cobnut._model.running import BoundModel, torch_settings
from cobnut._model.terms import TermKind, describe_term, kind_and_site
from cobnut._prediction.replay.dry_run import CANNOT_RUN, DryRun
from cobnut._prediction.replay.replay import TracedRun
from cobnut._results.fit import Fit, contents_of
from cobnut._results.inputs import FIRST_DRAWS, Inputs, sum_of_first_draws
from cobnut._support.source_lines import located, with_notes
from cobnut._support.torch_internals import untraced
from cobnut.constraints._interface import Transform
from cobnut.constraints._transforms import Angle, _UnitVector

_DENSITY = None  # Its key among the names of the recorded quantities.
_ROUGHLY = 1e-3  # What a solver's tolerance or an ill-conditioned matrix may do to a density, as a share of its terms.


def check_same_model(own: BoundModel, dry_run: DryRun, fit: Fit, inputs: Inputs) -> None:
    """`own` has the fit's data, and `dry_run` is of it."""
    with warnings.catch_warnings(action="ignore"):
        cause = _other_parameters(dry_run, fit, inputs) or _other_values(own, fit, inputs)
    if cause:
        message = (
            f"This is not the model that was fitted: {cause}. Its code has changed, or a value that it takes from "
            "outside. Put that back, or fit this model. A value that is meant to change belongs in the data."
        )
        raise ValueError(located(message, own.line))


def gives_the_fitted_density(bound: BoundModel, fit: Fit) -> bool:
    """For a fit that holds no data, the only sign that these are the fitted ones."""
    with warnings.catch_warnings(action="ignore"):
        gaps = [_gaps(bound, fit, draw) for draw in range(min(FIRST_DRAWS, contents_of(fit).length))]
    return any(each.get(_DENSITY, math.inf) <= torch.finfo(bound.dtype).eps ** 0.75 for each in gaps)


def _other_parameters(dry_run: DryRun, fit: Fit, inputs: Inputs) -> str | None:
    before = inputs.parameters
    if dry_run.error:
        return f"on the fitted data it fails with:\n{with_notes(dry_run.error)}\nIt ran then"
    if lacking := [name for name in before if name not in dry_run.run.free_shapes]:
        return f"it lacks the parameters {brief(lacking)}"
    if added := [name for name in dry_run.run.free_shapes if name not in before]:
        return f"the fit has no parameter {added[0]!r}"
    shapes = {name: dry_run.statements[name].shape for name in before if name in fit}
    return next((f"its {name!r} has another shape" for name in shapes if shapes[name] != fit[name].shape[2:]), None)


def _other_values(own: BoundModel, fit: Fit, inputs: Inputs) -> str | None:
    """The draws show every step of a loop, but roughly. The sums at a fixed point are exact, and name a term."""
    precision = torch.finfo(own.dtype).eps ** 0.5
    gaps = _least_gaps(own, fit, inputs, precision)
    if gaps.get(_DENSITY, math.inf) > precision and (sums := _comparable_sums(own, fit, inputs, _DENSITY in gaps)):
        for key, (now, before) in sums.items():
            if not math.isclose(now, before, rel_tol=precision, abs_tol=precision):
                kind, site = kind_and_site(key)
                its = "its " if kind is TermKind.OBSERVATION else ""
                return f"{its}{describe_term(kind, site)} has another density"
        # Version 3 has sums of the observations alone. As those agree, a gap that is no rounding is the priors'.
        if inputs.columns is None and gaps.get(_DENSITY, 0) > 100 * precision:
            return "its priors give another density at the fit's draws"
    for name in (name for name, gap in gaps.items() if gap > _ROUGHLY):
        what = "density" if name is _DENSITY else f"recorded quantity {name!r}"
        return f"its {what} differs at the fit's draws"
    return None


def _comparable_sums(own: BoundModel, fit: Fit, inputs: Inputs, has_draws: bool) -> dict[str, tuple[float, float]]:
    """Those of the model and of the fit, by term, as far as another release would not have changed them."""
    before, is_older = inputs.sums, inputs.columns is None
    if "ode_failed" in fit.stats and (is_older or has_draws):  # A trace holds only the solver's first step.
        before = {key: total for key, total in before.items() if kind_and_site(key)[0] is TermKind.PRIOR}
    if not before:
        return {}
    try:
        traced = TracedModel(own, None, own.dtype)
    except CANNOT_RUN:  # It can no longer be fitted, but its draws still predict.
        return {}
    if is_older and any(len(free) > len(traced.shapes[name]) for name, free in traced.free_shapes.items()):
        return {}  # An angle had one coordinate, so the fixed point was another.
    now = term_sums(traced)
    return {key: (now.get(key, math.nan), total) for key, total in before.items()}


def _least_gaps(own: BoundModel, fit: Fit, inputs: Inputs, precision: float) -> dict[str | None, float]:
    noted = inputs.first_draws  # Draws may have been set by hand, to ask what would happen if.
    is_edited = noted is not None and not math.isclose(sum_of_first_draws(contents_of(fit).draws), noted, rel_tol=1e-9)
    if is_edited or not set(inputs.parameters) <= fit.keys():
        return {}
    gaps: dict[str | None, float] = {}
    for draw in range(min(FIRST_DRAWS, contents_of(fit).length)):
        gaps = {what: min(gap, gaps.get(what, gap)) for what, gap in _gaps(own, fit, draw).items()}
        if max(gaps.values(), default=0) <= precision:
            break
    return gaps


def _gaps(own: BoundModel, fit: Fit, draw: int) -> dict[str | None, float]:
    """How far the density and each recorded quantity lie from the fit's, as shares of their sizes."""
    point = {name: fit[name][0, draw].cpu() for name in fit}
    try:
        run = _run_at(own, point)
    except CANNOT_RUN:
        return {}
    records = {name: each.value for name, each in run.variables.items() if name in fit and name not in run.free_shapes}
    values = TracedRun(own, run).true_values([*records.values(), *(term.value for term in run.terms)])
    of_records, of_terms = values[: len(records)], values[len(records) :]
    gaps: dict[str | None, float] = {}
    terms = torch.cat([torch.zeros(0), *(each.flatten() for each in of_terms)]).double()
    if "lp" in fit.stats and (total := terms.sum()).isfinite():
        gap = total.item() - fit.stats["lp"][0, draw].item()
        # Release 0.1.0 had no such terms.
        pairs = zip(run.terms, of_terms, strict=True)
        masked = sum(value.sum().item() for term, value in pairs if term.kind is TermKind.MASKED_PRIOR)
        gaps[_DENSITY] = min(abs(gap), abs(gap - masked)) / (1 + terms.abs().sum().item())
    for name, value in zip(records, of_records, strict=True):
        now, before = value.double(), point[name].double()
        gap = (now - before).abs().nan_to_num(0, 0).sum().item() if now.shape == before.shape else math.inf
        size = before.abs().nan_to_num(0, 0).sum().item()
        gaps[name] = gap / (size + torch.finfo(own.dtype).eps ** 0.5)
    return gaps


def _run_at(own: BoundModel, point: dict[str, Tensor]) -> Run:
    """The Jacobians are traced too, since a parameter's bounds may come from a loop."""

    def read(tracer: Tracer, name: str, shape: Shape, transform: Transform) -> Reading:
        with untraced():
            given = point[name].to(own.dtype)
            value = tracer.input(given, Origin("parameter", name))
            factor = torch.linalg.cholesky(given) if transform.factored else value
        with tracer.uncounted():
            free = transform.inverse(factor)
            log_jacobian, logs = transform.forward(free)[1], transform.logs(free)
        if isinstance(transform, Angle | _UnitVector):  # The value does not tell the radius.
            log_jacobian = torch.tensor(math.nan)
        return Reading(value, log_jacobian, logs)

    with torch_settings(own.dtype):
        return own.run(read)
