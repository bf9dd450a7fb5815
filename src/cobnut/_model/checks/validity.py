"""Checks values against the supports of distributions, and arguments against their ranges.

torch's own validation is off in a model, since it branches on values. A condition on data alone is checked here, at
once, and raises. A condition on parameters becomes part of the density, which is zero where it fails: many `log_prob`
methods return a finite number there.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.covariances import swept_range
from cobnut._model.origins import first_place, from_data, where_in
from cobnut._support.source_lines import error_here
from cobnut.constraints._supports import bounds, contains, innermost, is_real
from cobnut.distributions._base.support import in_support, support_of


def parts(distribution: Distribution) -> Iterator[Distribution]:
    """This distribution, and those that it is built from."""
    yield distribution
    for value in list(vars(distribution).values()):
        if isinstance(value, Distribution):
            yield from parts(value)


def arguments(distribution: Distribution) -> Iterator[tuple[str, Tensor, Constraint]]:
    """The arguments that were given, here and in the distributions that this one is built from."""
    try:
        ranges = distribution.arg_constraints
    except NotImplementedError:
        ranges = {}
    for name, value in list(vars(distribution).items()):
        if isinstance(value, Distribution):
            yield from arguments(value)
        elif isinstance(value, Tensor) and name in ranges and not constraints.is_dependent(ranges[name]):
            yield name, value, swept_range(distribution, name, value) or ranges[name]


def by_row(flags: Tensor, ndim: int) -> Tensor:
    """Whether all are set, over the axes after the first `ndim`."""
    return flags.flatten(ndim).all(-1) if flags.dim() > ndim else flags


def along(flags: Tensor, tensor: Tensor) -> Tensor:
    """`flags`, which belong to the leading axes of `tensor`, shaped to broadcast with it."""
    return flags.reshape(flags.shape + (1,) * (tensor.dim() - flags.dim()))


class Validity:
    """The conditions of one statement. `mask` says which rows count."""

    def __init__(self, tracer: Tracer, subject: str, mask: Tensor | None = None) -> None:
        self._tracer, self._subject, self._mask = tracer, subject, mask
        self.conditions: list[tuple[str, Tensor]] = []  # On parameters: what failing means, and where each holds.

    def _violations(self, holds: Tensor, failure: str) -> Tensor | None:
        """Where a condition on the data fails, if anywhere. A condition on parameters is kept for the kernel."""
        holds = holds if self._mask is None else holds | ~self._mask
        if self._tracer.is_traced(holds):
            self.conditions.append((f"{self._subject}: {failure}", holds))
            return None
        return None if holds.all() else ~holds

    def _require(self, holds: Tensor, failure: str, remedy: str) -> None:
        if (bad := self._violations(holds, failure)) is not None:
            raise error_here(f"{self._subject}: {failure}{where_in(bad)}. {remedy}")

    def check_arguments(self, distribution: Distribution) -> None:
        for name, value, constraint in arguments(distribution):
            if is_real(constraint) and self._tracer.is_traced(value):
                continue
            self._require(
                by_row(contains(constraint, value), len(distribution.batch_shape)),
                f"the argument {name!r}{from_data(self._tracer, value)} of {type(distribution).__name__} is NaN or "
                f"outside {describe(self._tracer, constraint)}",
                "Correct the data or the model.",
            )

    def check_value(self, distribution: Distribution, value: Tensor) -> None:
        """Checks that an observed value is finite and in the distribution's support."""
        subject = f"{self._subject}: the value{from_data(self._tracer, value)}"
        fixed, ndim = not self._tracer.is_traced(value), value.dim() - len(distribution.event_shape)
        if fixed and (bad := self._violations(by_row(value.isfinite(), ndim), "the value is not finite")) is not None:
            raise error_here(
                f"{subject} is {_show(value, bad)}{where_in(bad)}. Correct the data, or leave such rows out with "
                "mask=, as in mask=~y.isnan()."
            )
        holds, outside = in_support(distribution, value), f"outside the support of {type(distribution).__name__}"
        if holds is not None and (bad := self._violations(holds, f"the value is {outside}")) is not None:
            raise error_here(
                f"{subject} is {_show(value, bad) if fixed else 'fixed'}{where_in(bad)}, {outside}, "
                f"{describe(self._tracer, support_of(distribution))}. Correct the data, or choose another distribution."
            )

    def check_bounds(self, support: Constraint) -> None:
        low, high = map(torch.as_tensor, bounds(support))
        self._require(low < high, "the support is empty", "The lower bound must lie below the upper one.")

    def check_narrowing(self, support: Constraint, prior: Distribution, value: Tensor) -> bool:
        """Checks that `support` lies within the prior's. Returns whether it may be smaller."""
        own = support_of(prior)
        if own is None:
            return False
        pairs = [tuple(map(torch.as_tensor, pair)) for pair in zip(bounds(support), bounds(own), strict=True)]
        (low, prior_low), (high, prior_high) = pairs
        varies = any(self._tracer.is_traced(bound) for pair in pairs for bound in pair)
        if varies and (holds := in_support(prior, value)) is not None:
            self._violations(holds, "the value is outside its prior's support")
        fixed = [holds for holds in (low >= prior_low, high <= prior_high) if not self._tracer.is_traced(holds)]
        shaped = innermost(own).event_dim > 0 and type(innermost(own)) is not type(innermost(support))
        if shaped or not all(holds.all() for holds in fixed):
            raise error_here(
                f"{self._subject} has support {describe(self._tracer, support)}, which reaches outside that of its "
                f"prior {type(prior).__name__}, {describe(self._tracer, own)}. Narrow the support, or leave it out."
            )
        same = all(a is b or (not varies and bool((a == b).all())) for a, b in pairs)
        return not same or innermost(support).event_dim > innermost(own).event_dim

    def depends_on_parameters(self, prior: Distribution, support: Constraint, value: Tensor, log_prior: Tensor) -> bool:
        """Whether the prior or the support depends on other parameters."""
        others = self._tracer.origins(log_prior) - self._tracer.origins(value)
        given = [*bounds(support), *(argument for _, argument, _ in arguments(prior))]
        return any(map(self._tracer.is_traced, given)) or any(origin.kind == "parameter" for origin in others)


def describe(tracer: Tracer, constraint: Constraint | None) -> str:
    if constraint is None:
        return "unstated"
    if any(isinstance(bound, Tensor) and (bound.dim() or tracer.is_traced(bound)) for bound in bounds(constraint)):
        return type(innermost(constraint)).__name__.strip("_") + "(...)"
    return repr(constraint)


def _show(value: Tensor, bad: Tensor) -> str:
    return str(value[first_place(bad)].tolist()).replace("nan", "NaN")
