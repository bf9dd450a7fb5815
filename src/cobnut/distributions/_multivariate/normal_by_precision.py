"""The normal log density, whose gradient in the covariance C is (a aᵀ - inv(C)) / 2, for a = inv(C) (x - mean).

`cholesky_inverse` gives that in a fraction of the arithmetic that autograd spends going back through the factorisation.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._compiler.tracing.factors import factored_matrix
from cobnut._operators.define import Derivatives, define
from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut._support.torch_internals import tracer_is_active, transforms_are_active
from cobnut.distributions._multivariate.covariance import cholesky
from cobnut.linalg import cholesky_inverse
from cobnut.linalg._covariances import by_covariance, log_determinant, square_distances

# In rows cubed, summed over the batch. For less work than this, the overhead of the extra calls outweighs the saving.
_FASTER_FROM = {"cpu": 2**21, "cuda": 2**30}


def precision_is_faster(covariance: Tensor) -> bool:
    large = covariance.numel() * covariance.shape[-1] >= _FASTER_FROM.get(covariance.device.type, math.inf)
    return large and covariance.requires_grad and torch.is_grad_enabled() and not tracer_is_active()


def log_density(covariance: Tensor, factor: Tensor, centred: Tensor) -> Tensor:
    """`factor` is the Cholesky factor of `covariance`, with no gradient. `centred` has the whole batch shape."""
    return by_covariance(lambda rows: _log_density(covariance, rows, factor), covariance.shape[:-2], centred)


def compiled_log_density(normal: torch.distributions.MultivariateNormal, value: Tensor) -> Tensor:
    """torch's `log_prob`, but for a covariance that a compiled model sweeps."""
    covariance = factored_matrix(normal._unbroadcasted_scale_tril)
    if covariance is None or normal._validate_args or not is_like(centred := value - normal.loc, covariance):
        return torch.distributions.MultivariateNormal.log_prob(normal, value)
    distances = square_distances(covariance, centred)
    return -0.5 * (distances + log_determinant(covariance)) - centred.shape[-1] * LOG_ROOT_TWO_PI


def is_like(centred: Tensor, covariance: Tensor) -> bool:
    return centred.dtype == covariance.dtype and centred.numel() > 0


def _run(_: Tensor, rows: Tensor, factor: Tensor) -> Tensor:
    distances = torch.linalg.solve_triangular(factor, rows.mT, upper=False).square().sum(-2)
    constant = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True) + rows.shape[-1] * LOG_ROOT_TWO_PI
    return (-0.5 * distances - constant).contiguous()


def _solved(covariance: Tensor, rows: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors a, as rows, and inv(C). If a higher derivative may follow, C is factorised again under autograd."""
    if torch.is_grad_enabled() or transforms_are_active():
        factor = cholesky(covariance)
    half = torch.linalg.solve_triangular(factor, rows.mT, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT, cholesky_inverse(factor)


def _backward(grad: Tensor, _: Sequence[bool], *arguments: Tensor) -> list[Tensor]:
    solutions, precision = _solved(*arguments)
    weighted = solutions * grad.unsqueeze(-1)
    return [
        torch.addcmul((weighted / 2).mT @ solutions, precision, grad.sum(-1)[..., None, None], value=-0.5),
        -weighted,
    ]


def _jvp(tangents: Sequence[Tensor | None], *arguments: Tensor) -> Tensor:
    (solutions, precision), (of_covariance, of_rows, _) = _solved(*arguments), tangents
    total = solutions.new_zeros(solutions.shape[:-1]) if of_rows is None else -(solutions * of_rows).sum(-1)
    if of_covariance is None:
        return total
    trace = (precision * of_covariance).sum((-2, -1)).unsqueeze(-1)
    return total + ((solutions @ of_covariance * solutions).sum(-1) - trace) / 2


_log_density = define(
    "normal_log_density(Tensor covariance, Tensor rows, Tensor factor) -> Tensor",
    _run,
    lambda _, rows, __: rows.new_empty(rows.shape[:-1]),
    Derivatives(_backward, _jvp),
)
