"""Convergence diagnostics for any tensor of draws.

Each function takes draws shaped (chain, draw, ...) and returns float64 shaped (...), on the same device.
An element that is constant or not finite gives NaN, as do chains of fewer than four draws.
"""

from cobnut._results.diagnostics.tensors import ess_bulk, ess_tail, mcse_mean, mcse_sd, nested_rhat, rhat

__all__ = ["ess_bulk", "ess_tail", "mcse_mean", "mcse_sd", "nested_rhat", "rhat"]
