"""What every family shares: its arguments, validation that never waits for the device, and tails outside the support.

A family lists `Family` before torch's class of the same name, if there is one, and so keeps `isinstance`, the moments
and `kl_divergence`. It never runs torch's constructor, which copies numbers to the device and validates inner
distributions, both of which wait:

    class Exponential(Family, torch.distributions.Exponential):
        def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
            self._declare({"rate": rate}, validate_args)

        def _log_prob(self, value: Tensor) -> Tensor:
            return self.rate.log() - self.rate * value

        def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
            return -self.rate * value if upper else log1mexp(-self.rate * value)

`arg_constraints` and `support` drive validation. `_log_prob` and `_log_tail` see the value and the arguments on one
device and in one dtype, float32 at least. Every tensor or distribution among the attributes must start with the batch
shape, unless its name starts with `_unbroadcasted`; that is all `expand` needs. Where torch's class has a property with
the name of an argument, such as `HalfNormal.scale`, write `scale = STORED` in the class. Where its methods read an
inner distribution, offer one of ours `@on_demand`, with `validate_args=False`.

Set `_needs_float64 = True` if the terms of the density cancel so much that float32 loses its accuracy.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from cobnut._operators.checks import require
from cobnut._operators.strided import computing_dtype
from cobnut._support.torch_internals import tracer_is_active
from cobnut.constraints._supports import Bound, bounds, contains, innermost, widest_dtype
from cobnut.distributions._base.arguments import Parameter, as_tensors, broadcast_shape, moved
from cobnut.distributions._base.bisection import quantile_by_bisection
from cobnut.distributions._base.boundary import moved_off_boundary, needs_boundary_gradient
from cobnut.distributions._base.requirements import described

STORED: Any = None
"""Hides an inherited property, so that an argument can be stored under its name."""

on_demand: Any = property
"""A property in the place of an attribute of torch's class, which a type checker would otherwise refuse."""

REPLACEMENTS: dict[type, tuple[type["Family"], tuple[str, ...]]] = {}
"""For each of torch's classes, the family that stands for it and the names of its arguments."""


class Family(Distribution):
    support: Any
    _dtype: torch.dtype
    _device: torch.device
    _attributes: tuple[str, ...] = ()
    _required_arguments: tuple[str, ...] = ()
    _is_censored = False  # Whether `log_prob` may be a tail, here or in an inner distribution.
    _argument_names: tuple[str, ...] = ()
    # Whether terms cancel. If so, eager densities and tails are computed in float64, and rounded once at the end.
    _needs_float64 = False
    # The name of each argument that makes some values impossible when it is 0 or 1, with those ends of its range.
    _boundaries: tuple[tuple[str, tuple[float, ...]], ...] = ()

    def __init_subclass__(cls) -> None:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        cls._required_arguments = tuple(each.name for each in parameters if each.default is not None)
        for base in cls.__bases__:
            if base.__name__ == cls.__name__ and base.__module__.startswith("torch."):
                names = tuple(each.name for each in parameters if each.name != "validate_args")
                REPLACEMENTS.setdefault(base, (cls, names))

    def __setattr__(self, name: str, value: Any) -> None:
        # `_copy` needs the names, and the Dynamo of torch 2.11 cannot iterate over `__dict__`.
        if name not in self._attributes:
            object.__setattr__(self, "_attributes", (*self._attributes, name))
        elif name in self._argument_names and any(each.startswith("_unbroadcasted_") for each in self._attributes):
            family = type(self).__name__
            raise AttributeError(f"{family} keeps values made from {name}, so it cannot be replaced. Make a new one.")
        object.__setattr__(self, name, value)

    def _declare(
        self,
        arguments: dict[str, Any],
        validate_args: bool | None,
        *,
        event_dims: dict[str, int] | None = None,
        event_shape: Sequence[int] = (),
    ) -> dict[str, Tensor]:
        """Stores `arguments` as attributes, broadcast to one batch shape, and validates them. None is left out.

        An argument is a number, a tensor or another `Family`. `event_dims` says, by name, how many last axes of an
        argument are not batch axes, such as 1 for the classes of a `Categorical`.

        Returns the tensors as they were before broadcasting.
        """
        family, event_dims = type(self).__name__, event_dims or {}
        for name, value in arguments.items():
            if value is None and name in self._required_arguments:
                raise ValueError(f"{family}: {name} is None. Give a real tensor or a number.")
        inner = {name: value for name, value in arguments.items() if isinstance(value, Family)}
        plain = {name: value for name, value in arguments.items() if name not in inner}
        tensors = as_tensors(family, plain | {name: value._dtype_and_device_tensor() for name, value in inner.items()})
        first = next(iter(tensors.values()))
        self._dtype, self._device, self._argument_names = first.dtype, first.device, tuple(tensors)
        given = tensors | {name: value._to(self._dtype, self._device) for name, value in inner.items()}
        batches = {name: _batch_part(family, name, value, event_dims.get(name, 0)) for name, value in given.items()}
        self._batch_shape, self._event_shape = broadcast_shape(family, batches), torch.Size(event_shape)
        for name, value in given.items():
            setattr(self, name, _expanded(value, len(batches[name]), self._batch_shape))
        if any(each._is_censored for each in inner.values()):
            self._is_censored = True
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, constraint in self.arg_constraints.items():
                if name in tensors:
                    self._require(name, tensors[name], constraint)
        return tensors

    def _require(self, name: str, value: Tensor, constraint: Constraint) -> None:
        value = value.detach()
        while isinstance(constraint, constraints.independent):  # So that the message shows the element at fault.
            constraint = constraint.base_constraint
        holds = contains(constraint, value)
        for _ in range(constraint.event_dim):
            holds = holds.unsqueeze(-1)
        require(holds, value, f"{type(self).__name__}: {name} holds {{}}. Give {described(constraint)}.")

    def _validate_sample(self, value: Tensor) -> None:
        family, batch_ndim = type(self).__name__, value.dim() - len(self.event_shape)
        if batch_ndim < 0 or value.shape[batch_ndim:] != self.event_shape:
            raise ValueError(
                f"{family}: the value has shape {tuple(value.shape)}. Give one that ends in {tuple(self.event_shape)}."
            )
        broadcast_shape(family, {"the value": value.shape[:batch_ndim], "the batch": self.batch_shape})
        if (support := self.support) is not None:
            self._require("the value", value, support)

    def _dtype_and_device_tensor(self) -> Tensor:
        """A tensor that takes the place of all the arguments when `as_tensors` chooses a dtype and a device."""
        return torch.empty((0,) if self.batch_shape else (), dtype=self._dtype, device=self._device)

    def _copy(self, change: Callable[[str, Any], Any], new: Any = None) -> Self:
        """This distribution with `change(name, value)` in place of each tensor and inner distribution."""
        new = object.__new__(type(self)) if new is None else new
        for name in self._attributes:
            value = getattr(self, name)
            setattr(new, name, change(name, value) if isinstance(value, Tensor | Distribution) else value)
        return new

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        shape, batch_ndim = torch.Size(batch_shape), len(self.batch_shape)
        new = self._copy(
            lambda name, value: value if name.startswith("_unbroadcasted") else _expanded(value, batch_ndim, shape),
            _instance,
        )
        new._batch_shape = shape
        return new

    def _to(self, dtype: torch.dtype, device: torch.device) -> Self:
        if dtype == self._dtype and device == self._device:
            return self

        def converted(_: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return moved(value, dtype if value.is_floating_point() else value.dtype, device)
            return value._to(dtype, device) if isinstance(value, Family) else value

        new = self._copy(converted)
        new._dtype, new._device = dtype, device
        return new

    def _unchecked(self) -> Self:
        new = self._copy(lambda _, value: value)
        new._validate_args = False
        return new

    def _for_sampling(self) -> Self:
        """This distribution in the precision in which it draws: float32 at least."""
        return self._to(computing_dtype(self._dtype), self._device)

    def _widest(self) -> Self:
        """This distribution in float64, or in float32 on a device that has nothing wider."""
        return self._to(widest_dtype(self._device), self._device)

    def _density_dtype(self, result: torch.dtype, device: torch.device) -> torch.dtype:
        return widest_dtype(device) if self._needs_float64 else computing_dtype(result)

    def _for_density(self) -> Self:
        """This distribution in the precision in which `log_prob` computes, for methods such as `entropy`."""
        return self._to(self._density_dtype(self._dtype, self._device), self._device)

    def _promoted_with(self, value: Parameter) -> tuple[Self, Tensor, torch.dtype]:
        """This distribution and `value`, on one device and in the precision to compute in; and the result's dtype."""
        if isinstance(value, Tensor) and value.dtype == self._dtype and value.device == self._device:
            dtype, device = self._dtype, self._device
        else:
            like = as_tensors(type(self).__name__, {"the value": value}, self._dtype_and_device_tensor())["the value"]
            dtype, device = like.dtype, like.device
        wide = self._density_dtype(dtype, device)
        value = value if isinstance(value, Tensor) else torch.full((), float(value), dtype=wide, device=device)
        return self._to(wide, device), moved(value, wide, device), dtype

    def log_prob(self, value: Parameter) -> Tensor:
        promoted, wide, dtype = self._promoted_with(value)
        if self._validate_args:  # A value's own dtype says how much rounding to allow it.
            promoted._validate_sample(
                moved(value, value.dtype, wide.device)
                if isinstance(value, Tensor) and value.is_floating_point()
                else wide
            )
        return promoted._with_boundary_gradients(lambda each: each._log_prob(wide), wide).to(dtype)

    def _with_boundary_gradients(self, evaluate: Callable[[Self], Tensor], observed: Tensor | None = None) -> Tensor:
        """`evaluate(self)`, with one-sided gradients where an argument is on its boundary. See boundary.py.

        If the result is a log density, `observed` is the value at which it is taken.
        """
        arguments = self._boundary_arguments()
        # A sampler reaches a boundary only by underflow, and the chain rule then multiplies the gradient by zero.
        if not arguments or tracer_is_active() or not any(needs_boundary_gradient(*each) for each in arguments):
            return evaluate(self)
        with torch.no_grad():
            exact = evaluate(self).detach()
        inside = evaluate(self.expand(exact.shape)._off_boundary(exact == -math.inf, observed))
        inside = torch.where(inside.isfinite(), inside, 0.0)
        return exact + (inside - inside.detach())

    def _boundary_arguments(self) -> list[tuple[Tensor, tuple[float, ...]]]:
        """The arguments in `_boundaries`, here and in inner distributions, each with the ends of its range."""
        found = [(getattr(self, name), ends) for name, ends in self._boundaries if name in self._attributes]
        for name in self._attributes:
            if self._is_component(name):
                found += getattr(self, name)._boundary_arguments()
        return found

    def _is_component(self, name: str) -> bool:
        """Whether `name` holds an inner distribution. A mixture's weights do not count: they handle zero themselves."""
        return name in self._argument_names and name != "_weights" and isinstance(getattr(self, name), Family)

    def _off_boundary(self, is_impossible: Tensor, observed: Tensor | None = None) -> Self:
        """This distribution with each of `_boundary_arguments` moved off the ends of its range."""
        closed = dict(self._boundaries)

        def moved_if_bounded(name: str, value: Any) -> Any:
            if name in closed:
                return moved_off_boundary(value.expand(self.batch_shape), closed[name], is_impossible)
            return value._off_boundary(is_impossible) if self._is_component(name) else value

        return self._copy(moved_if_bounded)

    def _log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_prob_with_logs(self, value: Tensor, log_value: Tensor, log_complement: Tensor | None = None) -> Tensor:
        """`_log_prob` of a prior, given log(value) and perhaps log(1 - value) from the parameter's coordinates."""
        return self._log_prob(value)

    def entropy(self) -> Tensor:
        """torch's formula, in the precision of `log_prob`."""
        return super(Family, self._for_density()).entropy().to(self._dtype)

    def log_cdf(self, value: Parameter) -> Tensor:
        """log P(X <= value), for any value, in or out of the support."""
        promoted, value, dtype = self._promoted_with(value)
        return promoted._with_boundary_gradients(lambda each: each._log_tail_anywhere(value, upper=False)).to(dtype)

    def log_survival(self, value: Parameter) -> Tensor:
        """log P(X > value), for any value, in or out of the support."""
        promoted, value, dtype = self._promoted_with(value)
        return promoted._with_boundary_gradients(lambda each: each._log_tail_anywhere(value, upper=True)).to(dtype)

    def cdf(self, value: Parameter) -> Tensor:
        if type(self).log_cdf is not Family.log_cdf or not self._boundary_arguments():
            return self.log_cdf(value).exp()
        promoted, value, dtype = self._promoted_with(value)
        return promoted._with_boundary_gradients(lambda each: each._log_tail_anywhere(value, upper=False).exp()).to(
            dtype
        )

    def _log_tail(self, value: Tensor, upper: bool) -> Tensor:
        """log P(X > value) if `upper`, else log P(X <= value). Each must be accurate near 0 and far below it.

        The value is finite and strictly between the bounds of the support. In a discrete family it is a whole number,
        and may equal the lower bound.
        """
        raise NotImplementedError(f"{type(self).__name__} has no log_cdf or log_survival.")

    def _log_tail_anywhere(self, value: Tensor, upper: bool) -> Tensor:
        """`_log_tail` for any value, inside the support or outside it."""
        support = self.support
        if support is None or self.event_shape:
            return self._log_tail(value, upper)
        low, high = self._support_bounds()
        value = value.floor() if support.is_discrete else value
        below, above = value < low if support.is_discrete else value <= low, value >= high
        tail = self._log_tail(torch.where(below | above, self._feasible_value(), value), upper)
        nothing, everything = (above, below) if upper else (below, above)
        return torch.where(nothing, -math.inf, torch.where(everything, 0.0, tail))

    def _support_bounds(self) -> tuple[Bound, Bound]:
        support = self.support or constraints.real
        return (0.0, 1.0) if innermost(support) is constraints.boolean else bounds(support)

    def _feasible_value(self) -> Tensor:
        """A point of the support, to evaluate in rows whose result will be discarded.

        Such a row's own value might put NaN in a gradient.
        """
        zero = torch.zeros((), dtype=self._dtype, device=self._device)
        low, high = ((zero + each).detach() for each in self._support_bounds())
        no_low, no_high = low == -math.inf, high == math.inf
        from_low, from_high = torch.where(no_high, low + low.abs() + 1, (low + high) / 2), high - high.abs() - 1
        point = torch.where(no_low, torch.where(no_high, 0.0, from_high), from_low)
        return point.floor() if self.support is not None and self.support.is_discrete else point

    def _quantile(self, log_cdf: Tensor, log_survival: Tensor) -> Tensor:
        """The quantile at a probability p, given as log(p) and log(1 - p). Override this if there is a formula."""
        return quantile_by_bisection(self, log_cdf, log_survival)


def _shape(value: Tensor | Distribution) -> torch.Size:
    return value.shape if isinstance(value, Tensor) else value.batch_shape


def _batch_part(family: str, name: str, value: Tensor | Distribution, event_dim: int) -> torch.Size:
    shape = _shape(value)
    if len(shape) < event_dim:
        raise ValueError(f"{family}: {name} has shape {tuple(shape)}. Give it {event_dim} or more axes.")
    return shape[: len(shape) - event_dim]


def _expanded(value: Any, batch_ndim: int, batch_shape: torch.Size) -> Any:
    shape = _shape(value)
    return value if shape[:batch_ndim] == batch_shape else value.expand(batch_shape + shape[batch_ndim:])
