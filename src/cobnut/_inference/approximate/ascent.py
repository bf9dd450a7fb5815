"""The normal of the highest evidence lower bound (ELBO), by its natural gradient.

Steps are taken in the coordinates that the present normal whitens, so the posterior's scales do not matter to them. The
gradient leaves out the score's own term (Roeder, Wu and Duvenaud, arXiv:1703.09194), so an exact fit has no noise.
"""

import torch
from torch import Tensor

from cobnut._inference.approximate.normal import Normal, elbo
from cobnut._inference.approximate.objective import Objective

RANK = 32
_PAIRS_A_STEP, _STEPS_A_WINDOW, _MOST_WINDOWS, _TEST_PAIRS = 16, 15, 100, 128
_LONGEST_STEP, _MOST_HALVINGS = 0.5, 12
_LEAST_GAIN, _IDLE_WINDOWS = 0.01, 3

STILL_RISING = (
    "The ELBO was still rising when the search ended, so do not rely on these draws. The posterior may be improper. "
    "Give every parameter a proper prior, or use cn.sample."
)


def fit_normal(objective: Objective, start: Normal, family: str) -> tuple[Normal, float, bool]:
    """The family's best normal, its ELBO, and whether that had stopped rising. All families begin with a low rank."""
    normal, bound, has_settled = _ascend(objective, _with_rank(objective, start, min(RANK, objective.dim)))
    if family == "diagonal":
        # A diagonal normal would creep along a ridge, so its mean is steered by the one that knows of correlations.
        scale = normal.scale * _diagonal(normal, -2).rsqrt()
        return _ascend(objective, Normal(normal.mean, scale, normal.basis[:, :0], normal.stretch[:0]), guide=normal)
    if family == "dense" and objective.dim > RANK:
        return _ascend(objective, _with_rank(objective, normal, objective.dim))
    return normal, bound, has_settled


def _ascend(objective: Objective, best: Normal, guide: Normal | None = None) -> tuple[Normal, float, bool]:
    """After each window of steps, the ELBO is estimated on one fixed set of draws. It sets the size of the next.

    The size is halved unless the ELBO rose, and doubled if it rose well. A window that lowers it is undone.
    The search ends when a few in a row have left it as it was, within its error.
    """
    noise = _mirrored(objective.noise(_TEST_PAIRS))

    def log_ratios(normal: Normal) -> Tensor:
        return normal.log_ratios(objective(normal.from_noise(noise)), noise)

    ratios, halvings, idle = log_ratios(best), 0, 0
    for _ in range(_MOST_WINDOWS):
        normal = best
        for _ in range(_STEPS_A_WINDOW):
            normal = _step(objective, normal, guide, _LONGEST_STEP / 2**halvings)
        new = log_ratios(normal)
        changes = (new - ratios).nan_to_num(0, 0, 0).view(2, -1).mean(0)
        gain, error = torch.stack([elbo(new) - elbo(ratios), changes.std() / _TEST_PAIRS**0.5]).tolist()
        if gain > 0:
            best, ratios = normal, new
        tolerance = _LEAST_GAIN + min(error, 1)
        idle = idle + 1 if abs(gain) <= 2 * tolerance else 0
        if not gain > tolerance:
            halvings += 1
        elif gain > 4 * tolerance:
            halvings = max(0, halvings - 1)
        if idle == _IDLE_WINDOWS or halvings > _MOST_HALVINGS:
            return best, elbo(ratios).item(), True
    return best, elbo(ratios).item(), False


def _step(objective: Objective, normal: Normal, guide: Normal | None, size: float) -> Normal:
    """One step along the natural gradient, each part limited to about a standard deviation."""
    noise = _mirrored(objective.noise(max(_PAIRS_A_STEP, len(normal.stretch))))
    offsets = normal.stretched(noise)
    values, gradients = objective.with_gradient(normal.mean + normal.scale * offsets)
    # The gradient of log p - log q, in units of `scale`. A draw at which the posterior has no mass says nothing.
    excess = (normal.scale * gradients + normal.stretched(noise, -1)).where(values.isfinite()[:, None], 0)
    excess = excess.nan_to_num(0).clamp(-1e50, 1e50)  # So that its products stay finite.
    information = 1 + _diagonal(normal, 2) * _diagonal(normal, -2)  # Fisher's, for the logarithm of each scale.
    scale = normal.scale * _growth(2 * size * (excess * offsets).mean(0) / information)
    new = _restretched(normal, noise, normal.stretched(excess), size) if len(normal.stretch) else normal
    new = new._replace(scale=scale)
    steering = new if guide is None else guide
    whitened = steering.stretched(steering.scale / normal.scale * excess.mean(0, keepdim=True))
    return new._replace(mean=normal.mean + steering.scale * steering.stretched((size * whitened).clamp(-1, 1))[0])


def _restretched(normal: Normal, noise: Tensor, excess: Tensor, size: float) -> Normal:
    """Takes a dense normal's step, as far as that stretches or turns the basis, and keeps the rank as it was.

    In whitened coordinates, that step is the mean of `excess` times `noise` transposed, which is symmetric on average.
    """
    basis, rank = normal.basis, len(normal.stretch)
    along, inside = noise @ basis / len(noise), excess @ basis
    change = (inside.T @ along + along.T @ inside) / 2
    if rank < len(basis):
        outside = excess - inside @ basis.T
        # The turn's noise grows with the dimension, so it is shortened until that is at most 1.
        turn = outside.T @ along / (1 + 2 * outside.square().sum() / len(noise) ** 2).sqrt()
        beside = torch.linalg.qr(torch.cat([basis, turn], 1)).Q[:, rank:]
        basis, change = torch.cat([basis, beside], 1), torch.cat([change, beside.T @ turn])
    added = basis.shape[1] - rank
    # eigh reads the lower triangle. Among the added directions the step would be only the noise that chose them.
    rates, axes = torch.linalg.eigh(torch.nn.functional.pad(change, (0, added)))
    root = torch.nn.functional.pad(normal.stretch, (0, added), value=1)[:, None] * axes * _growth(size * rates)
    variances, vectors = torch.linalg.eigh(root @ root.T)
    return _truncated(normal._replace(basis=basis @ vectors, stretch=variances.clamp(min=1e-16).sqrt()), rank)


def _growth(change: Tensor) -> Tensor:
    """The factor on a standard deviation. It adds to the precision or the variance, so both stay positive."""
    return (1 + change.clamp(0, 1)).sqrt() / (1 - change.clamp(-100, 0)).sqrt()


def _with_rank(objective: Objective, normal: Normal, rank: int) -> Normal:
    if (missing := rank - len(normal.stretch)) <= 0:
        return _truncated(normal, rank)
    added = torch.linalg.qr(torch.cat([normal.basis, objective.noise(missing).T], 1)).Q[:, -missing:]
    stretch = torch.nn.functional.pad(normal.stretch, (0, missing), value=1)
    return normal._replace(basis=torch.cat([normal.basis, added], 1), stretch=stretch)


def _truncated(normal: Normal, rank: int) -> Normal:
    """Keeps the directions without which the ELBO would fall most."""
    kept = (normal.stretch**-2 + 2 * normal.stretch.log()).topk(rank).indices
    return normal._replace(basis=normal.basis[:, kept], stretch=normal.stretch[kept])


def _diagonal(normal: Normal, power: int) -> Tensor:
    """Of the covariance for a power of 2, and of the precision for -2, in units of `scale`."""
    squares = normal.basis.square()
    return (1 - squares.sum(1)).clamp(min=0) + squares @ normal.stretch**power


def _mirrored(noise: Tensor) -> Tensor:
    return torch.cat([noise, -noise])
