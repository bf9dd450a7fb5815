"""The Wishart distribution and its inverse."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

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


class InverseWishart(ByCovariance):
    """The inverse of a Wishart matrix with `df` and the inverse of the scale S. Its mean is S / (df - n - 1).

    The matrix arguments describe S, as Wishart's do.
    """

    arg_constraints = {  # noqa: RUF012
        "df": constraints.positive,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.positive_definite
    _needs_float64 = True
    df: Tensor

    def __init__(
        self,
        df: Parameter,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_covariance({"df": df}, (covariance_matrix, precision_matrix, scale_tril), validate_args)
        self.arg_constraints = self.arg_constraints | {"df": constraints.greater_than(self.event_shape[0] - 1)}
        if self._validate_args:
            self._require("df", self.df, self.arg_constraints["df"])

    @property
    def mean(self) -> Tensor:
        scale, excess = self._unbroadcasted_scale_tril, (self.df - self.event_shape[0] - 1)[..., None, None]
        return torch.where(excess > 0, scale @ scale.mT / excess, math.nan)

    def _freedoms(self) -> Tensor:
        return self.df.unsqueeze(-1) - torch.arange(self.event_shape[0], dtype=self._dtype, device=self._device)

    def _log_prob(self, value: Tensor) -> Tensor:
        size, scale, factor = self.event_shape[0], self._unbroadcasted_scale_tril, cholesky(value)
        of_scale, of_value = (each.diagonal(dim1=-2, dim2=-1).log().sum(-1) for each in (scale, factor))
        trace = (torch.linalg.solve_triangular(factor, scale, upper=False) ** 2).sum((-2, -1))
        constant = (self._freedoms() / 2).lgamma().sum(-1) + size * (size - 1) / 4 * math.log(math.pi)
        return self.df * (of_scale - of_value - size / 2 * math.log(2)) - (size + 1) * of_value - trace / 2 - constant

    def _draw(self, shape: torch.Size) -> Tensor:
        diagonal = Chi2(self._freedoms(), validate_args=False).expand(shape[:-1]).rsample().sqrt()
        wide = widest_dtype(self._device)
        triangle = (self._normal(shape).tril(-1) + diagonal.diag_embed()).to(wide)
        half = torch.linalg.solve_triangular(triangle, self._unbroadcasted_scale_tril.mT.to(wide), upper=False)
        return half.mT @ half
