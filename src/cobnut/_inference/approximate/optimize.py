"""`cn.optimize`: the mode of the compiled density."""

from typing import Any

import torch
from torch import Tensor

from cobnut._inference.approximate.modes import find_modes
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.engines.settings import checked_seed, derived_seed
from cobnut._inference.starts.inits import Init, read_init
from cobnut._model.run import Run
from cobnut._model.running import ModelOrPath, on_host
from cobnut._model.terms import Term, TermKind
from cobnut._support.source_lines import warn_here


@on_host()
def optimize(
    model: ModelOrPath,
    data: Any = None,
    *,
    jacobian: bool = False,
    init: Init = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> dict[str, Tensor]:
    """The posterior's mode: each parameter and recorded quantity, by name. It warns if it finds none, or several.

    With `jacobian`, it is the mode in the unconstrained coordinates, which is the one that `laplace` uses.
    """
    counted = (lambda run: run.terms) if jacobian else _without_jacobians
    objective = Objective(model, data, device, checked_seed(seed), counted)
    (best, *others), ridge, unsettled = find_modes(objective, read_init(init))
    if problem := unsettled or ridge:
        warn_here(problem)
    elif others:
        warn_here(
            f"The posterior has several modes, which differ in {others[0].differs_in!r}. This is the highest that was "
            f"found; another's log density is lower by {best.value - others[0].value:.3g}. Try other values of init."
        )
    values = objective.density.constrain(best.position)
    if generation := objective.generation:
        draws, stream = (
            {name: each[None, None] for name, each in values.items()},
            derived_seed(objective.seed, "generated"),
        )
        generated, warnings = generation.collect(draws, (1, 1), stream, objective.device, generation.wanted(None))
        values |= {name: each[0, 0] for name, each in generated.items()}
        for message in warnings:
            warn_here(message)
    return values


def _without_jacobians(run: Run) -> list[Term]:
    return [term for term in run.terms if term.kind is not TermKind.JACOBIAN]
