"""The components of a mixture or of a zero-modified distribution, and the union of their supports."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from cobnut.constraints._supports import Bound, contains, innermost, is_real
from cobnut.distributions._base.family import Family
from cobnut.distributions._base.foreign import as_family
from cobnut.distributions._base.support import in_support, log_density, support_of


class _ForeignComponent(Family):
    """A component whose `log_prob` is not cobnut's. It is used only through its public methods."""

    arg_constraints = {}  # noqa: RUF012
    _zeros: Tensor

    def __init__(self, distribution: Distribution) -> None:
        like = _first_tensor(distribution)
        zero = torch.zeros(()) if like is None else like.new_zeros(())
        self._declare({"_zeros": zero.expand(distribution.batch_shape)}, False, event_shape=distribution.event_shape)
        self._unbroadcasted = distribution

    def original(self) -> Distribution:
        inner = self._unbroadcasted
        return inner if inner.batch_shape == self.batch_shape else inner.expand(self.batch_shape)

    @property
    def support(self) -> Constraint:
        return support_of(self._unbroadcasted) or constraints.independent(constraints.real, len(self.event_shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        return log_density(self._unbroadcasted, value) + self._zeros

    def _log_tail_anywhere(self, value: Tensor, upper: bool) -> Tensor:
        family = as_family(self._unbroadcasted)
        return (family.log_survival(value) if upper else family.log_cdf(value)) + self._zeros


def _first_tensor(distribution: Distribution) -> Tensor | None:
    for value in vars(distribution).values():
        found = _first_tensor(value) if isinstance(value, Distribution) else value
        if isinstance(found, Tensor) and found.is_floating_point():
            return found
    return None


def as_component(family: str, name: str, distribution: Distribution) -> Family:
    if not isinstance(distribution, Distribution):
        raise ValueError(f"{family}: {name} is {distribution!r:.60}. Give a distribution.")
    if isinstance(distribution, Family) and type(distribution).log_prob is Family.log_prob:
        return distribution
    return _ForeignComponent(distribution)


def original(component: Family) -> Distribution:
    """The component as the user gave it."""
    return component.original() if isinstance(component, _ForeignComponent) else component


def any_needs_float64(components: Sequence[Family]) -> bool:
    """Whether a mixture of these should compute in float64. Never with a foreign component, whose dtype is fixed."""
    return any(component._needs_float64 for component in components) and not any(
        isinstance(component, _ForeignComponent) for component in components
    )


def allows(component: Family, value: Tensor) -> Tensor | None:
    """Whether each event of `value` is in the support. None if all are."""
    if isinstance(component, _ForeignComponent):
        return in_support(component._unbroadcasted, value)
    return None if is_real(component.support) else contains(component.support, value)


def log_prob_within(component: Family, value: Tensor, wanted: Tensor | None = None) -> Tensor:
    """The log density where it is `wanted` and the value is in the support, and minus infinity elsewhere."""
    inside = allows(component, value)
    if wanted is not None:
        inside = wanted if inside is None else inside & wanted
    if inside is None:
        return component._log_prob(value)
    feasible = value
    if not innermost(component.support).event_dim:
        feasible = torch.where(inside[(..., *[None] * len(component.event_shape))], value, component._feasible_value())
    unknown = value.isnan().flatten(-len(component.event_shape)).any(-1) if component.event_shape else value.isnan()
    return torch.where(inside, component._log_prob(feasible), torch.where(unknown, math.nan, -math.inf))


class Union(Constraint):
    """The values that any of some distributions allows, with zero if `atom`. Its bounds enclose them all."""

    _description = "values that the base, or some component, allows"

    def __init__(self, components: Sequence[Family], atom: bool) -> None:
        self._component_list, self._atom = components, atom
        self.is_discrete, self.event_dim = components[0].support.is_discrete, len(components[0].event_shape)
        ends = [component._support_bounds() for component in components] + ([(0.0, 0.0)] if atom else [])
        self.lower_bound = functools.reduce(_lesser, [low for low, _ in ends])
        self.upper_bound = -functools.reduce(_lesser, [-high for _, high in ends])

    def check(self, value: Tensor) -> Tensor:
        holds = (value == 0) & self._atom
        holds = holds.flatten(-self.event_dim).all(-1) if self.event_dim else holds
        for component in self._component_list:
            inside = allows(component, value)
            holds = holds | (contains(component.support, value) if inside is None else inside)
        return holds

    def __repr__(self) -> str:
        supports = [type(innermost(component.support)).__name__.strip("_") for component in self._component_list]
        return f"Union({', '.join(['zero', *supports] if self._atom else supports)})"


class _ContinuousUnion(Union, constraints.interval):
    """An interval, so that it has a transform. That is safe, since the density is zero in any gap."""


class _DiscreteUnion(Union, constraints.integer_interval):
    """An integer interval, since a model accepts labels as outcomes only for such a support."""


def _lesser(first: Bound, second: Bound) -> Any:
    if isinstance(first, Tensor):
        return torch.where(first < second, first, second)
    return _lesser(second, first) if isinstance(second, Tensor) else min(first, second)


def has_atom(component: Family) -> bool:
    """Whether a distribution that is not discrete has mass at zero."""
    inner = innermost(component.support)
    return isinstance(inner, Union) and inner._atom and not inner.is_discrete


def union(components: Sequence[Family], atom: bool = False) -> Constraint:
    first = components[0].support
    if not atom and all(component.support is first for component in components):
        return first
    if atom or has_atom(components[0]):
        return Union(components, True)
    return (_DiscreteUnion if first.is_discrete else _ContinuousUnion)(components, False)
