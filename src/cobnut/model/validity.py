"""Holds distributions to their supports and argument ranges.

torch's own validation is off in a model, since it branches on values. A condition on data alone is checked here,
at once, and raises. A condition on parameters becomes part of the density, which is zero where it fails:
many `log_prob` methods return a finite number there.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from cobnut.compiler.source_lines import error_here
from cobnut.compiler.trace import Tracer
from cobnut.constraints._supports import bounds, innermost, is_real, is_simplex, rounding_allowance
from cobnut.model.origins import first_place, from_data, where_in


def support_of(distribution: Distribution) -> Constraint | None:
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if support is None or constraints.is_dependent(support) else support


def _arguments(distribution: Distribution) -> Iterator[tuple[str, Tensor, Constraint]]:
    """The arguments that were given, here and in the distributions that this one is built from."""
    try:
        ranges = distribution.arg_constraints
    except NotImplementedError:
        ranges = {}
    for name, value in list(vars(distribution).items()):
        if isinstance(value, Distribution):
            yield from _arguments(value)
        elif isinstance(value, Tensor) and name in ranges and not constraints.is_dependent(ranges[name]):
            yield name, value, ranges[name]


def _holds(constraint: Constraint, value: Tensor) -> Tensor:
    if is_simplex(constraint):  # torch's tolerance is too tight for float32.
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() <= rounding_allowance(value))
    if innermost(constraint) is not constraint and not isinstance(constraint, constraints.independent):
        # torch asks a mixture's value to lie in every component's support, where one is enough.
        return innermost(constraint).check(value.unsqueeze(-1 - constraint.event_dim)).any(-1)
    return constraint.check(value)


def _by_row(flags: Tensor, rank: int) -> Tensor:
    return flags.flatten(rank).all(-1) if flags.dim() > rank else flags


class Validity:
    """The conditions of one statement. `mask` says which rows count."""

    def __init__(self, tracer: Tracer, subject: str, mask: Tensor | None = None) -> None:
        self._tracer, self._subject, self._mask = tracer, subject, mask
        self._conditions: list[Tensor] = []

    def penalty(self) -> Tensor | float:
        """What to add to the log density."""
        return sum(torch.where(holds.all(), 0.0, -math.inf) for holds in self._conditions)

    def _violations(self, holds: Tensor) -> Tensor | None:
        """Where a condition on the data fails, if anywhere. A condition on parameters is kept for the kernel."""
        holds = holds if self._mask is None else holds | ~self._mask
        if self._tracer.is_traced(holds):
            self._conditions.append(holds)
            return None
        return None if holds.all() else ~holds

    def check_arguments(self, distribution: Distribution) -> None:
        for name, value, constraint in _arguments(distribution):
            if is_real(constraint) and self._tracer.is_traced(value):
                continue
            bad = self._violations(_by_row(_holds(constraint, value), len(distribution.batch_shape)))
            if bad is not None:
                raise error_here(
                    f"{self._subject}: the argument {name!r}{from_data(self._tracer, value)} of "
                    f"{type(distribution).__name__} is NaN or outside {_describe(constraint)}{where_in(bad)}. "
                    "Correct the data or the model."
                )

    def check_value(self, distribution: Distribution, value: Tensor) -> None:
        """That an observed value is a number in the distribution's support."""
        subject = f"{self._subject}: the value{from_data(self._tracer, value)}"
        rank, support = value.dim() - len(distribution.event_shape), support_of(distribution)
        if not self._tracer.is_traced(value) and (bad := self._violations(_by_row(value.isfinite(), rank))) is not None:
            raise error_here(
                f"{subject} is {_show(value, bad)}{where_in(bad)}. Correct the data, or leave such rows out with "
                "mask=, as in mask=~y.isnan()."
            )
        if (
            support
            and not is_real(support)
            and (bad := self._violations(_by_row(_holds(support, value), rank))) is not None
        ):
            shown = "" if self._tracer.is_traced(value) else f" {_show(value, bad)}"
            raise error_here(
                f"{subject} is{shown}{where_in(bad)}, outside the support of {type(distribution).__name__}, "
                f"{_describe(support)}. Correct the data, or choose a distribution that allows it."
            )

    def check_bounds(self, support: Constraint) -> None:
        low, high = map(torch.as_tensor, bounds(support))
        if (bad := self._violations(low < high)) is not None:
            raise error_here(
                f"{self._subject} has an empty support, {_describe(support)}{where_in(bad)}. "
                "The lower bound must lie below the upper one."
            )

    def check_narrowing(self, support: Constraint, prior: Distribution, value: Tensor) -> bool:
        """That `support` lies within the prior's. Returns whether it may be smaller."""
        own = support_of(prior)
        if own is None:
            return False
        pairs = [tuple(map(torch.as_tensor, pair)) for pair in zip(bounds(support), bounds(own), strict=True)]
        (low, prior_low), (high, prior_high) = pairs
        varies = any(self._tracer.is_traced(bound) for pair in pairs for bound in pair)
        if varies and not is_real(own):
            self._conditions.append(_holds(own, value))
        fixed = [holds for holds in (low >= prior_low, high <= prior_high) if not self._tracer.is_traced(holds)]
        shaped = innermost(own).event_dim > 0 and type(innermost(own)) is not type(innermost(support))
        if shaped or not all(holds.all() for holds in fixed):
            raise error_here(
                f"{self._subject} has support {_describe(support)}, which reaches outside that of its prior "
                f"{type(prior).__name__}, {_describe(own)}. Narrow the support, or leave it out to use the prior's."
            )
        same = all(a is b or (not varies and bool((a == b).all())) for a, b in pairs)
        return not same or innermost(support).event_dim > innermost(own).event_dim

    def depends_on_parameters(self, distribution: Distribution) -> bool:
        return any(self._tracer.is_traced(value) for _, value, _ in _arguments(distribution))


def _show(value: Tensor, bad: Tensor) -> str:
    return str(value[first_place(bad)].tolist()).replace("nan", "NaN")


def _describe(constraint: Constraint) -> str:
    text = repr(constraint)
    return text if len(text) <= 100 and "\n" not in text else type(innermost(constraint)).__name__.strip("_")
