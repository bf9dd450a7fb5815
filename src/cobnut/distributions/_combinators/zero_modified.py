"""Zero-modified distributions, which have a separate probability of zero: `ZeroInflated` and `Hurdle`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from cobnut._special.logarithms import log1mexp, log_diff_exp, safe_log
from cobnut.distributions._base.arguments import Parameter, exactly_one
from cobnut.distributions._base.discrete import Counts, mixed_tail, uniform
from cobnut.distributions._base.family import Family
from cobnut.distributions._base.probability import Derived, FromLogits, FromProbs, Probability
from cobnut.distributions._base.tail_forms import hazard_tail
from cobnut.distributions._combinators.components import (
    any_needs_float64,
    as_component,
    has_atom,
    log_prob_within,
    original,
    union,
)
from cobnut.distributions._discrete.count_draws import draw_boolean


class _ZeroModified(Family):
    """Zero with probability `gate`, and otherwise a draw from the base branch, which each subclass defines."""

    arg_constraints = {"gate": constraints.unit_interval, "gate_logits": constraints.real}  # noqa: RUF012
    _boundaries = (("gate", (0.0, 1.0)),)
    gate: Any = Derived(lambda self: self._probability().p())
    gate_logits: Any = Derived(lambda self: self._probability().logit())
    _base: Family

    def __init__(
        self,
        base: Distribution,
        *,
        gate: Parameter | None = None,
        gate_logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        family = type(self).__name__
        exactly_one(family, gate=gate, gate_logits=gate_logits)
        component = as_component(family, "base", base)
        if component.event_shape:
            raise ValueError(f"{family}: base has event shape {tuple(component.event_shape)}. Give a univariate one.")
        if component._is_censored:
            raise ValueError(
                f"{family}: base is censored, and a censored row's probability must count the zeros too. "
                f"Put Censored outside, as in Censored({family}(...), right=...)."
            )
        self._declare({"_base": component, "gate": gate, "gate_logits": gate_logits}, validate_args)
        self._needs_float64, self._base_has_zeros = (
            any_needs_float64([component]),
            component.support.is_discrete or has_atom(component),
        )

    @property
    def base(self) -> Distribution:
        return original(self._base)

    @property
    def support(self) -> constraints.Constraint:
        return union([self._base], atom=True)

    def _probability(self) -> Probability:
        return FromProbs(self.gate) if "gate" in self._argument_names else FromLogits(self.gate_logits)

    def _scale(self) -> Tensor:
        """The ratio of this density to the base's, at any value other than zero."""
        return self._probability().q()

    @property
    def mean(self) -> Tensor:
        return self._scale() * self.base.mean

    @property
    def variance(self) -> Tensor:
        scale = self._scale()
        return scale * (self.base.variance + (1 - scale) * self.base.mean.square())

    def _log_prob(self, value: Tensor) -> Tensor:
        probability, zero = self._probability(), value == 0
        return torch.where(zero, probability.log_p(), probability.log_q() + log_prob_within(self._base, value, ~zero))

    def _base_branch_tail(self, value: Tensor, upper: bool) -> Tensor:
        return self._base._log_tail_anywhere(value, upper)

    def _log_tail_anywhere(self, value: Tensor, upper: bool) -> Tensor:
        probability, rest, has_zero = self._probability(), self._base_branch_tail(value, upper), (value < 0) == upper
        complement = torch.where(has_zero, 0.0, probability.p()) - probability.q() * rest.expm1()
        return mixed_tail(probability.log_mix(torch.where(has_zero, 0.0, -math.inf).to(rest.dtype), rest), complement)

    def _draw_base_branch(self, sample_shape: torch.Size) -> Tensor:
        return self.base.sample(sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            rest, probability = self._draw_base_branch(torch.Size(sample_shape)), self._for_sampling()._probability()
            draws = torch.where(draw_boolean(probability, rest.shape), 0.0, rest.to(self._dtype))
            return torch.where((probability.p() >= 0) & (probability.q() >= 0), draws, math.nan)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base!r}, gate={self.gate if self.gate.numel() == 1 else self.gate.shape})"


class ZeroInflated(_ZeroModified):
    """Zero with probability `gate`, or sigmoid(`gate_logits`), and otherwise a draw from `base`, which may be zero."""

    def _log_prob(self, value: Tensor) -> Tensor:
        if not self._base_has_zeros:
            return super()._log_prob(value)
        extra = torch.where(value == 0, 0.0, -math.inf).to(value.dtype)
        return self._probability().log_mix(extra, log_prob_within(self._base, value))


def _log_nonzero(log_hazard_of_zero: Tensor) -> Tensor:
    """log P(base != 0). Where that probability is zero it gives +inf, so that subtracting it gives -inf and not NaN."""
    nonzero = hazard_tail(log_hazard_of_zero, upper=False)
    return torch.where(nonzero == -math.inf, math.inf, nonzero)


class Hurdle(_ZeroModified):
    """Zero with probability `gate`, or sigmoid(`gate_logits`), and otherwise `base` given that it is not zero."""

    def _log_hazard_of_zero(self) -> Tensor:
        if isinstance(self._base, Counts):
            return self._base._log_hazard_of_zero()
        log_zero = log_prob_within(self._base, torch.zeros((), dtype=self._dtype, device=self._device))
        return safe_log(-log_zero.clamp(max=0))

    def _scale(self) -> Tensor:
        if not self._base_has_zeros:
            return super()._scale()
        promoted = self._for_density()
        return (promoted._probability().log_q() - _log_nonzero(promoted._log_hazard_of_zero())).exp().to(self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        terms = super()._log_prob(value)
        if not self._base_has_zeros:
            return terms
        return terms - torch.where(value == 0, 0.0, _log_nonzero(self._log_hazard_of_zero()))

    def _base_branch_tail(self, value: Tensor, upper: bool) -> Tensor:
        if not self._base_has_zeros:
            return super()._base_branch_tail(value, upper)
        below, above = (self._base._log_tail_anywhere(value, side) for side in (False, True))
        with_zero, without = torch.where(value < 0, above, below), torch.where(value < 0, below, above)
        log_hazard = self._log_hazard_of_zero()
        log_zero, log_nonzero = -log_hazard.exp(), _log_nonzero(log_hazard)
        # Remove the base's mass at zero from the tail that contains it. The smaller of the two tails is the more
        # accurate, so the other is taken as its complement.
        only_zero = (value >= 0) & (self._base._support_bounds()[0] >= 0)
        only_zero = only_zero & (value < 1 if self._base.support.is_discrete else value == 0)
        lessened = log_diff_exp(with_zero, torch.minimum(log_zero, with_zero))
        by_zero_side = only_zero | (with_zero < without)
        smaller = torch.where(only_zero, -math.inf, torch.where(by_zero_side, lessened, without)) - log_nonzero
        smaller = smaller.clamp(max=0)
        return torch.where(by_zero_side == ((value < 0) == upper), smaller, log1mexp(smaller))

    def _draw_base_branch(self, sample_shape: torch.Size) -> Tensor:
        if not self._base_has_zeros:
            return super()._draw_base_branch(sample_shape)
        shape, wide = self._extended_shape(sample_shape), self._widest()
        draws = wide._base._draw_nonzero(shape) if isinstance(wide._base, Counts) else None
        if draws is None:
            level, rest = 1 - uniform(shape, self._device), Hurdle(wide._base, gate=0.0, validate_args=False)
            level = level * (1 - torch.finfo(level.dtype).eps)
            draws = rest._quantile(level.log(), (-level).log1p())
        return draws
