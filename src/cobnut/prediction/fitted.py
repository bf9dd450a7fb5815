"""What is taken from a fit to run its model again, and how a result is given its tree."""

import time
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from cobnut.prediction.replay import Replay
from cobnut.results import Fit


def device_of(fit: Fit) -> torch.device:
    return next((fit[name].device for name in fit), torch.device("cpu"))


def parameters_of(replay: Replay, fit: Fit, names: Iterable[str]) -> dict[str, Tensor]:
    coords = replay.run.dimensions.coords
    for name in (name for name in replay.shapes if name in names):
        if name not in fit:
            raise replay.error(
                name, f"The fit has no parameter {name!r}. Give the model that was fitted, and leave it in keep=."
            )
        now = zip(replay.run.variables[name].dims, replay.shapes[name], strict=True)
        before = tuple(len(fit.coords[dim]) if dim in fit.coords and dim in coords else size for dim, size in now)
        if fit[name].shape[2:] != before:
            raise replay.error(
                name,
                f"Parameter {name!r} has shape {tuple(replay.shapes[name])} with these data, and "
                f"{tuple(fit[name].shape[2:])} in the fit. Size it with dims=, or freeze its size with m.constant. "
                "One with a value for each row cannot be carried to new rows.",
            )
    return {name: fit[name] for name in replay.shapes if name in names}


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
    result = Fit(
        draws=draws,
        stats={},
        dims=dims,
        coords=replay.run.dimensions.coords,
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
