"""Convergence diagnostics in torch, on the draws' own device.

The formulas are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), arXiv:1903.08008,
and, for nested R-hat, of Margossian et al. (2024), arXiv:2110.13017.
"""
