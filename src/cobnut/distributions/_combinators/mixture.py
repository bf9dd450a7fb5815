"""Finite mixtures. A component adds nothing where the value is outside its support."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from cobnut.constraints._supports import contains
from cobnut.distributions._base.family import Family
from cobnut.distributions._combinators.components import (
    allows,
    any_needs_float64,
    as_component,
    has_atom,
    log_prob_within,
    original,
    union,
)
from cobnut.distributions._discrete.categorical import Categorical


class _MixtureBase(Family):
    """What the two mixtures share. They differ only in how they hold their components, which `_per_component` hides."""

    arg_constraints = {}  # noqa: RUF012
    _weights: Categorical

    def _declare_mixture(
        self, weights: Any, count: int, components: dict[str, Family], event_dim: int, validate_args: bool | None
    ) -> None:
        family = type(self).__name__
        if not isinstance(weights, torch.distributions.Categorical):
            raise ValueError(f"{family}: mixture_distribution is {weights!r:.60}. Give a D.Categorical.")
        if not isinstance(weights, Categorical):
            given = {"logits" if weights._param is weights.__dict__.get("logits") else "probs": weights._param}
            weights = Categorical(**given, validate_args=False)
        if weights._num_events != count:
            raise ValueError(
                f"{family} has {weights._num_events} weights for {count} components. Give one weight for each."
            )
        event_shape = next(iter(components.values())).event_shape
        self._declare(
            {"_weights": weights, **components},
            validate_args,
            event_dims=dict.fromkeys(components, event_dim),
            event_shape=event_shape,
        )
        self._needs_float64 = any_needs_float64(list(components.values()))

    @property
    def mixture_distribution(self) -> Categorical:
        return self._weights

    def _per_component(self, function: Any, value: Tensor | None, event_dim: int) -> Tensor:
        """`function(component, value)` for every component, stacked along the axis before the last `event_dim` axes."""
        raise NotImplementedError

    def _average(self, values: Tensor) -> Tensor:
        event_dim = len(self.event_shape)
        probs = self._weights.probs[(..., *[None] * event_dim)]
        return (probs * torch.where((probs == 0) & ~values.isfinite(), 0.0, values)).sum(-1 - event_dim)

    @property
    def mean(self) -> Tensor:
        means = self._per_component(lambda component, _: original(component).mean, None, len(self.event_shape))
        return self._average(means)

    @property
    def variance(self) -> Tensor:
        def spread(component: Family, mean: Tensor) -> Tensor:
            return original(component).variance + (original(component).mean - mean).square()

        return self._average(self._per_component(spread, self.mean, len(self.event_shape)))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._weights._log_mixture(self._per_component(log_prob_within, value, 0))

    def _log_tail_anywhere(self, value: Tensor, upper: bool) -> Tensor:
        tails = self._per_component(lambda component, at: component._log_tail_anywhere(at, upper), value, 0)
        return self._weights._mixture_tail(tails)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, event_dim = torch.Size(sample_shape), len(self.event_shape)
        draws = self._per_component(lambda component, _: original(component).sample(shape), None, event_dim)
        index = self._weights.sample(shape)[(..., *[None] * (event_dim + 1))]
        index = index.expand(*shape, *self.batch_shape, 1, *self.event_shape)
        return draws.gather(-1 - event_dim, index).squeeze(-1 - event_dim)


class _AnyComponent(constraints.MixtureSameFamilyConstraint):
    """The values that any component allows. torch's constraint requires every component to allow the value."""

    _description = "values that some component allows"

    def __init__(self, components: Family) -> None:
        self.base_constraint, self._components = components.support, components

    def check(self, value: Tensor) -> Tensor:
        expanded = value.unsqueeze(-1 - self.event_dim)
        inside = allows(self._components, expanded)
        return (contains(self.base_constraint, expanded) if inside is None else inside).any(-1)


class MixtureSameFamily(_MixtureBase, torch.distributions.MixtureSameFamily):
    """Picks along the last batch axis of `component_distribution`, by an index from `mixture_distribution`."""

    _components: Family

    def __init__(
        self,
        mixture_distribution: torch.distributions.Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        component = as_component("MixtureSameFamily", "component_distribution", component_distribution)
        if not component.batch_shape:
            raise ValueError("MixtureSameFamily: component_distribution has no batch axis. Give one of components.")
        self._declare_mixture(
            mixture_distribution, component.batch_shape[-1], {"_components": component}, 1, validate_args
        )

    @property
    def component_distribution(self) -> Distribution:
        return original(self._components)

    @property
    def support(self) -> constraints.Constraint:
        return _AnyComponent(self._components)

    def _per_component(self, function: Any, value: Tensor | None, event_dim: int) -> Tensor:
        return function(self._components, None if value is None else value.unsqueeze(-1 - len(self.event_shape)))

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self._weights!r}, {self.component_distribution!r})"


class Mixture(_MixtureBase):
    """Picks one of `component_distributions`, which may be of different families, by an index from the first."""

    def __init__(
        self,
        mixture_distribution: torch.distributions.Categorical,
        component_distributions: Sequence[Distribution],
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(component_distributions, list | tuple) or not component_distributions:
            raise ValueError(
                f"Mixture: component_distributions is {component_distributions!r:.60}. Give a list of distributions, "
                "or use MixtureSameFamily for a batch of them."
            )
        components = [as_component("Mixture", "a component", each) for each in component_distributions]
        _check_alike(components)
        named = {f"_component_{place}": component for place, component in enumerate(components)}
        self._declare_mixture(mixture_distribution, len(components), named, 0, validate_args)

    def _component_list(self) -> list[Family]:
        return [getattr(self, f"_component_{place}") for place in range(self._weights._num_events)]

    @property
    def component_distributions(self) -> list[Distribution]:
        return [original(component) for component in self._component_list()]

    @property
    def support(self) -> constraints.Constraint:
        return union(self._component_list())

    def _per_component(self, function: Any, value: Tensor | None, event_dim: int) -> Tensor:
        return torch.stack(
            torch.broadcast_tensors(*[function(component, value) for component in self._component_list()]),
            -1 - event_dim,
        )

    def __repr__(self) -> str:
        return f"Mixture({self._weights!r}, {self.component_distributions!r})"


def _check_alike(components: list[Family]) -> None:
    """Raises unless the components share an event shape and a kind, since a mass and a density cannot be added."""
    first = components[0]
    for component in components[1:]:
        if component.event_shape != first.event_shape:
            raise ValueError(
                f"Mixture: components have the event shapes {tuple(first.event_shape)} and "
                f"{tuple(component.event_shape)}. Give components whose values have one shape."
            )
        if component.support.is_discrete != first.support.is_discrete or has_atom(component) != has_atom(first):
            names = " and ".join([type(original(each)).__name__ for each in (first, component)])
            raise ValueError(
                f"Mixture: of {names}, one has a mass where the other has a density. Give components that are all "
                "discrete or all continuous. For a mass at zero, put the mixture inside Hurdle."
            )
