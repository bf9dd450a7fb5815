"""What `cn.predict` and `cn.log_likelihood` share: the parameters that they take from a fit, and their result."""

import time
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import same_bits
from cobnut._model.outcomes import class_labels
from cobnut._model.running import BoundModel
from cobnut._prediction.freezing.fitted_rows import level_growth
from cobnut._prediction.freezing.fitted_state import FittedState
from cobnut._prediction.new_data import bind
from cobnut._prediction.replay.dry_run import DryRun
from cobnut._prediction.replay.replay import Replay
from cobnut._prediction.same_model import check_same_model
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.fit import Fit, constant_data, contents_of, inputs_of


def device_of(fit: Fit) -> torch.device:
    return next((fit[name].device for name in fit), torch.device("cpu"))


def has_fitted_data(bound: BoundModel, fit: Fit) -> bool:
    """Whether the data are those that were fitted, with no new level."""
    arrays, entries = constant_data(fit), bound.entries
    given = {name: torch.as_tensor(each.value) for name, each in entries.items() if each.value is not None}
    return (
        bool(inputs_of(fit))
        and all(name in arrays and same_bits(value, arrays[name]) for name, value in given.items())
        and len(given) >= len(entries.keys() & arrays.keys())
        and not level_growth(bound, fit)
    )


def fitted_state(bound: BoundModel, fit: Fit) -> FittedState | None:
    """Refuses another model than the fitted one. None if `bound` has the fitted data, or the fit holds no data."""
    if not (inputs := inputs_of(fit)):
        return None
    try:
        fitted_data = bind(bound.function, fit, None, None)
    except ValueError as error:
        raise ValueError(f"This is not the model that was fitted, and cannot take the fit's data. {error}") from None
    dry_run = _first_run(fitted_data)
    check_same_model(fitted_data, dry_run, fit, inputs)
    bound.differentiates = fitted_data.differentiates
    if dry_run.may_hide_changes and contents_of(fit).length:
        bound.draw = fitted_data.draw = {name: fit[name][0, -1].cpu() for name in inputs.parameters if name in fit}
    return None if has_fitted_data(bound, fit) else FittedState(fit, fitted_data, bound)


def _first_run(bound: BoundModel) -> DryRun:
    """Turns gradients off unless the model fails without them. Most of an ODE's cost is that of its sensitivities."""
    with warnings.catch_warnings(action="ignore"):
        bound.differentiates = False
        if (dry_run := DryRun(bound)).error:
            bound.differentiates = True
            return DryRun(bound)
    return dry_run


def parameters_of(replay: Replay, fit: Fit, names: Iterable[str], resized: Iterable[str] = ()) -> dict[str, Tensor]:
    """The fit's draws of the parameters in `names`. Only labelled axes may have grown, except in the `resized`."""
    coords = replay.run.dimensions.coords
    wanted = [name for name in replay.shapes if name in names and replay.shapes[name].numel()]
    for name in wanted:
        if name not in fit:
            raise replay.error(
                name, f"The fit has no parameter {name!r}. Give the model that was fitted, and leave it in keep=."
            )
        now = zip(replay.run.variables[name].dims, replay.shapes[name], strict=True)
        before = tuple(len(fit.coords[dim]) if dim in fit.coords and dim in coords else size for dim, size in now)
        if fit[name].shape[2:] != before and name not in resized:
            raise replay.error(
                name,
                f"Parameter {name!r} has shape {tuple(replay.shapes[name])} with these data, and "
                f"{tuple(fit[name].shape[2:])} in the fit. Size it with dims=, or freeze its size with m.constant.",
            )
    return {name: fit[name] for name in wanted}


def not_for_these_rows(replay: Replay, name: str) -> ValueError:
    return replay.error(
        name,
        f"Parameter {name!r} belongs to the fitted rows, since its size comes from them, and so says nothing of these. "
        'cn.predict with new_levels="sample" draws it from its prior for new rows. If its size should not follow the '
        "rows, freeze that with m.constant.",
    )


def derived_contents(
    fit: Fit,
    replay: Replay,
    draws: dict[str, Tensor],
    dims: Mapping[str, tuple[str | None, ...]],
    home: str,
    seed: int,
    device: str,
    started: float,
) -> Contents:
    """The tree of `fit`, with `draws` as its group `home`."""
    inputs = inputs_of(fit)
    outcomes = [name for name in inputs.outcomes if name in inputs.levels] if inputs else []
    compared = replay.run.codes.compared - replay.run.observed_labels  # `status == "alive"` draws 1 for alive.
    outcomes = [name for name in outcomes if name not in compared]
    classes = {name: class_labels(name, inputs.levels[name], inputs.numbers) for name in outcomes if inputs}
    facts = RunFacts(
        seed=seed,
        engine=fit.engine,
        device=device,
        metric=fit.metric,
        complete=fit.complete,
        warnings=fit.warnings,
        timings={home: time.perf_counter() - started},
    )
    return Contents(
        draws=draws,
        dims=dict(dims),
        coords=classes | replay.run.dimensions.coords,
        facts=facts,
        groups={name: group for name, group in contents_of(fit).tree().items() if name != home},
        homes=dict.fromkeys(draws, home),
    )
