"""Brings a checkpoint from a store of versions 1 to 3 up to the present sampler.

That sampler did not refine its steps. A chain ends the trajectory that it was in without refining, since the field
`most_halvings` starts at zero, and refines from its next one on.
"""

from collections.abc import Mapping

import numpy as np

_DROPPED_FIELDS = ("warmup_divergences",)
_VECTORS_A_LEVEL, _EARLIER_VECTORS_A_LEVEL = 5, 3  # Of the tree.


def is_earlier(arrays: Mapping[str, np.ndarray]) -> bool:
    return "state.warmup_divergences" in arrays


def upgraded(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = {key: values for key, values in arrays.items() if key.removeprefix("state.") not in _DROPPED_FIELDS}
    chains, _, stride = found["vectors.subtrees"].shape
    levels = found["vectors.subtrees"].reshape(chains, -1, _EARLIER_VECTORS_A_LEVEL, stride)
    more = [(0, 0), (0, 0), (0, _VECTORS_A_LEVEL - _EARLIER_VECTORS_A_LEVEL), (0, 0)]
    found["vectors.subtrees"] = np.pad(levels, more).reshape(chains, -1, stride)
    return found | {"state.tree_steps": found["state.steps"]}
