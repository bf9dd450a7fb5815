"""Applies operations for the present lanes, and keeps what a run adds to the target and requires of its values."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.batching import in_best_batch
from cobnut._stan.dataflow.boxes import Array, bits, compact, has_boxes, is_all, is_box
from cobnut._stan.dataflow.graph import Graph, Site
from cobnut._stan.dataflow.ops import Op, Shape
from cobnut._stan.machine.journal import Hints
from cobnut._stan.machine.lanes import Fact, Frame, Lanes, Ragged
from cobnut._stan.syntax import nodes as n
from cobnut._stan.syntax.positions import StanError, error_at

MOST_ELEMENTS = 2**27
"""Of one value, over all the turns of the loops around it."""

_NEUTRAL = {ops.ADD: 0, ops.SUBTRACT: 0, ops.MULTIPLY: 1, ops.DIVIDE: 1}


class NeedsValues(StanError):
    """A size, or the like, depends on parameters or on random numbers, which a graph leaves open."""


class Term(NamedTuple):
    total: str  # "target" or "jacobian".
    values: Array
    times: int


class Check(NamedTuple):
    holds: Array
    message: str
    site: Site


class Failure(NamedTuple):
    """A check that known numbers have failed. In a loop it waits, since they may come from a wrong guess."""

    error: StanError
    lanes: Lanes


class Machine:
    def __init__(self, draws: int | None = None, leaves_draws_open: bool = False) -> None:
        """Each of any `draws` is a lane, and fails alone. Else random numbers may be left to the graph."""
        self.graph, self.hints = Graph(), Hints()
        self.root = Frame(() if draws is None else (draws,))
        self.lanes = Lanes.of(self.root)
        self.has_draws, self.leaves_draws_open = draws is not None, leaves_draws_open
        self.terms: list[Term] = []
        self.checks: list[Check] = []
        self.failures: list[Failure] = []
        self.calls: tuple[n.Node, ...] = ()
        self.open_loops = self.random_draws = self._clock = self._count = 0
        self._node: n.Node | None = None
        self._role: Hashable = None

    def at(self, node: n.Node, role: Hashable = None) -> None:
        """What follows is the work of this part of the program."""
        self._node, self._role, self._count = node, role, 0

    def repeating(self) -> Callable[[], None]:
        """What makes the following operations count as repeats of those from here on, so that they are merged."""
        return functools.partial(setattr, self, "_count", self._count)

    def site(self) -> Site:
        self._count += 1
        return Site((self.calls, self._node, self._role, self._count), self._node.position if self._node else None)

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def error(self, message: str) -> StanError:
        return error_at(self._node.position, message) if self._node else StanError(message)

    def check_size(self, shape: Shape) -> None:
        if (count := math.prod(shape)) > MOST_ELEMENTS:
            raise self.error(
                f"This takes {count:,} values, counting every turn of its loops, and the limit is {MOST_ELEMENTS:,}. "
                "Check its sizes, or use fewer rows."
            )

    def known(self, value: Array, what: str) -> Array:
        if has_boxes(value):
            message = f"{what} depends on a parameter, which cobnut does not support. Compute it from the data."
            raise NeedsValues(str(self.error(message)))
        return value

    def uniform(self, value: Array, what: str) -> float:
        """A scalar that must be one known number."""
        if len(compact(self.known(value, what))) > 1:
            raise Ragged(self.lanes, value)
        return float(value[0])

    def size(self, value: Array, what: str = "A size") -> int:
        if (size := int(self.uniform(value, what))) < 0:
            raise self.error(f"{what} is {size}, and cannot be negative. Check the data.")
        return size

    def apply(self, op: Op, *args: Array) -> Array:
        """The arguments have equally many axes before their core ones. The first is the lanes'."""
        site, ranks = self.site(), op.ranks(len(args))
        cores = [arg.shape[arg.ndim - rank :] for arg, rank in zip(args, ranks, strict=True)]
        if (core := op.core(cores)) is None:
            shapes = " and ".join(str(list(each)) for each in cores if each)
            raise self.error(f"The sizes {shapes} do not suit each other here. Correct the sizes, or the indices.")
        batches = {arg.shape[: arg.ndim - rank] for arg, rank in zip(args, ranks, strict=True)}
        batch = batches.pop() if len(batches) == 1 else np.broadcast_shapes(*batches)
        batch = (len(self.lanes), *batch[1:]) if op.is_random else batch
        self.check_size(batch + core)
        if not math.prod(batch + core):
            return np.zeros(batch + core)
        if not (any(map(has_boxes, args)) or (op.is_random and self.leaves_draws_open)):
            self.random_draws += op.is_random
            return _computed(op, args, batch, cores, core)
        if (neutral := _NEUTRAL.get(op)) is not None:
            for kept, other in (args, args[::-1])[: 1 + (op in (ops.ADD, ops.MULTIPLY))]:
                if is_all(other, neutral):
                    return np.broadcast_to(kept, batch)
        return self._recorded(op, args, batch, core, site)

    def _recorded(self, op: Op, args: Sequence[Array], batch: Shape, core: Shape, site: Site) -> Array:
        """The node gets an axis for each loop, and is computed only once along any on which nothing changes."""
        loops, ones = self.lanes.shape, (1,) * len(self.lanes.shape)
        rank = len(loops) + len(batch) - 1
        small = [compact(arg.reshape((loops if len(arg) > 1 else ones) + arg.shape[1:]), range(rank)) for arg in args]
        own = loops + batch[1:] if op.is_random else np.broadcast_shapes(*(each.shape[:rank] for each in small))
        if op.is_random:
            elements = self.graph.add(op, small, own, core, site).elements()
        else:
            elements = in_best_batch(self.graph, op, small, own, core, site)
        lanes = ones if own[: len(loops)] == ones else loops
        return np.broadcast_to(elements, lanes + batch[1:] + core).reshape(math.prod(lanes), *batch[1:], *core)

    def both(self, first: Array, second: Array) -> Array:
        return self._logical(ops.AND, 0, first, second)

    def either(self, first: Array, second: Array) -> Array:
        return self._logical(ops.OR, 1, first, second)

    def _logical(self, op: Op, decisive: int, first: Array, second: Array) -> Array:
        """Each element stays a known number, or the other operand, wherever it can."""
        is_open = is_box(first) & is_box(second)
        result = self.apply(op, first, second) if is_open.any() else np.where(is_box(first), first, second)
        result = np.where(is_open, result, np.where(is_box(first), first, second))
        return np.where((first == decisive) | (second == decisive), float(decisive), result)

    def negation(self, condition: Array) -> Array:
        return np.where(is_box(condition), self.apply(ops.NOT, condition), condition == 0)

    def select(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        """`condition` has the values' axes, or only that of the lanes."""
        condition = along(condition, if_true)
        known = np.where(condition != 0, if_true, if_false)
        is_open = is_box(condition) & (bits(if_true) != bits(if_false))
        return (
            np.where(is_open, self.apply(ops.SELECT, condition, if_true, if_false), known) if is_open.any() else known
        )

    def assuming(self, array: Array, facts: Sequence[Fact]) -> Array:
        """The array without the selections that these facts settle. A counter thus stays known within a branch."""
        while facts:
            before = array
            for node in (each for each in self.graph.sources(array) if each.op is ops.SELECT):
                numbers, places = self.graph.locate(array)
                is_own = numbers == node.number
                condition, *choices = (node.whole(each).ravel()[np.where(is_own, places, 0)] for each in node.args)
                for fact, holds in facts:
                    if (is_met := is_own & (bits(condition) == bits(along(fact, array)))).any():
                        array = np.where(is_met, choices[not holds], array)
                if array is not before:
                    break
            if array is before:
                break
        return array

    def fork(self, condition: Array) -> tuple[Lanes, Lanes]:
        """The lanes in which the condition may hold, and those in which it may not."""
        lanes = self.lanes
        if not has_boxes(condition):
            if len(condition) == 1:
                return (lanes, lanes.none()) if condition[0] else (lanes.none(), lanes)
            return lanes.where(condition != 0), lanes.where(condition == 0)
        condition = np.where(is_box(condition), condition, condition != 0)
        outer = np.ones(len(lanes)) if lanes.guard is None else lanes.guard
        yes, no = self.both(outer, condition), self.both(outer, self.negation(condition))
        first = replace(lanes, guard=yes, branch=object(), facts=(*lanes.facts, (yes, True)), sibling=None)
        facts = (*lanes.facts, (no, True), (yes, False))
        second = replace(lanes, guard=no, branch=object(), facts=facts, sibling=(yes, lanes.branch))
        return first.where(yes != 0), second.where(no != 0)

    def join(self, outer: Lanes, paths: Sequence[Lanes]) -> Lanes:
        """Those of `outer` that come by any of the paths."""
        paths = list(filter(len, paths))
        if len(paths) < 2:
            return paths[0] if paths else outer.none()
        guard, self.lanes = np.zeros(len(outer)), outer
        is_plain = all(each.branch is outer.branch for each in paths)
        for path in paths:
            own = np.zeros(len(outer))
            own[outer.places_of(path)] = 1 if is_plain or path.guard is None else path.guard
            guard = guard + own if is_plain else self.either(guard, own)
        if has_boxes(guard):
            outer = replace(outer, guard=guard, branch=object(), facts=(*outer.facts, (guard, True)), sibling=None)
        return outer.where(guard != 0)

    def add_term(self, total: str, values: Array) -> None:
        if self.lanes.guard is not None:
            values = self.select(self.lanes.guard, self.apply(ops.SUM, flattened(values)), np.zeros(1))
        self.terms.append(Term(total, values, len(self.lanes) // len(values)))

    def require(self, holds: Array, message: str, detail: Callable[[tuple[int, ...]], str] | None = None) -> None:
        """Where it fails the density is zero. `detail` gives the message for a known element that fails."""
        site = self.site()
        if (holds == 1).all():
            return
        if self.lanes.guard is not None:
            whole = np.where(flattened(holds == 0).any(1), 0.0, self.apply(ops.ALL, flattened(holds)))
            holds, detail = self.either(self.negation(self.lanes.guard), whole), None
        if (failed := holds == 0).any():
            error = self.error(detail(tuple(np.argwhere(failed)[0].tolist())) if detail else message)
            if not (self.open_loops or self.has_draws):
                raise error
            lanes = self.lanes.where(np.broadcast_to(flattened(failed).any(1), len(self.lanes)))
            self.failures.append(Failure(error, lanes))
        if has_boxes(holds):
            self.checks.append(Check(holds, message, site))

    def mark(self) -> tuple[int, ...]:
        return len(self.terms), len(self.checks), len(self.failures)

    def undo(self, mark: tuple[int, ...]) -> None:
        del self.terms[mark[0] :], self.checks[mark[1] :], self.failures[mark[2] :]


def along(flags: Array, array: Array) -> Array:
    """`flags`, which belong to the first axes of `array`, shaped to broadcast with it."""
    return flags.reshape(flags.shape + (1,) * (array.ndim - flags.ndim))


def flattened(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _computed(op: Op, args: Sequence[Array], batch: Shape, cores: list[Shape], core: Shape) -> Array:
    if op.in_numpy:
        result = np.asarray(op.in_numpy(*args), np.float64)
    else:
        tensors = [torch.from_numpy(np.array(each, order="C")) for each in args]
        if op.is_random:
            tensors = [each.expand(batch + own) for each, own in zip(tensors, cores, strict=True)]
        result = op(*tensors).double().numpy()
    return result if result.shape == batch + core else np.broadcast_to(result, batch + core)
