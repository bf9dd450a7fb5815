"""Runs the generated quantities for many draws at once."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from cobnut._model.programs import Generated
from cobnut._stan.data import KnownValues
from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array
from cobnut._stan.dataflow.graph import Node
from cobnut._stan.declared import Declared, declared_by, run_block
from cobnut._stan.density import merged_checks
from cobnut._stan.interpreter.solvers import Interpreter
from cobnut._stan.machine.machine import Machine, NeedsValues
from cobnut._stan.planning.plan import Plan
from cobnut._stan.planning.values import Values
from cobnut._stan.syntax import nodes as n
from cobnut._support.source_lines import located

_LANES_PER_DATUM = 16  # A rough count of the values that a draw needs on the host, for each of its results.


class StanGenerator:
    """A plan does the work on the device. Where a size or a loop's end is itself drawn, the interpreter does."""

    def __init__(self, program: n.Program, known: KnownValues, with_transformed: bool = False) -> None:
        self._program, self._known, self._plan = program, known, None
        self._blocks = ["transformed parameters"] * with_transformed + ["generated quantities"]
        machine, self._inputs = Machine(leaves_draws_open=True), dict[Node, str]()

        def new_input(declared: Declared) -> Array:
            node = machine.graph.add(ops.INPUT, [], declared.variable.shape, (), machine.site())
            self._inputs[node] = declared.name
            return node.elements()[None]

        interpreter = self._with_parameters(machine, new_input)
        self.parameters = {name: node.shape for node, name in self._inputs.items()}
        outputs = self._declared_only(interpreter)
        self.kinds = {each.name: (each.variable.shape, each.sized.kind == "int") for each in outputs}
        self.row_values = _LANES_PER_DATUM * sum(math.prod(shape) for shape, _ in self.kinds.values())
        try:
            results = {each.name: np.asarray(each.value(interpreter)[0]) for each in self._run(interpreter)}
        except NeedsValues:
            return
        checks = merged_checks(machine.checks)
        self._plan = plan = Plan(machine.graph, [*results.values(), *(each.holds for each in checks)])
        self.parameters = {name: node.shape for node, name in self._inputs.items() if node in plan.nodes}
        self._results = {name: plan.gathers.of(each) for name, each in results.items()}
        self._checks = [(each, plan.gathers.of(each.holds)) for each in checks]
        self.row_values = sum(node.size + sum(arg.size for arg in node.args) for node in plan.nodes)
        self.row_values += sum(each.size for each in results.values())

    def _with_parameters(self, machine: Machine, value_of: Callable[[Declared], Array]) -> Interpreter:
        interpreter = self._known.interpreter(machine)
        interpreter.run_all(self._program.blocks["parameters"])
        for each in declared_by(interpreter, self._program.blocks["parameters"]):
            each.variable.write(machine, None, value_of(each))
        return interpreter

    def _declared_only(self, interpreter: Interpreter) -> list[Declared]:
        scratch = self._known.interpreter(interpreter.machine)
        statements = [each for block in self._blocks for each in self._program.blocks[block]]
        for each in statements:
            if isinstance(each, n.Declaration):
                scratch.declare(each)
        return declared_by(scratch, statements)

    def _run(self, interpreter: Interpreter) -> list[Declared]:
        machine, blocks = interpreter.machine, self._program.blocks
        mark, transformed = machine.mark(), run_block(interpreter, blocks["transformed parameters"])
        if len(self._blocks) == 1:  # The draws have passed these checks.
            machine.undo(mark)
            transformed = []
        return transformed + run_block(interpreter, blocks["generated quantities"])

    def __call__(
        self, parameters: Mapping[str, Tensor], count: int, device: torch.device, solve: Callable[..., Tensor]
    ) -> Generated:
        if not self._plan:
            return self._on_host(parameters, count)
        values = Values(lambda node: parameters[self._inputs[node]], (count,), device, solve)
        self._plan.run(values)
        results = {name: each.expanded(values, self.kinds[name][0]) for name, each in self._results.items()}
        failures = {
            located(check.message, check.site.position and check.site.position.as_line()): (
                gather.expanded(values, gather.shape) == 0
            ).any(1)
            for check, gather in self._checks
        }
        return Generated(results, failures)

    def _on_host(self, parameters: Mapping[str, Tensor], count: int) -> Generated:
        machine = Machine(draws=count)
        with np.errstate(all="ignore"):
            interpreter = self._with_parameters(machine, lambda each: parameters[each.name].double().numpy(force=True))
            results = {each.name: torch.tensor(np.array(each.value(interpreter))) for each in self._run(interpreter)}
        failures = {}
        if machine.failures:
            failed = failures[str(machine.failures[0].error)] = torch.zeros(count, dtype=torch.bool)
            failed[np.concatenate([each.lanes.within(machine.root) for each in machine.failures])] = True
        return Generated({name: each.expand(count, *each.shape[1:]) for name, each in results.items()}, failures)
