"""Standardised data, and the density that they give the hyperparameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut.gp._covariance import stationary
from cobnut.gp._hyperparameters import Raw
from cobnut.gp._likelihood import from_spectrum
from cobnut.gp._replay import Replayed, can_replay
from cobnut.gp._system import Spectrum, System, spectrum, task_spectrum

MOST_ROUNDING = 0.1
# The most points, or tasks, for which CUDA graphs are used. Beyond that `eigh` takes most of the time, and a graph
# would hold much memory.
_MOST_REPLAYED = 600


class Problem(NamedTuple):
    x: Tensor
    y: Tensor
    missing: Tensor
    """Empty if nothing is missing."""
    kernel: str
    given_noise: Tensor | None
    frozen: frozenset[str] = frozenset()
    """The fields of `Raw` that a fit leaves alone."""

    def noise(self, raw: Raw) -> Tensor:
        return raw.noise() if self.given_noise is None else self.given_noise

    def residuals(self, raw: Raw) -> tuple[Tensor, Tensor]:
        residuals = self.y - raw.mean
        return torch.where(self.missing, 0.0, residuals) if self.missing.numel() else residuals, self.missing

    def data_covariance(self, raw: Raw) -> tuple[Spectrum, Tensor]:
        points = self.x / raw.lengthscale()
        covariance = stationary(points, points, self.kernel)
        return spectrum(covariance), covariance

    def log_likelihood(self, raw: Raw, known: tuple[Spectrum, Tensor] | None = None) -> Tensor:
        """`known` is `data_covariance(raw)`, if the caller has it."""
        is_small = max(self.y.shape) <= _MOST_REPLAYED and not self.missing.numel()
        if known is None and is_small and can_replay(raw):
            settings = self.kernel, tuple(each.shape for each in raw)
            data = [each for each in (self.x, self.y, self.given_noise) if each is not None]
            return Replayed.apply(_of_vector, settings, torch.cat([each.flatten() for each in raw]), *data)
        points = known or self.data_covariance(raw)
        return from_spectrum(*points, raw.task_covariance(), self.noise(raw), *self.residuals(raw))

    def weights(self, raw: Raw, points: Spectrum) -> Tensor:
        """The precision times the residuals: the error in predicting each entry from the rest, over its variance."""
        tasks = task_spectrum(raw.task_covariance(), self.noise(raw))
        weights = points.vectors @ System(points, tasks, *self.residuals(raw)).solution @ tasks.vectors.mT
        return torch.where(self.y.isnan(), 0.0, weights)

    def rounding(self, raw: Raw) -> Tensor:
        """About the most that rounding K's eigenvalues adds to a variance, as a share of the noise."""
        return len(self.x) * torch.finfo(torch.float64).eps * (raw.task_sd().square() / self.noise(raw)).sum()

    def objective(self, raw: Raw, known: tuple[Spectrum, Tensor] | None = None) -> Tensor:
        """The log posterior, less a penalty once `rounding` exceeds `MOST_ROUNDING`.

        Beyond that the log posterior is dominated by rounding errors, and an optimiser would fit the data with them.
        The penalty grows faster than any likelihood can rise.
        """
        excess = (self.rounding(raw) / MOST_ROUNDING).log().relu()
        return self.log_likelihood(raw, known) + raw.log_prior() - self.y.numel() * excess.square()


def _of_vector(settings: Any, vector: Tensor, x: Tensor, y: Tensor, noise: Tensor | None = None) -> Tensor:
    kernel, shapes = settings
    raw = Raw(*map(Tensor.view, vector.split([shape.numel() for shape in shapes]), shapes))
    problem = Problem(x, y, y[:0].bool(), kernel, noise)
    return problem.log_likelihood(raw, problem.data_covariance(raw))
