"""Finds the parameters that have a location or a scale made of other parameters.

Either the prior states them, or the prior is standard and the model goes on to scale and shift the parameter. Any
functions of other parameters make valid coordinates, so a wrong guess here could only make a run slower.
"""

import graphlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, distributions

from cobnut._compiler.ir.graph import Call, Value, View, needed_calls, views_of
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.centring import regions
from cobnut._density.centring.regions import Region
from cobnut._density.centring.signs import is_non_negative, non_negative_values
from cobnut._model.checks.truncation import elementwise
from cobnut._model.run import Run
from cobnut._support.torch_internals import untraced
from cobnut.distributions import Logistic, MultivariateStudentT

_UNIVARIATE = (distributions.Normal, distributions.StudentT, distributions.Cauchy, distributions.Laplace, Logistic)
_MULTIVARIATE = (distributions.MultivariateNormal, MultivariateStudentT)
_PRODUCTS, _GATHERS = ("mm", "mv", "bmm"), ("index", "index_select", "gather", "embedding")
_OTHER_LINEAR = (*_PRODUCTS, "cumsum")

_MOST_SITES = 100  # Each takes a backward pass of its own.
# A factor is undone by substitution, one row after another. That is cheap only if it is small, or if the model
# computes it anyway.
_LARGEST_FACTOR, _MOST_FACTOR_ELEMENTS = 32, 2**20
_LARGEST_WRITTEN_FACTOR = 8  # In `factor @ z`. A larger one is a GP's, where centring costs more than it gains.


@dataclass(frozen=True)
class Piece:
    """A region of a parameter, whose standard form z makes the effect `location + scale * (z + mixing @ z)`.

    The tensors broadcast to the region. `mixing` is strictly lower triangular, and acts along `axis`.
    """

    region: Region
    scale: Tensor | None = None
    location: Tensor | None = None
    mixing: Tensor | None = None
    axis: int = -1
    is_location_shared: bool = False  # Whether it is an intercept that is added to the rows, beside other effects.

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.scale, self.location, self.mixing) if each is not None]


@dataclass
class Site:
    name: str
    is_centred: bool  # Whether the model's own coordinates are the effect, and not z.
    pieces: list[Piece]
    parents: set[str]


class Operands:
    """Watches a trace, and keeps the small operands of its sums and products, with their places in autograd's graph."""

    def __init__(self, most_elements: int) -> None:
        self._most, self._seen = most_elements, 0
        self.of: dict[tuple[Value, int], Tensor] = {}  # By the call's result, and the operand's place.

    def __call__(self, tracer: Tracer, operands: list[Tensor], results: list[Tensor]) -> None:
        calls, is_new = tracer.graph.calls, len(tracer.graph.calls) > self._seen
        self._seen = len(calls)
        if is_new and calls[-1].name in ("mul", "div", "add", *_PRODUCTS) and len(operands) == 2:
            for place, each in enumerate(operands):
                is_small = each.numel() <= self._most or calls[-1].name in _PRODUCTS
                if is_small and each is not results[0] and each.requires_grad == tracer.is_traced(each):
                    self.of[calls[-1].results[0], place] = each


def find_sites(run: Run, operands: Operands, density: View) -> list[Site]:
    """Parents come before their children. Call it under the run's tracer."""
    tracer, chains = run.tracer, _Chains(run, operands, density)
    found = [
        site
        for name, free in zip(run.declarations, tracer.inputs, strict=True)
        if free.numel() and name not in run.narrowed and (site := _site(run, name, free, chains))
    ]
    parents, sites, intercepts = _Parents(run), {}, set()
    # An intercept is confounded most with the effect that has the fewest levels, and only one effect can take it.
    for site in sorted(
        found[:_MOST_SITES], key=lambda site: (not site.is_centred, math.prod(run.free_shapes[site.name]))
    ):
        pieces = []
        for piece in site.pieces:
            intercept = None if piece.location is None else frozenset(parents.of([piece.location]))
            is_taken = piece.is_location_shared and intercept in intercepts
            if is_taken or _reaches(parents.of(piece.tensors), site.name, sites):
                piece = replace(piece, location=None)
            if parents.of(piece.tensors) and not _reaches(parents.of(piece.tensors), site.name, sites):
                pieces.append(piece)
                intercepts.add(None if piece.location is None else intercept)
        if pieces:
            sites[site.name] = replace(site, pieces=pieces, parents=parents.of([t for p in pieces for t in p.tensors]))
    return _parents_first(sites)


def _site(run: Run, name: str, free: Tensor, chains: "_Chains") -> Site | None:
    prior, whole = elementwise(run.declarations[name].prior), Region.whole(tuple(free.shape))
    if isinstance(prior, _MULTIVARIATE):
        pieces = [_mixed(Piece(whole), prior._unbroadcasted_scale_tril, -1, run.tracer)]
        return Site(name, True, [replace(each, location=prior.loc) for each in pieces if each], set())
    if not isinstance(prior, (*_UNIVARIATE, distributions.LogNormal)) or name in run.auxiliary:
        return None
    if run.tracer.is_traced(prior.loc) or run.tracer.is_traced(prior.scale):
        return Site(name, True, [Piece(whole, prior.scale, prior.loc)], set())
    with untraced():
        is_standard = isinstance(prior, _UNIVARIATE) and bool(((prior.loc == 0) & (prior.scale == 1)).all())
    return Site(name, False, pieces, set()) if is_standard and (pieces := chains.pieces_of(free)) else None


def _mixed(piece: Piece, factor: Tensor, axis: int, tracer: Tracer) -> Piece | None:
    """`piece`, which must be bare, under a lower triangular factor."""
    size, rows = factor.shape[-1], math.prod(piece.region.shape) // factor.shape[-1]
    is_cheap = size <= _LARGEST_FACTOR or (rows == 1 and tracer.is_traced(factor))
    if not is_cheap or rows * size**2 > _MOST_FACTOR_ELEMENTS:
        return None
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    scale = diagonal if axis == -1 else diagonal.reshape(-1, *[1] * (-1 - axis))
    return replace(piece, scale=scale, mixing=factor.tril(-1) / diagonal.unsqueeze(-1), axis=axis)


class _Chains:
    """Follows a standard parameter through the operations that the density applies to it."""

    def __init__(self, run: Run, operands: Operands, density: View) -> None:
        self._tracer, self._operands, self._signs = run.tracer, operands.of, non_negative_values(run)
        self._users: dict[object, list[Call]] = defaultdict(list)
        self._makers: dict[object, Call] = {}
        for call in needed_calls(run.tracer.graph, [density]):
            self._makers |= dict.fromkeys(call.results, call)
            for view in views_of(call):
                self._users[view.base].append(call)

    def pieces_of(self, free: Tensor) -> list[Piece]:
        found, is_taken = [], np.zeros(free.numel(), bool)
        for piece in self._from_start(self._tracer.view(free).base, np.arange(free.numel()), tuple(free.shape)):
            is_scaled = any(self._tracer.is_traced(each) for each in (piece.scale, piece.mixing))
            if is_scaled and not is_taken[piece.region.elements].any():
                is_taken[piece.region.elements] = True
                found.append(piece)
        return found

    def _from_start(self, value: object, numbers: np.ndarray, shape: tuple[int, ...]) -> Iterator[Piece]:
        """The model's copy of a parameter may have many users: one for each column, say."""
        for call in self._users[value]:
            seen = regions.read(numbers, next(view for view in views_of(call) if view.base is value))
            if call.name == "clone":
                yield from self._from_start(call.results[0], regions.written(seen, call.results[0]), shape)
            elif call.is_users and (region := regions.region_of(seen, shape)):
                yield self._follow(Piece(region), value, numbers, call, shape)

    def _follow(
        self, piece: Piece, value: object, numbers: np.ndarray | None, call: Call, shape: tuple[int, ...]
    ) -> Piece:
        """`numbers` is None once the elements have been gathered or combined. Only a scalar can then apply to them."""
        may_shift = True
        while not call.loops and not call.kwargs and call.args:
            places = [place for place, each in enumerate(call.args[:2]) if getattr(each, "base", None) is value]
            if len(places) != 1:
                break
            place, result = places[0], call.results[0]
            other, seen = self._operands.get((result, 1 - place)), None
            if numbers is not None and call.args[place].base is value:
                seen = regions.read(numbers, call.args[place])
                if regions.region_of(seen, shape) != piece.region:
                    break
                seen = (
                    seen.reshape(result.shape)
                    if seen.size == math.prod(result.shape)
                    else None
                    if call.name not in _PRODUCTS
                    else seen
                )
            if call.name in ("mul", "div", "add"):
                applied = self._applied(piece, call, place, other, seen, may_shift)
                if not applied or applied.is_location_shared:
                    return applied or piece
                piece = applied
            elif call.name in _PRODUCTS and (mixed := self._multiplied(piece, call, place, other, numbers)):
                piece = mixed
            elif (call.name in _GATHERS and place == 0) or call.name in _OTHER_LINEAR:
                seen, may_shift = None, may_shift and call.name in _GATHERS
            elif call.name != "clone":
                break
            value, numbers = result, None if seen is None else regions.written(seen, result)
            if len(self._users[value]) != 1:
                break
            (call,) = self._users[value]
        return piece

    def _applied(
        self, piece: Piece, call: Call, place: int, other: Tensor | None, seen: np.ndarray | None, may_shift: bool
    ) -> Piece | None:
        """`piece` after a sum, product or quotient; None if that ends the chain."""
        operand = call.args[1 - place]
        if call.name == "add" and seen is None:
            if not may_shift or piece.location is not None:
                return None
            intercept = self._intercept_in(call, 1 - place)
            return piece if intercept is None else replace(piece, location=intercept, is_location_shared=True)
        other = other if isinstance(operand, View) else torch.tensor(float(operand))
        if other is None or (seen is None and other.numel() > 1):
            return None
        other = other.reshape(()) if seen is None else regions.arranged(other, seen, piece.region)
        if call.name == "add":
            return replace(piece, location=other if piece.location is None else piece.location + other)
        if not is_non_negative(operand, self._signs) or (call.name == "div" and place):
            return None
        factor = other if call.name == "mul" else 1 / other
        location = None if piece.location is None else piece.location * factor
        return replace(piece, scale=factor if piece.scale is None else piece.scale * factor, location=location)

    def _intercept_in(self, call: Call, place: int) -> Tensor | None:
        """A scalar made of parameters, among the addends of that operand."""
        left = [(call, place)]
        for call, place in left:
            tensor = self._operands.get((call.results[0], place))
            if tensor is not None and tensor.numel() == 1 and self._tracer.is_traced(tensor):
                return tensor.reshape(())
            maker = self._makers.get(getattr(call.args[place], "base", None))
            left += [(maker, 0), (maker, 1)] if maker and maker.name == "add" and len(left) < 100 else []
        return None

    def _multiplied(
        self, piece: Piece, call: Call, place: int, other: Tensor | None, numbers: np.ndarray | None
    ) -> Piece | None:
        """`piece` after a product with a Cholesky factor, or with its transpose on the right."""
        if other is None or numbers is None or piece.tensors or other.dim() < 2 or other.shape[-1] != other.shape[-2]:
            return None
        if other.dim() == 3 and other.stride(0) and len(other) > 1:
            return None
        seen, factor = regions.read(numbers, call.args[place]), other[0] if other.dim() == 3 else other
        factor, summed = (factor, max(seen.ndim - 2, 0)) if place else (factor.mT, seen.ndim - 1)
        with untraced():
            is_factor = bool((factor.triu(1) == 0).all() & (factor.diagonal() > 0).all())
        axis = regions.axis_in(piece.region, seen, summed)
        if (
            not is_factor
            or len(factor) > _LARGEST_WRITTEN_FACTOR
            or axis is None
            or seen.shape != call.results[0].shape
        ):
            return None
        return _mixed(piece, factor, axis - len(piece.region.shape), self._tracer)


class _Parents:
    """The parameters behind each value of the graph."""

    def __init__(self, run: Run) -> None:
        self._tracer, graph = run.tracer, run.tracer.graph
        self._behind: dict[object, frozenset[str]] = {
            value: frozenset([name]) for value, name in zip(graph.inputs, run.free_shapes, strict=True)
        }
        for call in graph.calls:
            names = frozenset[str]().union(*(self._behind.get(view.base, ()) for view in views_of(call)))
            self._behind |= dict.fromkeys(call.results, names)

    def of(self, tensors: list[Tensor]) -> set[str]:
        return {name for each in tensors for name in self._behind.get(self._tracer.view(each).base, ())}


def _reaches(names: set[str], wanted: str, sites: dict[str, Site]) -> bool:
    """Whether `wanted` is among these parameters or their ancestors, so that it would depend on itself."""
    left, seen = list(names), set(names)
    for name in left:
        new = sites[name].parents - seen if name in sites else set()
        left += new
        seen |= new
    return wanted in seen


def _parents_first(sites: dict[str, Site]) -> list[Site]:
    order = graphlib.TopologicalSorter({name: sorted(site.parents) for name, site in sites.items()}).static_order()
    return [sites[name] for name in order if name in sites]
