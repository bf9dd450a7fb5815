"""A site's distribution together with its scale and mask, in terms that `Model` understands."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from pyro import distributions as theirs
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints
from torch.distributions.constraints import Constraint

from cobnut import constraints as ours
from cobnut.constraints._supports import innermost
from cobnut.distributions._base.support import log_density, support_of

Mask = Tensor | bool  # True keeps every row, and False none.

_SUPPORTS: dict[type, Constraint] = {
    type(theirs.constraints.ordered_vector): ours.ordered,
    type(theirs.constraints.positive_ordered_vector): ours.positive_ordered,
    type(theirs.constraints.sphere): ours.unit_vector,
    type(theirs.constraints.corr_matrix): ours.corr_matrix,
    type(theirs.constraints.softplus_lower_cholesky): ours.lower_cholesky,
}


def renamed_support(distribution: Distribution) -> Constraint | None:
    """cobnut's constraint, if the support is one that Pyro adds to torch's."""
    support = support_of(distribution)
    return support and _SUPPORTS.get(type(innermost(support)))


def unmasked(distribution: Distribution, mask: Mask) -> tuple[Distribution, Mask]:
    """What lies under any `.mask()`, and those masks joined to `mask`. A masked event becomes rows of the batch."""
    inner: Any = distribution
    while isinstance(inner, Independent):
        inner = inner.base_dist
    if not isinstance(inner, theirs.MaskedDistribution):
        return distribution, mask
    mask, own = by_row(mask, distribution, inner), inner._mask
    return unmasked(inner.base_dist, False if mask is False or own is False else mask & own)


def by_row(weight: Any, outer: Distribution, inner: Distribution) -> Any:
    """A scale or mask for the batch of `outer`, shaped for that of `inner`, which lies within it."""
    axes = len(outer.event_shape) - len(inner.event_shape)
    return weight.reshape(*weight.shape, *[1] * axes) if isinstance(weight, Tensor) and axes else weight


def weighted(terms: Tensor, scale: Tensor | float, mask: Mask) -> Tensor:
    return terms * scale if mask is True else torch.where(torch.as_tensor(mask), terms * scale, 0.0)


class Weighted(Distribution):
    """`base`, with its log density scaled and masked. As in Pyro, neither changes its draws."""

    arg_constraints = {"scale": constraints.nonnegative}  # noqa: RUF012

    def __init__(self, base: Distribution, scale: Tensor | float, mask: Mask = True) -> None:
        self.base, self.scale, self.mask = base, torch.as_tensor(scale), mask
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return renamed_support(self.base) or support_of(self.base)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        return type(self)(self.base.expand(torch.Size(batch_shape)), self.scale, self.mask)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return weighted(log_density(self.base, value), self.scale, self.mask)
