"""The multivariate normal distribution, with a full covariance or one of low rank plus a diagonal."""

import torch
from torch import Tensor

from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.distributions._base.arguments import as_tensors
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._multivariate.covariance import ByCovariance, cholesky
from cobnut.distributions._multivariate.normal_by_precision import (
    compiled_log_density,
    log_density,
    precision_is_faster,
)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


class MultivariateNormal(ByCovariance, torch.distributions.MultivariateNormal):
    """Normal vectors with mean `loc`, (..., n). Give one matrix, (..., n, n): the covariance, its inverse, or its
    lower Cholesky factor."""

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_covariance({"loc": loc}, (covariance_matrix, precision_matrix, scale_tril), validate_args)

    def _log_prob(self, value: Tensor) -> Tensor:
        covariance = self._unbroadcasted_covariance
        if covariance is not None and precision_is_faster(covariance):
            return log_density(covariance, self._unbroadcasted_scale_tril.detach(), value - self.loc)
        return compiled_log_density(self._unchecked(), value)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self.loc + _times(self._unbroadcasted_scale_tril, self._normal(shape))


class LowRankMultivariateNormal(Continuous, torch.distributions.LowRankMultivariateNormal):
    """The covariance is cov_factor cov_factor^T + diag(cov_diag)."""

    _needs_float64 = True

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        given = as_tensors(type(self).__name__, {"loc": loc, "cov_factor": cov_factor, "cov_diag": cov_diag})
        factor, diagonal, event = given["cov_factor"], given["cov_diag"], given["loc"].shape[-1:]
        if factor.shape[-2:-1] != event or diagonal.shape[-1:] != event:
            listed = ", ".join(f"{name} {tuple(each.shape)}" for name, each in given.items())
            raise ValueError(
                f"LowRankMultivariateNormal has the shapes {listed}. Give (..., n), (..., n, m), (..., n)."
            )
        self._declare(given, validate_args, event_dims={"loc": 1, "cov_factor": 2, "cov_diag": 1}, event_shape=event)
        self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag = factor, diagonal

    @property
    def _capacitance_tril(self) -> Tensor:
        factor = self._unbroadcasted_cov_factor
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        return cholesky(identity + factor.mT @ (factor / self._unbroadcasted_cov_diag.unsqueeze(-1)))

    def _log_prob(self, value: Tensor) -> Tensor:
        """The Mahalanobis distance is a sum of squares: those of the likeliest factor scores, and of the residual.

        The usual Woodbury formula is a difference, which can cancel.
        """
        factor, diagonal, inner = self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag, self._capacitance_tril
        centred = (value - self.loc).unsqueeze(-2)
        half = torch.linalg.solve_triangular(inner, factor.mT / diagonal.unsqueeze(-2), upper=False)
        scores = centred @ torch.linalg.solve_triangular(inner.mT, half, upper=True).mT
        distance = (scores**2).sum((-2, -1)) + ((centred - scores @ factor.mT).squeeze(-2) ** 2 / diagonal).sum(-1)
        log_determinant = inner.diagonal(dim1=-2, dim2=-1).log().sum(-1) + 0.5 * diagonal.log().sum(-1)
        return -0.5 * distance - log_determinant - self.event_shape[0] * LOG_ROOT_TWO_PI

    def _draw(self, shape: torch.Size) -> Tensor:
        scores = self._normal(shape[:-1] + self.cov_factor.shape[-1:])
        noise = self._unbroadcasted_cov_diag.sqrt() * self._normal(shape)
        return self.loc + _times(self._unbroadcasted_cov_factor, scores) + noise
