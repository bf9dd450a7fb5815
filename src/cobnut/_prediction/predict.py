"""`cn.predict`: draws of the outcomes, for a fit's own rows or for new ones."""

import dataclasses
import functools
import time
from typing import Any

import torch

from cobnut._data.data import column_lengths
from cobnut._density.engines import check_choice
from cobnut._inference.engines.settings import checked_seed, derived_seed
from cobnut._inference.run.attach_data import data_groups
from cobnut._model.data_usage import data_usage
from cobnut._model.programs import Program
from cobnut._model.running import BoundModel, ModelOrPath, on_host
from cobnut._prediction.fitted import derived_contents, device_of, fitted_state, has_fitted_data
from cobnut._prediction.generated import generate
from cobnut._prediction.new_data import bind
from cobnut._prediction.new_elements import parameters_for
from cobnut._prediction.replay.replay import torch_target
from cobnut._prediction.replay.simulation import Simulation
from cobnut._results.fit import Fit, constant_data, contents_of, join_groups, observed_data, sample_shape
from cobnut._stan.paths import as_model


@on_host()
def predict(
    model: ModelOrPath,
    fit: Fit,
    data: Any = None,
    *,
    new_levels: str = "error",
    seed: int | None = None,
    device: str | torch.device = "auto",
) -> Fit:
    """Draws every observation once for each of the fit's draws, and computes the recorded quantities.

    Without `data` it uses the fit's own. New rows may lack their outcomes, which the model then gets as None.
    `new_levels="sample"` draws groups that the fit has not seen from their prior, given the other parameters.
    The result also joins `fit.to_xarray()`, as `posterior_predictive`, or for new rows as `predictions`.
    """
    started, seed = time.perf_counter(), checked_seed(seed)
    check_choice("new_levels", new_levels, ("error", "sample"))
    if isinstance(model := as_model(model, getattr(fit, "seed", 0)), Program):
        return generate(model, fit, data, seed, device, "predictions")
    bound = bind(model, fit, data, new_levels)
    state, is_fitted_data = fitted_state(bound, fit), has_fitted_data(bound, fit)
    simulate = functools.partial(Simulation, shapes=_absent_shapes(bound, fit))
    simulation = state.replayed(simulate, new_levels == "sample") if state else simulate(bound)
    replay, target = simulation.replay, torch_target(device, device_of(fit))
    from_fit = {name: fit[name] for name in simulation.records if is_fitted_data and name in fit}
    parameters_behind = state.parameters_behind if state else set
    records = [
        name
        for name in simulation.records
        if name not in from_fit and parameters_behind(simulation.needs(name)) <= fit.keys()
    ]
    drawn, given = parameters_for(simulation, fit, state, [*records, *simulation.outcomes], new_levels, target)
    if not (names := [*drawn, *records, *simulation.outcomes]) and not from_fit:
        raise ValueError("The model has no m.observe and no m.record, so there is nothing to predict.")
    stream_seed = derived_seed(seed, "predict", int(fit.seed))
    draws = from_fit | simulation.run(names, given, sample_shape(fit), target, stream_seed)
    home = "posterior_predictive" if is_fitted_data else "predictions"
    result = derived_contents(fit, replay, draws, simulation.dims, home, seed, target.name, started)
    joined = {}
    if is_fitted_data:  # Recorded quantities are part of the posterior.
        result = dataclasses.replace(result, homes=dict.fromkeys(simulation.outcomes, home))
    elif new_rows := data_groups(bound, data_usage(replay.run), result.coords)[0].get("constant_data"):
        joined["predictions_constant_data"] = new_rows
    predictions = Fit(dataclasses.replace(result, groups={**result.groups, **joined}))
    if home in (tree := contents_of(predictions).tree()):
        join_groups(fit, joined | {home: tree[home]})
    return predictions


def _absent_shapes(bound: BoundModel, fit: Fit) -> dict[str, tuple[int, ...]]:
    """The shape of each observation that has no value: the fitted one, with as many rows as the new data have."""
    before = {name: len(each) for name, each in constant_data(fit).items() if each.dim()}
    now = {name: shape[0] for name, each in bound.entries.items() if (shape := getattr(each.value, "shape", ()))}
    shapes = {name: tuple(each.shape) for name, each in observed_data(fit).items()}
    for name, shape in shapes.items():
        # Another array, such as the times that all the rows share, says nothing of their number.
        rows = (
            [count for key, count in now.items() if (before.get(key),) == shape[:1]]
            if now
            else column_lengths(bound.data)
        )
        if rows and shape[:1] == (max(before.values(), default=0),):
            shapes[name] = (max(rows), *shape[1:])
    return shapes
