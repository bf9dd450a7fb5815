"""The distributions inside a mixture, which may be anyone's, and the union of their supports."""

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


class _Guest(Family):
    """Someone else's distribution, used through its public methods."""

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


def as_part(family: str, name: str, distribution: Distribution) -> Family:
    if not isinstance(distribution, Distribution):
        raise ValueError(f"{family}: {name} is {distribution!r:.60}. Give a distribution.")
    if isinstance(distribution, Family) and type(distribution).log_prob is Family.log_prob:
        return distribution
    return _Guest(distribution)


def original(part: Family) -> Distribution:
    return part.original() if isinstance(part, _Guest) else part


def need_float64(parts: Sequence[Family]) -> bool:
    """Whether a mixture of these should compute as `Family._cancels` says. A guest may not take another dtype."""
    return any(part._cancels for part in parts) and not any(isinstance(part, _Guest) for part in parts)


def allows(part: Family, value: Tensor) -> Tensor | None:
    """Whether each event of `value` is in the support. None if all are."""
    if isinstance(part, _Guest):
        return in_support(part._unbroadcasted, value)
    return None if is_real(part.support) else contains(part.support, value)


def log_prob_within(part: Family, value: Tensor, wanted: Tensor | None = None) -> Tensor:
    """The log density where it is `wanted` and the value is in the support, and minus infinity elsewhere."""
    inside = allows(part, value)
    inside = wanted if inside is None else inside if wanted is None else inside & wanted
    if inside is None:
        return part._log_prob(value)
    stand_in = value
    if not innermost(part.support).event_dim:
        stand_in = torch.where(inside[(..., *[None] * len(part.event_shape))], value, part._stand_in())
    unknown = value.isnan().flatten(-len(part.event_shape)).any(-1) if part.event_shape else value.isnan()
    return torch.where(inside, part._log_prob(stand_in), torch.where(unknown, math.nan, -math.inf))


class Union(Constraint):
    """The values that any of some distributions allows, with zero if `atom`. Its bounds enclose them all."""

    _wanted = "values that the base, or some component, allows"

    def __init__(self, parts: Sequence[Family], atom: bool) -> None:
        self._parts, self._atom = parts, atom
        self.is_discrete, self.event_dim = parts[0].support.is_discrete, len(parts[0].event_shape)
        ends = [part._ends() for part in parts] + [(0.0, 0.0)] * atom
        self.lower_bound = functools.reduce(_lesser, [low for low, _ in ends])
        self.upper_bound = -functools.reduce(_lesser, [-high for _, high in ends])

    def check(self, value: Tensor) -> Tensor:
        holds = (value == 0) & self._atom
        holds = holds.flatten(-self.event_dim).all(-1) if self.event_dim else holds
        for part in self._parts:
            inside = allows(part, value)
            holds = holds | (contains(part.support, value) if inside is None else inside)
        return holds

    def __repr__(self) -> str:
        supports = [type(innermost(part.support)).__name__.strip("_") for part in self._parts]
        return f"Union({', '.join(['zero'] * self._atom + supports)})"


class _ContinuousUnion(Union, constraints.interval):
    """A parameter may range over the whole interval, since the density is zero in its gaps."""


class _DiscreteUnion(Union, constraints.integer_interval):
    """A model takes labels as outcomes only for an integer interval."""


def _lesser(first: Bound, second: Bound) -> Any:
    if isinstance(first, Tensor):
        return torch.where(first < second, first, second)
    return _lesser(second, first) if isinstance(second, Tensor) else min(first, second)


def has_atom(part: Family) -> bool:
    """Whether a distribution that is not discrete has mass at zero."""
    inner = innermost(part.support)
    return isinstance(inner, Union) and inner._atom and not inner.is_discrete


def union(parts: Sequence[Family], atom: bool = False) -> Constraint:
    first = parts[0].support
    if not atom and all(part.support is first for part in parts):
        return first
    if atom or has_atom(parts[0]):
        return Union(parts, True)
    return (_DiscreteUnion if first.is_discrete else _ContinuousUnion)(parts, False)
