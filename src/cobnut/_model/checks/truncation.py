"""Refuses a `support=` that truncates a prior, if the probability mass that it keeps depends on parameters.

A support does not renormalise, so that mass would multiply the prior of those parameters. The mass seldom has a closed
form, but it is always a function of some quantities that do. The model is run at several points, about zero and
where the priors lie, and those invariants must not change. An argument of which they show nothing is refused too.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal
from torch.distributions.constraints import Constraint

from cobnut import distributions
from cobnut._compiler.ir.graph import needed_calls, same_bits, tensors_in
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.validity import arguments
from cobnut._model.terms import Term, TermKind
from cobnut._special.logarithms import log_add_exp
from cobnut._support.source_lines import Line, located
from cobnut._support.torch_internals import write_count
from cobnut.constraints._interface import Shape, Transform
from cobnut.constraints._supports import Ordered, SumToZero, bounds, innermost
from cobnut.constraints._transforms import transform_onto
from cobnut.distributions._base.family import Family
from cobnut.distributions._base.foreign import as_family
from cobnut.distributions._base.support import log_density, support_of
from cobnut.distributions._combinators.mass import interval_mass
from cobnut.distributions._multivariate.multivariate_student_t import MultivariateStudentT

_DISTANCES = (1.0, -1.0, 4.0, -4.0, 12.0, -12.0)  # How far the points lie from zero, in unconstrained coordinates.
# The quantiles of their priors at which parameters are put, taking turns. A point uses the priors at the last one.
_PRIOR_LEVELS = ((0.6, 0.7), (0.999, 0.999), (0.001, 0.999), (0.001, 0.001), (0.999, 0.001))
_FAR_VALUES = (1e4, -1e4, 1e9, -1e9)
_MOST_INTEGRALS = 10_000
_LEVELS = (0.05, 0.4, 0.9)
_ELLIPTICAL = (MultivariateNormal, torch.distributions.LowRankMultivariateNormal, MultivariateStudentT)
_SYMMETRIC = {
    getattr(module, name)
    for module in (distributions, torch.distributions)
    for name in ("Normal", "Cauchy", "StudentT", "Laplace", "Logistic")
    if hasattr(module, name)
}


class Truncation(NamedTuple):
    """A parameter whose `support=` is narrower than its prior's."""

    prior: Distribution
    support: Constraint
    value: Tensor
    line: Line | None


class Declaration(NamedTuple):
    """What `m.param` was given."""

    prior: Distribution | None
    transform: Transform
    shape: Shape
    writes: int = 0  # `writes_to` the prior, until then.


def writes_to(prior: Distribution | None) -> int:
    """Tells whether the model goes on to change a prior's arguments in place."""
    return sum(write_count(value) for _, value, _ in arguments(prior)) if prior else 0


class _Run(Protocol):
    tracer: Tracer
    terms: list[Term]
    flat: list[str]
    declarations: dict[str, Declaration]
    truncations: dict[str, Truncation]


def check_truncations(first: _Run, dim: int, run_at: Callable[[Tensor], _Run]) -> None:
    """`run_at` runs the model at a point of `dim` unconstrained coordinates."""
    truncations = {name: each for name, each in first.truncations.items() if not _keeps_a_half(first.tracer, each)}
    if not truncations:
        return
    inputs = {name: _inputs(each) for name, each in truncations.items()}
    # The places among those inputs of the ones that depend on parameters, and have not yet been seen to change.
    unmoved = {name: {n for n, each in enumerate(own) if first.tracer.is_traced(each)} for name, own in inputs.items()}
    for name in (name for name in truncations if _follows_a_loop(first.tracer, inputs[name])):
        raise _refusal(name, truncations[name], "may depend")  # A trace holds only the loop's first step.
    found: dict[str, list[Tensor]] = {name: [] for name in truncations}

    def compare(run: _Run, tolerance: float | None) -> None:
        """Without a `tolerance`, the point is in the parameters' own units, and serves for no later comparison."""
        for name, truncation in ((name, each) for name, each in run.truncations.items() if name in truncations):
            with torch.no_grad():
                now, given = _invariants(truncation), _inputs(truncation)
                allowed = tolerance or 1e-3 + 100 * _rounding(truncation)
            unmoved[name] = {n for n in unmoved[name] if same_bits(inputs[name][n].detach(), given[n].detach())}
            if now is not None and not now.isnan().all():
                if any(_differ(earlier, now, allowed) for earlier in found[name][: None if tolerance else 2]):
                    raise _refusal(name, truncation, "depends")
                found[name] += [now] if tolerance else []

    for point, tolerance in _about_zero(dim):
        compare(run_at(point), tolerance)
    for name in (name for name in truncations if len(found[name]) < 2):
        raise _refusal(name, truncations[name], "may depend")
    for run in _where_priors_lie(first, dim, run_at):
        compare(run, None)
    # A prior with bounds of its own may lose nothing at all until a parameter is very large. A parameter with no prior
    # has no units, so it may be that large.
    if any((each[0] == math.inf).any() for each in found.values()) or not _ancestors(first).isdisjoint(first.flat):
        for run in _far_out(first, run_at):
            compare(run, None)
    for name in (name for name in truncations if unmoved[name]):
        raise _refusal(name, truncations[name], "may depend")


def _keeps_a_half(tracer: Tracer, truncation: Truncation) -> bool:
    """Whether it cuts a symmetric prior at a fixed centre, which holds whatever the other arguments are."""
    prior, ends = elementwise(truncation.prior), [torch.as_tensor(end) for end in bounds(truncation.support)]
    if type(prior) not in _SYMMETRIC or innermost(truncation.support).event_dim:
        return False
    is_fixed = not any(map(tracer.is_traced, [prior.loc, *ends]))
    return is_fixed and all((end.isinf() | (end == prior.loc)).all() for end in ends)


def _inputs(truncation: Truncation) -> list[Tensor]:
    """The tensors on which the share may depend."""
    given = [value for _, value, _ in arguments(truncation.prior)]
    return tensors_in([given, bounds(truncation.support), bounds(support_of(truncation.prior) or truncation.support)])


def _follows_a_loop(tracer: Tracer, tensors: list[Tensor]) -> bool:
    views = [tracer.view(each) for each in tensors if tracer.is_traced(each)]
    return any(call.name == "loop_end" for call in needed_calls(tracer.graph, views))


def _about_zero(dim: int) -> Iterator[tuple[Tensor, float]]:
    """Points, each with the tolerance of a comparison there."""
    for place, distance in enumerate(_DISTANCES):
        spread = (torch.arange(dim) * 0.618034 + place * 0.381966) % 1
        point = distance * (0.5 + 0.5 * spread) if abs(distance) > 1 else distance * (1.5 * spread - 0.45)
        # Far out, arguments of very different sizes meet, and the model's own arithmetic loses digits.
        yield point, torch.finfo(point.dtype).eps ** 0.6 * math.exp(abs(distance))


def _far_out(first: _Run, run_at: Callable[[Tensor], _Run]) -> Iterator[_Run]:
    """Runs with every parameter that can be very large at such a value, of either sign."""
    for value in _FAR_VALUES:
        moved = [
            torch.full(each.transform.free_shape(each.shape), math.nan)
            if each.transform.factored
            else each.transform.inverse(torch.full(each.shape, value)).detach()
            for each in first.declarations.values()
        ]
        with contextlib.suppress(torch.linalg.LinAlgError):
            yield run_at(torch.cat([each.flatten() for each in moved]).nan_to_num(0.5, 0.5, 0.5))


def _where_priors_lie(run: _Run, dim: int, run_at: Callable[[Tensor], _Run]) -> Iterator[_Run]:
    """Runs at points in the parameters' own units. Near zero, a year or a price may change nothing."""
    point, ancestors = torch.full((dim,), 0.5), _ancestors(run)
    for levels in _PRIOR_LEVELS:
        declared = (each if name in ancestors else each._replace(prior=None) for name, each in run.declarations.items())
        with torch.no_grad():
            moved = torch.cat([_coordinates(each, levels[place % 2]).flatten() for place, each in enumerate(declared)])
        point = moved.to(point.dtype).where(moved.isfinite(), point)
        with contextlib.suppress(torch.linalg.LinAlgError):  # The model need not be defined in its priors' tails.
            run = run_at(point)
            yield run


def _ancestors(run: _Run) -> set[str]:
    """The parameters that the truncated priors depend on, directly or through other priors. Quantiles can be costly."""
    found: set[str] = set()
    for term in reversed(run.terms):
        if term.kind is TermKind.PRIOR and (term.site in found or term.site in run.truncations):
            given = [*bounds(run.truncations[term.site].support)] if term.site in run.truncations else []
            origins = {origin for each in tensors_in([term.value, given]) for origin in run.tracer.origins(each)}
            found |= {origin.name for origin in origins if origin.kind == "parameter"} - {term.site}
    return found


def _coordinates(declaration: Declaration, level: float) -> Tensor:
    """Puts each element at that quantile of its prior. Not finite where there is none, or it is out of the support."""
    prior, transform, shape, _ = declaration
    prior, at = elementwise(prior), torch.tensor(level, dtype=torch.float64)
    with contextlib.suppress(NotImplementedError):
        if isinstance(prior, _ELLIPTICAL):
            prior = Normal(prior.loc, prior.scale_tril.norm(dim=-1))
        if prior is not None and not prior.event_shape and not transform.factored:
            at = at.expand(prior.batch_shape)
            value = as_family(prior)._widest()._quantile(at.log(), (-at).log1p())
            return transform.inverse(value.to(torch.get_default_dtype()).expand(shape))
    return torch.full(transform.free_shape(shape), math.nan)


def _rounding(truncation: Truncation) -> float:
    """About the rounding error in the prior's largest argument, in units of its smallest scale."""
    given = [
        (value.detach().double(), bounds(own)[0]) for _, value, own in arguments(truncation.prior) if value.numel()
    ]
    largest = max((float(value.abs().max()) for value, _ in given), default=1.0)
    least = min((float(value.min()) for value, low in given if isinstance(low, float | int) and low == 0), default=1.0)
    precision = torch.finfo(truncation.value.dtype)
    return precision.eps * largest / least if least > precision.tiny**0.5 else math.inf


def elementwise(prior: Any) -> Any:
    while isinstance(prior, Independent) and type(prior).log_prob is Independent.log_prob:
        prior = prior.base_dist
    return prior


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """NaN comes from a point at which the prior is not defined, and says nothing."""
    one, other = one.double().clamp(-1e300, 1e300), other.double().clamp(-1e300, 1e300)  # A share of 0 differs from 1.
    return bool(((one - other).abs() > tolerance * (1 + torch.minimum(one.abs(), other.abs()))).any())


def _refusal(name: str, truncation: Truncation, depends: str) -> ValueError:
    normalised = "give D.Truncated(prior, low, high) as the prior, and leave support= out"
    if innermost(truncation.support).event_dim or truncation.prior.event_shape:
        normalised = (
            "give this support a fixed prior, and shift or scale the parameter afterwards, as in tau * z "
            "(D.Truncated renormalises only a univariate prior between bounds)"
        )
    message = (
        f"Parameter {name!r} has a support= that keeps a share of its prior which {depends} on other parameters, and "
        f"so would change their priors. To leave those as they are, {normalised}. If you mean the density without "
        f"renormalising, declare a flat x = m.param({name!r}, shape=..., support=...), then m.add(prior.log_prob(x))."
    )
    return ValueError(located(message, truncation.line))


def _invariants(truncation: Truncation) -> Tensor | None:
    """Numbers of which the mass inside the support is a function. None if none are known."""
    prior, shape = elementwise(truncation.prior), innermost(truncation.support)
    ends = torch.stack(
        [torch.as_tensor(end).double().expand(truncation.value.shape) for end in bounds(truncation.support)]
    )
    if shape.event_dim and not isinstance(shape, Ordered | SumToZero):
        return None
    if isinstance(prior, _ELLIPTICAL):
        found = _of_elliptical(prior, shape, ends)
    elif isinstance(shape, SumToZero) and isinstance(prior, Normal):
        loc, scale = (each.double().expand(truncation.value.shape) for each in (prior.loc, prior.scale))
        found = [loc.sum(-1).abs(), scale.square().sum(-1).log()]  # The mass is the density of the sum, at zero.
    elif prior.event_shape or isinstance(shape, SumToZero):
        return None
    else:
        found = _of_univariate(prior, truncation, ends)
    return torch.cat([each.flatten() for each in found]) if found else None


def _of_univariate(prior: Distribution, truncation: Truncation, ends: Tensor) -> list[Tensor]:
    is_ordered = isinstance(innermost(truncation.support), Ordered)
    try:
        family = as_family(prior)._widest()
        log_odds = _log_odds_between(family, *ends)
        return [log_odds, _quantile_offsets(family, truncation.value)] if is_ordered else [log_odds]
    except NotImplementedError:  # It has no tails.
        if not is_ordered:
            return _integrated(prior, truncation)
        densities = log_density(prior, truncation.value[..., :1]).double()
        is_free = bool(ends.isinf().all())  # Elements with one distribution fall in every order equally often.
        return [densities - densities[..., :1]] if is_free else []


def _log_odds_between(family: Family, low: Tensor, high: Tensor) -> Tensor:
    """Unlike the mass itself, its log odds still vary where it has rounded to 0 or 1."""
    lost = log_add_exp(family._log_tail_anywhere(low, False), family._log_tail_anywhere(high, True))
    return interval_mass(family, low, high, torch.finfo(torch.float64).eps).log - lost


def _quantile_offsets(family: Family, value: Tensor) -> Tensor:
    """Where some quantiles of the first element fall in each element's distribution. No common change of variable
    alters these, or the chance that the elements are in order."""
    levels = torch.tensor(_LEVELS, dtype=torch.float64).reshape(-1, *[1] * value.dim()).expand(-1, *value.shape)
    at = family._quantile(levels.log(), (-levels).log1p())[..., :1]
    log_odds = (family._log_tail_anywhere(at, False) - family._log_tail_anywhere(at, True)).expand_as(levels)
    return log_odds - log_odds[..., :1]


def _integrated(prior: Distribution, truncation: Truncation) -> list[Tensor]:
    """The mass itself, by the trapezoidal rule in the parameter's coordinates. NaN where that has not converged."""
    shape = torch.broadcast_shapes(
        prior.batch_shape, *(torch.as_tensor(end).shape for end in bounds(truncation.support))
    )
    if not (transform := transform_onto(truncation.support)) or shape.numel() > _MOST_INTEGRALS:
        return []
    step, coordinates = 1 / 16, torch.arange(-1024.0, 1025.0).reshape(-1, *[1] * len(shape)).expand(-1, *shape)
    values, log_jacobian = transform.forward(step * coordinates)
    terms = (log_density(prior, values) + (0.0 if log_jacobian is None else log_jacobian)).double()
    terms = terms.nan_to_num(-math.inf, -math.inf, -math.inf)
    fine, coarse = terms.logsumexp(0) + math.log(step), terms[::2].logsumexp(0) + math.log(2 * step)
    has_converged = (fine - coarse).abs() < torch.finfo(values.dtype).eps ** 0.6
    return [fine.where(has_converged, math.nan)]


def _of_elliptical(prior: Any, shape: Constraint, ends: Tensor) -> list[Tensor]:
    """The support bounds some linear functions of the value. Returns the bounds in units of those functions' scales,
    their correlations, and any degrees of freedom.
    """
    loc, root = prior.loc.double().expand_as(ends[0]), prior.scale_tril.double()
    degrees_of_freedom = [prior.df.double()] if isinstance(prior, MultivariateStudentT) else []
    if isinstance(shape, SumToZero):
        return [loc.sum(-1).abs(), root.sum(-2).norm(dim=-1).log(), *degrees_of_freedom]
    if isinstance(shape, Ordered):
        loc, root = loc.diff(prepend=0 * loc[..., :1]), root.diff(dim=-2, prepend=0 * root[..., :1, :])
        ends[0, ..., 1:] = 0.0
    scales = root.norm(dim=-1)
    directions = root / scales.unsqueeze(-1) * ends.isfinite().any(0).unsqueeze(-1)
    return [(ends - loc) / scales, directions @ directions.mT, *degrees_of_freedom]
