"""Brings a checkpoint from a store of versions 1 to 4 up to the present sampler.

The sampler of versions 1 to 3 did not refine its steps. A chain ends the trajectory that it was in without refining,
since the field `most_halvings` starts at zero, and refines from its next one on. Nor did it search for modes, or
centre, and a run that has begun does neither.

That of version 4 centred by another formula, in which its positions, metric and modes are given. Such chains warm up
again, and then go on from the draws that they have.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.moments import CHECKPOINT_KEY
from cobnut._inference.starts.protocol import PHASES

_DROPPED_FIELDS = ("warmup_divergences", "region_log_density", "least_entropy", "most_entropy", "trees_cut_short")
_VECTORS_A_LEVEL, _EARLIER_VECTORS_A_LEVEL = 4, 3  # Of the tree.


def is_earlier(arrays: Mapping[str, np.ndarray]) -> bool:
    return "state.warmup_divergences" in arrays


def has_begun(arrays: Mapping[str, np.ndarray]) -> bool:
    """Whether every chain has a start, or has given up. Until then the run has no draws, and can begin again."""
    return bool(((arrays["state.phase"] > PHASES.index("STARTING")) | (arrays["state.failed"] != 0)).all())


def upgraded(arrays: Mapping[str, np.ndarray], warm_up: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    found = {key: values for key, values in arrays.items() if key.removeprefix("state.") not in _DROPPED_FIELDS}
    chains, _, stride = found["vectors.subtrees"].shape
    levels = found["vectors.subtrees"].reshape(chains, -1, _EARLIER_VECTORS_A_LEVEL, stride)
    more = [(0, 0), (0, 0), (0, _VECTORS_A_LEVEL - _EARLIER_VECTORS_A_LEVEL), (0, 0)]
    found["vectors.subtrees"] = np.pad(levels, more).reshape(chains, -1, stride)
    found["state.tree_steps"] = found["state.steps"]
    return found, warm_up | {"search": {"has_ended": True, "facts": []}}


def has_earlier_centring(arrays: Mapping[str, np.ndarray]) -> bool:
    return "vectors.scale_floors" in arrays


def warmed_up_again(engine: Engine, arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A checkpoint of the engine's new chains, with the counts and the running moments of those in `arrays`."""
    engine.run_warm_up()
    found, warm_up = engine.checkpoint()
    # Chains take up the pool's step at their next trajectory, where one that is far from it would go back to warm-up.
    warm_up["broadcast"]["pool_step"] = 0.0
    for key in ("state.iteration", "state.divergences", "state.failed"):
        found[key] = np.maximum(found[key], arrays[key])
    return found | ({CHECKPOINT_KEY: arrays[CHECKPOINT_KEY]} if CHECKPOINT_KEY in arrays else {}), warm_up
