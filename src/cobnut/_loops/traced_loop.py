"""Marks a sequential loop in the tracer's graph. The body runs once, on the first iteration's values."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.tracing.gradients import gradients, nodes_behind
from cobnut._compiler.tracing.trace import Tracer
from cobnut._support.source_lines import error_here


class State(NamedTuple):
    number: int
    first: Tensor
    value: Tensor  # At the start of an iteration.


class TracedLoop:
    """Each body that is opened and then closed is one pass over the same iterations."""

    def __init__(self, tracer: Tracer, count: int) -> None:
        self.tracer, self.count, self.number = tracer, count, next(tracer.numbers)

    def body(self) -> contextlib.AbstractContextManager[None]:
        return self.tracer.inside_loop(self.number)

    def varies(self, tensor: Tensor) -> bool:
        return self.number in self.tracer.loops(tensor)

    def state(self, first: Tensor) -> State:
        number, loops = next(self.tracer.numbers), frozenset(self.tracer.open_loops)
        return State(number, first, *self.tracer.record("loop_state", (self.number, number), [first], loops))

    def item(self, series: Tensor, of_member: bool = False) -> Tensor:
        """The items `of_member`s are not the steps of a series, since nothing is carried from one to the next."""
        loops = frozenset(self.tracer.open_loops)
        return self.tracer.record("loop_item", (self.number, series), [series[0]], loops, of_member=of_member)[0]

    def close(
        self,
        states: Sequence[State],
        following: Sequence[Tensor],
        series: Sequence[Tensor] = (),
        *,
        restored: Sequence[tuple[State, Tensor]] = (),
        reverse: bool = False,
        conditional: bool = False,
        side_by_side: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Ends the body. Returns the last states, and each of `series` from every iteration.

        A `conditional` loop ends early, once its first state is false, and keeps no failures from within. `restored`
        gives an earlier pass's states the values that they had at this iteration. A loop without states may be
        `side_by_side`: a lane then takes each iteration, with the loops inside it.
        """
        tracer = self.tracer
        inside = [each for each in tracer.failures if self.varies(each.happened) and not conditional]
        tracer.failures = [each for each in tracer.failures if not self.varies(each.happened)]
        kept = [*series, *(each.happened for each in inside)]
        updates = [(state.number, state.first, value) for state, value in zip(states, following, strict=True)]
        args = (self.number, self.count, updates, kept, [(state.number, value) for state, value in restored])
        like = [*following, *(each.expand(self.count, *each.shape) for each in kept)]
        loops = tracer.loops(args) - {self.number}
        kind = {"reverse": reverse, "conditional": conditional, "side_by_side": side_by_side}
        results = tracer.record("loop_end", args, like, loops, **kind)
        end = len(states) + len(series)
        tracer.failures += [
            each._replace(happened=flags.any()) for each, flags in zip(inside, results[end:], strict=True)
        ]
        return results[: len(states)], results[len(states) : end]


def repeat(
    tracer: Tracer, step: Callable[[Sequence[Tensor]], Sequence[Tensor]], state: Sequence[Tensor], most: int
) -> list[Tensor]:
    """Steps while `state[0]` is true. No gradient passes through it."""
    loop = TracedLoop(tracer, most)
    with loop.body():
        states = [loop.state(each) for each in state]
        following = step([each.value for each in states])
    return loop.close(states, following, conditional=True)[0]


class Reads:
    """The tensors that some code reads, such as those that a function has closed over."""

    def __init__(self) -> None:
        self._read: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}

    def watching(self, tracer: Tracer) -> contextlib.AbstractContextManager[None]:
        return tracer.watched_by(self._see)

    def _see(self, operands: list[Tensor], results: list[Tensor]) -> None:
        self._read.update((id(each), each) for each in operands)
        self._made.update((id(each), each) for each in results)

    def include(self, tensors: Sequence[Tensor]) -> None:
        self._see(list(tensors), [])

    def all(self) -> list[Tensor]:
        return list(self._read.values())

    def made_before(self) -> list[Tensor]:
        return [each for key, each in self._read.items() if key not in self._made]


def check_first_order(name: str) -> None:
    """Call in a backward pass, where gradients are enabled only if that pass is to be differentiated in turn."""
    if torch.is_grad_enabled():
        raise error_here(
            f"The model takes a gradient through {name} with create_graph=True, and a compiled loop has no second "
            "derivative. Carry the derivative that you need through the loop, beside the value."
        )


def partial_gradients(total: Tensor, own: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of `total` in leaves of its own, then in `captured`, each with all the others held fixed.

    One captured tensor may have been computed from another. The outer backward pass will follow that path, so here
    every node from `captured` up is silenced.
    """
    if not total.requires_grad:
        return [None] * (len(own) + len(captured))
    return gradients(total, [*own, *captured], silenced=set(nodes_behind(each.grad_fn for each in captured)))
