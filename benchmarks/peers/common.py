"""What every peer's sampler takes and returns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Each model's constrained parameters, in the order of the last axis of `draws`.
PARAMETERS = {
    "eight_schools": ("theta_trans", "mu", "tau"),
    "radon_mn": ("sigma_y", "sigma_alpha", "sigma_beta", "alpha_raw", "beta_raw", "mu_alpha", "mu_beta"),
    "irt_2pl": ("sigma_theta", "theta", "sigma_a", "a", "mu_b", "sigma_b", "b"),
    "kidiq": ("beta", "sigma"),
    "garch11": ("mu", "alpha0", "alpha1", "beta1"),
    "arma11": ("mu", "phi", "theta", "sigma"),
    "hmm_example": ("theta1", "theta2", "mu"),
    "lotka_volterra": ("theta", "z_init", "sigma"),
    "gp_pois_regr": ("rho", "alpha", "f_tilde"),
    "diamonds": ("b", "Intercept", "sigma"),
    "earnings": ("beta", "sigma"),
    "sblrc": ("beta", "sigma"),
    "arK": ("alpha", "beta", "sigma"),
    "low_dim_gauss_mix": ("mu", "sigma", "theta"),
    "radon_all": ("alpha_raw", "beta", "mu_alpha", "sigma_alpha", "sigma_y"),
    "logistic": ("beta",),
    "shop": ("a", "b", "sigma"),
}


def stan_programs(folder: str = "stan") -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / folder).glob("*.stan"))}


@dataclass(frozen=True)
class Job:
    """A model, its data as Stan JSON or an .npz file holds them, and the length of the run."""

    model: str
    data: dict
    device: str
    chains: int
    warmup: int
    draws: int

    def arrays(self) -> dict:
        """The data with every list or array as a float64 array; scalars stay as they are."""
        return {name: np.asarray(x, dtype=float) if np.ndim(x) else x for name, x in self.data.items()}


@dataclass(frozen=True)
class Result:
    """One run. `parameters` maps a name to (chain, draw, ...); the counts cover the kept draws."""

    parameters: dict[str, np.ndarray]
    seconds: float
    divergences: int
    steps: int
