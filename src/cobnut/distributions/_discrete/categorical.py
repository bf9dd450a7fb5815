"""The categorical distribution, whose value is the index of a class or a one-hot vector."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from cobnut._compiler.tracing.readable import is_sampled, known_false
from cobnut._operators.checks import require
from cobnut._special.logarithms import log_sum_exp, log_weighted_sum_exp, safe_log
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.arguments import Parameter, as_tensors, exactly_one
from cobnut.distributions._base.boundary import moved_off_boundary
from cobnut.distributions._base.discrete import Discrete, entropy_terms, mixed_tail, uniform
from cobnut.distributions._base.family import on_demand
from cobnut.distributions._base.probability import Derived


def normalised_logits(logits: Tensor) -> Tensor:
    """`log_softmax`, where classes with a logit of plus infinity share all of the probability."""
    if is_sampled(logits) or known_false(certain := logits == math.inf):  # A sampler rejects an infinite logit.
        return logits.log_softmax(-1)
    others = torch.where(certain.any(-1, keepdim=True), -math.inf, logits)
    return torch.where(certain, 0.0, others).log_softmax(-1)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[..., index]`, for indices in range that broadcast with the other axes."""
    index, table = torch.broadcast_tensors(index.long().unsqueeze(-1), table)
    return table.gather(-1, index[..., :1]).squeeze(-1)


class ByClasses(Discrete):
    """A family that takes one of `probs` and `logits`, with the classes last, and offers both, normalised."""

    probs: Any = Derived(lambda self: self.logits.exp())
    logits: Any = Derived(lambda self: safe_log(self.probs))

    def _declare_classes(
        self,
        probs: Tensor | None,
        logits: Tensor | None,
        validate_args: bool | None,
        *,
        vectors: bool,
        **others: Parameter,
    ) -> None:
        family, name = type(self).__name__, "logits" if probs is None else "probs"
        exactly_one(family, probs=probs, logits=logits)
        given = as_tensors(family, {**others, "probs": probs, "logits": logits})
        weights = given[name]
        if not weights.dim() or not weights.shape[-1]:
            raise ValueError(f"{family}: {name} has shape {tuple(weights.shape)}. Give it a last axis of classes.")
        self._declare(given, validate_args, event_dims={name: 1}, event_shape=weights.shape[-1:] if vectors else ())
        self._unbroadcasted_weights, self._num_events = weights, weights.shape[-1]
        self._store_normalised()

    def _store_normalised(self) -> None:
        name = "logits" if "logits" in self._argument_names else "probs"
        object.__setattr__(self, name, self._normalised().expand(self.param_shape))

    def _to(self, dtype: torch.dtype, device: torch.device) -> Self:
        new = super()._to(dtype, device)
        if self._dtype.itemsize == 2 < dtype.itemsize and "_unbroadcasted_weights" in self._attributes:
            new._store_normalised()  # Probabilities that were normalised in half precision are too coarse to draw from.
        return new

    def _boundary_arguments(self) -> list[tuple[Tensor, tuple[float, ...]]]:
        return [(self._unbroadcasted_weights, (0.0,))] if "probs" in self._argument_names else []

    def _off_boundary(self, is_impossible: Tensor, observed: Tensor | None = None) -> Self:
        if "probs" not in self._argument_names:
            return self
        if observed is not None:  # Only a class that was observed gets an infinite gradient.
            classes = torch.arange(self._num_events, device=self._device)
            seen = observed > 0 if self.event_shape else observed.unsqueeze(-1) == classes
            is_impossible = is_impossible.unsqueeze(-1) & seen
        new = self._copy(lambda _, value: value)
        weights = self._unbroadcasted_weights.expand(self.param_shape)
        new._unbroadcasted_weights = moved_off_boundary(weights, (0.0,), is_impossible)
        new._store_normalised()
        return new

    def _normalised(self) -> Tensor:
        """The argument that was given, normalised in the present precision."""
        weights = self._unbroadcasted_weights
        return normalised_logits(weights) if "logits" in self._argument_names else weights / weights.sum(-1, True)

    def _require(self, name: str, value: Tensor, constraint: Constraint) -> None:
        subject = f"{type(self).__name__}: {name} holds {{}}."
        if name == "probs":
            holds = (value >= 0) & (value < math.inf) & (value != 0).any(-1, keepdim=True)
            require(holds, value, f"{subject} Give finite values that are not negative, and not all zero.")
        elif name == "logits":
            holds = ~value.isnan() & (value != -math.inf).any(-1, keepdim=True)
            require(holds, value, f"{subject} Give numbers that are not NaN, and not all minus infinity.")
        else:
            super()._require(name, value, constraint)

    @on_demand
    def _param(self) -> Tensor:
        return self.logits if "logits" in self._argument_names else self.probs

    @property
    def param_shape(self) -> torch.Size:
        return torch.Size([*self.batch_shape, self._num_events])

    def _log_mixture(self, terms: Tensor) -> Tensor:
        """log E[exp(terms[..., X])]."""
        # Only this costlier form gives a weight of exactly zero its gradient. A sampler never proposes such a weight.
        if "probs" in self._argument_names and not is_sampled(terms):
            return log_weighted_sum_exp(self.probs, terms)
        return log_sum_exp(self.logits + terms)

    def _mixture_tail(self, tails: Tensor) -> Tensor:
        """The log tail of a mixture with these weights, from the log tails of its components."""
        return mixed_tail(self._log_mixture(tails), -(self.probs * tails.expm1()).sum(-1))

    def _draw_indices(self, shape: torch.Size) -> Tensor:
        """By inverting the CDF. `torch.multinomial` waits for the device, and stops at 2^24 classes."""
        probs, sample_ndim = self.probs, len(shape) - len(self.batch_shape)
        if not self._validate_args:  # An index cannot be NaN, so bad probabilities would otherwise go unnoticed.
            require(probs >= 0, probs, f"{type(self).__name__}: a class has probability {{}}. Correct the arguments.")
        cumulative = probs.to(widest_dtype(self._device)).cumsum(-1)
        levels = (
            uniform(torch.Size([*self.batch_shape, math.prod(shape[:sample_ndim])]), self._device)
            * cumulative[..., -1:]
        )
        indices = torch.searchsorted(cumulative.contiguous(), levels.contiguous(), right=True)
        return indices.clamp(max=self._num_events - 1).movedim(-1, 0).reshape(shape).contiguous()


class Categorical(ByClasses, torch.distributions.Categorical):
    """An index from 0, with probabilities in proportion to `probs`, or to exp(`logits`)."""

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._declare_classes(probs, logits, validate_args, vectors=False)
        self._needs_float64 = self._num_events > 2**24  # Larger indices would be rounded in float32.

    def entropy(self) -> Tensor:
        return entropy_terms(self._for_sampling().logits).sum(-1).to(self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        # An index out of range would abort a GPU kernel before validation could report it.
        inside = (value >= 0) & (value < self._num_events)
        terms = self._log_mass(torch.where(inside, value, 0.0))
        return terms + torch.where(inside, 0.0, torch.where(value.isnan(), math.nan, -math.inf))

    def _log_mass(self, index: Tensor) -> Tensor:
        return pick(self.logits, index)

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        above = torch.arange(self._num_events, device=self._device) > value.unsqueeze(-1)
        tail = self._mixture_tail(torch.where(above == upper, 0.0, -math.inf).to(self._dtype))
        return torch.where(value.isnan(), math.nan, tail)

    def _draw(self, shape: torch.Size) -> Tensor:
        return self._draw_indices(shape)


class OneHotCategorical(ByClasses, torch.distributions.OneHotCategorical):
    """A vector that is 1 at the index that `Categorical` would give, and 0 elsewhere."""

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._declare_classes(probs, logits, validate_args, vectors=True)

    @on_demand
    def _categorical(self) -> Categorical:
        if "logits" in self._argument_names:
            return Categorical(logits=self.logits, validate_args=False)
        return Categorical(self.probs, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self.probs.argmax(-1))

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self._num_events, device=self._device)).to(self._dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        return pick(self.logits, value.argmax(-1))

    def _draw(self, shape: torch.Size) -> Tensor:
        return self._one_hot(self._draw_indices(shape[:-1]))


class OneHotCategoricalStraightThrough(OneHotCategorical, torch.distributions.OneHotCategoricalStraightThrough):
    """Its `rsample` has the gradient of `probs` (Bengio, Leonard and Courville, arXiv:1308.3432)."""

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())
