"""A distribution restricted to an interval and renormalised."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints, transform_to

from cobnut._special.logarithms import log_add_exp
from cobnut.constraints._supports import Bound
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.continuous import Continuous
from cobnut.distributions._base.family import Family, on_demand
from cobnut.distributions._base.foreign import univariate_base
from cobnut.distributions._base.requirements import JointConstraint
from cobnut.distributions._base.tail_forms import tail_or_complement
from cobnut.distributions._combinators.components import has_atom
from cobnut.distributions._combinators.mass import Mass, interval_mass


class _Within(constraints.interval):
    """A closed interval, less any end that the base's support excludes, as a log-normal's excludes zero."""

    _description = "values from low to high, in the base's support"

    def __init__(self, low: Bound, high: Bound, outer: constraints.Constraint) -> None:
        super().__init__(low, high)
        self._outer = outer

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & self._outer.check(value)

    def __repr__(self) -> str:
        return repr(constraints.interval(self.lower_bound, self.upper_bound))


def _onto(support: _Within) -> Transform:
    """The transform onto `support`. torch's own for an interval fails if an end is infinite."""
    low, high = support.lower_bound, support.upper_bound
    if _is_infinite(high):
        return biject_to(constraints.real if _is_infinite(low) else constraints.greater_than(low))
    return biject_to(constraints.less_than(high) if _is_infinite(low) else constraints.interval(low, high))


biject_to.register(_Within, _onto)
transform_to.register(_Within, _onto)


def _is_infinite(bound: Bound) -> bool:
    return not isinstance(bound, Tensor) and math.isinf(bound)


class Truncated(Continuous):
    """`base` given that low <= X <= high. A bound may be None or infinite, and both count for a discrete base too."""

    _needs_float64 = True
    base: Family
    low: Any = None
    high: Any = None

    def __init__(
        self,
        base: Distribution,
        low: Parameter | None = None,
        high: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        low = None if isinstance(low, float) and low == -math.inf else low
        high = None if isinstance(high, float) and high == math.inf else high
        family = univariate_base("Truncated", base)
        if has_atom(family):
            raise ValueError(
                f"Truncated: base is a {type(base).__name__} with both a density and a mass at zero. "
                "Truncate the amounts inside it, as in Hurdle(Truncated(...), gate=...)."
            )
        self._discrete = family.support.is_discrete
        self._declare({"base": family, "low": low, "high": high}, validate_args)
        self._numbers = [(name, end) for name, end in (("low", low), ("high", high)) if isinstance(end, float)]
        self._rounding = torch.finfo(torch.promote_types(self._dtype, torch.float32)).eps

    @on_demand
    def has_rsample(self) -> bool:
        return not self._discrete

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        if self.low is None and self.high is None:
            return {}
        low, high = self._support_bounds()
        description = "bounds with low below high, and some of the base's support between them"
        return dict.fromkeys(
            ("low", "high"), JointConstraint(low > high if self._discrete else low >= high, description)
        )

    @property
    def support(self) -> constraints.Constraint:
        low, high = self._support_bounds()
        return constraints.integer_interval(low, high) if self._discrete else _Within(low, high, self.base.support)

    def _support_bounds(self) -> tuple[Any, Any]:
        low, high = self.base._support_bounds()
        if self.low is not None:
            low = torch.where(self.low < low, low, self.low.ceil() if self._discrete else self.low)
        if self.high is not None:
            high = torch.where(self.high > high, high, self.high.floor() if self._discrete else self.high)
        return low, high

    def _promoted_with(self, value: Parameter) -> tuple[Self, Tensor, torch.dtype]:
        """Restores bounds that were given as Python numbers to full precision, when the value is float64.

        Otherwise a value that equals a bound could fall outside the rounded bound.
        """
        promoted, wide, dtype = super()._promoted_with(value)
        if promoted is not self and (not isinstance(value, Tensor) or value.dtype == torch.float64):
            for name, number in self._numbers:
                setattr(promoted, name, wide.new_full((), number).expand(self.batch_shape))
        return promoted, wide, dtype

    def _feasible_value(self) -> Tensor:
        (low, high), point = self._support_bounds(), self.base._feasible_value()
        return torch.where((low < point) & (point < high), point, super()._feasible_value())

    def _cuts(self) -> tuple[Tensor | None, Tensor | None]:
        """The interval as after < X <= until, with None where nothing is cut."""
        low, high = self._support_bounds()
        until = None if self.high is None else high
        if self.low is None:
            return None, until
        return low - 1 if self._discrete else low, until

    def _mass(self, after: Tensor | None, until: Tensor | None) -> Mass:
        return interval_mass(self.base, after, until, self._rounding)

    def _log_prob(self, value: Tensor) -> Tensor:
        outside = ~self.support.check(value) & ~value.isnan()
        terms = self.base._log_prob(torch.where(outside, self._feasible_value(), value)) - self._mass(*self._cuts()).log
        return torch.where(outside, -math.inf, terms)

    def _log_prob_with_logs(self, value: Tensor, log_value: Tensor, log_complement: Tensor | None = None) -> Tensor:
        return self.base._log_prob_with_logs(value, log_value, log_complement) - self._mass(*self._cuts()).log

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        after, until = self._cuts()
        value = value + torch.zeros(self.batch_shape, dtype=value.dtype, device=value.device)
        below, above = self._mass(after, value).log, self._mass(value, until).log
        smaller = torch.where(below < above, below, above) - self._mass(after, until).log
        return tail_or_complement(smaller, (below < above) != upper)

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        (after, until), (low, high) = self._cuts(), self._support_bounds()
        mass = self._mass(after, until)
        below, above = log_cdf + mass.log, log_survival + mass.log
        if after is not None:
            below = log_add_exp(self.base._log_tail_anywhere(after, False), below)
        if until is not None:
            above = log_add_exp(self.base._log_tail_anywhere(until, True), above)
        # The larger tail is remade from the smaller, so that rounding cannot leave it above one.
        smaller = torch.where(below < above, below, above)
        value = self.base._quantile(
            tail_or_complement(smaller, below < above), tail_or_complement(smaller, below >= above)
        )
        # Interpolate where the interval is so narrow that the tails cannot tell its points apart.
        if mass.flat is not None:
            value = torch.where(mass.flat, low + torch.where(mass.flat, high - low, 0.0) * log_cdf.exp(), value)
        value = torch.where(value < low, low, torch.where(value > high, high, value))
        return torch.where(mass.log == -math.inf, math.nan, value)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return super().rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self._discrete:
            raise NotImplementedError("Truncated has no rsample for a discrete base. Use sample.")
        return super().rsample(sample_shape)

    def _for_sampling(self) -> "Truncated":
        return self._widest()

    def _rounded(self, draws: Tensor) -> Tensor:
        if self._discrete:
            return draws.to(self._dtype)
        return self.base._rounded(draws) if isinstance(self.base, Continuous) else super()._rounded(draws)

    def __repr__(self) -> str:
        return f"Truncated({self.base!r}, low={self.low}, high={self.high})"
