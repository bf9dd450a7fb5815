"""A model as a graph of its log density, gradient and kept values."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.costs import Work, measure
from cobnut._compiler.ir.expr import TooLong
from cobnut._compiler.ir.graph import Graph, View, first_difference, needed_calls
from cobnut._compiler.lowering.lower import CannotFuse
from cobnut._compiler.lowering.lowerings import LOWERINGS
from cobnut._compiler.program import Blocks, Signature, shortened_lengths
from cobnut._compiler.tracing.sizes import MAX_ELEMENTS
from cobnut._compiler.tracing.trace import Tracer
from cobnut._density.centring.coordinates import centre, is_replaced
from cobnut._density.centring.effects import Operands
from cobnut._density.centring.sites import find_sites
from cobnut._density.compilable import Compilable
from cobnut._model.checks.term_checks import check_crossed_rows, check_predictors
from cobnut._model.checks.truncation import check_truncations
from cobnut._model.data_usage import data_usage
from cobnut._model.dimensions import Shape
from cobnut._model.layout import Layout
from cobnut._model.model import Model
from cobnut._model.origins import Origin, data_names
from cobnut._model.run import Reader, Reading, Run
from cobnut._model.running import BoundModel, ModelOrPath, check_dtype, torch_settings
from cobnut._model.terms import Term, TermKind
from cobnut._stan.paths import as_model
from cobnut._support.source_lines import Line, error_here, located
from cobnut._support.torch_internals import untraced
from cobnut.constraints._interface import Transform

MAX_PARAMETERS = MAX_ELEMENTS // 128  # A chain keeps about a hundred vectors in one array.
_MANY_SQUARES = 2000  # With fewer, condensing least squares saves too little to be worth estimating.


def probe(shape: Shape, phase: float) -> Tensor:
    """Distinct values in (0.1, 0.9), at which most models are finite."""
    return 0.1 + 0.8 * ((torch.arange(math.prod(shape)) * 0.618034 + phase) % 1).reshape(shape)


def _reader(coordinates: Callable[[str, Shape], Tensor]) -> Reader:
    def read(tracer: Tracer, name: str, shape: Shape, transform: Transform) -> Reading:
        with untraced():
            free = tracer.input(coordinates(name, shape), Origin("parameter", name))
        value, log_jacobian = transform.forward(free)
        tracer.mark_parameter(value)
        return Reading(value, log_jacobian, transform.logs(free))

    return read


def _solver_failed(tracer: Tracer, total: Tensor) -> Tensor | None:
    """Whether any solver that `total` depends on has failed. A comparison would swallow its NaN."""

    def loops_behind(tensor: Tensor) -> set[int]:
        with untraced():
            return {id(call) for call in needed_calls(tracer.graph, [tracer.view(tensor)]) if call.name == "loop_end"}

    solvers = (each.happened for each in tracer.failures if each.is_solver)
    flags = [flag for flag in solvers if loops_behind(flag) <= loops_behind(total)]
    return functools.reduce(torch.logical_or, flags) if flags else None


def _overflow_flags(tracer: Tracer, total: Tensor) -> list[Tensor]:
    """Flags that say that an integer is too large for the dtype.

    Outside loops, an integer that the density does not use is exempt.
    """
    flags = [each.happened for each in tracer.failures if not each.is_solver]
    if not flags:
        return []
    with untraced():
        used = {value for call in needed_calls(tracer.graph, [tracer.view(total)]) for value in call.results}
        checks = (call for call in tracer.graph.calls if call.name == "integer_overflow")
        idle = {call.results[0] for call in checks if call.args[0].base not in used}
        return [flag for flag in flags if tracer.view(flag).base not in idle]


class TermAtProbe(NamedTuple):
    """A term with its value at the fixed point `probe(dim, 0.5)`, and its place in the graph."""

    kind: TermKind
    site: str
    line: Line | None
    value: Tensor
    view: View
    data: list[str]  # The entries behind it.


class TracedModel(Compilable):
    def __init__(
        self,
        function: ModelOrPath | BoundModel,
        data: Any,
        dtype: torch.dtype,
        counted: Callable[[Run], Iterable[Term]] = lambda run: run.terms,
        may_centre: bool = False,
        has_priors: bool = True,
    ) -> None:
        """The density is the sum of the `counted` terms. A `BoundModel` brings its own data.

        With `may_centre`, a hierarchy also gets a `centring`, whose own terms count if the density `has_priors`.
        """
        self.dtype, self.may_centre = check_dtype(dtype), may_centre
        with torch_settings(dtype):
            self.bound = function if isinstance(function, BoundModel) else BoundModel(as_model(function), data, dtype)
            first_graph = self._discover()
            operands = Operands(self.dim) if may_centre else None
            run = self.run_at(probe((self.dim,), 0.5), watch=operands)
            self._check_repeats(first_graph, run.tracer.graph)
            self.graph = run.tracer.graph
            self.views = {name: run.tracer.view(variable.value) for name, variable in run.variables.items()}
            self._note_values(run)
            with run.tracer:
                total, gradients, failed = self._total(run, counted(run))
            self.log_density = Signature(
                list(map(run.tracer.view, gradients)),
                run.tracer.view(total),
                None if failed is None else run.tracer.view(failed),
            )
            self.graph = Graph(list(self.graph.inputs), list(self.graph.calls))  # Centring records more.
            with run.tracer, run.tracer.uncounted():
                sites = find_sites(run, operands, run.tracer.view(total)) if operands else []
                if any(site.is_centred for site in sites):
                    total, gradients, _ = self._total(
                        run, (each for each in counted(run) if not is_replaced(each, sites))
                    )
                self.centring = centre(run, sites, total, gradients, has_priors) if sites else None

    def _total(self, run: Run, terms: Iterable[Term]) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """The sum of the terms, its gradients, and whether a solver failed."""
        total = sum((term.value.sum() for term in terms), torch.zeros(()))
        gradients = self._gradients(run.tracer, total)
        total = torch.where(total.isnan(), -math.inf, total) if run.marks_with_nan else total
        failed, overflows = _solver_failed(run.tracer, total), _overflow_flags(run.tracer, total)
        for flag in overflows if failed is None else [failed, *overflows]:
            total = torch.where(flag, math.nan, total)
        self.integers_may_outgrow = bool(overflows)
        return total, gradients, failed

    def for_sampler(
        self, names: Iterable[str], layout: Layout, output_space: str
    ) -> tuple[Graph, Signature, Signature]:
        """A graph, with its log density and its `values(names)`, at the sampler's coordinates in that layout."""
        values = self.values(names, output_space)
        if centring := self.centring:
            return centring.graph, centring.log_density(self.log_density, layout), centring.values(values, layout)
        return self.graph, self.in_layout(self.log_density, layout, outputs=True), self.in_layout(values, layout)

    def _note_values(self, run: Run) -> None:
        """Keeps the terms and variables at the fixed point. Saved files hold their sums, so it must never move."""
        self.terms = [
            TermAtProbe(kind, site, line, value.detach(), run.tracer.view(value), data_names(run.tracer, value))
            for kind, site, line, value, *_ in run.terms
            if kind is not TermKind.CONDITION
        ]
        self.recorded = {name: each.value.detach() for name, each in run.variables.items()}
        self._has_solver = any(each.is_solver for each in run.tracer.failures)

    def follows_a_solver(self, view: View) -> bool:
        """Whether `view` is computed from the solution of an ODE."""
        calls = needed_calls(self.graph, [view]) if self._has_solver else ()
        return any(call.name == "loop_end" and call.kwargs["conditional"] for call in calls)

    def require_parameters(self) -> None:
        if not self.dim:
            raise ValueError("The model has no free parameters, so there is nothing to fit. Declare one with m.param.")

    def size_of(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.shapes[name]) for name in names)

    @functools.cached_property
    def work(self) -> Work:
        """The cost of the density and its gradient, if every row of the data is visited."""
        return measure(needed_calls(self.graph, self.log_density.views), {})

    def work_for(self, engine: str) -> Work:
        """The cost on that engine. Least squares are condensed, unless the batched engine gives a product to BLAS."""
        return self.work if engine == "batched" and self.work.matrix_elements else self._condensed_work

    @functools.cached_property
    def _condensed_work(self) -> Work:
        calls = needed_calls(self.graph, self.log_density.views)
        if any(call.name == "pow" and math.prod(call.results[0].shape) >= _MANY_SQUARES for call in calls):
            with contextlib.suppress(CannotFuse, TooLong), torch_settings(self.dtype):
                return measure(calls, shortened_lengths(self.graph, self.log_density))
        return self.work

    @functools.cached_property
    def obstacle(self) -> str | None:
        """The first operation that is known, before compiling, to keep the model from fusing."""
        calls = needed_calls(self.graph, [*self.log_density.views, *self.views.values()])
        return next((call.name for call in calls if call.name not in LOWERINGS or call.is_complex), None)

    def _gradients(self, tracer: Tracer, total: Tensor) -> list[Tensor]:
        try:
            return tracer.gradients(total)
        except RuntimeError as error:
            message = f"torch cannot differentiate the model: {error}"
            raise ValueError(located(message, self.bound.line)) from error

    def _discover(self) -> Graph:
        """The first run checks the data and finds the parameters."""
        total = 0

        def coordinates(name: str, shape: Shape) -> Tensor:
            nonlocal total
            total += math.prod(shape)
            if total > MAX_PARAMETERS:
                raise error_here(
                    f"Parameter {name!r} brings the model to {total:,} values, and the limit is {MAX_PARAMETERS:,}."
                )
            return probe(shape, total * 0.381966)

        run = self.bound.run(_reader(coordinates))
        check_predictors(run.tracer, run.terms, self.bound.entries)
        if run.faults:
            raise ValueError(run.faults[0])
        check_crossed_rows(run.tracer, run.terms, self.bound.entries)
        self.dim, self.free_shapes, self.flat = total, run.free_shapes, run.flat
        self.declarations, self.non_negative = run.declarations, run.non_negative
        check_truncations(run, total, self.run_at)
        self.coords = run.dimensions.coords
        self.factored, self.usage = run.factored, data_usage(run)
        self.compared, self.indexed, self.spares = run.codes.compared, run.codes.indexed, run.spares
        self.shapes = {name: tuple(variable.value.shape) for name, variable in run.variables.items()}
        self.varying = [name for name, shape in run.free_shapes.items() if self.shapes.get(name) == tuple(shape)]
        self.dims = {name: variable.dims for name, variable in run.variables.items()}
        self._dtypes = {name: variable.value.dtype for name, variable in run.variables.items()}
        return run.tracer.graph

    def run_at(
        self, q: Tensor, exact: bool = False, make_model: Callable[[Run], Model] = Model, watch: Operands | None = None
    ) -> Run:
        layout = Layout(self.free_shapes, self.dtype, align=64)
        views = layout.views(layout.pack(q))

        def coordinates(name: str, shape: Shape) -> Tensor:
            if name not in views or views[name].shape != shape:
                raise error_here(_UNREPEATABLE)
            return views[name]

        return self.bound.run(_reader(coordinates), exact, make_model, watch)

    def _check_repeats(self, first: Graph, second: Graph) -> None:
        """Two runs at different points must record the same graph, or the tracer has frozen something."""
        call = first_difference(first, second)
        if call or (len(first.calls), len(first.inputs)) != (len(second.calls), len(second.inputs)):
            raise ValueError(located(_UNREPEATABLE, call.line if call else self.bound.line))

    def values(self, names: Iterable[str], output_space: str = "WORK") -> Signature:
        """The function that writes these parameters and recorded quantities, one after another."""
        return Signature([self.views[name] for name in names], output_space=output_space)

    def split(self, rows: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """What the function from `values(names)` wrote in the last axis of `rows`, by name."""
        shapes = {name: self.shapes[name] for name in names}
        views = Layout(shapes, self.dtype, self.dtype.itemsize).views(rows)
        return {
            name: view if self._dtypes[name].is_floating_point else view.to(self._dtypes[name])
            for name, view in views.items()
        }

    def in_layout(self, signature: Signature, layout: Layout, outputs: bool = False) -> Signature:
        """The same function on a padded buffer. With `outputs`, it writes a gradient into another like it."""
        blocks = Blocks([offset // self.dtype.itemsize for offset in layout.offsets.values()], layout.size)
        return dataclasses.replace(signature, input_blocks=blocks, output_blocks=blocks if outputs else None)

    def inverse(self) -> tuple[Signature, Graph]:
        """A function from the parameters' values, one after another, to their unconstrained coordinates.

        The parameters in `factored` are given by their Cholesky factors.
        """
        outputs: list[View] = []

        def read(tracer: Tracer, parameter: str, shape: Shape, transform: Transform) -> Reading:
            with untraced():
                point = transform.forward(probe(shape, 0.5))[0]
                given = tracer.input(
                    torch.eye(point.shape[-1]).expand_as(point) if transform.factored else point,
                    Origin("parameter", parameter),
                )
            free = transform.inverse(given)
            with untraced():
                outputs.append(tracer.view(free))
            return Reading(given @ given.mT if transform.factored else given)

        with torch_settings(self.dtype):
            graph = self.bound.run(read).tracer.graph
        return Signature(outputs), graph


_UNREPEATABLE = (
    "The model does something different each time it runs, so it cannot be compiled. It may draw random numbers, "
    "keep state between calls, or branch on a parameter's value. Make it a function of its parameters and data alone."
)
