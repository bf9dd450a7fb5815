"""The range of a covariance that its density sweeps. The check reads that sweep, and factorises nothing itself."""

from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal
from torch.distributions.constraints import Constraint

from cobnut._compiler.tracing.factors import factored_matrix, is_swept
from cobnut.constraints._supports import rounding_allowance
from cobnut.distributions._multivariate.multivariate_student_t import MultivariateStudentT
from cobnut.linalg._covariances import asymmetry, log_determinant


class _Covariance(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        matrix = value.detach()
        return (asymmetry(matrix) <= rounding_allowance(value) ** 2) & ~log_determinant(matrix).isnan()

    def __repr__(self) -> str:
        return "PositiveDefinite()"


class _FactorOf(Constraint):
    event_dim = 2

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def check(self, value: Tensor) -> Tensor:
        return ~log_determinant(self._matrix.detach()).isnan().expand(value.shape[:-2])

    def __repr__(self) -> str:
        return "LowerCholesky()"


def swept_range(distribution: Distribution, name: str, value: Tensor) -> Constraint | None:
    """What stands for the range of this argument, if anything."""
    if not isinstance(distribution, MultivariateNormal | MultivariateStudentT):
        return None
    factor = vars(distribution).get("_unbroadcasted_scale_tril")
    if factor is None or (matrix := factored_matrix(factor)) is None:
        return None
    if name == "covariance_matrix" and is_swept(value):
        return _Covariance()
    return _FactorOf(matrix) if name == "scale_tril" else None
