"""The terms that `T[lower, upper]` adds."""

import math

import torch

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.scalars import LOG_DIFF_EXP
from cobnut._stan.functions.use import Use
from cobnut._stan.machine.machine import Machine

_IMPOSSIBLE_IF = Op(lambda flag: torch.where(flag, -math.inf, 0.0), flags=1)


def log_mass(machine: Machine, tails: dict[str, Array]) -> Array:
    """From `_lcdf` at both bounds, or from the one tail."""
    return (
        Use(machine, "T")(LOG_DIFF_EXP, tails["upper"], tails["lower"])
        if len(tails) > 1
        else next(iter(tails.values()))
    )


def outside_bounds(machine: Machine, outcome: Array, bounds: dict[str, Array]) -> list[Array]:
    use = Use(machine, "T")
    pairs = ((outcome, bound) if side == "lower" else (bound, outcome) for side, bound in bounds.items())
    return [use(_IMPOSSIBLE_IF, use(ops.LESS, *pair)) for pair in pairs]
