"""The search for modes: a short run of L-BFGS from many starts, and a precise one from the ends that promise most."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._density.speeds import predict
from cobnut._inference.approximate.lbfgs import ROUNDING, Paths, advance
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.approximate.starts import start_paths
from cobnut._runtime import parse_device

_MOST_STARTS, _FEWEST_STARTS, _CANDIDATES_A_START = 64, 8, 16
_MOST_NUMBERS, _TURN_SECONDS = 2**15, 0.02  # A large or a costly model has fewer starts.
_SHORT_RUN, _LONG_RUN = 60, 12_000  # In turns.
_MOST_MODES, _MOST_UNSETTLED = 16, 4
_DISTINCT = 1e-3  # In log density, and as a share of a value.


class Mode(NamedTuple):
    position: Tensor
    value: float
    differs_in: str | None = None  # A parameter that tells it from the highest.


class Search(NamedTuple):
    """The highest point reached and then the other modes, from the highest down, with what is wrong with the first."""

    modes: list[Mode]
    ridge: str | None
    unsettled: str | None


def find_modes(objective: Objective, init: Mapping[str, Any] | None) -> Search:
    count = _affordable_starts(objective)
    paths = start_paths(objective, init, count, _CANDIDATES_A_START * count)
    starts = paths.position.clone()
    advance(objective.with_gradient, paths, _SHORT_RUN)
    chosen = _promising(paths)
    paths, starts = paths[chosen], starts[chosen]
    advance(objective.with_gradient, paths, _LONG_RUN, precisely=True)

    values, has_converged = paths.value.tolist(), paths.has_converged.tolist()
    order = sorted(range(len(paths)), key=lambda row: -values[row])
    ends = [Mode(paths.position[row], values[row]) for row in order if has_converged[row]]
    best = Mode(paths.position[order[0]], values[order[0]])
    near = max(_DISTINCT, 100 * ROUNDING * abs(best.value))
    unsettled = None
    if not ends or best.value - ends[0].value > near:
        unsettled = _UNSETTLED.format(name=objective.largest_in((best.position - starts[order[0]]).abs()))
    modes, ridge = [best], None
    for end in ends:
        if not (name := _differing(objective, best, end)):
            continue
        if all(_has_valley(objective, mode, end) for mode in modes):
            modes.append(end._replace(differs_in=name))
        elif best.value - end.value <= near and len(modes) == 1:
            ridge = ridge or _RIDGE.format(name=name)
    return Search(modes, ridge, unsettled)


def _affordable_starts(objective: Objective) -> int:
    """By the cost on one core, so that the search is as thorough on every device."""
    traced, engine, cpu = objective.traced, objective.density.engine, parse_device("cpu")
    assert cpu is not None
    seconds = predict(traced.work_for(engine), traced.dim, 1, cpu, engine).step
    return max(_FEWEST_STARTS, min(_MOST_STARTS, _MOST_NUMBERS // traced.dim, int(_TURN_SECONDS / seconds)))


def _promising(paths: Paths) -> Tensor:
    """The highest paths that have converged to distinct points, and the highest few that are still on their way."""
    # On a plateau the diagonal grows without bound, and would make all points one.
    position, diagonal = paths.position.cpu(), paths.diagonal.minimum(1 + paths.position.abs()).cpu()
    has_converged = paths.has_converged.tolist()
    settled: list[int] = []
    unsettled: list[int] = []
    for row in paths.value.argsort(descending=True, stable=True).tolist():
        distances = ((position[settled] - position[row]).square() / diagonal[settled].minimum(diagonal[row])).sum(1)
        if (distances > _DISTINCT).all():
            (settled if has_converged[row] else unsettled).append(row)
    return torch.tensor(settled[:_MOST_MODES] + unsettled[:_MOST_UNSETTLED], device=paths.value.device)


def _differing(objective: Objective, one: Mode, other: Mode) -> str | None:
    values = objective.density.constrain(torch.stack([one.position, other.position]))
    names = objective.traced.free_shapes
    return next((name for name in names if not values[name][0].allclose(values[name][1], _DISTINCT, _DISTINCT)), None)


def _has_valley(objective: Objective, higher: Mode, lower: Mode) -> bool:
    """Whether the density dips on the way from `lower` to `higher`. If not, `lower` is on a ridge or a plateau."""
    shares = 0.75 * 0.5 ** torch.arange(12, dtype=torch.float64, device=objective.device)
    values = objective.with_gradient(lower.position.lerp(higher.position, shares[:, None]))[0]
    return values.min().item() < lower.value - max(_DISTINCT, 100 * ROUNDING * abs(lower.value))


_RIDGE = (
    "The posterior has no single mode: other values of {name!r} are as probable. The data may not tell some parameters "
    "apart, or may not bound one. Give each a proper prior."
)
_UNSETTLED = (
    "The search for the mode did not settle, so do not rely on it; {name!r} moved furthest. The density may "
    "have no maximum, as when a flat prior is unbounded or a hierarchical scale can shrink to zero, or it may have "
    "a jump or a corner. Use proper priors, write effects as mu + tau * z, or use cn.sample."
)
