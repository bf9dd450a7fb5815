"""How each ATen operation becomes expressions. An operation that is missing here goes through torch's own
decomposition, if it has one."""

from cobnut._compiler.lowering.lowerings import (  # noqa: F401
    indexing,
    linear_algebra,
    loops,
    movement,
    pointwise,
    products,
    reductions,
    searches,
)
from cobnut._compiler.lowering.lowerings.registry import COMPARES_WITH_RESULT, LOWERINGS, Unsupported

__all__ = ["COMPARES_WITH_RESULT", "LOWERINGS", "Unsupported"]
