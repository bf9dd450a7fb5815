"""The Wishart distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._special.stirling import LOG_ROOT_TWO_PI
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._continuous.gamma import Chi2
from cobnut.distributions._multivariate.covariance import ByCovariance, cholesky


class Wishart(ByCovariance, torch.distributions.Wishart):
    """Positive definite n by n matrices with mean df S, for df > n - 1. The matrix arguments describe the scale S.

    Both density and draws use Bartlett's decomposition: a draw is L M (L M)^T, for the scale's factor L and a lower
    triangle M of independent entries, chi distributed on the diagonal and normal below it.
    """

    _needs_float64 = True

    def __init__(
        self,
        df: Parameter,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_covariance({"df": df}, (covariance_matrix, precision_matrix, scale_tril), validate_args)

    def _rows(self) -> Tensor:
        return torch.arange(self.event_shape[0], dtype=self._dtype, device=self._device)

    def _squared_diagonal(self) -> Chi2:
        return Chi2(self.df.unsqueeze(-1) - self._rows(), validate_args=False)

    def _log_prob(self, value: Tensor) -> Tensor:
        size, scale = self.event_shape[0], self._unbroadcasted_scale_tril
        triangle = torch.linalg.solve_triangular(scale, cholesky(value), upper=False)
        diagonal = triangle.diagonal(dim1=-2, dim2=-1)
        jacobian = (size - 1 - self._rows()) * diagonal.log() + (size + 1) * scale.diagonal(dim1=-2, dim2=-1).log()
        normals = -0.5 * (triangle.tril(-1) ** 2).sum((-2, -1)) - size * (size - 1) / 2 * LOG_ROOT_TWO_PI
        return (self._squared_diagonal()._log_prob(diagonal**2) - jacobian).sum(-1) + normals

    def rsample(self, sample_shape: Sequence[int] = (), max_try_correction: int | None = None) -> Tensor:
        """`max_try_correction` is accepted as in torch. Nothing is redrawn, since that would bias the draws."""
        return super().rsample(sample_shape)

    def _draw(self, shape: torch.Size) -> Tensor:
        diagonal = self._squared_diagonal().expand(shape[:-1]).rsample().sqrt()
        # Autocast leaves float64 alone. A product in half precision could make a draw singular.
        wide = widest_dtype(self._device)
        triangle = self._normal(shape).tril(-1) + diagonal.diag_embed()
        factor = self._unbroadcasted_scale_tril.to(wide) @ triangle.to(wide)
        return factor @ factor.mT
