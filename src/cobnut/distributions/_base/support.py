"""The support of any distribution, and a log density that is minus infinity outside it.

torch leaves both to validation, which a compiled model cannot run. A `TransformedDistribution` reports only its last
transform's codomain, so a shifted exponential claims the whole line; and a mixture sums `log_prob` over components
whose support the value is not in.
"""

import functools
import math

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, TransformedDistribution, constraints
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import Transform

from cobnut.constraints._supports import Bound, bounds, contains, is_real
from cobnut.distributions._base.family import Family


def _is_plainly_transformed(distribution: Distribution) -> bool:
    """Whether its support is `TransformedDistribution`'s guess. Subclasses such as LogNormal state their own."""
    owner = next(kind for kind in type(distribution).__mro__ if "support" in vars(kind))
    return owner is TransformedDistribution


def support_of(distribution: Distribution) -> Constraint | None:
    """A support that holds all of the mass, as tight as can be told. None if the distribution states none."""
    if isinstance(distribution, Independent) and (inner := support_of(distribution.base_dist)):
        return constraints.independent(inner, distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, TransformedDistribution) and _is_plainly_transformed(distribution):
        return _transformed_support(distribution)
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if support is None or constraints.is_dependent(support) else support


def _transformed_support(distribution: TransformedDistribution) -> Constraint | None:
    support = support_of(distribution.base_dist)
    if support is None or support.is_discrete:
        return support and _Discrete()
    for transform in distribution.transforms:
        support = _image(transform, support)
    return support


class _Discrete(Constraint):
    """Some discrete set; `in_support` knows which."""

    is_discrete = True


def _image(transform: Transform, support: Constraint) -> Constraint:
    if is_real(support) or support.event_dim or transform.domain.event_dim or transform.codomain.event_dim:
        return transform.codomain
    try:
        sign = transform.sign
    except NotImplementedError:
        return transform.codomain
    rising = torch.as_tensor(sign) > 0
    (low, high), (lowest, highest) = bounds(support), bounds(transform.codomain)
    first = _image_of_end(transform, low, torch.where(rising, lowest, highest))
    last = _image_of_end(transform, high, torch.where(rising, highest, lowest))
    return constraints.interval(torch.where(rising, first, last), torch.where(rising, last, first))


def _image_of_end(transform: Transform, end: Bound, limit: Tensor) -> Tensor:
    infinite = torch.as_tensor(end).isinf()  # Kept out of the transform, where it would spoil the gradient.
    return torch.where(infinite, limit, transform(torch.where(infinite, 0.5, end).to(torch.get_default_dtype())))


def _by_event(flags: Tensor, value: Tensor, distribution: Distribution) -> Tensor:
    batch_ndim = max(value.dim() - len(distribution.event_shape), len(distribution.batch_shape))
    return flags.flatten(batch_ndim).all(-1) if flags.dim() > batch_ndim else flags


def _with_component_axis(mixture: MixtureSameFamily, value: Tensor) -> Tensor:
    return value.unsqueeze(-1 - len(mixture.event_shape))


def in_support(distribution: Distribution, value: Tensor) -> Tensor | None:
    """Whether each event of `value` is possible. None if all are."""
    if isinstance(distribution, MixtureSameFamily):
        flags = in_support(distribution.component_distribution, _with_component_axis(distribution, value))
        return None if flags is None else flags.any(-1)
    if isinstance(distribution, Independent):
        flags = in_support(distribution.base_dist, value)
    elif isinstance(distribution, TransformedDistribution) and _is_plainly_transformed(distribution):
        flags = _in_transformed_support(distribution, value)
    else:
        support = support_of(distribution)
        flags = None if support is None or is_real(support) else contains(support, value)
    return None if flags is None else _by_event(flags, value, distribution)


def _in_transformed_support(distribution: TransformedDistribution, value: Tensor) -> Tensor | None:
    conditions, base_value = [], value
    for transform in reversed(distribution.transforms):
        conditions.append(None if is_real(transform.codomain) else contains(transform.codomain, base_value))
        base_value = transform.inv(base_value)
    conditions.append(in_support(distribution.base_dist, base_value))
    flags = [_by_event(each, value, distribution) for each in conditions if each is not None]
    return functools.reduce(torch.logical_and, flags) if flags else None


def _within(distribution: Distribution, value: Tensor, log_prob: Tensor) -> Tensor:
    flags = in_support(distribution, value)
    return log_prob if flags is None else torch.where(flags, log_prob, -math.inf)


def log_density(distribution: Distribution, value: Tensor, logs: tuple[Tensor, ...] = ()) -> Tensor:
    """`distribution.log_prob(value)`, for a value that lies in `support_of(distribution)`.

    `logs` may give log(value) and log(1 - value), which stay exact where the value has been rounded to 0 or 1.
    """
    method = type(distribution).log_prob
    if logs and isinstance(distribution, Family) and method is Family.log_prob:
        promoted, wide, dtype = distribution._promoted_with(value)
        return promoted._log_prob_with_logs(wide, *(each.to(wide.dtype) for each in logs)).to(dtype)
    if isinstance(distribution, Independent) and method is Independent.log_prob:
        terms, count = log_density(distribution.base_dist, value, logs), distribution.reinterpreted_batch_ndims
        return terms.sum(tuple(range(-count, 0))) if count else terms
    if isinstance(distribution, MixtureSameFamily) and method is MixtureSameFamily.log_prob:
        components, expanded = distribution.component_distribution, _with_component_axis(distribution, value)
        terms = _within(components, expanded, log_density(components, expanded))
        return (terms + distribution.mixture_distribution.logits).logsumexp(-1)
    log_prob = distribution.log_prob(value)
    return _within(distribution, value, log_prob) if _is_plainly_transformed(distribution) else log_prob
