"""Coordinates around a point in which the log posterior curves about equally in every direction.

B's eigenvalues span many orders of magnitude, and on the raw scale L-BFGS needs thousands of steps for 30 tasks. After
the rotation of _system.py the Fisher information is nearly diagonal, so each coordinate is divided by the square root
of its own information plus the prior's curvature. These scales change the number of steps, and never the mode.
"""

import torch
from torch import Tensor

from cobnut.gp._hyperparameters import Raw
from cobnut.gp._system import Spectrum

_LENGTHSCALE_INFORMATION = 10  # For each degree of freedom of the fit; found by trial.


class Whitening:
    """Maps a step in whitened coordinates, with the shapes of `centre`, to hyperparameters. Zeros give `centre`."""

    def __init__(self, centre: Raw, points: Spectrum, noise: Tensor) -> None:
        # B = root rootᵀ. Each task has loadings on the shared factors, and a standard deviation of its own.
        (root, self._own), rank = centre.root(), centre.loadings.shape[1]
        self._centre, self._shared = centre, root[:, :rank]
        # The principal axes of B relative to the noise. Their squared sizes are the eigenvalues λ of _system.py.
        directions, sizes, rotation = torch.linalg.svd(root / noise.sqrt().unsqueeze(1), full_matrices=False)
        self._axes, self._mixing = root @ rotation.mT, noise.sqrt().unsqueeze(1) * directions
        precisions = 1 / (points.values.unsqueeze(1) * sizes.square() + 1)
        # The share of each rotated entry's variance that is signal. Each unit below is 1 / sqrt(information).
        gains = 1 - precisions
        self.lengthscale_unit = (_LENGTHSCALE_INFORMATION * gains.square().sum() + 1 / 3).rsqrt()
        self._mean_units = (points.vectors.sum(0).square() @ precisions).rsqrt()
        self._noise_units = ((precisions @ directions.square().mT).square().sum(0) / 2 + 1 / 4).rsqrt()
        overlaps = gains.mT @ gains
        if centre.is_full_rank():
            identity = torch.ones_like(sizes).diag()
            shares = (self._axes.square() / root.square().sum(1, keepdim=True)).sum(0).unsqueeze(1)
            self._units = (overlaps * (1 + identity) + 2 * identity + shares).rsqrt()
        else:
            self._units = (overlaps @ rotation[:, :rank].square() + 1).rsqrt()
            weights = rotation[:, rank:].square()
            self._own_units = (2 * (overlaps @ weights * weights).sum(0) + 1).rsqrt()

    def __call__(self, *coordinates: Tensor) -> Raw:
        step, centre = Raw(*coordinates), self._centre
        moves = step.loadings * self._units
        # A lower triangular step tilts each long axis towards shorter ones, which keeps the determinant.
        if centre.is_full_rank():
            shared = torch.linalg.qr((self._axes @ (moves.tril(-1) + moves.diagonal().exp().diag())).mT).R.mT
            loadings, own = (shared * shared.diagonal().sign()).tril(-1), shared.diagonal().abs()
        else:
            loadings, own = self._shared + self._axes @ moves, self._own * (self._own_units * step.log_task_sd).exp()
        return Raw(
            centre.log_lengthscale + self.lengthscale_unit * step.log_lengthscale,
            centre.mean + self._mixing @ (self._mean_units * step.mean),
            (loadings.square().sum(1) + own.square()).log() / 2,
            loadings / own.unsqueeze(1),
            centre.log_noise + self._noise_units[: len(step.log_noise)] * step.log_noise,
        )
