"""What every peer's sampler takes and returns."""

from dataclasses import dataclass

import numpy as np

# Each model's constrained parameters, in the order of the last axis of `draws`.
PARAMETERS = {
    "eight_schools": ("theta_trans", "mu", "tau"),
    "radon_mn": ("sigma_y", "sigma_alpha", "sigma_beta", "alpha_raw", "beta_raw", "mu_alpha", "mu_beta"),
    "irt_2pl": ("sigma_theta", "theta", "sigma_a", "a", "mu_b", "sigma_b", "b"),
    "kidiq": ("beta", "sigma"),
}


@dataclass(frozen=True)
class Job:
    """A model, its data as Stan JSON holds them, and the length of the run."""

    model: str
    data: dict
    device: str
    chains: int
    warmup: int
    draws: int


@dataclass(frozen=True)
class Result:
    """One run. `parameters` maps a name to (chain, draw, ...); the counts cover the kept draws."""

    parameters: dict[str, np.ndarray]
    seconds: float
    divergences: int
    steps: int
