"""The multivariate Student's t distribution."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from cobnut import random
from cobnut._compiler.tracing.factors import factored_matrix
from cobnut._special.logarithms import log1p_ratio
from cobnut._special.stirling import LOG_ROOT_TWO_PI, stirling_remainder
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.tail_forms import finite_exp
from cobnut.distributions._multivariate.covariance import ByCovariance
from cobnut.distributions._multivariate.normal_by_precision import is_like
from cobnut.linalg._covariances import log_determinant, square_distances


def _log_density_at_zero(df: Tensor, size: int) -> Tensor:
    """Of the standard distribution. The large terms of its two log gammas are cancelled analytically."""
    a, b = 0.5 * df, torch.full_like(df, 0.5 * size)
    remainders = stirling_remainder(a + b) - stirling_remainder(a)
    return (a + (b - 0.5)) * log1p_ratio(b, a) - b + remainders - size * LOG_ROOT_TWO_PI


def _log1p_square_norm(x: Tensor) -> Tensor:
    """log(1 + |x|^2) over the last axis, even where the squares overflow."""
    largest = x.detach().abs().amax(-1).clamp(max=torch.finfo(x.dtype).max)
    huge = largest > 1e12  # The 1 is then lost in rounding.
    unit = torch.where(huge, largest, 1.0)
    total = (x / unit.unsqueeze(-1)).square().sum(-1)
    return torch.where(huge, total - 1, total).log1p() + 2 * unit.log()


def _log1p_square_distance(matrix: Tensor, x: Tensor) -> Tensor:
    """log(1 + xᵀ inv(matrix) x), even where that overflows. In units of the diagonal, it is at least |x|^2 / n."""
    sizes = x.detach().abs() * matrix.detach().diagonal(dim1=-2, dim2=-1).rsqrt()
    largest = sizes.amax(-1).clamp(max=torch.finfo(x.dtype).max)
    huge = largest > 1e12
    unit = torch.where(huge, largest, 1.0)
    total = square_distances(matrix, x / unit.unsqueeze(-1))
    return torch.where(huge, total - 1, total).log1p() + 2 * unit.log()


def _solved(factor: Tensor, vectors: Tensor) -> Tensor:
    if factor.dim() > 2:
        return torch.linalg.solve_triangular(factor, vectors.unsqueeze(-1), upper=False).squeeze(-1)
    # As columns of one system, since broadcasting would copy the matrix for each vector.
    columns = vectors.reshape(-1, vectors.shape[-1]).mT
    return torch.linalg.solve_triangular(factor, columns, upper=False).mT.reshape(vectors.shape)


class MultivariateStudentT(ByCovariance):
    """The distribution of loc + X sqrt(df / W), for X from MultivariateNormal(0, S) and W from Chi2(df).

    The matrix arguments describe the scale matrix S. The covariance is S df / (df - 2).
    """

    arg_constraints = {  # noqa: RUF012
        "df": constraints.positive,
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    df: Tensor
    loc: Tensor

    def __init__(
        self,
        df: Parameter,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrices = covariance_matrix, precision_matrix, scale_tril
        self._unbroadcasted_df = self._declare_covariance({"df": df, "loc": loc}, matrices, validate_args)["df"]

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._unbroadcasted_scale_tril.expand(self.batch_shape + self.event_shape + self.event_shape)

    @property
    def mean(self) -> Tensor:
        return torch.where(self.df.unsqueeze(-1) > 1, self.loc, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        df, squares = self.df.unsqueeze(-1), self._unbroadcasted_scale_tril.square().sum(-1)
        finite = squares / (1 - 2 / torch.where(df > 2, df, 3.0))
        return torch.where(df > 1, torch.where(df > 2, finite, math.inf), math.nan)

    @property
    def _clamped_df(self) -> Tensor:
        """Above the clamp the distribution is normal to every digit, and the df^2 in a gradient would overflow."""
        return self._unbroadcasted_df.clamp(max=0.1 * math.sqrt(torch.finfo(self._dtype).max))

    def _log_prob(self, value: Tensor) -> Tensor:
        df, factor, size = self._clamped_df, self._unbroadcasted_scale_tril, self.event_shape[0]
        centred, matrix = value - self.loc, factored_matrix(factor)
        if matrix is not None and is_like(centred, matrix):
            distance = _log1p_square_distance(matrix, centred / df.sqrt().unsqueeze(-1))
            log_scale = 0.5 * log_determinant(matrix)
        else:
            distance = _log1p_square_norm(_solved(factor, centred) / df.sqrt().unsqueeze(-1))
            log_scale = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return _log_density_at_zero(df, size) - log_scale - 0.5 * (df + size) * distance

    def _draw(self, shape: torch.Size) -> Tensor:
        half = 0.5 * self._clamped_df
        stretch = finite_exp(0.5 * (half.log() - random.log_gamma(half.expand(shape[:-1]))))
        normal = (self._unbroadcasted_scale_tril @ self._normal(shape).unsqueeze(-1)).squeeze(-1)
        return self.loc + normal * stretch.unsqueeze(-1)
