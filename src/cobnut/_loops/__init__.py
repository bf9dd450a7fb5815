"""Sequential loops: plain torch functions that, inside a model, become loops of the kernel."""

from cobnut._loops.odeint import odeint
from cobnut._loops.scan import scan

__all__ = ["odeint", "scan"]
