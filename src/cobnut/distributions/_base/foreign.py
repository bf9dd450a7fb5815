"""Wraps any distribution as a `Family`, so that it has tails and can be truncated or censored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from cobnut.distributions._base.arguments import Parameter, as_tensors
from cobnut.distributions._base.family import REPLACEMENTS, Family
from cobnut.distributions._base.support import log_density, support_of


def log_cdf(distribution: Distribution, value: Parameter) -> Tensor:
    """log P(X <= value), accurate in both tails. `distribution` may be torch's own."""
    return as_family(distribution).log_cdf(value)


def log_survival(distribution: Distribution, value: Parameter) -> Tensor:
    """log P(X > value), accurate in both tails. `distribution` may be torch's own."""
    return as_family(distribution).log_survival(value)


def univariate_base(subject: str, base: Distribution) -> Family:
    if isinstance(base, Distribution) and base.event_shape:
        raise ValueError(f"{subject}: base has event shape {tuple(base.event_shape)}. Give a univariate distribution.")
    return as_family(base)


def as_family(distribution: Distribution) -> Family:
    if not isinstance(distribution, Distribution):
        raise ValueError(f"{distribution!r:.60} is not a distribution. Give one such as D.Normal(0, 1).")
    owner = next(kind for kind in type(distribution).__mro__ if "log_prob" in kind.__dict__)
    if isinstance(distribution, Family) and owner.__module__.startswith("cobnut."):
        return distribution
    if not isinstance(distribution, Family):
        for kind in type(distribution).__mro__:
            if kind in REPLACEMENTS and issubclass(kind, owner):
                return _replaced(distribution, *REPLACEMENTS[kind])
    if (
        isinstance(distribution, torch.distributions.TransformedDistribution)
        and owner is torch.distributions.TransformedDistribution
    ):
        return _Monotone(distribution)
    # A class that overrides `log_prob` must override the tails too, since inherited ones belong to another density.
    derived = type(distribution).__mro__[: type(distribution).__mro__.index(owner) + 1]
    if not all(any(name in kind.__dict__ for kind in derived) for name in ("log_cdf", "log_survival")):
        raise NotImplementedError(
            f"{type(distribution).__name__} has no log_cdf and log_survival. Give it those methods."
        )
    return _Wrapped(distribution)


def _replaced(distribution: Any, family: Any, names: tuple[str, ...]) -> Family:
    """cobnut's own version of one of torch's distributions."""
    skipped = ["lims"]
    # torch derives one of the two from the other with a clamp, so take the one that the user gave.
    if "logits" in names and "probs" in names:
        holder = getattr(distribution, "base_dist", distribution)
        skipped.append("probs" if "logits" in holder.__dict__ and holder._param is holder.logits else "logits")
    return family(**{name: getattr(distribution, name) for name in names if name not in skipped}, validate_args=False)


class _Wrapped(Family):
    """A distribution that has `log_cdf` and `log_survival` of its own."""

    arg_constraints = {}  # noqa: RUF012
    _zeros: Tensor

    def __init__(self, distribution: Any) -> None:
        tensors: dict[str, Any] = {name: each for name, each in vars(distribution).items() if isinstance(each, Tensor)}
        self._wrap(distribution, next(iter(as_tensors(type(distribution).__name__, tensors or {"": 0.0}).values())))

    def _wrap(self, distribution: Any, like: Tensor) -> None:
        self._declare({"_zeros": like.new_zeros(()).expand(distribution.batch_shape)}, False)
        self._unbroadcasted = distribution

    @property
    def support(self) -> Any:
        return support_of(self._unbroadcasted) or constraints.real

    def _log_prob(self, value: Tensor) -> Tensor:
        return log_density(self._unbroadcasted, value) + self._zeros

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        inner = self._unbroadcasted
        return (inner.log_survival(value) if upper else inner.log_cdf(value)) + self._zeros

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._unbroadcasted.expand(self.batch_shape).sample(sample_shape)


class _Monotone(_Wrapped):
    """A continuous distribution under transforms that each rise or fall."""

    def __init__(self, distribution: torch.distributions.TransformedDistribution) -> None:
        base = univariate_base("TransformedDistribution", distribution.base_dist)._unchecked()
        transform = torch.distributions.ComposeTransform(distribution.transforms)
        if base.support.is_discrete or not transform.bijective or transform.domain.event_dim:
            raise NotImplementedError(
                "A TransformedDistribution has tails if its base is continuous and its transforms monotone."
            )
        plain = torch.distributions.TransformedDistribution(base, distribution.transforms, validate_args=False)
        self._wrap(plain, transform(base._feasible_value()))

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        base, transform = (
            self._unbroadcasted.base_dist,
            torch.distributions.ComposeTransform(self._unbroadcasted.transforms),
        )
        base_value = transform.inv(value)
        rising = self._zeros + transform.sign > 0
        return torch.where(rising == upper, base.log_survival(base_value), base.log_cdf(base_value))


class TransformedDistribution(torch.distributions.TransformedDistribution):
    """torch's, with tails, and with validation that never waits for the device."""

    _require, _validate_sample = Family._require, Family._validate_sample
    log_cdf, log_survival = log_cdf, log_survival
