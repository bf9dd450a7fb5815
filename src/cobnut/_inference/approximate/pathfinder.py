"""`cn.pathfinder` (Zhang, Carpenter, Gelman and Vehtari, arXiv:2108.03782).

It departs from the paper in three ways, each to save evaluations. The ELBO is estimated at ever longer intervals along
a path, not at every step. Better paths make more of the proposals. And a proposal is weighed against the mixture of all
the paths' normals, not its own alone.

A hierarchy's mode is far from its mass, and no normal on the way there may fit. Where the weights show this, the best
normal climbs the ELBO, and joins the mixture.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cobnut._inference.approximate.ascent import STILL_RISING, fit_normal
from cobnut._inference.approximate.lbfgs import Paths, advance
from cobnut._inference.approximate.normal import Normal, elbo
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.approximate.resampling import Approximation, Proposals, check_memory
from cobnut._inference.approximate.starts import start_paths
from cobnut._inference.engines.settings import checked_count, checked_seed
from cobnut._inference.starts.inits import Init, read_init
from cobnut._model.running import ModelOrPath, on_host
from cobnut._results import Fit

MOST_PATHS = 1024
_CANDIDATES_A_PATH = 8
_FIRST_TURNS, _GROWTH, _MOST_TURNS = 4, 0.4, 1000
_ELBO_DRAWS, _FINAL_DRAWS = 5, 20
_LEAST_SHARE = 1e-4
_COMPARABLE, _OUT_OF_REACH = 5, 5  # In nats of the ELBO, and in standard deviations beyond a typical draw.

_SEVERAL = (
    "The posterior has several modes, which differ in {name!r}. The draws come from those that a path reached, each by "
    "its mass, so a mean may lie between them. There may be more: see whether more paths change the answer."
)


@on_host()
def pathfinder(
    model: ModelOrPath,
    data: Any = None,
    *,
    draws: int = 4000,
    paths: int = 16,
    seed: int | None = None,
    init: Init = None,
    device: str | torch.device = "auto",
) -> Fit:
    """Draws, as one chain, from the best normal along each of `paths` runs of L-BFGS, resampled by importance.

    It warns if Pareto k passes 0.7.
    """
    seed, draws = checked_seed(seed), checked_count("draws", draws, 1)
    paths = checked_count("paths", paths, 1, MOST_PATHS)
    objective = Objective(model, data, device, seed)
    check_memory(objective, draws)
    normals, elbos = best_normals(objective, read_init(init), paths)
    proposals = Proposals(objective, _mixture(objective, normals, elbos, "Pathfinder", []), draws)
    if proposals.is_poor:
        polished, bound, has_settled = fit_normal(objective, normals[int(elbos.argmax())], "low_rank")
        method = "Pathfinder's weights were poor, so variational inference improved its best normal"
        elbos = torch.cat([elbos, elbos.new_tensor([bound])])
        mixture = _mixture(objective, [*normals, polished], elbos, method, [] if has_settled else [STILL_RISING])
        proposals = Proposals(objective, mixture, draws)
    return proposals.resampled(worth=draws / 4)


def _mixture(
    objective: Objective, normals: list[Normal], elbos: Tensor, method: str, warnings: list[str]
) -> Approximation:
    shares = (elbos / 2).softmax(0)  # Flatter than the masses that the ELBOs suggest, since those are noisy.
    kept = (shares >= _LEAST_SHARE).nonzero()[:, 0].tolist()
    if name := other_mode(objective, normals, elbos):
        warnings = [*warnings, _SEVERAL.format(name=name)]
    return Approximation(
        normals=[normals[number] for number in kept],
        shares=shares[kept] / shares[kept].sum(),
        metric="low_rank",
        method=f"{method}. The proposals come from {len(kept)} of {len(normals)} normals.",
        advice="Use cn.sample.",
        warnings=warnings,
    )


def other_mode(objective: Objective, normals: list[Normal], elbos: Tensor) -> str | None:
    """A parameter in which a normal of comparable mass lies where the best one's draws never go."""
    best = normals[int(elbos.argmax())]
    for number in (elbos > elbos.max() - _COMPARABLE).nonzero()[:, 0].tolist():
        other = normals[number]
        distance = best.to_noise(other.mean[None]).norm()
        if distance > objective.dim**0.5 + _OUT_OF_REACH:
            return objective.largest_in(((other.mean - best.mean) / best.scale).abs())
    return None


def best_normals(objective: Objective, init: Mapping[str, Any] | None, count: int) -> tuple[list[Normal], Tensor]:
    """For each of up to `count` paths, its normal of the highest ELBO, and a fresh estimate of that."""
    paths = start_paths(objective, init, count, _CANDIDATES_A_PATH * count)
    best, highest = _normals_of(paths), torch.full_like(paths.value, -math.inf)
    noise = objective.noise(_ELBO_DRAWS)  # The same for all, so that it cancels in comparisons.
    rows, turns = torch.arange(len(paths), device=objective.device), 0
    while len(rows) and turns < _MOST_TURNS:
        more = max(_FIRST_TURNS, round(_GROWTH * turns))
        advance(objective.with_gradient, paths, more)
        normals = _normals_of(paths[rows])
        estimates = _elbos(objective, normals, noise)
        better = (estimates > highest[rows]).nonzero()[:, 0]
        for kept, new in zip((*best, highest), (*normals, estimates), strict=True):
            kept[rows[better]] = new[better]
        rows, turns = paths.is_running(precisely=False).nonzero()[:, 0], turns + more
    elbos = _elbos(objective, best, objective.noise(_FINAL_DRAWS))
    if not elbos.isfinite().any():
        raise ValueError(
            "No normal along any path has draws at which the posterior has mass. Give each parameter a support= on "
            "which the model is defined, or use cn.sample."
        )
    return [Normal(*parts) for parts in zip(*best, strict=True)], elbos


def _elbos(objective: Objective, normals: Normal, noise: Tensor) -> Tensor:
    return elbo(normals.log_ratios(objective(normals.from_noise(noise)), noise))


def _normals_of(paths: Paths) -> Normal:
    """Each path's quadratic model of the log density. Its covariance differs from the diagonal only along the pairs."""
    scale = paths.diagonal.sqrt()[..., None]
    span = torch.linalg.qr(torch.cat([paths.steps.mT / scale, paths.falls.mT * scale], 2).nan_to_num(0, 0, 0)).Q
    within = (span / scale).mT @ paths.times_inverse_hessian(span / scale)
    variances, vectors = torch.linalg.eigh(within.nan_to_num(0, 0, 0))
    newton = paths.direction.where(paths.has_pairs[:, None], 0)
    return Normal(paths.position + newton, scale[..., 0], span @ vectors, variances.clamp(min=1e-16).sqrt())
