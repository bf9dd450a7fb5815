"""Standardised data, and the density that they give the hyperparameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.gp._covariance import stationary
from cobnut.gp._hyperparameters import Raw
from cobnut.gp._likelihood import from_spectrum
from cobnut.gp._system import Spectrum, spectrum


class Problem(NamedTuple):
    x: Tensor
    y: Tensor
    missing: Tensor
    kernel: str
    given_noise: Tensor | None

    def noise(self, raw: Raw) -> Tensor:
        return raw.noise() if self.given_noise is None else self.given_noise

    def residuals(self, raw: Raw) -> tuple[Tensor, Tensor]:
        return torch.where(self.missing, 0.0, self.y - raw.mean), self.missing

    def data_covariance(self, raw: Raw) -> tuple[Spectrum, Tensor]:
        points = self.x / raw.lengthscale()
        covariance = stationary(points, points, self.kernel)
        return spectrum(covariance), covariance

    def log_likelihood(self, raw: Raw, known: tuple[Spectrum, Tensor] | None = None) -> Tensor:
        """`known` is `data_covariance(raw)`, if the caller has it."""
        points = known or self.data_covariance(raw)
        return from_spectrum(*points, raw.task_covariance(), self.noise(raw), *self.residuals(raw))

    def log_posterior(self, raw: Raw, known: tuple[Spectrum, Tensor] | None = None) -> Tensor:
        return self.log_likelihood(raw, known) + raw.log_prior()
