"""Refuses a `support=` that keeps a share of the prior that depends on parameters.

A support does not renormalise, so that share would multiply the prior of those parameters. Few shares have a formula,
but each is a function of some quantities that do. The model runs at several points, and those must not change.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal
from torch.distributions.constraints import Constraint

from cobnut._special.logarithms import log_add_exp
from cobnut._support.source_lines import Line, located
from cobnut.constraints._supports import Ordered, SumToZero, bounds, innermost
from cobnut.constraints._transforms import transform_onto
from cobnut.distributions._base.family import Family
from cobnut.distributions._base.foreign import as_family
from cobnut.distributions._base.support import log_density
from cobnut.distributions._combinators.mass import interval_mass
from cobnut.distributions._multivariate.multivariate_student_t import MultivariateStudentT

_REACHES = (1.0, -1.0, 4.0, -4.0, 12.0, -12.0)  # How far the points lie from zero, in unconstrained coordinates.
_MOST_INTEGRALS = 10_000
_LEVELS = (0.05, 0.4, 0.9)
_ELLIPTICAL = (MultivariateNormal, torch.distributions.LowRankMultivariateNormal, MultivariateStudentT)


class Cut(NamedTuple):
    prior: Distribution
    support: Constraint
    value: Tensor
    line: Line | None


def check_shares(cuts: Mapping[str, Cut], dim: int, cuts_at: Callable[[Tensor], Mapping[str, Cut]]) -> None:
    """`cuts_at` runs the model at a point of `dim` unconstrained coordinates."""
    found: dict[str, list[Tensor]] = {name: [] for name in cuts}
    for place, reach in enumerate(_REACHES if cuts else ()):
        spread = (torch.arange(dim) * 0.618034 + place * 0.381966) % 1
        point = reach * (0.5 + 0.5 * spread) if abs(reach) > 1 else reach * (1.5 * spread - 0.45)
        # Far out, arguments of very different sizes meet, and the model's own arithmetic loses digits.
        tolerance = torch.finfo(point.dtype).eps ** 0.6 * math.exp(abs(reach))
        for name, cut in cuts_at(point).items():
            with torch.no_grad():
                now = _determinants(cut)
            if now is not None and not now.isnan().all():
                if any(_differ(earlier, now, tolerance) for earlier in found[name]):
                    raise _refusal(name, cut, "depends")
                found[name].append(now)
    for name in (name for name in cuts if len(found[name]) < 2):
        raise _refusal(name, cuts[name], "may depend")


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """NaN comes from a point at which the prior is not defined, and says nothing."""
    return bool(((one - other).abs() > tolerance * (1 + torch.minimum(one.abs(), other.abs()))).any())


def _refusal(name: str, cut: Cut, depends: str) -> ValueError:
    normalised = "give D.Truncated(prior, low, high) as the prior, and leave support= out"
    if innermost(cut.support).event_dim or cut.prior.event_shape:
        normalised = (
            "give this support a fixed prior, and shift or scale the parameter afterwards, as in tau * z "
            "(D.Truncated renormalises only a univariate prior between bounds)"
        )
    message = (
        f"Parameter {name!r} has a support= that keeps a share of its prior which {depends} on other parameters, and "
        f"so would change their priors. To leave those as they are, {normalised}. If you mean the density without "
        f"renormalising, declare a flat x = m.param({name!r}, shape=..., support=...), then m.add(prior.log_prob(x))."
    )
    return ValueError(located(message, cut.line))


def _determinants(cut: Cut) -> Tensor | None:
    """Numbers of which the share is a function. None if none are known."""
    prior, shape = cut.prior, innermost(cut.support)
    while isinstance(prior, Independent) and type(prior).log_prob is Independent.log_prob:
        prior = prior.base_dist
    ends = torch.stack([torch.as_tensor(end).double().expand(cut.value.shape) for end in bounds(cut.support)])
    if shape.event_dim and not isinstance(shape, Ordered | SumToZero):
        return None
    if isinstance(prior, _ELLIPTICAL):
        found = _of_elliptical(prior, shape, ends)
    elif isinstance(shape, SumToZero) and isinstance(prior, Normal):
        loc, scale = (each.double().expand(cut.value.shape) for each in (prior.loc, prior.scale))
        found = [loc.sum(-1).abs(), scale.square().sum(-1).log()]  # The share is the density of the sum, at zero.
    elif prior.event_shape or isinstance(shape, SumToZero):
        return None
    else:
        found = _of_univariate(prior, cut, ends)
    return torch.cat([each.flatten() for each in found]) if found else None


def _of_univariate(prior: Distribution, cut: Cut, ends: Tensor) -> list[Tensor]:
    is_ordered = isinstance(innermost(cut.support), Ordered)
    try:
        family = as_family(prior)._widest()
        return [_log_odds_between(family, *ends), *([_ranks(family, cut.value)] if is_ordered else [])]
    except NotImplementedError:  # It has no tails.
        if not is_ordered:
            return _integrated(prior, cut)
        densities = log_density(prior, cut.value[..., :1]).double()
        is_free = bool(ends.isinf().all())  # Elements with one distribution fall in every order equally often.
        return [densities - densities[..., :1]] if is_free else []


def _log_odds_between(family: Family, low: Tensor, high: Tensor) -> Tensor:
    """Unlike the share itself, its log odds still vary where it has rounded to 0 or 1."""
    lost = log_add_exp(family._log_tail_anywhere(low, False), family._log_tail_anywhere(high, True))
    return interval_mass(family, low, high, torch.finfo(torch.float64).eps).log - lost


def _ranks(family: Family, value: Tensor) -> Tensor:
    """Where some quantiles of the first element fall in each element's distribution. No common change of variable
    alters these, or the chance that the elements are in order."""
    levels = torch.tensor(_LEVELS, dtype=torch.float64).reshape(-1, *[1] * value.dim()).expand(-1, *value.shape)
    at = family._quantile(levels.log(), (-levels).log1p())[..., :1]
    ranks = (family._log_tail_anywhere(at, False) - family._log_tail_anywhere(at, True)).expand_as(levels)
    return ranks - ranks[..., :1]


def _integrated(prior: Distribution, cut: Cut) -> list[Tensor]:
    """The share itself, by the trapezoidal rule in the parameter's coordinates. NaN where that has not converged."""
    shape = torch.broadcast_shapes(prior.batch_shape, *(torch.as_tensor(end).shape for end in bounds(cut.support)))
    if not (transform := transform_onto(cut.support)) or shape.numel() > _MOST_INTEGRALS:
        return []
    step, coordinates = 1 / 16, torch.arange(-1024.0, 1025.0).reshape(-1, *[1] * len(shape)).expand(-1, *shape)
    values, log_jacobian = transform.forward(step * coordinates)
    terms = (log_density(prior, values) + (0.0 if log_jacobian is None else log_jacobian)).double()
    terms = terms.nan_to_num(-math.inf, -math.inf, -math.inf)
    fine, coarse = terms.logsumexp(0) + math.log(step), terms[::2].logsumexp(0) + math.log(2 * step)
    has_converged = (fine - coarse).abs() < torch.finfo(values.dtype).eps ** 0.6
    return [fine.where(has_converged, math.nan)]


def _of_elliptical(prior: Any, shape: Constraint, ends: Tensor) -> list[Tensor]:
    """The support bounds some linear functions of the value. These are the bounds in units of those functions' scales,
    their correlations, and any degrees of freedom."""
    loc, root = prior.loc.double().expand_as(ends[0]), prior.scale_tril.double()
    freedom = [prior.df.double()] if isinstance(prior, MultivariateStudentT) else []
    if isinstance(shape, SumToZero):
        return [loc.sum(-1).abs(), root.sum(-2).norm(dim=-1).log(), *freedom]
    if isinstance(shape, Ordered):
        loc, root = loc.diff(prepend=0 * loc[..., :1]), root.diff(dim=-2, prepend=0 * root[..., :1, :])
        ends[0, ..., 1:] = 0.0
    scales = root.norm(dim=-1)
    directions = root / scales.unsqueeze(-1) * ends.isfinite().any(0).unsqueeze(-1)
    return [(ends - loc) / scales, directions @ directions.mT, *freedom]
