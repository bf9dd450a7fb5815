"""A program's log density on some data, as a plan that fills a model's `Run`."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._model.checks.truncation import Declaration, writes_to
from cobnut._model.run import Run, Variable
from cobnut._model.terms import Term, TermKind
from cobnut._stan.data import KnownValues
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, bits, compact, has_boxes, is_box
from cobnut._stan.dataflow.graph import Node
from cobnut._stan.declared import Declared, declared_by, run_block
from cobnut._stan.functions.transforms import transform_of
from cobnut._stan.functions.use import POSITIVE, Use
from cobnut._stan.interpreter.solvers import Interpreter
from cobnut._stan.machine.machine import Check, Machine
from cobnut._stan.planning.gathers import Gather
from cobnut._stan.planning.plan import Plan
from cobnut._stan.planning.sums import Addends
from cobnut._stan.planning.values import Values
from cobnut._stan.priors import outcomes_in, take_priors
from cobnut._stan.syntax import nodes as n
from cobnut._support.source_lines import Line, at_line
from cobnut.distributions._base.support import log_density

_KINDS = {"target": TermKind.ADDED, "jacobian": TermKind.JACOBIAN}
_NOT_EMPTY = ("simplex", "unit_vector", "sum_to_zero_vector", "sum_to_zero_matrix", "_stochastic_matrix")


class _Parameter(NamedTuple):
    declared: Declared
    bounds: dict[str, Array]
    jacobian: Node  # For `target()`, which includes it.


class _Sum(NamedTuple):
    kind: TermKind
    line: Line | None
    gather: Gather
    weights: Array | None


class StanDensity:
    def __init__(self, program: n.Program, known: KnownValues) -> None:
        machine = Machine()
        interpreter, graph = known.interpreter(machine), machine.graph
        self._parameters: dict[Node, _Parameter] = {}
        for declaration in program.blocks["parameters"]:
            interpreter.run_all([declaration])
            for each in declared_by(interpreter, [declaration]):
                self._add_parameter(interpreter, each)
        declared_terms = len(machine.terms)
        kept = [
            (each, each.value(interpreter)[0])
            for each in run_block(interpreter, program.blocks["transformed parameters"])
        ]
        interpreter.run_block(program.blocks["model"])
        terms = machine.terms[declared_terms:]
        addends = {
            total: Addends(graph, [(each.values, each.times) for each in terms if each.total == total])
            for total in _KINDS
        }
        priors = take_priors(graph, addends["target"], list(self._parameters))
        outcomes = outcomes_in(graph)
        self._flat = [
            each.declared.name
            for node, each in self._parameters.items()
            if node not in outcomes and _is_unbounded(each)
        ]
        elements = {total: each.elements() for total, each in addends.items()}
        checks = merged_checks(machine.checks)
        results = [
            *(each for each, _ in elements.values()),
            *(each.holds for each in checks),
            *(value for _, value in kept),
        ]
        results += [arg for each in priors.values() for arg in each.args]
        self._plan = plan = Plan(graph, results, list(self._parameters))
        self._constant = sum(each.constant for each in addends.values())
        self._sums = [each for total, pair in elements.items() for each in self._sums_of(_KINDS[total], *pair)]
        self._checks = [(each, plan.gathers.of(part)) for each in checks for _, part, _ in plan.by_node(each.holds)]
        self._kept = [(each, plan.gathers.of(np.asarray(value))) for each, value in kept]
        self._priors = {
            node: (each, list(map(plan.gathers.of, each.args, each.ranks))) for node, each in priors.items()
        }

    def _add_parameter(self, interpreter: Interpreter, declared: Declared) -> None:
        machine, bounds, shape = interpreter.machine, declared.bounds(interpreter), declared.variable.shape
        machine.at(declared.declaration, declared.name)
        use, kind, own = Use(machine, ""), declared.sized.kind, shape[len(shape) - len(declared.sized.sizes) :]
        if (kind.endswith(_NOT_EMPTY) and 0 in own) or (kind == "cholesky_factor_cov" and shape[-2] < shape[-1]):
            raise machine.error(f"A {kind} cannot have size {list(own)}. Check the data that give its size.")
        if math.prod(shape) and bounds.keys() == {"lower", "upper"}:
            use.require(
                use(ops.LESS, bounds["lower"], bounds["upper"]),
                f"The lower bound of {declared.name}",
                "below the upper one",
            )
        if math.prod(shape) and "multiplier" in bounds:
            use.within(f"The multiplier of {declared.name}", bounds["multiplier"], POSITIVE)
        bounds = {name: compact(np.asarray(each[0])) for name, each in bounds.items()}
        node = machine.graph.add(ops.INPUT, list(bounds.values()), shape, (), machine.site())
        declared.variable.write(machine, None, node.elements()[None])
        jacobian = machine.graph.add(ops.INPUT, [], (), (), machine.site())
        machine.add_term("jacobian", jacobian.elements()[None])
        self._parameters[node] = _Parameter(declared, bounds, jacobian)

    def _sums_of(self, kind: TermKind, elements: Array, weights: Array) -> list[_Sum]:
        found = []
        for node, part, own in self._plan.by_node(elements, weights):
            line = node.site.position and node.site.position.as_line()
            found.append(_Sum(kind, line, self._plan.gathers.of(part), None if (own == 1).all() else compact(own)))
        return found

    def run(self, run: Run) -> None:
        jacobians: dict[Node, Tensor] = {}
        logs: dict[Node, tuple[Tensor, ...]] = {}

        def read(node: Node, *bounds: Tensor) -> Tensor:
            if node in jacobians:
                return jacobians[node]
            parameter = self._parameters[node]
            with at_line(parameter.declared.declaration.position.as_line()):
                value, jacobian, logs[node] = _declare(run, parameter, bounds)
            jacobians[parameter.jacobian] = torch.zeros(()) if jacobian is None else jacobian.sum()
            return value

        values = Values(read)
        self._plan.run(values)
        for node, (prior, args) in self._priors.items():
            name, value = self._parameters[node].declared.name, values.tensors[node]
            with at_line(prior.position and prior.position.as_line()):
                distribution = prior.make(value, *(ops.as_real(each(values)) for each in args))
                run.add_term(TermKind.PRIOR, name, log_density(distribution, value, logs[node]))
            run.declarations[name] = run.declarations[name]._replace(prior=distribution, writes=writes_to(distribution))
        for kind, line, gather, weights in self._sums:
            with at_line(line):
                terms = ops.as_real(gather(values))
                run.add_term(kind, "", terms if weights is None else terms * values.constant(weights))
        run.add_term(TermKind.ADDED, "", torch.tensor(self._constant))
        run.flat += self._flat
        for check, gather in self._checks:
            holds = found if (found := gather(values)).dtype == torch.bool else found != 0
            line = check.site.position and check.site.position.as_line()
            value = torch.where(holds.all(), 0.0, -torch.inf)
            run.terms.append(Term(TermKind.CONDITION, "", line, value, holds.all(), check.message.removesuffix(".")))
        for declared, gather in self._kept:
            _keep(run, declared, gather.expanded(values, declared.variable.shape))


def _declare(
    run: Run, parameter: _Parameter, tensors: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...]]:
    """As `Model.param` does, but with Stan's transform."""
    declared, name, shape = parameter.declared, parameter.declared.name, parameter.declared.variable.shape
    bounds: dict[str, Tensor | float] = {
        side: array.item() if array.size == 1 and not has_boxes(array) else ops.as_real(tensor)
        for (side, array), tensor in zip(parameter.bounds.items(), tensors, strict=True)
    }
    kind = declared.sized.kind if math.prod(shape) else "real"
    transform = transform_of(kind, shape, bounds)
    run.declare("Parameter", name)
    run.free_shapes[name], run.declarations[name] = transform.free_shape(shape), Declaration(None, transform, shape)
    if kind == "unit_vector":
        run.auxiliary.add(name)
    if transform.factored:
        run.factored.add(name)
    if (isinstance(low := bounds.get("lower"), float) and low >= 0) or kind in ("simplex", "positive_ordered"):
        run.non_negative.add(name)
    if bounds or kind not in ("real", "vector", "row_vector", "matrix"):
        run.narrowed.add(name)
    value, jacobian, logs = run.read(run.tracer, name, run.free_shapes[name], transform)
    _keep(run, declared, value)
    if jacobian is not None:
        run.add_term(TermKind.JACOBIAN, name, jacobian)
    return value, jacobian, logs


def _is_unbounded(parameter: _Parameter) -> bool:
    is_plain = parameter.declared.sized.kind in (
        "real",
        "vector",
        "row_vector",
        "matrix",
        "ordered",
        "positive_ordered",
    )
    return is_plain and parameter.bounds.keys() != {"lower", "upper"}


def _keep(run: Run, declared: Declared, value: Tensor) -> None:
    run.variables[declared.name] = Variable(value, (None,) * value.dim())


def merged_checks(checks: list[Check]) -> list[Check]:
    """One for each place in the program, with each condition once."""
    groups = defaultdict[Hashable, list[Check]](list)
    for each in checks:
        groups[each.site.key].append(each)
    conditions = (np.concatenate([each.holds[is_box(each.holds)] for each in group]) for group in groups.values())
    return [
        group[0]._replace(holds=np.unique(bits(each)).view(np.float64))
        for group, each in zip(groups.values(), conditions, strict=True)
    ]
