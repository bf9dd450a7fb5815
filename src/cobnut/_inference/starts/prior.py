"""What the declarations tell the search: starting points from the priors, and which coordinates are logarithms."""

import math

import torch
from torch import Tensor

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import derived_seed
from cobnut._model.checks.truncation import Declaration
from cobnut._model.running import torch_settings
from cobnut._model.terms import TermKind

_MOST_STARTS, _FEWEST_STARTS, _MOST_NUMBERS = 128, 4, 2**18
_SPREAD = 32  # So many of the first starts span all the draws, from one extreme to the other.


def count_for(dim: int) -> int:
    return max(_FEWEST_STARTS, min(_MOST_STARTS, _MOST_NUMBERS // dim))


def prior_starts(traced: TracedModel, count: int, seed: int, may_use_data: bool = True) -> Tensor:
    """Shaped `(count, dim)`. NaN where a prior cannot be drawn, or a draw lies outside the parameter's support.

    A prior whose arguments are parameters is drawn at the values that those had when the model was traced.
    """
    with_data = {term.site for term in traced.terms if term.kind is TermKind.PRIOR and term.data}
    # The search sees these as standard scores, which the box covers.
    standardised, blocks = traced.centring.is_centred if traced.centring else (), []
    with torch_settings(traced.dtype), torch.no_grad(), torch.random.fork_rng([]):
        for name, declaration in traced.declarations.items():
            torch.default_generator.manual_seed(derived_seed(seed, "starts", name))
            size = math.prod(traced.free_shapes[name])
            is_wanted = size and (may_use_data or name not in with_data) and name not in standardised
            drawn = _drawn(declaration, count) if is_wanted else None
            blocks.append(torch.full((count, size), math.nan) if drawn is None else _spread_first(drawn))
    return torch.cat(blocks, 1).nan_to_num(math.nan, math.nan, math.nan)


def are_logarithmic(traced: TracedModel) -> Tensor:
    """For each coordinate, whether it is a logarithm, a logit or the like. Those are the ones that move a Jacobian."""
    found = []
    with torch_settings(traced.dtype):
        for name, declaration in traced.declarations.items():
            shape = traced.free_shapes[name]
            free = torch.linspace(0.3, 1.1, math.prod(shape), requires_grad=True)
            terms = declaration.transform.forward(free.view(shape))[1]
            slopes = None
            if terms is not None and terms.requires_grad:
                (slopes,) = torch.autograd.grad(terms.sum(), free, allow_unused=True)
            found.append(torch.zeros(len(free), dtype=torch.bool) if slopes is None else slopes != 0)
    return torch.cat(found)


def _drawn(declaration: Declaration, count: int) -> Tensor | None:
    prior, transform, shape, _ = declaration
    if prior is None:
        return None
    try:
        values = prior.expand(shape[: len(shape) - len(prior.event_shape)]).sample((count,))
        given = torch.linalg.cholesky_ex(values).L if transform.factored else values
        return transform.inverse(given).reshape(count, -1).to(torch.get_default_dtype())
    except (NotImplementedError, RuntimeError, ValueError):  # A distribution need only have a density.
        return None


def _spread_first(draws: Tensor) -> Tensor:
    """So that a small, far part of a mixture is among the first."""
    count, order = len(draws), draws.sum(1).argsort()
    turns = torch.rand(count)
    turns[order[torch.linspace(0, count - 1, min(count, _SPREAD)).round().long()]] -= 1
    return draws[turns.argsort()]
