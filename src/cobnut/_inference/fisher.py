"""The metric that minimises the Fisher divergence from a standard normal, as nutpie estimates it (Seyboldt, Carlson and
Carpenter, arXiv:2603.18845).

Its inverse M solves M Cov(gradient) M = Cov(position). For a normal posterior that is the covariance itself, exactly,
from any draws that span the space.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 1e-9  # Beside scaled variances, which average about 1. A direction that no draw has seen keeps its scale.


class Scaled(NamedTuple):
    """Centred draws, (draw, dim), in the coordinates where the best diagonal metric is the identity."""

    variances: Tensor
    positions: Tensor
    gradients: Tensor


def scaled_draws(positions: Tensor, gradients: Tensor, agreement: float) -> Scaled | None:
    """From (draw, chain, dim), without each chain that has a scale far from the median's. None if that is all."""
    positions, gradients = positions - positions.mean(0), gradients - gradients.mean(0)
    spreads, pulls = positions.square().sum(0), gradients.square().sum(0)
    # A flat direction has no gradient, and only its positions tell its scale.
    logs = torch.where(pulls > 0, (spreads / pulls).sqrt(), spreads / len(positions)).log()
    agrees = ((logs - logs.nanmedian(0).values).abs() <= math.log(agreement)).all(1)
    if not agrees.any():
        return None
    if not agrees.all():
        positions, gradients, spreads, pulls = (
            positions[:, agrees],
            gradients[:, agrees],
            spreads[agrees],
            pulls[agrees],
        )
    # A chain that is still on its way has far larger gradients and moves, and must not outweigh the rest.
    sizes = (spreads * pulls).sqrt().mean(1, keepdim=True)
    weights = (sizes.median() / sizes).nan_to_num(1).clamp(max=1) / (len(sizes) * len(positions))
    spread, pull = (weights * spreads).sum(0), (weights * pulls).sum(0)
    variances = torch.where(pull > 0, (spread / pull).sqrt(), spread).clamp(1e-30, 1e30)
    scales, roots = variances.sqrt(), weights.sqrt()
    return Scaled(variances, (positions * (roots / scales)).flatten(0, 1), (gradients * (roots * scales)).flatten(0, 1))


def spectrum(positions: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of M and its eigenvectors, as rows. Outside their span, M is the identity."""
    basis = None
    if 2 * len(positions) < positions.shape[1]:
        basis = torch.linalg.qr(torch.cat([positions, gradients]).T).Q
        positions, gradients = positions @ basis, gradients @ basis
    spread, pull = positions.T @ positions, gradients.T @ gradients
    ridge = _RIDGE * (spread.diagonal().max() + pull.diagonal().max()) * torch.eye(len(pull)).to(pull)
    # With Cov(position) = A Aᵀ, Cov(gradient) = B Bᵀ and Bᵀ A = U S Vᵀ, M is A V inv(S) Vᵀ Aᵀ.
    first, second = torch.linalg.cholesky(spread + ridge), torch.linalg.cholesky(pull + ridge)
    _, singular, right = torch.linalg.svd(second.T @ first)
    half = first @ right.T * singular.rsqrt()
    values, vectors = torch.linalg.eigh(half @ half.T)
    return values.clamp(min=1e-12), (vectors if basis is None else basis @ vectors).T
