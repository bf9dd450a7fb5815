"""Recognises the priors of angles. Their support is the whole line, on which a periodic density is improper."""

import math

import torch
from torch.distributions import Categorical, Distribution, TransformedDistribution, VonMises
from torch.distributions.constraints import Constraint

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.validity import parts
from cobnut._support.source_lines import error_here
from cobnut.constraints._supports import Bound, bounds, innermost
from cobnut.distributions._base.support import support_of

_ROUNDING = 1e-3  # People write pi as 3.1416.


def _is_periodic(dist: Distribution) -> bool:
    return isinstance(dist, VonMises) or any(kind.__name__ == "SineBivariateVonMises" for kind in type(dist).__mro__)


def _is_unbounded(support: Constraint | None) -> bool:
    def is_infinite(bound: Bound) -> bool:
        return not getattr(bound, "requires_grad", False) and bool(torch.as_tensor(bound).isinf().any())

    return support is not None and any(map(is_infinite, bounds(support)))


def _is_within_the_turn(dist: Distribution) -> bool:
    if not (support := support_of(dist)):
        return False
    ends = map(torch.as_tensor, bounds(support))
    return all(not end.requires_grad and (end.abs() < math.pi + _ROUNDING).all() for end in ends)


def _is_circular(prior: Distribution) -> bool:
    """Whether it is periodic, or a mixture of periodic distributions and ones that lie between -pi and pi."""
    every = [each for each in parts(prior) if not isinstance(each, Categorical)]
    innermost_parts = [each for each in every if len(list(parts(each))) == 1]
    return not any(isinstance(each, TransformedDistribution) for each in every) and all(
        _is_periodic(each) or _is_within_the_turn(each) for each in innermost_parts
    )


def lives_on_circle(subject: str, prior: Distribution, support: Constraint | None) -> bool:
    """Whether the parameter is to be sampled as an `Angle`. Raises if it would range over endless turns."""
    if not any(map(_is_periodic, parts(prior))) or not _is_unbounded(support or support_of(prior)):
        return False
    if support is None and _is_circular(prior):
        return True
    raise error_here(
        f"{subject} has a von Mises prior, whose density repeats at every turn, on a support with no end. Give the "
        "angle itself a VonMises prior and no support=, or give support=cn.constraints.interval(low, high)."
    )


def is_one_turn(tracer: Tracer, prior: Distribution, support: Constraint) -> bool:
    """Whether `support` holds the whole of a periodic prior, once."""
    low, high = map(torch.as_tensor, bounds(support))
    if tracer.is_traced(low) or tracer.is_traced(high) or innermost(support).event_dim:
        return False
    is_whole = bool(((high - low - 2 * math.pi).abs() < _ROUNDING).all())
    return is_whole and any(map(_is_periodic, parts(prior))) and _is_circular(prior)
