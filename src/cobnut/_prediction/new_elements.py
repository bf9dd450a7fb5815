"""Decides which parameters a prediction takes from the fit, and which it draws for new levels and new rows."""

from typing import Any

import pandas as pd
from torch import Tensor

from cobnut._prediction.fitted import not_for_these_rows, parameters_of
from cobnut._prediction.freezing.fitted_state import FittedState
from cobnut._prediction.replay.simulation import Simulation
from cobnut._prediction.without_data import check_needs_no_fitted_rows
from cobnut._results.fit import Fit
from cobnut._runtime import Target

_TIED = "its prior ties its elements together"


def parameters_for(
    simulation: Simulation, fit: Fit, state: FittedState | None, wanted: list[str], new_levels: str, target: Target
) -> tuple[list[str], dict[str, Tensor]]:
    """The parameters to draw, and the draws to start from. One that is in both keeps its fitted elements."""
    grown = [name for name in simulation.parameters if name in fit and _has_grown(simulation, fit, state, name)]
    if not state:
        check_needs_no_fitted_rows(simulation.replay.bound, fit, [*grown, *wanted])
        return grown, parameters_of(simulation.replay, fit, set(grown).union(*map(simulation.needs, [*grown, *wanted])))
    needs = set().union(*map(simulation.needs, [*grown, *wanted]))
    for name in reversed(simulation.parameters):
        needs |= simulation.needs(name) if name in needs and name in state.by_row else set()
    by_row = [name for name in simulation.parameters if name in state.by_row and simulation.replay.shapes[name].numel()]
    continues = bool(by_row) and _begins_with_fitted_rows(simulation, fit, state, by_row)
    added = [name for name in by_row if name in needs and not (continues and _has_its_size(simulation, fit, name))]
    if added and new_levels != "sample":
        raise not_for_these_rows(simulation.replay, added[0])
    for name in added:
        _check_new_rows(simulation, state, name, continues)
    drawn = [name for name in simulation.parameters if name in grown or name in added]
    taken = (needs | set(grown)) - set(() if continues else added)
    given = parameters_of(simulation.replay, fit, taken, resized=[*added, *state.enlarged])
    state.check_rows([*drawn, *wanted])
    state.check_levels(grown)
    return drawn, given | state.summaries(needs, target)


def _begins_with_fitted_rows(simulation: Simulation, fit: Fit, state: FittedState, by_row: list[str]) -> bool:
    """Their outcomes may be left out of a series, or where nothing else differs from the fitted data."""
    is_alike = not state.rows.changed_context and all(_has_its_size(simulation, fit, name) for name in by_row)
    return state.rows.start_with_fitted_rows(with_outcomes=not (is_alike or state.series))


def _has_its_size(simulation: Simulation, fit: Fit, name: str) -> bool:
    return name in fit and fit[name].shape[2:] == simulation.replay.shapes[name]


def _check_new_rows(simulation: Simulation, state: FittedState, name: str, continues: bool) -> None:
    site = simulation.sites[name]
    joint = _TIED if state.by_row[name] >= len(site.batch) else None
    if obstacle := site.obstacle or joint or state.further_prior(name):
        raise simulation.replay.error(
            name,
            f"Parameter {name!r} belongs to the fitted rows, and cannot be drawn for new ones, since {obstacle}. Build "
            "it from independent steps, as in (scale * z).cumsum(0) or cholesky @ z, or fit with the new rows masked.",
        )
    if state.series and not continues:
        raise simulation.replay.error(
            state.series,
            f"Parameter {state.series!r} carries over from row to row, and these rows may continue the fitted ones or "
            "start another series. For a forecast, give the fitted rows and then the new ones, with blank outcomes. "
            "For another series, use cn.sample_prior, or fit it too.",
        )


def _has_grown(simulation: Simulation, fit: Fit, state: FittedState | None, name: str) -> bool:
    """Whether the parameter has new levels. Raises if they cannot be drawn."""
    site, coords = simulation.sites[name], simulation.replay.run.dimensions.coords
    axes = [
        axis
        for axis, dim in enumerate(site.dims)
        if (dim in fit.coords and len(coords.get(dim, ())) > len(fit.coords[dim]))
        or (state and state.enlarged.get(name) == axis)
    ]
    joint = _TIED if axes and axes[-1] >= len(site.batch) else None
    if axes and (obstacle := site.obstacle or joint or (state and state.further_prior(name))):
        level = repr(site.dims[axes[0]]) if site.dims[axes[0]] else "level"
        raise simulation.replay.error(
            name,
            f"Parameter {name!r} cannot be drawn for a new {level}, since {obstacle}. Give each level "
            "its own draw from a shared prior, as in m.param(name, D.Normal(mu, tau), dims=...), and fit again.",
        )
    for axis, dim in ((axis, dim) for axis in axes if (dim := site.dims[axis]) and dim in fit.coords):
        irregular = _first_irregular_step(coords[dim], len(fit.coords[dim])) if state else None
        if state and irregular and state.runs_along(name, axis, dim):
            before, after = irregular
            raise simulation.replay.error(
                name,
                f"Parameter {name!r} is a series with a step for each {dim!r}, and {after} would be the step after "
                f"{before}. Give a row for every {dim!r} from the last fitted one on, and for no earlier one.",
            )
    return bool(axes)


def _first_irregular_step(labels: list[Any], fitted: int) -> tuple[Any, Any] | None:
    """The first new date or number that does not follow on as the fitted ones do, and the label before it."""
    times = pd.Index(labels)
    if times.dtype.kind not in "iuf":
        times = pd.to_datetime(times.astype(str), format="ISO8601", errors="coerce", utc=True)
    if times.hasnans or not times[:fitted].is_monotonic_increasing or fitted < 2:
        return None
    gaps = times[1:] - times[:-1]
    longest = 1.5 * gaps[: fitted - 1].max()  # Months differ in length.
    irregular = (place for place in range(fitted - 1, len(gaps)) if not 0 * longest < gaps[place] < longest)
    return next(((labels[place], labels[place + 1]) for place in irregular), None)
