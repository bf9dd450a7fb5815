"""Finds that a batched ODE is many small, independent ones, from one traced call of f.

Each component of the slope is followed back through the calls, for all members at once. A call that only moves
elements is run on their *addresses*, to see where each comes from. What is left is a short formula in one member's
components, the time, and numbers from outside, which can be replayed on scalars.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cobnut._compiler.ir.graph import Call, Value, View, map_leaves, tensors_in, views_of
from cobnut._compiler.tracing.trace import Tracer
from cobnut._loops.stepping.ode_system import Population, Problem
from cobnut._loops.switches import mark_as_time
from cobnut._support.torch_internals import unwatched

_FEWEST_COMPONENTS = 5  # A smaller system is written out as it is.
_LARGEST_MEMBER, _LONGEST_SUM, _MOST_OPERATIONS = 12, 32, 200
_MOVES = {"cat", "stack", "clone", "flip", "repeat", "slice_scatter", "select_scatter"}
_GATHERS = {"index", "index_select", "gather"}  # Only the first operand's elements move.
_PRODUCTS = {"mm", "bmm", "mv"}
_OPERAND = 2**40  # An address is an operand's number times this, plus an element's place in the operand.


class Probe(NamedTuple):
    """One call of f, on a time and a state that a loop carries."""

    calls: Sequence[Call]  # Those that depend on either.
    time: View  # As f gets it.
    state: View
    slope: View
    outside: dict[View, Tensor]  # All else that the calls read.


class GradientCuts(TorchFunctionMode):
    """Finds `detach`, `no_grad` or an `autograd.Function` on what a loop carries. The calls do not show those, so a
    replay of them would have another gradient."""

    def __init__(self, tracer: Tracer, loop: int) -> None:
        super().__init__()
        self._tracer, self._loop, self._is_wanted = tracer, loop, torch.is_grad_enabled()
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        detaches = func in (torch.detach, Tensor.detach, Tensor.detach_, Tensor.data.__get__)  # type: ignore[attr-defined]
        if self._is_wanted and (detaches or not torch.is_grad_enabled()):
            self.found |= self._loop in self._tracer.loops(tensors_in(result))
        return result


def by_view(tracer: Tracer, tensors: Sequence[Tensor]) -> dict[View, Tensor]:
    """Leaves out a view that is read both with its gradient and detached, since a call does not tell which it reads."""
    pairs = [(tracer.view(each), each) for each in tensors]
    found = dict(pairs)
    ambiguous = {view for view, each in pairs if each.requires_grad != found[view].requires_grad}
    return {view: each for view, each in found.items() if view not in ambiguous}


class _Mixed(Exception):
    """The members are not independent, or f does something that is not followed."""


class _Step(NamedTuple):
    """One scalar of a member's formula."""

    function: Callable[..., Tensor]
    operands: Sequence[int]  # Earlier steps.


class _Given(NamedTuple):
    """A number or a row of numbers from outside."""

    tensor: Tensor
    place: int | slice | Tensor
    is_own: bool  # Whether each member has its own, along a first axis.


class Layout(NamedTuple):
    """How the whole state holds its members' components: side by side for each member, or for each component."""

    components: int
    by_member: bool

    def split(self, state: Tensor) -> Tensor:
        """(member, component)"""
        return state.view(-1, self.components) if self.by_member else state.view(self.components, -1).T

    def joined(self, solutions: Tensor) -> Tensor:
        """From (member, time, component) to (time, whole state)."""
        return solutions.movedim(0, 1 if self.by_member else 2).flatten(1)


def independent_blocks(problem: Problem, probe: Probe) -> tuple[Population, Layout] | None:
    size = len(problem.start)
    counts = range(1, min(_LARGEST_MEMBER, size // 2) + 1) if size >= _FEWEST_COMPONENTS else ()
    for layout in (Layout(count, order) for count in counts if size % count == 0 for order in (False, True)):
        try:
            with unwatched():
                formula = _Formula(probe, layout.split(torch.arange(size)))
        except (_Mixed, RecursionError):
            continue
        return formula.population(problem, layout.split(problem.start.contiguous())), layout
    return None


def _as_index(numbers: Tensor) -> slice | Tensor:
    """A view where one will do, since the gradient of a gather is a scatter."""
    first, second, last = numbers[[0, 1, -1]].tolist()
    is_even = second > first and bool((numbers.diff() == second - first).all())
    return slice(first, last + 1, second - first) if is_even else numbers


def _laid_out(value: Value, contents: Tensor) -> Tensor:
    """`contents`, which broadcast to the value's shape, in the order of its memory."""
    memory = contents.new_empty(math.prod(value.shape))
    memory.as_strided(value.shape, value.strides).copy_(contents)
    return memory


def _places(view: View) -> Tensor:
    """Where each element of the view lies in its base."""
    terms = zip(
        torch.meshgrid(*map(torch.arange, view.shape), indexing="ij") if view.shape else (), view.strides, strict=True
    )
    return sum((index * stride for index, stride in terms), torch.tensor(view.offset))


def _numbers(view: View) -> Tensor:
    return torch.arange(math.prod(view.shape)).view(view.shape)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


class _Formula:
    """Its first steps are the time and the components. Every index below is a vector, with an entry for each member."""

    def __init__(self, probe: Probe, places: Tensor) -> None:
        self._probe, self._places = probe, places
        self._made_by = {value: call for call in probe.calls for value in call.results}
        self._steps: list[_Step | _Given | None] = [None] * (1 + places.shape[1])
        self._known: dict[tuple[Any, ...], int] = {}
        self._slopes = [self._element(probe.slope, own) for own in places.T]

    def _add(self, step: _Step | _Given) -> int:
        if len(self._steps) > _MOST_OPERATIONS:
            raise _Mixed
        self._steps.append(step)
        return len(self._steps) - 1

    def _element(self, view: View, numbers: Tensor) -> int:
        """The step that gives these elements of the view, which are numbered in row-major order."""
        places = _places(view).flatten()[numbers]
        if (key := (view.base, *places.tolist())) not in self._known:
            self._known[key] = self._find(view, numbers, places)
        return self._known[key]

    def _find(self, view: View, numbers: Tensor, places: Tensor) -> int:
        probe = self._probe
        if view.base is probe.time.base:
            return 0
        if view.base is probe.state.base:
            if not (same := (self._places == places[:, None]).all(0)).any():
                raise _Mixed
            return 1 + int(same.nonzero())
        if view in probe.outside:
            is_own = bool((places != places[0]).any())
            return self._add(_Given(probe.outside[view], _as_index(numbers) if is_own else int(numbers[0]), is_own))
        call = self._made_by.get(view.base)  # type: ignore[arg-type]
        if call is None or call.is_complex or len(call.results) > 1:
            raise _Mixed
        return self._result(call, lambda contents: _laid_out(call.results[0], contents)[places])

    def _result(self, call: Call, taken: Callable[[Tensor], Tensor]) -> int:
        """`taken` picks the wanted elements of a tensor that has the result's shape."""
        name, args, result = call.name, call.args, call.results[0]
        if name == "index" and any(view not in self._probe.outside for view in views_of(call)[1:]):
            return self._looked_up(call, taken)
        if name in _MOVES | _GATHERS or name == "overwrite":
            return self._moved(call, taken)
        if name in ("searchsorted", "bucketize"):
            return self._searched(call, taken)
        if name in ("copy", "_to_copy"):
            source = args[name == "copy"]
            return self._add(_Step(lambda x: x.to(result.dtype), [self._element(source, taken(_numbers(source)))]))
        if name in ("sum", "mean"):
            dims = tuple((args[1] if args[1:] else None) or range(len(args[0].shape)))
            terms = _numbers(args[0]).movedim(dims, tuple(range(len(dims)))).reshape(-1, *result.shape)
            total = self._sum([args[0]], [terms], taken)
            return total if name == "sum" else self._add(_Step(lambda x: x / len(terms), [total]))
        if name.removeprefix("add") in _PRODUCTS and not call.kwargs:
            a, b = map(_numbers, args[-2:])
            both = (a.T, b[:, None]) if b.dim() == 1 else (a.movedim(-1, 0)[..., None], b.movedim(-2, 0)[..., None, :])
            terms_of_sum = [self._element(base, taken(_numbers(base))) for base in args[:-2]]
            return self._add(_Step(_total, [*terms_of_sum, self._sum(args[-2:], both, taken)]))
        if not _is_pointwise(name):
            raise _Mixed
        operands = [self._element(view, taken(_numbers(view))) for view in views_of(call)]
        return self._add(_Step(functools.partial(_replay, call), operands))

    def _sum(self, views: Sequence[View], numbers: Sequence[Tensor], taken: Callable[[Tensor], Tensor]) -> int:
        """Of the products of the views' elements. The terms lie along the first axis of `numbers`."""
        if not 0 < len(numbers[0]) <= _LONGEST_SUM:
            raise _Mixed
        terms = [
            self._add(
                _Step(_product, [self._element(view, taken(each)) for view, each in zip(views, term, strict=True)])
            )
            for term in zip(*numbers, strict=True)
        ]
        return self._add(_Step(_total, terms))

    def _looked_up(self, call: Call, taken: Callable[[Tensor], Tensor]) -> int:
        """A table from outside at one index that changes, as a rate for each week is."""
        table, index, *others = views_of(call)
        if others or table not in self._probe.outside or math.prod(index.shape) > 1:
            raise _Mixed
        dim = call.args[1].index(index)
        rows = _numbers(table).unbind(dim)
        numbers = torch.stack([taken(row.reshape(call.results[0].shape)) for row in rows], 1)
        is_own = bool((numbers != numbers[0]).any())
        row = self._add(_Given(self._probe.outside[table], numbers if is_own else numbers[0], is_own))
        place = self._element(index, torch.zeros(len(numbers), dtype=torch.long))
        return self._add(_Step(lambda row, place: row[place[None]][0], [row, place]))

    def _searched(self, call: Call, taken: Callable[[Tensor], Tensor]) -> int:
        edges, value = call.args[:2] if call.name == "searchsorted" else call.args[1::-1]
        if edges not in self._probe.outside or len(edges.shape) > 1 or len(views_of(call)) > 2:
            raise _Mixed
        given = self._add(_Given(self._probe.outside[edges], slice(None), False))
        operands = [given, self._element(value, taken(_numbers(value)))]
        return self._add(_Step(functools.partial(_replay, call), operands[:: 1 if call.name == "searchsorted" else -1]))

    def _moved(self, call: Call, taken: Callable[[Tensor], Tensor]) -> int:
        views: list[View] = []

        def addresses(view: View) -> Tensor:
            if call.name not in _GATHERS or not views:
                views.append(view)
                return (len(views) - 1) * _OPERAND + _numbers(view)
            if view not in self._probe.outside or isinstance(view.base, Value):
                raise _Mixed
            return self._probe.outside[view]

        args, kwargs = map_leaves(View, addresses, (call.args, call.kwargs))
        if call.name == "overwrite":
            old, new, old_strides, strides, offset = args
            moved = _laid_out(Value(tuple(old.shape), old_strides, old.dtype), old)
            moved.as_strided(new.shape, strides, offset).copy_(new)
            moved = moved.as_strided(old.shape, old_strides)
        else:
            moved = getattr(torch.ops.aten, call.name)(*args, **kwargs)
        operand, numbers = taken(moved) // _OPERAND, taken(moved) % _OPERAND
        if (operand != operand[0]).any():
            raise _Mixed
        return self._element(views[int(operand[0])], numbers)

    def population(self, problem: Problem, starts: Tensor) -> Population:
        # Each is gathered once, outside the loops, so that autograd takes the gradient back to its tensor.
        givens = {number: step for number, step in enumerate(self._steps) if isinstance(step, _Given)}
        outside = {number: each.tensor.flatten()[each.place] for number, each in givens.items()}
        varying = [number for number, each in givens.items() if each.is_own]

        def member(items: Sequence[Tensor]) -> Problem:
            given = outside | dict(zip(varying, items[1:], strict=True))

            def field(time: Tensor, y: Tensor) -> Tensor:
                values = [mark_as_time((problem.origin + time).to(y.dtype)), *y.unbind()]
                for number, step in list(enumerate(self._steps))[len(values) :]:
                    if isinstance(step, _Step):
                        values.append(step.function(*(values[at] for at in step.operands)))
                    else:
                        values.append(given[number])
                return torch.stack([values[number] for number in self._slopes])

            return problem._replace(field=field, start=items[0])

        tensors = [starts, *(outside[number] for number in varying)]
        return Population(len(self._places), tensors, member, problem.limits)


def _total(*terms: Tensor) -> Tensor:
    return functools.reduce(torch.add, terms)


def _product(*factors: Tensor) -> Tensor:
    return functools.reduce(torch.mul, factors)


def _replay(call: Call, *operands: Tensor) -> Tensor:
    rest = iter(operands)
    args, kwargs = map_leaves(View, lambda _: next(rest), (call.args, call.kwargs))
    result = getattr(torch.ops.aten, call.name)(*args, **kwargs)
    return result if result.dtype == call.results[0].dtype else result.to(call.results[0].dtype)
