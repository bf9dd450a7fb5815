"""A traced graph as text, one call a line."""

from collections.abc import Sequence
from typing import Any

from cobnut._compiler.inspection.print_expressions import contents_text, with_shape
from cobnut._compiler.ir.graph import Call, Constant, Graph, Value, View, needed_calls
from cobnut._compiler.ir.positions import row_major


def graph_text(graph: Graph, outputs: Sequence[View]) -> str:
    """The calls that the outputs need, each under the user's line that made it."""
    printer, heading = _GraphPrinter(graph), None
    printer.lines += [f"{printer.declared(value)} = input" for value in graph.inputs]
    for call in needed_calls(graph, outputs):
        if (source := f"# {call.line or 'the backward pass'}") != heading:
            printer.lines.append(heading := source)
        printer.add(call)
    returned = ", ".join(map(printer.argument, outputs))
    return "\n".join([*printer.lines, f"return {returned}"])


def call_text(graph: Graph, call: Call) -> str:
    printer = _GraphPrinter(graph)
    printer.add(call)
    return "\n".join(printer.lines)


class _GraphPrinter:
    def __init__(self, graph: Graph) -> None:
        self.lines: list[str] = []
        values = [*graph.inputs, *(value for call in graph.calls for value in call.results)]
        self._names: dict[Value | Constant, str] = {value: f"t{number}" for number, value in enumerate(values)}
        self._constants = 0

    def add(self, call: Call) -> None:
        keywords = (f"{key}={self.argument(item)}" for key, item in call.kwargs.items())
        arguments = ", ".join([*map(self.argument, call.args), *keywords])
        indent = "    " * len(call.loops)
        self.lines.append(f"{indent}{', '.join(map(self.declared, call.results))} = {call.name}({arguments})")

    def declared(self, value: Value) -> str:
        return with_shape(self._names[value], value.shape)

    def argument(self, item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self.argument, item))}]"
        return self._view(item) if isinstance(item, View) else repr(item)

    def _view(self, view: View) -> str:
        base = view.base
        if isinstance(base, Constant):
            shape = tuple(base.tensor.shape)
            name, strides = self._constant(base), row_major(shape)
        else:
            name, shape, strides = self._names.get(base, "undefined"), base.shape, base.strides
        if (view.shape, view.strides, view.offset) != (shape, strides, 0):
            name = f"view({name}, shape={list(view.shape)}, strides={list(view.strides)}, offset={view.offset})"
        flags = {"complex": view.is_complex, "conj": view.is_conjugate, "neg": view.is_negative}
        return name + "".join(f".{flag}" for flag, is_set in flags.items() if is_set)

    def _constant(self, constant: Constant) -> str:
        if not constant.tensor.dim():
            return contents_text(constant.tensor)
        if constant not in self._names:
            name = self._names[constant] = f"c{self._constants}"
            self._constants += 1
            self.lines.append(f"{with_shape(name, constant.tensor.shape)} = {contents_text(constant.tensor)}")
        return self._names[constant]
