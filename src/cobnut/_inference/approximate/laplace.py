"""`cn.laplace`: the normal approximation at the mode, in unconstrained coordinates."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.density import Density
from cobnut._density.traced import TracedModel
from cobnut._inference.approximate.optimize import find_mode, quickest_density
from cobnut._inference.approximate.undetached import undetached
from cobnut._inference.engines.settings import checked_count, checked_seed, derived_seed
from cobnut._inference.run.attach_data import attach_data
from cobnut._model.running import ModelFunction, on_host
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._runtime.host import Host
from cobnut._support.source_lines import warn_here

LARGEST = 8192  # Dimensions. The Hessian is dense.
_LEAST_SHARE = 0.5  # Of the draws, that importance weights must leave effective.


@on_host()
def laplace(
    model: ModelFunction,
    data: Any = None,
    *,
    draws: int = 4000,
    seed: int | None = None,
    init: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
) -> Fit:
    """Independent draws, as one chain, from the normal that matches the density's mode and curvature.

    That normal is in the unconstrained coordinates, so every draw meets its constraint. It warns if the posterior is
    visibly not normal there.
    """
    started, seed, draws = time.perf_counter(), checked_seed(seed), checked_count("draws", draws, 1)
    traced = TracedModel(undetached(model), data, torch.float64)
    if traced.dim > LARGEST:
        raise ValueError(
            f"laplace takes at most {LARGEST:,} dimensions, and the model has {traced.dim:,}. Use cn.sample."
        )
    if (needed := 8 * draws * (4 * traced.dim + traced.size_of(traced.shapes))) > Host().free_bytes():
        raise MemoryError(f"draws={draws:,} needs {needed / 2**30:,.1f} GiB, more than is free. Ask for fewer.")
    density, compiled = quickest_density(traced, device), time.perf_counter()
    mode, messages = find_mode(traced, density, init, derived_seed(seed, "laplace", "mode"))
    root = _covariance_root(density, mode, messages)
    generator = np.random.default_rng(derived_seed(seed, "laplace", "draws"))
    noise = torch.from_numpy(generator.standard_normal((1, draws, density.dim))).to(density.device)
    points = mode + noise @ root.T
    lp = density.log_density_and_gradient(points)[0]
    values = density.constrain(points)
    facts = RunFacts(
        seed=seed,
        engine=density.engine,
        device=density._target.name,
        metric="dense",
        warnings=messages + _mismatch(lp + noise.square().sum(-1) / 2),
        timings={"compile": compiled - started, "sample": time.perf_counter() - compiled},
    )
    for message in facts.warnings:
        warn_here(message)
    contents = Contents(draws=values, stats={"lp": lp}, dims=traced.dims, coords=traced.coords, facts=facts)
    return Fit(attach_data(contents, traced.bound, traced.usage, traced))


def _covariance_root(density: Density, mode: Tensor, messages: list[str]) -> Tensor:
    """From central differences of the gradient. Each round scales its steps by the curvature found in the last."""
    share = torch.finfo(density.dtype).eps ** 0.25
    scales = mode.abs().clamp(min=1)
    for _ in range(3):
        above, below = (mode + torch.diag(sign * share * scales) for sign in (1, -1))
        falls = density.log_density_and_gradient(below)[1] - density.log_density_and_gradient(above)[1]
        precision = falls / (above - below).diagonal()[:, None]
        curvature = precision.diagonal()
        scales = curvature.rsqrt().where((curvature > 0) & curvature.isfinite(), scales / 100)
    unit = curvature.rsqrt()
    values, vectors = torch.linalg.eigh(((precision + precision.T) / 2 * unit * unit[:, None]).nan_to_num(0, 0, 0))
    if not (precision.isfinite().all() and values[0] > share**3):
        weights = density.layout.views(density.layout.pack(vectors[:, 0].square()))
        name = max(weights, key=lambda name: weights[name].sum().item())
        problem = (
            f"The log density does not curve down in every direction at its mode, least of all in {name!r}, so no "
            "normal approximates it. Give every parameter a proper prior, or use cn.sample."
        )
        raise ValueError(" ".join([problem, *messages]))
    return unit[:, None] * vectors * values.rsqrt()


def _mismatch(log_weights: Tensor) -> list[str]:
    weights = log_weights.flatten().nan_to_num(-math.inf, neginf=-math.inf).softmax(0)
    if (share := (1 / weights.square().sum() / len(weights)).nan_to_num().item()) >= _LEAST_SHARE:
        return []
    return [
        f"The posterior is not close to normal: weighted by its density, these draws are worth {share:.0%} of their "
        "number. Means and intervals may be far off. Use cn.sample."
    ]
