"""What is taken from a fit to run its model again, and how a result is given its tree."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.graph import same_bits
from cobnut._compiler.source_lines import warn_here
from cobnut._inference.remembered import likelihood_sums
from cobnut._model.data_values import brief
from cobnut._model.row_subsets import Table
from cobnut._model.running import BoundModel
from cobnut._model.traced import TracedModel
from cobnut._prediction.new_data import constant_data, training_data
from cobnut._prediction.replay import Replay
from cobnut._results import Fit


def device_of(fit: Fit) -> torch.device:
    return next((fit[name].device for name in fit), torch.device("cpu"))


def has_own_rows(replay: Replay, fit: Fit) -> bool:
    """Whether the data are those that were fitted."""
    arrays, entries = constant_data(fit), replay.bound.entries
    given = {name: torch.as_tensor(each.value) for name, each in entries.items() if each.value is not None}
    return (
        bool(fit._inputs)
        and all(name in arrays and same_bits(value, arrays[name]) for name, value in given.items())
        and len(given) >= len(entries.keys() & arrays.keys())
    )


def is_own_model(replay: Replay, fit: Fit, on_own_rows: bool) -> bool:
    """Warns if not. A variant may be meant, such as one that records more, but it must not pass for the fit's."""
    if not fit._inputs:
        return True
    unused = [name for name in fit._inputs.parameters if name not in replay.shapes]
    cause = f"it lacks the parameters {brief(unused)}" if unused else ""
    if on_own_rows and fit._inputs.sums and not cause:
        with warnings.catch_warnings(action="ignore"):
            sums = likelihood_sums(TracedModel(replay.bound, None, replay.dtype))
        tolerance = torch.finfo(replay.dtype).eps ** 0.5
        for name, wanted in fit._inputs.sums.items():
            if name in sums and not math.isclose(sums[name], wanted, rel_tol=tolerance, abs_tol=tolerance):
                cause = f"its {name} has another density"
    if cause:
        warn_here(f"This is not the model that was fitted: {cause}. The result does not join the fit's tree.")
    return not cause


def tied_to_rows(replay: Replay, fit: Fit) -> set[str]:
    """The parameters that would grow if the fitted rows came twice. Their draws say nothing of other rows."""
    variables, bound = replay.run.variables, replay.bound
    unlabelled = [name for name in replay.shapes if any(dim not in fit.coords for dim in variables[name].dims)]
    rows = max((len(each) for each in constant_data(fit).values() if each.dim()), default=0)
    if unlabelled and rows:
        data = training_data(fit)
        twice = Table(data, rows).part(np.tile(np.arange(rows), 2))
        twice._coords = data._coords
        with contextlib.suppress(ValueError, RuntimeError, IndexError), warnings.catch_warnings(action="ignore"):
            shapes = Replay(BoundModel(bound.function, twice, bound.dtype, bound.frozen)).shapes
            return {name for name in unlabelled if name in fit and shapes.get(name) != fit[name].shape[2:]}
    return set()


def parameters_of(replay: Replay, fit: Fit, names: Iterable[str], by_row: Iterable[str] = ()) -> dict[str, Tensor]:
    coords = replay.run.dimensions.coords
    wanted = [name for name in replay.shapes if name in names and replay.shapes[name].numel()]
    for name in wanted:
        if name not in fit:
            raise replay.error(
                name, f"The fit has no parameter {name!r}. Give the model that was fitted, and leave it in keep=."
            )
        if name in by_row:
            raise replay.error(
                name,
                f"Parameter {name!r} belongs to the fitted rows, since its size comes from them, and so says nothing "
                'of these. cn.predict with new_levels="sample" draws it afresh from its prior. If its size should not '
                "follow the rows, freeze that with m.constant.",
            )
        now = zip(replay.run.variables[name].dims, replay.shapes[name], strict=True)
        before = tuple(len(fit.coords[dim]) if dim in fit.coords and dim in coords else size for dim, size in now)
        if fit[name].shape[2:] != before:
            raise replay.error(
                name,
                f"Parameter {name!r} has shape {tuple(replay.shapes[name])} with these data, and "
                f"{tuple(fit[name].shape[2:])} in the fit. Size it with dims=, or freeze its size with m.constant.",
            )
    return {name: fit[name] for name in wanted}


def derived(
    fit: Fit,
    replay: Replay,
    draws: dict[str, Tensor],
    dims: Mapping[str, tuple[str | None, ...]],
    home: str,
    seed: int,
    device: str,
    started: float,
) -> Fit:
    inputs = fit._inputs
    classes = {name: inputs.levels[name] for name in inputs.outcomes if name in inputs.levels} if inputs else {}
    result = Fit(
        draws=draws,
        stats={},
        dims=dims,
        coords=classes | replay.run.dimensions.coords,
        seed=seed,
        engine=fit.engine,
        device=device,
        metric=fit.metric,
        complete=fit.complete,
        warnings=fit.warnings,
        timings={home: time.perf_counter() - started},
    )
    result._groups = {name: group for name, group in fit._tree().items() if name != home}
    result._homes = dict.fromkeys(draws, home)
    return result
