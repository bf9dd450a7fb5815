"""`cn.optimize`: the mode of the compiled density."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.density import Density, density_of
from cobnut._density.traced import TracedModel
from cobnut._inference.approximate.lbfgs import maximise
from cobnut._inference.approximate.undetached import undetached
from cobnut._inference.engines.settings import Settings, checked_seed, derived_seed
from cobnut._inference.run.choices import quickest_device
from cobnut._inference.run.options import check_names, starts_of
from cobnut._model.run import Run
from cobnut._model.running import ModelFunction, on_host
from cobnut._model.terms import Term, TermKind
from cobnut._runtime import parse_device
from cobnut._support.source_lines import warn_here

_CANDIDATES, _SHORTLIST, _SEARCHES, _SHAKE = 64, 16, 4, 1e-6
_DISTINCT = 1e-3  # In log density, and as a share of a value.


@on_host()
def optimize(
    model: ModelFunction,
    data: Any = None,
    *,
    jacobian: bool = False,
    init: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> dict[str, Tensor]:
    """The posterior's mode: each parameter and recorded quantity, by name. It warns if it finds none, or several.

    With `jacobian`, it is the mode in the unconstrained coordinates, which is the one that `laplace` uses.
    """
    counted = (lambda run: run.terms) if jacobian else _without_jacobians
    traced = TracedModel(undetached(model), data, torch.float64, counted)
    density = quickest_density(traced, device)
    mode, messages = find_mode(traced, density, init, checked_seed(seed))
    for message in messages:
        warn_here(message)
    return density.constrain(mode)


def _without_jacobians(run: Run) -> list[Term]:
    return [term for term in run.terms if term.kind is not TermKind.JACOBIAN]


def quickest_density(traced: TracedModel, device: str | torch.device) -> Density:
    traced.require_parameters()
    return density_of(
        traced, parse_device(device) or quickest_device(traced, Settings(1, 0, 100, 0), "auto"), "auto", 1
    )


def find_mode(
    traced: TracedModel, density: Density, init: Mapping[str, Any] | None, seed: int
) -> tuple[Tensor, list[str]]:
    """The highest of a few runs of L-BFGS, and warnings. `density` is in float64."""

    def as_point(position: np.ndarray) -> Tensor:
        return torch.from_numpy(position).to(density.device)

    def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density.log_density_and_gradient(as_point(position))
        return value.item(), gradient.numpy(force=True)

    starts, rounding = _starts(traced, density, init, seed), 8 * torch.finfo(density.dtype).eps
    with np.errstate(all="ignore"):
        searches = [maximise(objective, start, rounding) for start in starts]
    best = max((point for point, _ in searches), key=lambda point: point.value)
    near = max(_DISTINCT, 100 * rounding * abs(best.value))
    mode, maxima = as_point(best.position), [point for point, has_converged in searches if has_converged]
    if all(best.value - point.value > near for point in maxima):
        return mode, [_unsettled(density, mode, starts[0])]
    ours, messages = density.constrain(mode), []
    for point in maxima:
        theirs = density.constrain(as_point(point.position))
        differing = [name for name in traced.free_shapes if not ours[name].allclose(theirs[name], _DISTINCT, _DISTINCT)]
        for name in differing:
            between = objective((best.position + point.position) / 2)[0]
            is_ridge = best.value - point.value <= near and between >= best.value - near
            messages.append((_RIDGE if is_ridge else _SEVERAL).format(name=name, drop=best.value - point.value))
    return mode, messages[:1]


_SEVERAL = (
    "The posterior has several modes, which differ in {name!r}. This is the highest that was found; another's log "
    "density is lower by {drop:.3g}. Try other values of init."
)
_RIDGE = (
    "The posterior has no single mode: other values of {name!r} are as probable. The data may not tell some parameters "
    "apart, or may not bound one. Give each a proper prior."
)


def _starts(traced: TracedModel, density: Density, init: Mapping[str, Any] | None, seed: int) -> np.ndarray:
    points = torch.from_numpy(
        np.random.default_rng(derived_seed(seed, "mode", "starts")).uniform(-2, 2, (_CANDIDATES, density.dim))
    )
    check_names("init", init or (), traced.shapes)
    if (given := starts_of(traced, 1, init)) is not None:  # Shaken, since it may be a saddle or a minimum.
        points = (given + _SHAKE * points).where(~given.isnan(), points)
    values, gradients = (each.cpu() for each in density.log_density_and_gradient(points.to(density.device)))
    if not (is_sound := values.isfinite() & gradients.isfinite().all(1)).any():
        raise ValueError(traced.no_start("The search for the mode", points[-1]))
    best = points[is_sound][values[is_sound].argsort(descending=True, stable=True)[:_SHORTLIST]]
    # The very best tend to lie on one slope, so each further start is as far as can be from those before it.
    chosen = [0]
    while len(chosen) < min(_SEARCHES, len(best)):
        chosen.append(int(torch.cdist(best, best[chosen]).amin(1).argmax()))
    return best[chosen].numpy()


def _unsettled(density: Density, end: Tensor, start: np.ndarray) -> str:
    moves = density.layout.views(density.layout.pack((end - end.new_tensor(start)).abs()))
    furthest = max((name for name in moves if moves[name].numel()), key=lambda name: moves[name].max().item())
    return (
        f"The search for the mode did not settle, so do not rely on it; {furthest!r} moved furthest. The density may "
        "have no maximum, as when a flat prior is unbounded or a hierarchical scale can shrink to zero, or it may have "
        "a jump or a corner. Use proper priors, write effects as mu + tau * z, or use cn.sample."
    )
