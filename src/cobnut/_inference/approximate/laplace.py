"""`cn.laplace`: the normal approximation at each mode, in unconstrained coordinates."""

from typing import Any

import torch
from torch import Tensor

from cobnut._inference.approximate.modes import Search, find_modes
from cobnut._inference.approximate.normal import Normal
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.approximate.resampling import Approximation, Proposals, check_memory
from cobnut._inference.engines.settings import checked_count, checked_seed
from cobnut._inference.starts.inits import Init, read_init
from cobnut._model.running import ModelOrPath, on_host
from cobnut._results import Fit

LARGEST = 8192  # Dimensions. The Hessian is dense.
_LEAST_SHARE = 1e-4  # Of the mass, for a mode to matter.
_STEP = torch.finfo(torch.float64).eps ** 0.25  # Of a difference, in standard deviations.


@on_host()
def laplace(
    model: ModelOrPath,
    data: Any = None,
    *,
    draws: int = 4000,
    seed: int | None = None,
    init: Init = None,
    device: str | torch.device = "auto",
) -> Fit:
    """Draws, as one chain, from the normals that match the density's modes and curvature, resampled by importance.

    They are in the unconstrained coordinates, so every draw meets its constraint. It warns if Pareto k passes 0.7.
    """
    seed, draws = checked_seed(seed), checked_count("draws", draws, 1)
    objective = Objective(model, data, device, seed)
    if objective.dim > LARGEST:
        raise ValueError(
            f"laplace takes at most {LARGEST:,} dimensions, and the model has {objective.dim:,}. "
            "Use cn.pathfinder or cn.sample."
        )
    check_memory(objective, draws)
    return Proposals(objective, _mixture(objective, find_modes(objective, read_init(init))), draws).resampled(
        worth=draws
    )


def _mixture(objective: Objective, search: Search) -> Approximation:
    """A normal for each mode that matters, in proportion to its mass."""
    warnings = [problem] if (problem := search.unsettled or search.ridge) else []
    modes = search.modes[: 2 * LARGEST**2 // objective.dim**2]
    fitted = [_normal_at(objective, mode.position) for mode in modes]
    peaks = [(mode, normal) for mode, normal in zip(modes, fitted, strict=True) if isinstance(normal, Normal)]
    # A search that runs off, as down a funnel, does not rule out the modes at which others settled.
    if not peaks or (isinstance(fitted[0], str) and not search.unsettled):
        problem = (
            f"The log density does not curve down in every direction at its mode, least of all in {fitted[0]!r}, so no "
            "normal approximates it. Give every parameter a proper prior, or use cn.sample."
        )
        raise ValueError(" ".join([problem, *warnings]))
    shares = torch.stack([mode.value + normal.log_volume() for mode, normal in peaks]).softmax(0)
    kept = (shares >= _LEAST_SHARE).nonzero()[:, 0].tolist()
    if len(kept) > 1:
        warnings.append(
            f"The posterior has several modes, which differ in {peaks[kept[1]][0].differs_in!r}. The draws come from "
            f"{len(kept)} of them, each by its mass, so a mean may lie between them. There may be more."
        )
    return Approximation(
        normals=[peaks[number][1] for number in kept],
        shares=shares[kept] / shares[kept].sum(),
        metric="dense",
        method=f"Laplace's approximation at each mode that has mass: {len(kept)} of the {len(search.modes)} found.",
        advice="The posterior is not close to normal at its mode. Try cn.variational, or use cn.sample.",
        warnings=warnings,
    )


def _normal_at(objective: Objective, mode: Tensor) -> Normal | str:
    """The normal with the density's curvature, or else the parameter in which that is least.

    It comes from central differences of the gradient. Each round scales its steps by the curvature found in the last.
    """
    scales = mode.abs().clamp(min=1)
    for _ in range(3):
        above, below = (mode + torch.diag(sign * _STEP * scales) for sign in (1, -1))
        (high, ahead), (low, behind) = objective.with_gradient(above), objective.with_gradient(below)
        precision = ((behind - ahead) / (above - below).diagonal()[:, None]).where((high + low).isfinite()[:, None], 0)
        curvature = precision.diagonal()
        scales = curvature.rsqrt().where((curvature > 0) & curvature.isfinite(), scales / 100)
    unit = curvature.rsqrt()
    values, vectors = torch.linalg.eigh(((precision + precision.T) / 2 * unit * unit[:, None]).nan_to_num(0, 0, 0))
    if not (precision.isfinite().all() and values[0] > _STEP**3):
        return objective.largest_in(vectors[:, 0].abs())
    return Normal(mode, unit, vectors, values.rsqrt())
