"""Where the paths of L-BFGS begin."""

from collections.abc import Mapping
from typing import Any

import torch

from cobnut._density.failures import no_start
from cobnut._inference.approximate.lbfgs import Paths, begin
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.engines.settings import derived_seed
from cobnut._inference.run.options import check_names, starts_of
from cobnut._inference.starts.prior import prior_starts

_FEWEST_CANDIDATES, _MOST_NUMBERS = 32, 2**22
_SHRINKINGS = (1, 0.5, 0.2, 0.05, 0.01)  # Of the candidates towards the middle, while all fail. See search.h.
_SHAKE = 1e-6  # What the user gives may be a saddle or a minimum.


def start_paths(objective: Objective, init: Mapping[str, Any] | None, count: int, candidates: int) -> Paths:
    """Up to `count` paths, from about so many `candidates` of the prior, and from the box (-2, 2).

    A quarter are the highest candidates, which finds narrow peaks. Those tend to lie on one slope, so the rest are
    taken as they come: two from the prior for each from the box.
    """
    traced = objective.traced
    check_names("init", init or (), [*traced.shapes, *(objective.generation.kinds if objective.generation else ())])
    boxed = max(count, _FEWEST_CANDIDATES)
    candidates = max(boxed, min(candidates, _MOST_NUMBERS // objective.dim))
    box = 4 * objective.uniform(candidates + boxed, objective.dim) - 2
    prior = prior_starts(traced, candidates, derived_seed(objective.seed, "approximate")).to(box)
    drawn = torch.cat([prior.where(~prior.isnan(), box[:candidates]), box[candidates:]])
    middles = torch.cat([prior.nanmean(0).nan_to_num(0).expand_as(prior), torch.zeros_like(box[candidates:])])
    given = starts_of(traced, 1, init)
    for share in _SHRINKINGS:
        points = torch.lerp(middles, drawn, share)
        if given is not None:
            points = (given.to(box) + _SHAKE * box).where(~given.to(box).isnan(), points)
        values, gradients = objective.with_gradient(points)
        if (heights := values.cpu()).isfinite().any():
            break
    else:
        raise ValueError(no_start(traced, "The search", points[-1]))
    turns = torch.cat([torch.arange(candidates), 2 * torch.arange(boxed)])
    turns[heights.argsort(descending=True, stable=True)[: (count + 3) // 4]] = -1
    order = turns.argsort(stable=True)
    chosen = order[heights[order].isfinite()][:count].to(objective.device)
    return begin(points[chosen], values[chosen], gradients[chosen])
