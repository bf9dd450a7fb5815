"""What validation asks of an argument, and the words for it."""

import math

from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from cobnut.constraints._supports import bounds, corr_matrix, innermost, is_real

_DESCRIPTIONS: dict[type, str] = {
    type(constraints.simplex): "vectors of values from 0 to 1 that sum to 1",
    type(constraints.positive_definite): "symmetric, positive definite matrices",
    type(constraints.lower_cholesky): "lower triangular matrices with a positive diagonal",
    type(constraints.corr_cholesky): "the lower Cholesky factor of a correlation matrix",
    type(corr_matrix): "symmetric, positive definite matrices with ones on the diagonal",
}


class JointConstraint(Constraint):
    """A condition on several arguments together, such as low < high.

    Leave `fails` false where an argument is NaN, so that the error names only the argument that holds the NaN.
    """

    def __init__(self, fails: Tensor, description: str) -> None:
        self._fails, self._description = fails, description

    def check(self, value: Tensor) -> Tensor:
        return ~(self._fails | value.isnan())

    def __repr__(self) -> str:
        return f"the {self._description}"


def described(constraint: Constraint) -> str:
    """`constraint` in words, for an error message. A constraint may supply its own words, as `_description`.

    It never reads a bound that is a tensor, since that would wait for the device.
    """
    inner, (low, high) = innermost(constraint), bounds(constraint)
    if description := getattr(constraint, "_description", None) or _DESCRIPTIONS.get(type(inner)):
        return description
    if is_real(constraint):
        return "numbers that are not NaN"
    if inner.event_dim or inner is constraints.boolean:
        return f"values that meet the constraint {type(inner).__name__.strip('_')}"
    kind = "whole numbers" if inner.is_discrete else "values"
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return f"{kind} within the bounds that the other arguments set"
    if high == math.inf:
        return f"{kind} above {low}" if isinstance(inner, constraints.greater_than) else f"{kind} of {low} or more"
    return f"{kind} below {high}" if low == -math.inf else f"{kind} from {low} to {high}"
