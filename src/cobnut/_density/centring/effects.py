"""Reads an effect that is written non-centred, such as `mu + tau * z` or `z @ factor.mT`, from the trace."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Call, Value, View, needed_calls, views_of
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.centring import regions
from cobnut._density.centring.pieces import Piece, under_factor
from cobnut._density.centring.regions import Shape
from cobnut._density.centring.signs import is_non_negative, non_negative_values
from cobnut._model.run import Run
from cobnut._support.torch_internals import untraced

_POINTWISE, _PRODUCTS = ("mul", "div", "add"), ("mm", "mv", "bmm")
_GATHERS = ("index", "index_select", "gather", "embedding")
_LARGEST_FACTOR = 8  # A larger one is a GP's, where centring costs more than it gains.
_MOST_ADDENDS = 100  # Among which an intercept is looked for.


class Operands:
    """Watches a trace, and keeps the small operands of its sums and products, with their places in autograd's graph."""

    def __init__(self, most_elements: int) -> None:
        self._most, self._seen = max(most_elements, _LARGEST_FACTOR**2), 0
        self._kept: dict[tuple[Value, int], Tensor] = {}

    def __call__(self, tracer: Tracer, operands: list[Tensor], results: list[Tensor]) -> None:
        calls, is_new = tracer.graph.calls, len(tracer.graph.calls) > self._seen
        self._seen = len(calls)
        if is_new and calls[-1].name in (*_POINTWISE, *_PRODUCTS) and len(operands) == 2:
            for place, each in enumerate(operands):
                is_small = math.prod(n for n, step in zip(each.shape, each.stride(), strict=True) if step) <= self._most
                if is_small and each is not results[0] and each.requires_grad == tracer.is_traced(each):
                    self._kept[calls[-1].results[0], place] = each

    def of(self, call: Call, place: int) -> Tensor | None:
        if not isinstance(call.args[place], View):
            return torch.tensor(float(call.args[place]))
        return self._kept.get((call.results[0], place))


class _Reached(NamedTuple):
    """What a value of the graph is of a parameter."""

    piece: Piece
    # Which element each place of the value holds. None once they have been gathered or combined, after which only a
    # scalar can apply to them.
    numbers: np.ndarray | None
    may_shift: bool = True  # Whether adding a scalar still adds it to each element.


class Effects:
    """Follows a standard parameter through the operations that the density applies to it."""

    def __init__(self, run: Run, operands: Operands, density: View) -> None:
        self._tracer, self._operands, self._signs = run.tracer, operands, non_negative_values(run)
        self._users: dict[object, list[Call]] = defaultdict(list)
        self._makers: dict[object, Call] = {}
        for call in needed_calls(run.tracer.graph, [density]):
            self._makers |= dict.fromkeys(call.results, call)
            for view in views_of(call):
                self._users[view.base].append(call)

    def pieces_of(self, free: Tensor) -> list[Piece]:
        """Those that are scaled by parameters. They do not overlap."""
        found, is_taken = [], np.zeros(free.numel(), bool)
        for piece in self._uses(self._tracer.view(free).base, np.arange(free.numel()), tuple(free.shape)):
            is_scaled = any(self._tracer.is_traced(each) for each in (piece.scale, piece.mixing))
            if is_scaled and not is_taken[piece.region.elements].any():
                is_taken[piece.region.elements] = True
                found.append(piece)
        return found

    def _uses(self, value: object, memory: np.ndarray, shape: Shape) -> Iterator[Piece]:
        """The model's copy of a parameter may have many users: one for each column, say."""
        for call in self._users[value]:
            numbers = regions.read(memory, next(view for view in views_of(call) if view.base is value))
            if call.name == "clone":
                yield from self._uses(call.results[0], regions.written(numbers, call.results[0]), shape)
            elif call.is_users and not self._accumulates(call) and (region := regions.region_of(numbers, shape)):
                yield self._followed(Piece(region), value, memory, call, shape)

    def _accumulates(self, first: Call) -> bool:
        """Whether the elements are the steps of a series. The data inform their sums, so centring each one loses."""
        calls, seen = [first], set[Value]()
        for call in calls:
            if call.name == "cumsum" or call.reads_a_series:
                return True
            is_elementwise = call.name in (*_POINTWISE, "clone", "cat") and not call.loops
            if is_elementwise and call.results[0] not in seen:
                seen.add(call.results[0])
                calls += self._users[call.results[0]]
        return False

    def _followed(self, piece: Piece, value: object, memory: np.ndarray | None, call: Call, shape: Shape) -> Piece:
        """Through one call after another, for as long as each result has a single user."""
        reached = _Reached(piece, None)
        while not (call.loops or call.kwargs or reached.piece.has_intercept):
            places = [place for place, each in enumerate(call.args[:2]) if getattr(each, "base", None) is value]
            if len(places) != 1:
                break
            numbers = None if memory is None else regions.read(memory, call.args[places[0]])
            if numbers is not None and regions.region_of(numbers, shape) != piece.region:
                break
            if not (after := self._through(call, places[0], reached._replace(numbers=numbers))):
                break
            reached, value = after, call.results[0]
            memory = None if after.numbers is None else regions.written(after.numbers, call.results[0])
            if len(self._users[value]) != 1:
                break
            (call,) = self._users[value]
        return reached.piece

    def _through(self, call: Call, place: int, reached: _Reached) -> _Reached | None:
        """What the call's result is, if its operand at `place` is `reached`. None if it is no such effect."""
        if call.name in _POINTWISE:
            shape = call.results[0].shape
            if (numbers := reached.numbers) is not None:  # Broadcasting repeats the elements, as a gather does.
                reached = reached._replace(numbers=numbers.reshape(shape) if numbers.size == math.prod(shape) else None)
            piece = self._shifted(call, place, reached) if call.name == "add" else self._scaled(call, place, reached)
            return reached._replace(piece=piece) if piece else None
        if call.name in _PRODUCTS and (piece := self._mixed(call, place, reached)):
            return reached._replace(piece=piece)
        if call.name in _PRODUCTS:
            return _Reached(reached.piece, None, may_shift=False)
        if call.name in _GATHERS and place == 0:
            return reached._replace(numbers=None)
        return reached if call.name == "clone" else None

    def _other(self, call: Call, place: int, reached: _Reached) -> Tensor | None:
        """The call's other operand, arranged as the piece is."""
        if (other := self._operands.of(call, 1 - place)) is None:
            return None
        if reached.numbers is None:
            return other.reshape(()) if other.numel() == 1 else None
        return regions.arranged(other, reached.numbers, reached.piece.region)

    def _scaled(self, call: Call, place: int, reached: _Reached) -> Piece | None:
        if (call.name == "div" and place) or not is_non_negative(call.args[1 - place], self._signs):
            return None
        other = self._other(call, place, reached)
        return None if other is None else reached.piece.times(other if call.name == "mul" else 1 / other)

    def _shifted(self, call: Call, place: int, reached: _Reached) -> Piece | None:
        if reached.numbers is not None:
            other = self._other(call, place, reached)
            return None if other is None else reached.piece.plus(other)
        if not reached.may_shift or reached.piece.location is not None:
            return None
        intercept = self._intercept_in(call, 1 - place)
        return reached.piece if intercept is None else replace(reached.piece, location=intercept, has_intercept=True)

    def _intercept_in(self, call: Call, place: int) -> Tensor | None:
        """A scalar made of parameters, among the addends of that operand."""
        addends = [(call, place)]
        for call, place in addends:
            tensor = self._operands.of(call, place)
            if tensor is not None and tensor.numel() == 1 and self._tracer.is_traced(tensor):
                return tensor.reshape(())
            maker = self._makers.get(getattr(call.args[place], "base", None))
            if maker and maker.name == "add" and len(addends) < _MOST_ADDENDS:
                addends += [(maker, 0), (maker, 1)]
        return None

    def _mixed(self, call: Call, place: int, reached: _Reached) -> Piece | None:
        """After a product with a Cholesky factor on the left, or with its transpose on the right."""
        factor, numbers, region = self._operands.of(call, 1 - place), reached.numbers, reached.piece.region
        if factor is None or numbers is None or reached.piece.tensors or numbers.shape != call.results[0].shape:
            return None
        factor = factor[0] if factor.dim() == 3 and (len(factor) == 1 or not factor.stride(0)) else factor
        if factor.dim() != 2 or len(factor) > _LARGEST_FACTOR:
            return None
        factor, summed = (factor, max(numbers.ndim - 2, 0)) if place else (factor.mT, numbers.ndim - 1)
        with untraced():
            is_factor = bool((factor.triu(1) == 0).all() & (factor.diagonal() > 0).all())
        if not is_factor or (axis := regions.axis_in(region, numbers, summed)) is None:
            return None
        return under_factor(region, factor, axis - len(region.shape), self._tracer)
