"""The host's side of centring: the first weights, and one choice for all the chains of a fit. See centring.h."""

import numpy as np
import torch
from torch import Tensor

from cobnut._density.centring.coordinates import TUNING_ROWS, spread_under
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains
from cobnut._inference.engines.state import Field, rare
from cobnut._inference.starts.protocol import MOST_RECENTRINGS
from cobnut._inference.starts.search import Fits
from cobnut._model.layout import Layout
from cobnut._runtime import defines

CENTRING_STATE = (Field("int", "has_new_centring"), *rare(Field("int", "centring_count")))

CENTRING_VECTORS = dict.fromkeys(TUNING_ROWS, 1) | {
    "own_weights": 1,  # Those that give the model's own coordinates.
    "centring_sums": 5,
    "proposed_centring": 3,
}

_FIRST_CENTRING = 20  # No change is made before this iteration.
_MOST_VOTING_CHAINS = 64
_LEAST_SHARE = 0.005  # Below this a share is noise, which a tiny scale would magnify.


DECLARATIONS = defines({"FIRST_CENTRING": _FIRST_CENTRING})


def last_centring(warmup: int) -> int:
    """The iteration of the last change, or 0 if warm-up is too short for any.

    It is the sync point two before the last, so that the metric has time to follow. A short warm-up leaves it one.
    """
    last = int(0.85 * warmup) // (2 if warmup < 250 else 4)
    return last if last >= _FIRST_CENTRING else 0


def begin(chains: Chains, fits: Fits, warmup: int) -> None:
    """The search begins non-centred, as a centred hierarchy has no peak. Given starts are in the model's terms."""
    rows = np.zeros((len(fits.models), 2, chains.stride))
    for row, model in zip(rows, fits.models, strict=True):
        assert model.centring
        covered, parents = model.centring.covered, model.centring.parents
        own = {name: mask & model.centring.is_centred[name] for name, mask in covered.items()}
        whole = {name: torch.ones(model.free_shapes[name], dtype=torch.bool) for name in parents}
        row[:, chains.places[: model.dim]] = [_flat(model, masks).numpy() for masks in (own, covered | whole)]
    rows = np.repeat(rows, np.multiply(fits.counts, len(chains.states) // sum(fits.counts)), 0)
    own_weights, in_hierarchy = np.split(rows, 2, 1)
    chains.write_rows("own_weights", own_weights)
    if chains.has_given_starts or not last_centring(warmup):
        for name in TUNING_ROWS[:3]:
            chains.write_rows(name, own_weights)
    else:
        chains.states["recentrings_left"] = MOST_RECENTRINGS
        chains.write_rows("step_end", in_hierarchy)  # IN_HIERARCHY of search.h.


def _flat(model: TracedModel, masks: dict[str, Tensor]) -> Tensor:
    parts = (masks.get(name, torch.zeros(shape, dtype=torch.bool)) for name, shape in model.free_shapes.items())
    return torch.cat([part.flatten() for part in parts])


def pool_choices(chains: Chains) -> None:
    """If the chains have proposed new weights, gives them all the median, and rescales the recorded draws to match."""
    voters = np.flatnonzero(chains.states["has_new_centring"][:_MOST_VOTING_CHAINS])
    if not len(voters) or chains.states["has_jumped"].any():
        chains.states["has_new_centring"] = 0
        return
    proposals = chains.vectors("proposed_centring", chains=_MOST_VOTING_CHAINS).numpy(force=True)[voters]
    ordered = np.sort(proposals, 0)
    chosen = (ordered[len(voters) // 2] + ordered[(len(voters) - 1) // 2]) / 2
    chosen[:2] = np.where(chosen[:2] < _LEAST_SHARE, 0, chosen[:2])
    weights, rates = (chains.vectors(name, chains=1)[0, 0].cpu() for name in ("scale_weights", "scale_rates"))
    growth = 1 / spread_under(torch.from_numpy(chosen[2]), weights, rates)
    history = chains.read("history")
    chains.write("history", history.mul_(torch.stack([growth, 1 / growth]).to(history.device)))
    chains.write_rows("proposed_centring", chosen[None])
    chains.states["has_new_centring"] = 1


def describe(chains: Chains, model: TracedModel) -> str:
    """For `Fit.choices`, of a fit whose chains chose together."""
    if not model.centring:
        return (
            "The model has no prior that could be centred."
            if model.may_centre
            else "Off, so the model is sampled as written."
        )
    weights, rates, scales = (
        chains.vectors(name, chains=1)[0, 0].cpu()[chains.places[: model.dim]]
        for name in ("scale_weights", "scale_rates", "scales")
    )
    # The search names no usual scale, so its share is given at one that a chain has had.
    weights = torch.where(weights > 0, weights, 1 - spread_under(scales, weights, rates) ** -2)
    by_name, parts = Layout(model.free_shapes, weights.dtype, weights.dtype.itemsize).views(weights), []
    for name in (name for name in model.free_shapes if name in model.centring.covered):
        low, high = (f"{each.item():.0%}" for each in by_name[name].flatten()[model.centring.covered[name]].aminmax())
        form = "centred" if model.centring.is_centred[name] else "non-centred"
        parts.append(f"{name!r}, written {form}, is {low if low == high else f'{low} to {high}'} centred")
    more = [f"and so on for {len(parts) - 8} more"] if len(parts) > 8 else []
    return "; ".join([*parts[:8], *more]) + "."
