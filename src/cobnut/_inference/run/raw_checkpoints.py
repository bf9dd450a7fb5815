"""Names the contents of a checkpoint from a store of version 1 or 2, which dumped the chains' memory as it lay.

The layouts here are those of the kernel that wrote it, and must never change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

# The members of the struct in order, under their present names. A "point" was a struct of its own.
_MEMBERS = (
    ("i64", "phase iteration divergences evaluations pooled warmup_divergences"),
    ("wide", "step_size region_log_density least_entropy most_entropy"),
    ("int", "id attempt awaiting"),
    ("point", "draw candidate"),
    ("wide", "first_energy step weight subtree_weight log_weight_unit acceptance symmetric_acceptance subtree_uniform"),
    ("int", "draw_slot depth leaf steps distance far_distance"),
    ("int", "diverged reached_limit diverged_unkept reached_limit_unkept solver_failed_unkept"),
    ("wide", "log_step_centre log_step_average acceptance_error"),
    ("int", "updates averaged probe_direction metric_changed foreground foreground_count background_count window"),
    ("int", "sync_point metric_rank"),
)
_STARTING, _BUILDING, _FINISHED, _FAILED = 1, 3, 4, 5

_FIRST_ROWS = {
    "position": 0, "gradient": 1, "momentum": 2, "variance": 3, "force": 4, "far_position": 5, "far_force": 6,
    "far_momentum": 7, "near_momentum": 8, "momentum_sum": 9, "proposals": 10, "estimators": 14, "subtrees": 22,
}  # fmt: skip
_BROADCAST = (
    "target_accept", "fixed_step", "max_depth", "sync_point", "next_sync", "has_metric", "pool_rank", "pool_step",
    "first_recorded", "recorded_every",
)  # fmt: skip


def is_raw(arrays: Mapping[str, np.ndarray]) -> bool:
    return "states" in arrays


def named_arrays(arrays: Mapping[str, np.ndarray], wide_bytes: int) -> dict[str, np.ndarray]:
    """As `Chains.named_arrays` gives them."""
    vectors = dict(zip(_FIRST_ROWS, np.split(arrays["vectors"], list(_FIRST_ROWS.values())[1:], axis=1), strict=True))
    if "positions" in arrays:  # The batched engine's.
        vectors["position"] = arrays["positions"][:, None]
    return {
        **{f"state.{name}": values for name, values in _state(arrays["states"], wide_bytes).items()},
        **{f"vectors.{name}": values for name, values in vectors.items()},
        **{f"shared.{name}": arrays[name] for name in ("pool", "history")},
    }


def _state(rows: np.ndarray, wide_bytes: int) -> dict[str, np.ndarray]:
    wide = f"f{wide_bytes}"
    point = np.dtype([("log_density", wide), ("energy", wide), ("distance", "i4")], align=True)
    types = {"i64": "i8", "wide": wide, "int": "i4", "point": point}
    struct = np.dtype([(name, types[kind]) for kind, names in _MEMBERS for name in names.split()], align=True)
    records = np.ndarray(len(rows), struct, rows, strides=rows.strides[:1])
    state = {name: records[name] for name in struct.names or ()}
    for name in ("draw", "candidate"):
        state |= {f"{name}_{part}": records[name][part] for part in point.names or ()}
        del state[name]
    # Two phases told the engine that the chain had ended. Now the iteration and a flag do.
    phase = state["phase"]
    state["phase"] = np.select([phase == _FINISHED, phase == _FAILED], [_BUILDING, _STARTING], phase)
    return state | {"failed": phase == _FAILED}


def warm_up_state(facts: Mapping[str, Any]) -> dict[str, Any]:
    """As `PooledWarmUp.state` gives it."""
    pool = facts["adaptation"]
    return {
        "rank": pool["rank"],
        "predicted_gain": pool["gain"],
        "later_syncs": pool["ahead"],
        "last_sync": pool["since"],
        "evaluations": pool["evaluations"],
        "broadcast": dict(zip(_BROADCAST, pool["notice"], strict=True)),
        "recorded": pool["shown"],
    }
