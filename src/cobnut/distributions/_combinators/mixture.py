"""Finite mixtures. A component adds nothing where the value is outside its support."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as stock
from torch.distributions import Distribution, constraints

from cobnut.constraints._supports import contains
from cobnut.distributions._base.family import Family
from cobnut.distributions._combinators.parts import (
    allows,
    as_part,
    has_atom,
    log_prob_within,
    need_float64,
    original,
    union,
)
from cobnut.distributions._discrete.categorical import Categorical


class _Mixing(Family):
    """Whatever is asked of the components comes back with one entry for each, along the last batch axis."""

    arg_constraints = {}  # noqa: RUF012
    _weights: Categorical

    def _declare_mixing(
        self, weights: Any, count: int, parts: dict[str, Family], rank: int, validate_args: bool | None
    ) -> None:
        family = type(self).__name__
        if not isinstance(weights, stock.Categorical):
            raise ValueError(f"{family}: mixture_distribution is {weights!r:.60}. Give a D.Categorical.")
        if not isinstance(weights, Categorical):
            given = {"logits" if weights._param is weights.__dict__.get("logits") else "probs": weights._param}
            weights = Categorical(**given, validate_args=False)
        if weights._num_events != count:
            raise ValueError(
                f"{family} has {weights._num_events} weights for {count} components. Give one weight for each."
            )
        event_shape = next(iter(parts.values())).event_shape
        self._declare(
            {"_weights": weights, **parts}, validate_args, ranks=dict.fromkeys(parts, rank), event_shape=event_shape
        )
        self._cancels = need_float64(list(parts.values()))

    @property
    def mixture_distribution(self) -> Categorical:
        return self._weights

    def _of_each(self, question: Any, value: Tensor | None, rank: int) -> Tensor:
        """`question(part, value)` for every component, along the axis before the last `rank`."""
        raise NotImplementedError

    def _average(self, values: Tensor) -> Tensor:
        rank = len(self.event_shape)
        probs = self._weights.probs[(..., *[None] * rank)]
        return (probs * torch.where((probs == 0) & ~values.isfinite(), 0.0, values)).sum(-1 - rank)

    @property
    def mean(self) -> Tensor:
        return self._average(self._of_each(lambda part, _: original(part).mean, None, len(self.event_shape)))

    @property
    def variance(self) -> Tensor:
        def spread(part: Family, mean: Tensor) -> Tensor:
            return original(part).variance + (original(part).mean - mean).square()

        return self._average(self._of_each(spread, self.mean, len(self.event_shape)))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._weights._log_mean(self._of_each(log_prob_within, value, 0))

    def _log_tail_anywhere(self, value: Tensor, upper: bool) -> Tensor:
        return self._weights._mean_tail(self._of_each(lambda part, at: part._log_tail_anywhere(at, upper), value, 0))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, rank = torch.Size(sample_shape), len(self.event_shape)
        draws = self._of_each(lambda part, _: original(part).sample(shape), None, rank)
        index = self._weights.sample(shape)[(..., *[None] * (rank + 1))]
        return draws.gather(-1 - rank, index.expand(*shape, *self.batch_shape, 1, *self.event_shape)).squeeze(-1 - rank)


class _AnyComponent(constraints.MixtureSameFamilyConstraint):
    """torch's asks that every component allow the value."""

    _wanted = "values that some component allows"

    def __init__(self, components: Family) -> None:
        self.base_constraint, self._components = components.support, components

    def check(self, value: Tensor) -> Tensor:
        beside = value.unsqueeze(-1 - self.event_dim)
        inside = allows(self._components, beside)
        return (contains(self.base_constraint, beside) if inside is None else inside).any(-1)


class MixtureSameFamily(_Mixing, stock.MixtureSameFamily):
    """Picks along the last batch axis of `component_distribution`, by an index from `mixture_distribution`."""

    _components: Family

    def __init__(
        self,
        mixture_distribution: stock.Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        part = as_part("MixtureSameFamily", "component_distribution", component_distribution)
        if not part.batch_shape:
            raise ValueError("MixtureSameFamily: component_distribution has no batch axis. Give one of components.")
        self._declare_mixing(mixture_distribution, part.batch_shape[-1], {"_components": part}, 1, validate_args)

    @property
    def component_distribution(self) -> Distribution:
        return original(self._components)

    @property
    def support(self) -> constraints.Constraint:
        return _AnyComponent(self._components)

    def _of_each(self, question: Any, value: Tensor | None, rank: int) -> Tensor:
        return question(self._components, None if value is None else value.unsqueeze(-1 - len(self.event_shape)))

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self._weights!r}, {self.component_distribution!r})"


class Mixture(_Mixing):
    """Picks one of `component_distributions`, which may be of different families, by an index from the first."""

    def __init__(
        self,
        mixture_distribution: stock.Categorical,
        component_distributions: Sequence[Distribution],
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(component_distributions, list | tuple) or not component_distributions:
            raise ValueError(
                f"Mixture: component_distributions is {component_distributions!r:.60}. Give a list of distributions, "
                "or use MixtureSameFamily for a batch of them."
            )
        parts = [as_part("Mixture", "a component", each) for each in component_distributions]
        _check_alike(parts)
        named = {f"_component_{place}": part for place, part in enumerate(parts)}
        self._declare_mixing(mixture_distribution, len(parts), named, 0, validate_args)

    def _parts(self) -> list[Family]:
        return [getattr(self, f"_component_{place}") for place in range(self._weights._num_events)]

    @property
    def component_distributions(self) -> list[Distribution]:
        return [original(part) for part in self._parts()]

    @property
    def support(self) -> constraints.Constraint:
        return union(self._parts())

    def _of_each(self, question: Any, value: Tensor | None, rank: int) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[question(part, value) for part in self._parts()]), -1 - rank)

    def __repr__(self) -> str:
        return f"Mixture({self._weights!r}, {self.component_distributions!r})"


def _check_alike(parts: list[Family]) -> None:
    """A mass and a density cannot be added."""
    first = parts[0]
    for part in parts[1:]:
        if part.event_shape != first.event_shape:
            raise ValueError(
                f"Mixture: components have the event shapes {tuple(first.event_shape)} and {tuple(part.event_shape)}. "
                "Give components whose values have one shape."
            )
        if part.support.is_discrete != first.support.is_discrete or has_atom(part) != has_atom(first):
            names = " and ".join([type(original(each)).__name__ for each in (first, part)])
            raise ValueError(
                f"Mixture: of {names}, one has a mass where the other has a density. Give components that are all "
                "discrete or all continuous. For a mass at zero, put the mixture inside Hurdle."
            )
