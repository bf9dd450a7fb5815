"""Expressions as text that reads like Python. One that is shared or long is named, and defined once."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.recurrences import Recurrence
from cobnut._compiler.ir.expr import Axis, Expr, Kind, contents, walk
from cobnut._compiler.ir.operations import attribute_of, operation_of
from cobnut._compiler.ir.positions import axes_of
from cobnut._compiler.ir.substitute import pieces_of

_LONGEST = 60  # Characters of an expression that is written where it is used.
_SHOWN = 4  # Elements of a constant.
_LETTERS = "ijklmnpqrs"
_INFIX = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|"}


class _Text(NamedTuple):
    text: str
    needs_brackets: bool = False


def contents_text(tensor: torch.Tensor) -> str:
    first = [f"{each:.6g}" for each in tensor.flatten()[:_SHOWN].tolist()]
    if not tensor.dim():
        return first[0]
    return f"[{', '.join(first)}{', ...' if tensor.numel() > _SHOWN else ''}]"


def with_shape(name: str, shape: Sequence[int]) -> str:
    return f"{name}: {list(shape)}" if shape else name


def outline(node: Expr) -> str:
    """One line that trusts nothing about `node`, for the verifier's messages."""
    operands = ", ".join(f"{arg.kind.name} {arg.op}" for arg in node.args)
    return f"In the {node.kind.name} {node.op}({operands}), with attr {node.attr!r:.200}."


def arrays_text(arrays: Sequence[Array]) -> str:
    printer = ExpressionPrinter([array.element for array in arrays])
    for number, array in enumerate(arrays):
        printer.add(f"result{number}{printer.subscript(array.axes)} = {printer.text(array.element)}")
    return "\n".join(printer.lines)


def rewrite_text(before: Sequence[Expr], after: Sequence[Expr]) -> str:
    printer = ExpressionPrinter([*before, *after])
    for label, nodes in (("before", before), ("after", after)):
        for node in nodes:
            printer.add(f"{label}: {printer.text(node)}")
    return "\n".join(printer.lines)


class ExpressionPrinter:
    """Collects `lines`. Asking for an expression's text first adds the definitions that it needs."""

    def __init__(self, roots: Sequence[Expr], defines_buffers: bool = True) -> None:
        """Without `defines_buffers`, they are only declared, as suits a schedule, whose steps fill them."""
        self.lines: list[str] = []
        self._defines_buffers, self._indent = defines_buffers, ""
        self._texts: dict[Expr, _Text] = {}
        self._axes: dict[Axis, str] = {}
        self._counts: Counter[str] = Counter()
        parents = filter(self._is_opened, walk(roots, self._is_opened))
        self._uses = Counter([*roots, *(arg for node in parents for arg in node.args)])

    def add(self, line: str) -> None:
        self.lines.append(self._indent + line)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Indents the lines within. The values that they name are not known afterwards, though buffers are."""
        self.add(head)
        indent, known = self._indent, len(self._texts)
        self._indent += "    "
        yield
        self._indent = indent
        for node in list(self._texts)[known:]:
            if node.kind is not Kind.BUFFER:
                del self._texts[node]

    def forget(self, nodes: Iterable[Expr]) -> None:
        for node in nodes:
            self._texts.pop(node, None)

    def stand_for(self, node: Expr, other: Expr) -> None:
        self._texts[node] = _Text(self.text(other))

    def axis(self, axis: Axis) -> str:
        """A letter and the extent: i10 and j10 both run from 0 to 9."""
        if axis.extent == 1:
            return "0"
        if axis not in self._axes:
            rounds, place = divmod(sum(each.extent == axis.extent for each in self._axes), len(_LETTERS))
            self._axes[axis] = f"{_LETTERS[place] * (rounds + 1)}{axis.extent}"
        return self._axes[axis]

    def subscript(self, axes: Sequence[Axis]) -> str:
        return f"[{', '.join(map(self.axis, axes))}]" if axes else ""

    def element(self, source: Expr, indices: Sequence[Expr]) -> str:
        return self.text(source) + (f"[{', '.join(map(self.text, indices))}]" if indices else "")

    def text(self, root: Expr) -> str:
        if root not in self._texts:
            for node in walk([root], lambda each: each not in self._texts and self._is_opened(each)):
                # What belongs to a sequential loop within `root` waits to be printed under that loop's head.
                if node not in self._texts and node.loops <= root.loops:
                    self._texts[node] = _Text(self._buffer(node)) if node.kind is Kind.BUFFER else self._value(node)
        return self._texts[root].text

    def _is_opened(self, node: Expr) -> bool:
        return self._defines_buffers or node.kind is not Kind.BUFFER

    def _new_name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def _operand(self, node: Expr) -> str:
        text, needs_brackets = self._texts[node]
        return f"({text})" if needs_brackets else text

    def _value(self, node: Expr) -> _Text:
        formula = self._formula(node)
        is_plain = not node.args or node.op == "load"
        if len(formula.text) <= _LONGEST and (is_plain or self._uses[node] < 2):
            return formula
        name = self._new_name("v")
        self.add(f"{name} = {formula.text}")
        return _Text(name)

    def _formula(self, node: Expr) -> _Text:
        if node.op in _INFIX:
            return _Text(f" {_INFIX[node.op]} ".join(map(self._operand, node.args)), True)
        match node.op:
            case "literal":
                return _Text(repr(node.attr).removesuffix(".0"))
            case "load":
                return _Text(self.element(node.args[0], node.args[1:]))
            case "select":
                return _Text("{1} if {0} else {2}".format(*map(self._operand, node.args)), True)
            case "axis":
                return _Text(self.axis(node.attr))
            case "iteration":
                return _Text(f"step{node.attr[0]}")
            case "part":
                return _Text("part")
            case "quotient":
                return _Text(f"{self._operand(node.args[0])} // {node.attr}", True)
            case "affine":
                return _Text(self._affine(node), bool(node.args))
        return _Text(self._call(node))

    def _affine(self, node: Expr) -> str:
        factors, offset = node.attr
        terms = [
            self._operand(arg) if factor == 1 else f"{factor} * {self._operand(arg)}"
            for arg, factor in zip(node.args, factors, strict=True)
        ]
        return " + ".join([*terms, str(offset)] if offset or not terms else terms).replace("+ -", "- ")

    def _call(self, node: Expr) -> str:
        """Any operation, with the names that the table gives to its attribute's fields."""
        operation, attribute = operation_of(node.op), attribute_of(node)
        names = list(operation.attribute) if operation else []
        fields = zip(names, attribute if len(names) > 1 else [attribute], strict=False)
        keywords = [f"{name}={self._field(item)}" for name, item in fields if name != "identity"]
        return f"{node.op}({', '.join([*map(self.text, node.args), *keywords])})"

    def _field(self, item: Any) -> str:
        if isinstance(item, Axis):
            return self.axis(item)
        return f"[{', '.join(map(self._field, item))}]" if isinstance(item, tuple) else str(item)

    def _buffer(self, node: Expr) -> str:
        """Defines it, and returns its name."""
        if node.op == "constant" and not node.shape:
            return contents_text(contents(node))
        name = self._new_name(node.op)
        declared = with_shape(name, node.shape)
        if node.op == "constant":
            self.add(f"{declared} = {contents_text(contents(node))}")
        elif node.op == "input" or (self._defines_buffers and node.op != "cell"):
            self._define(name, declared, node)
        elif node.shape:
            self.add(declared)
        return name

    def _define(self, name: str, declared: str, node: Expr) -> None:
        attribute = attribute_of(node)
        match node.op:
            case "stored":
                self.add(f"{name}{self.subscript(axes_of(node.shape))} = {self.text(node.args[0])}")
            case "reduction":
                (operation, kept), (value,) = attribute, node.args
                over = ", ".join(map(self.axis, sorted(value.axes - set(kept))))
                self.add(f"{name}{self.subscript(kept)} = {operation} over {over} of {self._operand(value)}")
            case "assembly":
                self.add(f"{declared} = zeros")
                for piece in pieces_of(node):
                    places = ", ".join(map(self._span, piece.box, piece.axes))
                    self.add(f"{name}[{places}] = {self.text(piece.value)}")
            case "recurrence":
                self._recurrence(name, attribute)
            case _:
                self.add(f"{declared} = {self._call(node)}")

    def _span(self, span: range, axis: Axis) -> str:
        if len(span) == 1:
            return str(span.start)
        scaled = self.axis(axis) if span.step == 1 else f"{span.step} * {self.axis(axis)}"
        return f"{scaled} + {span.start}" if span.start else scaled

    def _recurrence(self, name: str, loop: Recurrence) -> None:
        def cell(node: Expr) -> str:
            return self.text(node) + self.subscript(axes_of(node.shape))

        condition = loop.carried[0].cell if loop.conditional else None
        with self.block(f"{name} = {self.loop_head(loop.iteration, loop.reverse, condition)}"):
            for place, each in enumerate(loop.carried):
                first, following = self.text(each.first), self.text(each.next)
                self.add(f"place {place}: {cell(each.cell)} is first {first}, and next {following}")
            for place, item in enumerate(loop.series, len(loop.carried)):
                self.add(f"place {place}: keep {self.text(item.element)}")
            for restored, value in loop.restored:
                self.add(f"restore {cell(restored)} from {self.text(value)}")

    def loop_head(self, iteration: Expr, reverse: bool, condition: Expr | None) -> str:
        steps = f"reversed(range({iteration.attr[1]}))" if reverse else f"range({iteration.attr[1]})"
        return f"for {self.text(iteration)} in {steps}" + (f" while {self.text(condition)}:" if condition else ":")
