"""The hyperparameters on their unconstrained scale, for standardised data: their meaning, prior and start."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.distributions._multivariate.covariance import cholesky

CONCENTRATION = 1.5
LEAST_NOISE = 1e-6
LEAST_TASK_SD = 1e-3
_LARGEST_LOG = 15.0  # A line search may go anywhere. Beyond this only the prior changes, and its gradient points back.


def _exp(log: Tensor) -> Tensor:
    return log.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()


def _usual_log_lengthscale(inputs: int) -> float:
    """The mode of the prior of Hvarfner, Hellsten and Nardi (arXiv:2402.02229), which grows with the dimension."""
    return math.sqrt(2) + math.log(inputs) / 2 - 3


class Raw(NamedTuple):
    """The unconstrained hyperparameters, which GPyTorch calls raw. B is the task covariance, and K the data's."""

    log_lengthscale: Tensor
    mean: Tensor
    log_task_sd: Tensor
    loadings: Tensor
    """The task correlation is that of R Rᵀ. R is [loadings, I] or, for square loadings, I plus their lower part."""
    log_noise: Tensor
    """Empty if the noise is given."""

    def with_fields(self, names: Iterable[str], source: "Raw") -> "Raw":
        return self._replace(**{name: getattr(source, name) for name in names})

    def lengthscale(self) -> Tensor:
        return _exp(self.log_lengthscale)

    def noise(self) -> Tensor:
        return _exp(self.log_noise) + LEAST_NOISE

    def task_sd(self) -> Tensor:
        return _exp(self.log_task_sd) + LEAST_TASK_SD

    def is_full_rank(self) -> bool:
        return self.loadings.shape[1] == len(self.loadings)

    def _unscaled_root(self) -> Tensor:
        identity = torch.eye(len(self.loadings), dtype=self.loadings.dtype, device=self.loadings.device)
        return self.loadings.tril(-1) + identity if self.is_full_rank() else torch.cat([self.loadings, identity], 1)

    def root(self) -> tuple[Tensor, Tensor]:
        """R, scaled to a square root of B before its floor, and the scale of each row."""
        root = self._unscaled_root()
        scales = self.log_task_sd.exp() / torch.linalg.vector_norm(root, dim=1)
        return root * scales.unsqueeze(1), scales

    def task_covariance(self) -> Tensor:
        root = self._unscaled_root()
        root = root * (self.task_sd() / torch.linalg.vector_norm(root, dim=1)).unsqueeze(1)
        return root @ root.mT

    def log_prior(self) -> Tensor:
        """Up to a constant."""
        loadings = self.loadings.tril(-1) if self.is_full_rank() else self.loadings
        log_determinant = -loadings.square().sum(1).log1p().sum()
        if not self.is_full_rank():
            identity = torch.eye(loadings.shape[1], dtype=loadings.dtype, device=loadings.device)
            log_determinant = log_determinant + 2 * cholesky(identity + loadings.mT @ loadings).diagonal().log().sum()
        lengths = (self.log_lengthscale - _usual_log_lengthscale(len(self.log_lengthscale))) / math.sqrt(3)
        scores = torch.cat([lengths, self.log_task_sd, (self.log_noise + 4) / 2])
        return (CONCENTRATION - 1) * log_determinant - scores.dot(scores) / 2


def initial_values(inputs: int, y: Tensor, rank: int, estimates_noise: bool) -> Raw:
    """`y` is standardised. The correlation starts at that of its columns, shrunk, since zero loadings are a saddle."""
    y, tasks = y.nan_to_num(), y.shape[1]
    correlation = 0.9 * y.mT @ y / len(y)
    correlation.fill_diagonal_(1)
    if rank == tasks:
        root = cholesky(correlation)
        loadings = (root / root.diagonal().unsqueeze(1)).tril(-1)
    else:
        values, vectors = torch.linalg.eigh(correlation)
        vectors = torch.where(vectors[0] < 0, -vectors, vectors)  # Devices differ in the signs they choose.
        shared = 0.9 * vectors[:, tasks - rank :] * values[tasks - rank :].sqrt()
        loadings = shared / (1 - shared.square().sum(1, keepdim=True)).sqrt()
    lengths = y.new_full((inputs,), _usual_log_lengthscale(inputs))
    noise = y.new_full((tasks if estimates_noise else 0,), -2.0)
    return Raw(lengths, y.new_zeros(tasks), y.new_zeros(tasks), loadings.contiguous(), noise)
