"""Observations of which some are only known to lie below, or above, their recorded value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from cobnut.constraints._supports import contains
from cobnut.distributions._base.family import Family, on_demand
from cobnut.distributions._base.foreign import univariate_base
from cobnut.distributions._base.requirements import JointConstraint


class _UnlessCensored(constraints.Constraint):
    """The base's support, in rows that are not censored. A censored row holds a limit, which may lie outside it."""

    _description = "values in the base's support, wherever they are not censored"

    def __init__(self, exact: constraints.Constraint, censored: Tensor) -> None:
        self._exact, self._censored, self.is_discrete = exact, censored, exact.is_discrete

    def check(self, value: Tensor) -> Tensor:
        return contains(self._exact, value) | (self._censored & ~value.isnan())

    def __repr__(self) -> str:
        return "the base's, in the rows that are not censored"


class Censored(Family):
    """`log_prob` is log P(X <= value) where `left`, log P(X > value) where `right`, and the base's elsewhere.

    The masks say what was observed, so draws are the base's, with nothing censored.
    """

    _is_censored = True
    base: Family
    left: Any = None
    right: Any = None

    def __init__(
        self,
        base: Distribution,
        *,
        left: Tensor | bool | None = None,
        right: Tensor | bool | None = None,
        validate_args: bool | None = None,
    ) -> None:
        masks = {name: mask for name, mask in (("left", left), ("right", right)) if mask is not None}
        for name, mask in masks.items():
            if not (mask.dtype == torch.bool if isinstance(mask, Tensor) else isinstance(mask, bool)):
                kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
                raise ValueError(
                    f"Censored: {name} has type {kind}. Give a boolean tensor that marks the censored rows, such as "
                    f"{name}=(event == 0), and the limits as the observed values."
                )
        self._declare({"base": univariate_base("Censored", base), **masks}, validate_args)
        for name in masks:
            setattr(self, name, getattr(self, name) != 0)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        if self.left is None or self.right is None:
            return {}
        return {
            "right": JointConstraint(self.left.logical_and(self.right), "masks that are never both true in one row")
        }

    @property
    def support(self) -> Any:
        censored = self._censored()
        return self.base.support if censored is None else _UnlessCensored(self.base.support, censored)

    def _censored(self) -> Tensor | None:
        if self.left is None or self.right is None:
            return self.right if self.left is None else self.left
        return self.left | self.right

    @on_demand
    def _needs_float64(self) -> bool:
        return self.base._needs_float64

    def _log_prob(self, value: Tensor) -> Tensor:
        censored, feasible = self._censored(), self.base._feasible_value()
        terms = self.base._log_prob(value if censored is None else torch.where(censored, feasible, value))
        for mask, upper in ((self.left, False), (self.right, True)):
            if mask is not None:
                terms = torch.where(
                    mask, self.base._log_tail_anywhere(torch.where(mask, value, feasible), upper), terms
                )
        return terms

    @on_demand
    def has_rsample(self) -> bool:
        return self.base.has_rsample

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.rsample(torch.Size(sample_shape))

    def __repr__(self) -> str:
        return f"Censored({self.base!r}, left={self.left}, right={self.right})"
