"""Sequential loops: plain torch functions that, inside a model, become loops of the kernel."""

from cobnut._loops import small_matrices  # noqa: F401 (registers its decompositions)
from cobnut._loops.odeint import odeint
from cobnut._loops.scan import scan

__all__ = ["odeint", "scan"]
