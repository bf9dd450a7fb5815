"""The density in partly centred coordinates, whose weights are inputs, so that choosing them compiles nothing.

An element with the effect `location + scale * z` gets the coordinate `a * location + spread * z`, after Gorinova, Moore
and Hoffman (arXiv:1906.03028). Here spread² = 1 - c + (r * scale)². The weights (a, c, r) are all 0 for the non-centred
form, and all 1 for the centred. If the data give the effect the precision h, z has the precision 1 + h * scale². So
with r² / (1 - c) = h the coordinate is as wide at one scale as at any other, which no power of the scale would achieve.
Under a Cholesky factor, an element's location and scale are those given the elements before it.

A centred prior is replaced by that of z, which is at hand. To find z again from the effect would lose all its digits
where the scale is small beside the location, and leave false peaks there.

The model is not traced again. Its own coordinates, which were the graph's inputs, become results of the new ones.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Call, Graph, Value, View, views_of
from cobnut._compiler.program import Blocks, Signature
from cobnut._compiler.tracing.gradients import gradients
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.centring.families import standard_log_density
from cobnut._density.centring.pieces import Piece
from cobnut._density.centring.regions import unexpanded
from cobnut._density.centring.sites import Site
from cobnut._model.layout import Layout
from cobnut._model.run import Run
from cobnut._model.terms import Term, TermKind
from cobnut._support.torch_internals import untraced

TUNING_ROWS = ("scale_weights", "location_weights", "scale_rates", "scales", "locations")
"""The rows of a generated function's `tuning`, each laid out as a point. It reads three, and writes the rest."""


class _Mapped(NamedTuple):
    """A site's tensors, each with the parameter's shape."""

    coordinates: Tensor
    weights: list[Tensor]  # As in the rows of `tuning`.
    own: Tensor  # The model's coordinates.
    scales: Tensor
    locations: Tensor | None
    log_jacobian: Tensor
    log_density: Tensor  # What the site adds to the terms that are kept.


@dataclass(frozen=True)
class Centring:
    graph: Graph
    is_centred: dict[str, bool]  # For each site, whether the model writes it centred.
    scale_numbers: dict[str, Tensor]  # Its elements that share a scale have one number; those with none have -1.
    parents: set[str]  # The parameters behind the locations and scales.
    fingerprint: list[Tensor]  # Of the locations and scales at the traced point.
    _gradients: list[View]
    _density: View
    _log_jacobian: View
    _reported: list[tuple[str, str, View]]  # A row of `tuning`, a site, and what is written there.

    @property
    def covered(self) -> dict[str, Tensor]:
        """For each site, which of its elements have a location or a scale."""
        return {name: numbers >= 0 for name, numbers in self.scale_numbers.items()}

    def log_density(self, own: Signature, layout: Layout) -> Signature:
        """`own` is the model's."""
        starts = _starts(layout)
        reported = [_in_tuning(layout, row, starts[name]) for row, name, _ in self._reported]
        return Signature(
            [*self._gradients, *(view for _, _, view in self._reported)],
            self._density,
            own.failed,
            input_blocks=self._input_blocks(layout),
            output_blocks=Blocks([*starts.values(), *reported], layout.size, layout.size),
            capacity=own.capacity,
        )

    def values(self, own: Signature, layout: Layout) -> Signature:
        """It returns what the change of coordinates has added to the log density."""
        blocks = self._input_blocks(layout)
        return Signature(own.outputs, self._log_jacobian, output_space=own.output_space, input_blocks=blocks)

    def _input_blocks(self, layout: Layout) -> Blocks:
        starts = _starts(layout)
        weights = [_in_tuning(layout, row, starts[name]) for name in self.is_centred for row in TUNING_ROWS[:3]]
        return Blocks([*starts.values(), *weights], layout.size, layout.size)


def _starts(layout: Layout) -> dict[str, int]:
    return {name: offset // layout.dtype.itemsize for name, offset in layout.offsets.items()}


def _in_tuning(layout: Layout, row: str, start: int) -> int:
    return (1 + TUNING_ROWS.index(row)) * layout.size + start


def is_replaced(term: Term, sites: Sequence[Site]) -> bool:
    is_prior = term.kind in (TermKind.PRIOR, TermKind.JACOBIAN)
    return is_prior and any(site.is_centred and site.name == term.site for site in sites)


def centre(run: Run, sites: Sequence[Site], total: Tensor, slopes: Sequence[Tensor], has_priors: bool) -> Centring:
    """Call it under the run's tracer. Parents come first among the `sites`.

    `total` sums the terms that are not replaced, and `slopes` are its gradients.
    """
    tracer, names = run.tracer, list(run.free_shapes)
    own, own_values = dict(zip(names, tracer.inputs, strict=True)), dict(zip(names, tracer.graph.inputs, strict=True))
    mapped = {site.name: _mapped(tracer, site, own[site.name]) for site in sites}
    found = dict(zip(names, slopes, strict=True))
    for site in reversed(sites):
        each, parents = mapped[site.name], sorted(site.parents)
        with tracer.differentiating():
            # As a recorded copy it counts as a gradient, so a value that is not finite is not hidden by a guard.
            (slope,) = tracer.record("clone", (found[site.name].detach(),), [own[site.name]], frozenset())
            pulled = (each.own * slope).sum() + (each.log_density if has_priors else 0)
            wanted = [each.coordinates, *(own[name] for name in parents)]
            found[site.name], *shares = gradients(pulled * tracer.one(), wanted, tracer.inputs)  # type: ignore[assignment]
            found |= {
                name: found[name] + share for name, share in zip(parents, shares, strict=True) if share is not None
            }
    log_jacobian = sum((each.log_jacobian for each in mapped.values()), torch.zeros(()))
    density = sum((each.log_density for each in mapped.values() if has_priors), total)
    reported = [("scales", name, each.scales) for name, each in mapped.items()]
    reported += [("locations", name, each.locations) for name, each in mapped.items() if each.locations is not None]

    def value_of(tensor: Tensor) -> Value:
        base = tracer.view(tensor).base
        assert isinstance(base, Value)
        return base

    inputs = [value_of(mapped[name].coordinates) if name in mapped else own_values[name] for name in names]
    inputs += [value_of(weights) for each in mapped.values() for weights in each.weights]
    links = [Call("clone", (tracer.view(each.own),), {}, [own_values[name]], None) for name, each in mapped.items()]
    with untraced():
        fingerprint = [tensor.detach().double().sum() for _, _, tensor in reported]
        scale_numbers = _scale_numbers(sites, own)
    return Centring(
        Graph(inputs, _in_order([*tracer.graph.calls, *links])),
        {site.name: site.is_centred for site in sites},
        scale_numbers,
        set().union(*(site.parents for site in sites)),
        fingerprint,
        [tracer.view(found[name]) for name in names],
        tracer.view(density),
        tracer.view(log_jacobian),
        [(row, name, tracer.view(tensor)) for row, name, tensor in reported],
    )


def _scale_numbers(sites: Sequence[Site], own: dict[str, Tensor]) -> dict[str, Tensor]:
    found, count = {site.name: torch.full((own[site.name].numel(),), -1) for site in sites}, 0
    for site in sites:
        for piece in site.pieces:
            assert piece.scale is not None
            shape = unexpanded(piece.scale).shape
            found[site.name][torch.as_tensor(piece.region.elements)] = count + torch.arange(shape.numel()).view(shape)
            count += shape.numel()
    return found


def _mapped(tracer: Tracer, site: Site, own: Tensor) -> _Mapped:
    with untraced():
        given = own.detach(), *[torch.full(own.shape, float(site.is_centred))] * 3
        coordinates, *weights = (tracer.input(each, None) for each in given)
    inputs = coordinates, *(each.detach() for each in weights)
    if site.pieces[0].region.shape == own.shape:
        piece = site.pieces[0]
        standard, scales, locations, log_ratio, mixed = _standardised(piece, *inputs)
        if not site.is_centred:
            return _Mapped(coordinates, weights, standard, scales, locations, log_ratio, log_ratio)
        assert piece.scale is not None and piece.location is not None
        scale = unexpanded(piece.scale)
        effect = unexpanded(piece.location) + scale * (standard if mixed is None else standard + mixed)
        log_jacobian, log_prior = (
            log_ratio + scale.log().expand_as(own).sum(),
            standard_log_density(site.prior, standard),
        )
        return _Mapped(coordinates, weights, effect, scales, locations, log_jacobian, log_ratio + log_prior)
    values, scales, locations = coordinates.clone(), torch.zeros(own.shape), torch.zeros(own.shape)
    log_jacobian = torch.zeros(())
    for piece in site.pieces:
        *parts, log_ratio, _ = _standardised(piece, *(each.as_strided(*piece.region) for each in inputs))
        for whole, part in zip((values, scales, locations), parts, strict=True):
            if part is not None:
                whole.as_strided(*piece.region).copy_(part)
        log_jacobian = log_jacobian + log_ratio
    return _Mapped(coordinates, weights, values, scales, locations, log_jacobian, log_jacobian)


def _standardised(
    piece: Piece, coordinates: Tensor, scale_weights: Tensor, location_weights: Tensor, rates: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None]:
    """z; the scales and locations to report; the log Jacobian of z; and mixing @ z."""
    assert piece.scale is not None
    # The model may ignore an element whose scale has underflowed, or whose location is NaN, and so must this.
    least, scale, location = torch.finfo(coordinates.dtype).tiny ** 0.45, unexpanded(piece.scale), piece.location
    scale = torch.where((scale > least) & (scale < 1 / least), scale, least)
    if location is not None:
        location = unexpanded(location)
        location = torch.where(location.abs() < math.inf, location, 0)
    spread, mixed = spread_under(scale, scale_weights, rates), None
    standard = (coordinates if location is None else coordinates - location_weights * location) / spread
    if piece.mixing is not None:
        standard, mixed = _unmixed(piece, standard, location_weights * scale / spread)
        location = scale * mixed if location is None else location + scale * mixed
    locations = None if location is None else location.expand_as(standard)
    return standard, scale.expand_as(standard), locations, -spread.log().sum(), mixed


def spread_under(scale: Tensor, weights: Tensor, rates: Tensor) -> Tensor:
    """What z is multiplied by in a coordinate. centring.h has the same formula."""
    return (1 - weights + (rates * scale).square()).sqrt()


def _unmixed(piece: Piece, sides: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The z that solves z + weights * (mixing @ z) = sides; and mixing @ z."""
    assert piece.mixing is not None
    sides, weights = (each.movedim(piece.axis, -1).unsqueeze(-1) for each in (sides, weights))
    standard = torch.linalg.solve_triangular(weights * piece.mixing, sides, upper=False, unitriangular=True)
    mixed = (piece.mixing * standard.mT).sum(-1)
    return standard.squeeze(-1).movedim(-1, piece.axis), mixed.movedim(-1, piece.axis)


def _in_order(calls: list[Call]) -> list[Call]:
    """Each call as early as it was, unless it must wait for a value that a later call makes."""
    unmade = {value for call in calls for value in call.results}
    waiting: dict[object, list[Call]] = defaultdict(list)
    ordered = []
    for first in calls:
        ready = [first]
        for call in ready:
            if missing := next((view.base for view in views_of(call) if view.base in unmade), None):
                waiting[missing].append(call)
                continue
            ordered.append(call)
            unmade.difference_update(call.results)
            ready += [each for value in call.results for each in waiting.pop(value, ())]
    assert not waiting, "A site depends on itself."
    return ordered
