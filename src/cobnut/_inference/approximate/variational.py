"""`cn.variational`: the normal of the highest ELBO, from the best that Pathfinder finds."""

from typing import Any

import torch

from cobnut._density.engines import check_choice
from cobnut._inference.approximate.ascent import STILL_RISING, fit_normal
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.approximate.pathfinder import best_normals, other_mode
from cobnut._inference.approximate.resampling import Approximation, Proposals, check_memory
from cobnut._inference.engines.settings import checked_count, checked_seed
from cobnut._inference.starts.inits import Init, read_init
from cobnut._model.running import ModelOrPath, on_host
from cobnut._results import Fit

FAMILIES = ("diagonal", "low_rank", "dense")
LARGEST_DENSE = 1024  # Dimensions. Each step takes two eigendecompositions.
_PATHS = 16

_ADVICE = {
    "diagonal": "Try family='low_rank', which has correlations, or use cn.sample.",
    "low_rank": "Use cn.sample.",
    "dense": "Use cn.sample.",
}


@on_host()
def variational(
    model: ModelOrPath,
    data: Any = None,
    *,
    family: str = "low_rank",
    draws: int = 4000,
    seed: int | None = None,
    init: Init = None,
    device: str | torch.device = "auto",
) -> Fit:
    """Draws, as one chain, from the normal of the highest ELBO, resampled by importance.

    Its covariance is "diagonal", "dense", or "low_rank": a diagonal that is corrected in up to 32 directions. It
    chooses its own step size, stops by itself, and warns if Pareto k passes 0.7.
    """
    check_choice("family", family, FAMILIES)
    seed, draws = checked_seed(seed), checked_count("draws", draws, 1)
    objective = Objective(model, data, device, seed)
    if family == "dense" and objective.dim > LARGEST_DENSE:
        raise ValueError(
            f"family='dense' takes at most {LARGEST_DENSE:,} dimensions, and the model has {objective.dim:,}. "
            "Use family='low_rank'."
        )
    check_memory(objective, draws)
    normals, elbos = best_normals(objective, read_init(init), _PATHS)
    normal, bound, has_settled = fit_normal(objective, normals[int(elbos.argmax())], family)
    warnings = [] if has_settled else [STILL_RISING]
    # Pareto k cannot show a mode that no proposal reaches.
    if name := other_mode(objective, [*normals, normal], torch.cat([elbos, elbos.new_tensor([bound])])):
        warnings.append(_SEVERAL.format(name=name))
    approximation = Approximation(
        normals=[normal],
        shares=normal.mean.new_ones(1),
        metric=family,
        method=f"Variational inference, to an ELBO of {bound:.2f}.",
        advice=_ADVICE[family],
        warnings=warnings,
    )
    return Proposals(objective, approximation, draws).resampled(worth=draws)


_SEVERAL = (
    "The posterior has mass that one normal cannot reach, at other values of {name!r}, as when it has several modes. "
    "These draws leave it out. Use cn.pathfinder or cn.sample."
)
