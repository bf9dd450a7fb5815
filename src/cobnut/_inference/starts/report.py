"""What a fit says of its modes."""

from typing import Any, NamedTuple

import numpy as np

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains
from cobnut._inference.starts.search import VISITS_VECTORS

_LEAST_SHARE = 0.002  # Of the draws, for a mode to be worth a word.
_FEWEST_JUMPS, _LEAST_JUMP_RATE = 100, 0.1  # The second is a share of the jumps that normal modes would give.
_LEAST_CROSSING_RATE = 0.05  # Likewise, of the crossings by trajectories, for peaks to be parts of one mode.

_RUGGED = (
    "The posterior has so many peaks that the search has probably missed some, so the draws may leave out a part of "
    "it. Identify the model with a constraint or a tighter prior, or compare runs from other seeds."
)
_FUNNEL = "Paths of the search fell down a funnel, so it could not weigh their modes. Chains started far apart."


class ModeReport(NamedTuple):
    choice: str
    warnings: list[str]


def without_modes(chains: Chains) -> ModeReport:
    if chains.has_given_starts:
        return ModeReport("No search for other modes was made, since init was given.", [])
    return ModeReport("The search found no second mode that matters.", [])


def report_modes(
    chains: Chains, fit: int, facts: dict[str, Any], traced: TracedModel, visits: np.ndarray
) -> ModeReport:
    """`facts` are from that fit's survey, and `visits` from `visits_of`."""
    weights, warnings = np.array(facts["weights"]), [_RUGGED] if facts["is_rugged"] else []
    own = chains.states["fit"] == fit
    if (
        len(weights) > 1 and traced.centring and not chains.states["has_jumped"][own].any()
    ):  # See `is_choosing_centring`.
        return ModeReport("The search ended at several points, but no jumps showed them to be modes.", [])
    counts = visits[own].sum(0)[: len(weights)]
    shares = counts / max(1, counts.sum())
    if (np.maximum(shares, weights) >= _LEAST_SHARE).sum() < 2 or not counts.any():
        return ModeReport(_FUNNEL if facts.get("has_funnel") else without_modes(chains).choice, warnings)
    jumps, crossings = (int(chains.states[name][own].sum()) for name in ("jumps", "crossings"))
    expected = counts.sum() * max(1 - shares @ shares, 1 - weights @ weights)
    listed = [f"{share:.1%}" for share in np.sort(shares)[::-1] if share >= _LEAST_SHARE]
    name = _parameter_at(chains, traced, facts["place"])
    choice = f"Chains jumped {jumps:,} times between {len(weights)} peaks, which differ most in {name!r}."
    if crossings >= _LEAST_CROSSING_RATE * expected:
        return ModeReport(f"{choice} Trajectories often cross between them too.", warnings)
    has_given_up = not chains.states["modes"][own].all()  # A chain of many fits decides that by itself.
    if has_given_up or jumps < min(_FEWEST_JUMPS, _LEAST_JUMP_RATE * expected):
        warnings.append(
            f"The posterior has several modes, which differ most in {name!r}, and the chains moved between them only "
            f"{jumps:,} times, so the share of draws in each is not its probability. Raise draws, or separate the "
            "modes with a constraint or a tighter prior."
        )
    elif len(listed) > 1:
        warnings.append(
            f"The posterior has several modes, which differ most in {name!r}. The chains jumped between them, so their "
            f"shares of the draws are their probabilities, among the modes found: {', '.join(listed)}."
            " A mean may describe none of them; look "
            "at a histogram, or if they only swap labels, order the parameter."
        )
    return ModeReport(choice, warnings)


def visits_of(chains: Chains) -> np.ndarray:
    """By chain and mode, the draws after warm-up."""
    return chains.read_rows("visits", VISITS_VECTORS).reshape(len(chains.states), -1)


def _parameter_at(chains: Chains, traced: TracedModel, place: int) -> str:
    ends = np.cumsum([np.prod(shape) for shape in traced.free_shapes.values()])
    coordinate = np.searchsorted(chains.places.numpy(), place)
    return list(traced.free_shapes)[int(np.searchsorted(ends, coordinate, "right"))]
