"""A traced function: torch operations in order, free of mutation, with every view reduced to strides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from cobnut._support.source_lines import Line
from cobnut._support.torch_internals import dispatch_modes

_COMPARED_AT_ONCE = 2**20  # Elements, so that no temporary has the size of the data.


@dataclass(eq=False)
class Value:
    """An input or the result of a call. It lies densely in memory, with these strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool = False  # Whether it is what a transform makes of an input, and so lies inside its support.

    def whole(self) -> "View":
        return View(self, self.shape, self.strides, 0)


@dataclass(eq=False)
class Constant:
    """A tensor that does not depend on the inputs. Its dimensions are in memory order, less the broadcast ones."""

    tensor: torch.Tensor
    from_data: bool


@dataclass(frozen=True)
class View:
    base: Value | Constant
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    # A complex tensor is viewed as real, with a last axis of two parts. torch may also have put off a change of sign.
    is_complex: bool = False
    is_conjugate: bool = False
    is_negative: bool = False


class Call(NamedTuple):
    name: str  # ATen's, without the underscore of an in-place form.
    args: tuple[Any, ...]  # Tensors have become views.
    kwargs: dict[str, Any]
    results: list[Value]
    line: Line | None  # None in the backward pass.
    loops: frozenset[int] = frozenset()  # The sequential loops in whose every iteration it runs.
    is_complex: bool = False  # Whether an argument or a result is.
    is_users: bool = False  # Whether the model's own code asks for it, and not a formula of ours or autograd.
    cotangents: tuple[int, ...] = ()  # In a backward pass, the places of the arguments that are gradients.
    reads_saved: bool = False  # Whether the other arguments are then all from the forward pass.

    @property
    def reads_a_series(self) -> bool:
        """Whether it gives a loop one item at each step."""
        return self.name == "loop_item" and not self.kwargs["of_member"]


@dataclass
class Graph:
    inputs: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


def leaves(tree: Any) -> list[Any]:
    """The items of nested lists, tuples and dicts."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list | tuple) else [tree]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_leaves(kind: type, function: Any, tree: Any) -> Any:
    """`tree` with `function` applied to each leaf of type `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(kind, function, item) for item in tree)
    return tree


def views_of(call: Call) -> list[View]:
    return [leaf for leaf in leaves([call.args, call.kwargs]) if isinstance(leaf, View)]


def needed_calls(graph: Graph, outputs: Sequence[View]) -> list[Call]:
    live, calls = {view.base for view in outputs}, []
    for call in reversed(graph.calls):
        if not live.isdisjoint(call.results):
            calls.append(call)
            live.update(view.base for view in views_of(call))
    return calls[::-1]


def first_difference(first: Graph, second: Graph) -> Call | None:
    """The first call of `second` that differs from its place in `first`, which may stop earlier."""
    twins = dict(zip(first.inputs, second.inputs, strict=False))
    equal_constants: set[tuple[Constant, Constant]] = set()

    def same(a: Any, b: Any) -> bool:
        if not (isinstance(a, View) and isinstance(b, View)):
            return bool(a == b or (a != a and b != b))
        if isinstance(a.base, Constant) and isinstance(b.base, Constant):
            if (a.base, b.base) not in equal_constants and same_bits(a.base.tensor, b.base.tensor):
                equal_constants.add((a.base, b.base))
            return (a.base, b.base) in equal_constants and (a.shape, a.strides) == (b.shape, b.strides)
        twin = twins.get(a.base, a.base) if isinstance(a.base, Value) else None
        return (twin, a.shape, a.strides, a.offset) == (b.base, b.shape, b.strides, b.offset)

    for one, other in zip(first.calls, second.calls, strict=False):
        ours, theirs = leaves([one.args, one.kwargs]), leaves([other.args, other.kwargs])
        if one.name != other.name or len(ours) != len(theirs) or not all(map(same, ours, theirs)):
            return other
        twins.update(zip(one.results, other.results, strict=True))
    return None


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether shapes, dtypes and values are equal. NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    # `torch.equal` has no vmap rule, so `cn.sample_many` would repeat it for each data set.
    if not dispatch_modes() and torch.equal(a, b):
        return True
    pieces = zip(a.flatten().split(_COMPARED_AT_ONCE), b.flatten().split(_COMPARED_AT_ONCE), strict=True)
    return all(((x == y) | (x.isnan() & y.isnan())).all() for x, y in pieces)
