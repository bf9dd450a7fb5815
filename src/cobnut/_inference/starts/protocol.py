"""What the host and the chains agree on during the search: their phases, their state, and where the ends lie."""

import math

import numpy as np

from cobnut._inference.engines.chains import Chains
from cobnut._inference.engines.state import Field, rare
from cobnut._inference.starts.ends import FALLEN, Ends
from cobnut._runtime import defines

PHASES = (
    "FRESH",
    "STARTING",
    "PROBING",
    "BUILDING",
    "CLIMBING",
    "EVALUATING",
    "PLACED",
    "JUMPING",
    "RECENTRING",
    "RECENTRED",
    "RELEASED",
)
"""What a chain is doing. Checkpoints hold these numbers, so a new phase goes last."""

MOST_SEARCHING_CHAINS = 64  # Of one fit.
MOST_RECENTRINGS = 3  # The last of them goes back to non-centred coordinates.
POINTS = 8  # That a chain evaluates in one launch.
QUEUE_BASE = 16
# Down a funnel the density gains what the entropy loses, and at a weight of 1 the estimate's noise would decide.
ENTROPY_WEIGHT = 1.5

# Rows among the subtrees' vectors. Points to evaluate take the place of L-BFGS's pairs, which come first.
_ENTRY_ROW, _ENDS_ROW, _MOST_ENDS, _END_VECTORS = 10, 12, 8, 5
BORROWED_VECTORS = _ENDS_ROW + _MOST_ENDS * _END_VECTORS

SEARCH_STATE = (
    Field("int", "modes"),  # In its fit's table.
    *rare(
        Field("int", "fit"),  # Its number, among those of the launch.
        Field("int", "coordinates"),  # Of its fit.
        Field("i64", "first_prior_start"),  # The row at which its fit's begin.
        # The path under way (search.h).
        Field("wide", "slope"),
        Field("wide", "stretch"),  # Lengthens the step where the density does not curve down.
        Field("wide", "entry_mass"),
        Field("int", "is_held"),
        Field("int", "levels_left"),
        Field("int", "pairs"),
        Field("int", "path_steps"),
        Field("int", "paths"),  # Those that have ended,
        Field("int", "ends"),  # and how many distinct ends are kept.
        Field("wide", "highest_end", start=-math.inf),
        Field("wide", "highest_lost", start=-math.inf),  # Of the peaks that there was no room to keep.
        # What the host has asked for.
        Field("int", "searches_again"),
        Field("int", "points_left"),
        Field("int", "recentrings_left"),
        Field("wide", "recentred_mass", start=-math.inf),  # Of the end for which the coordinates were chosen.
        Field("i64", "ends_to_finish"),  # Each digit in QUEUE_BASE is an end's number plus one. The lowest is next.
        Field("int", "has_finished_ends"),
        # Jumps between modes (jumps.h). The counts are of the iterations after warm-up.
        Field("int", "mode"),
        Field("int", "proposed_mode"),
        Field("int", "has_tried_jump"),
        Field("int", "has_jumped"),  # Warm-up included.
        Field("int", "jumps"),
        Field("int", "crossings"),
    ),
)

DECLARATIONS = defines(
    {
        "ENTROPY_WEIGHT": str(ENTROPY_WEIGHT),
        "POINTS": POINTS,
        "QUEUE_BASE": QUEUE_BASE,
        "MOST_RECENTRINGS": MOST_RECENTRINGS,
        "ENTRY_ROW": _ENTRY_ROW,
        "ENDS_ROW": _ENDS_ROW,
        "MOST_ENDS": _MOST_ENDS,
        "END_VECTORS": _END_VECTORS,
    }
) + "".join(f"enum {{ {', '.join(names).upper()} }};\n" for names in (PHASES, Ends._fields[_END_VECTORS - 1 :]))


def send_back(chains: Chains, ids: np.ndarray, phase: str, **fields: np.ndarray | float) -> None:
    """Has those chains go on at iteration -1, with a new budget and these values in their states."""
    for name, value in {"iteration": -1, "evaluations": 0, "phase": PHASES.index(phase), **fields}.items():
        chains.states[name][ids] = value


def searching_chains(rivals: int, fits: np.ndarray) -> np.ndarray:
    """A row of chains' numbers for each of those fits, if every fit has `rivals` chains."""
    return fits[:, None] * rivals + np.arange(min(rivals, MOST_SEARCHING_CHAINS))


def ends_of(chains: Chains, rivals: int) -> Ends:
    """Each group of `rivals` chains pools its ends, with the same number of places for each chain that searches."""
    counts = chains.states["ends"].reshape(-1, rivals)[:, :MOST_SEARCHING_CHAINS]
    most = max(1, counts.max())
    used = slice(_ENDS_ROW, _ENDS_ROW + _END_VECTORS * int(most))
    kept = chains.vectors("subtrees", used, MOST_SEARCHING_CHAINS if len(counts) == 1 else None)
    rows = (
        kept.unflatten(0, (len(counts), -1))[:, :MOST_SEARCHING_CHAINS]
        .to("cpu", copy=True)
        .numpy()
        .astype(float, copy=False)
    )
    rows = rows.reshape(len(counts), -1, _END_VECTORS, chains.stride)
    peak, variance, entry, entry_variance, facts = np.moveaxis(rows, 2, 0)
    exists = (np.arange(most) < counts[..., None]).reshape(len(facts), -1)
    # A path that has fallen stores minus infinity. So does one whose log density overflows in float32.
    value, entry_mass = np.where(exists, facts[..., 0].clip(FALLEN), -np.inf), np.where(exists, facts[..., 3], -np.inf)
    converged, paths = exists & (facts[..., 1] != 0), exists * facts[..., 2]
    return Ends(peak, variance, entry, entry_variance, value, converged, paths, entry_mass)
