"""`cn.log_likelihood`: the pointwise log likelihood, as LOO and WAIC need it."""

import dataclasses
import math
import time
from typing import Any

import torch
from torch import Tensor

from cobnut._density.draws import ResultBuffer, chunk_of
from cobnut._inference.run.attach_data import data_groups
from cobnut._model.data_usage import data_usage
from cobnut._model.dimensions import expands_to
from cobnut._model.origins import data_names
from cobnut._model.programs import Program
from cobnut._model.run import Observation, Run
from cobnut._model.running import ModelOrPath, on_host, torch_settings
from cobnut._model.terms import TermKind
from cobnut._prediction.fitted import (
    derived_contents,
    device_of,
    fitted_state,
    has_fitted_data,
    not_for_these_rows,
    parameters_of,
)
from cobnut._prediction.generated import generate
from cobnut._prediction.new_data import bind
from cobnut._prediction.replay.replay import Replay, torch_target
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._prediction.without_data import check_needs_no_fitted_rows
from cobnut._results.contents import Contents
from cobnut._results.fit import Fit, contents_of, join_groups, sample_shape
from cobnut._results.posterior import Posterior
from cobnut._stan.paths import as_model
from cobnut._support.source_lines import located, warn_here

_EVERY_ROW = "log_likelihood_with_masked_rows"


@on_host()
def log_likelihood(model: ModelOrPath, fit: Fit, data: Any = None, *, device: str | torch.device = "auto") -> Fit:
    """The log density of each row of each observation, at each of the fit's draws. A masked row gives 0.

    Without `data` it uses the fit's own, and the result also joins `fit.to_xarray()`, as `log_likelihood`.
    """
    started = time.perf_counter()
    if isinstance(model := as_model(model, getattr(fit, "seed", 0)), Program):
        return generate(model, fit, data, 0, device, "log_likelihood")
    bound = bind(model, fit, data, None)
    state = fitted_state(bound, fit)
    replay = state.replayed(Replay) if state else Replay(bound)
    run, target = replay.run, torch_target(device, device_of(fit))
    if not run.observations:
        raise ValueError("The model has no m.observe, so it has no rows. State its likelihood with that, not m.add.")
    for term in (term for term in run.terms if term.kind is TermKind.ADDED and data_names(run.tracer, term.value)):
        warn_here(located("The log likelihood leaves out m.add, which here uses data.", term.line))
    with torch_settings(replay.dtype), run.tracer:
        rows = {name: Snapshot(run.tracer, _by_row(each)) for name, each in run.observations.items()}
    needs = set().union(*(each.needs for each in rows.values()))
    if state and (tied := [name for name in state.by_row if name in needs and replay.shapes[name].numel()]):
        raise not_for_these_rows(replay, tied[0])
    given = parameters_of(replay, fit, needs)
    if state:
        state.check_rows(rows)
        given |= state.summaries(needs, target)
    else:
        check_needs_no_fitted_rows(bound, fit, rows)
    function = replay.function([each.leaves[0] for each in rows.values()], target)
    kinds = {name: (tuple(each.shapes[0]), replay.dtype) for name, each in rows.items()}
    results = ResultBuffer(sample_shape(fit), kinds, target)
    for chunk in results.chunks(function.row_values):
        parameters = {name: chunk_of(draws, chunk, target.device) for name, draws in given.items()}
        results.put(chunk, dict(zip(rows, function(parameters, chunk.stop - chunk.start), strict=True)))
    dims = {name: each.dims[: len(kinds[name][0])] for name, each in run.observations.items()}
    result = derived_contents(fit, replay, results.whole(), dims, "log_likelihood", fit.seed, target.name, started)
    if compact := _without_masked_rows(result, run):  # ArviZ fails on a row whose likelihood never varies.
        groups = {**result.groups, "log_likelihood": compact}
        result = dataclasses.replace(result, groups=groups, homes=dict.fromkeys(rows, _EVERY_ROW))
    if has_fitted_data(bound, fit):
        likelihoods = Fit(result)
        join_groups(fit, {"log_likelihood": contents_of(likelihoods).tree()["log_likelihood"]})
        return likelihoods
    # The fit's own data and predictions do not go with these rows.
    still_apply = ("posterior", "sample_stats", "log_likelihood")
    groups = {name: group for name, group in result.groups.items() if name in still_apply}
    groups |= data_groups(replay.bound, data_usage(run), result.coords)[0]
    return Fit(dataclasses.replace(result, groups=groups))


def _by_row(observation: Observation) -> Tensor:
    """Each row's log density, or minus infinity where a condition on its arguments or value fails."""
    rows, *conditions = observation.terms
    total = rows.value
    for holds in (each.holds for each in conditions if each.holds is not None):
        total = torch.where(holds if expands_to(holds.shape, total.shape) else holds.all(), total, -math.inf)
    return total


def _without_masked_rows(result: Contents, run: Run) -> Posterior | None:
    """The unmasked rows, along one axis, with their labels or their numbers. None if no row is masked."""
    whole = result.posterior
    draws, dims, coords = dict(whole.draws), dict(whole.dims), dict(whole.coords)
    named = [dim for own in dims.values() for dim in own]
    for name, mask in ((name, each.mask) for name, each in run.observations.items()):
        if mask is None or run.tracer.is_traced(mask) or mask.all():
            continue
        places, axes = mask.flatten().nonzero().flatten(), whole.axes(name)
        draws[name] = draws[name].reshape(*draws[name].shape[:2], -1).index_select(2, places.to(draws[name].device))
        if len(axes) == 1 and (axes[0][0] is None or named.count(axes[0][0]) == 1):
            dim, labels = axes[0][0] or f"{name}_dim_0", whole.labels(*axes[0]) or range(len(mask))
            coords[dim] = [labels[place] for place in places.tolist()]
        else:
            dim = f"{name}_observed"
            coords[dim] = [whole.element_name(name, place) for place in places.tolist()]
        dims[name] = (dim,)
    return Posterior(draws, dims, coords) if any(draws[name] is not result.draws[name] for name in draws) else None
