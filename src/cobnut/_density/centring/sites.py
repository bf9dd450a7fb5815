"""Finds the parameters that have a location or a scale made of other parameters.

Either the prior states them, or the prior is standard and the model goes on to scale and shift the parameter. In the
second case any functions of other parameters make valid coordinates, so a wrong guess could only make a run slower.
"""

import graphlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, distributions

from cobnut._compiler.ir.graph import View, views_of
from cobnut._density.centring.effects import Effects, Operands
from cobnut._density.centring.families import degrees_of_freedom, location_scale_prior
from cobnut._density.centring.pieces import Piece, under_factor
from cobnut._density.centring.regions import Region
from cobnut._model.run import Run
from cobnut._support.torch_internals import untraced

_MOST_SITES = 100  # Each takes a backward pass of its own.


@dataclass
class Site:
    name: str
    prior: Any
    is_centred: bool  # Whether the model's own coordinates are the effect, and not z.
    pieces: list[Piece]
    parents: set[str] = field(default_factory=set)


def find_sites(run: Run, operands: Operands, density: View) -> list[Site]:
    """Parents come before their children. Call it under the run's tracer."""
    effects = Effects(run, operands, density)
    candidates: list[Site] = []
    for name, free in zip(run.declarations, run.tracer.inputs, strict=True):
        is_open = free.numel() and name not in run.narrowed | run.auxiliary and len(candidates) < _MOST_SITES
        if is_open and (site := _candidate(run, name, free, effects)).pieces:
            candidates.append(site)
    # An intercept is confounded most with the effect that has the fewest levels, and only one effect can take it.
    candidates.sort(key=lambda site: (not site.is_centred, math.prod(run.free_shapes[site.name])))
    return _parents_first(_without_cycles(candidates, _Parents(run))) if candidates else []


def _candidate(run: Run, name: str, free: Tensor, effects: Effects) -> Site:
    prior, whole = location_scale_prior(run.declarations[name]), Region.whole(tuple(free.shape))
    if prior is None:
        return Site(name, prior, True, [])
    if prior.event_shape:
        piece = under_factor(whole, prior._unbroadcasted_scale_tril, -1, run.tracer)
        return Site(name, prior, True, [piece.plus(prior.loc)] if piece else [])
    if run.tracer.is_traced(prior.loc) or run.tracer.is_traced(prior.scale):
        return Site(name, prior, True, [Piece(whole, prior.scale, prior.loc)])
    pieces = [] if isinstance(prior, distributions.LogNormal) else effects.pieces_of(free)
    with untraced():  # The values are read last, since `sample_many` parts the data sets that answer differently.
        is_standard = pieces and bool(((prior.loc == 0) & (prior.scale == 1)).all())
    return Site(name, prior, False, pieces if is_standard else [])


def _without_cycles(candidates: list[Site], parents: "_Parents") -> dict[str, Site]:
    """In `a * z1 + b * z2`, each effect is the other's location. The later one goes without."""
    sites: dict[str, Site] = {}
    taken_locations: list[set[str]] = []
    for site in candidates:
        pieces = []
        for piece in site.pieces:
            is_taken = piece.has_intercept and parents.of([piece.location]) in taken_locations
            if is_taken or (not site.is_centred and _reaches(parents.of(piece.tensors), site.name, sites)):
                piece = replace(piece, location=None)
            if (names := parents.of(piece.tensors)) and not _reaches(names, site.name, sites):
                pieces.append(piece)
                taken_locations.append(parents.of([piece.location]))
                site.parents |= names | parents.of([degrees_of_freedom(site.prior) if site.is_centred else None])
        if pieces:
            sites[site.name] = replace(site, pieces=pieces)
    return sites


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

    def of(self, tensors: Sequence[Tensor | None]) -> set[str]:
        bases = (self._tracer.view(each).base for each in tensors if each is not None)
        return {name for base in bases for name in self._behind.get(base, ())}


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
