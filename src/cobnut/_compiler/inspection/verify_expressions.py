"""The rules of expressions: the table of operations, then what the table's sentences promise."""

import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cobnut._compiler.build.array import Array
from cobnut._compiler.build.recurrences import Recurrence
from cobnut._compiler.inspection.print_expressions import outline
from cobnut._compiler.inspection.rules import require, showing
from cobnut._compiler.ir.expr import Axis, Expr, Kind, contents, in_register, walk
from cobnut._compiler.ir.graph import Call
from cobnut._compiler.ir.operations import Operation, attribute_of, operation_of
from cobnut._compiler.ir.positions import axes_of
from cobnut._compiler.ir.substitute import pieces_of
from cobnut._compiler.schedule.steps import IDENTITY


class ExpressionVerifier:
    """Checks each expression once, however many passes it survives."""

    def __init__(self) -> None:
        self._verified: set[Expr] = set()
        self._operations: dict[str, Operation | None] = {}

    def verify(self, roots: Iterable[Expr]) -> None:
        with showing(lambda: outline(node)):
            for node in walk(roots, lambda each: each not in self._verified):
                if node not in self._verified:
                    self._verify_node(node)
                    self._verified.add(node)

    def verify_rewrite(self, before: Sequence[Expr], after: Sequence[Expr]) -> None:
        self.verify([*before, *after])
        require(all(each.kind is Kind.REAL for each in after), "A rewrite must give REAL values.")
        require(_loops(after) <= _loops(before), "A rewrite must not move a value into a sequential loop.")

    def verify_call(self, call: Call, arrays: Sequence[Array]) -> None:
        with showing(lambda: f"In the lowering of {call.name!r}."):
            shapes = [value.shape for value in call.results]
            require([array.shape for array in arrays] == shapes, "A lowering must return the shapes that torch does.")
            self._verify_arrays(arrays)

    def verify_outputs(self, arrays: Sequence[Array]) -> None:
        self._verify_arrays(arrays)
        require(not _loops(array.element for array in arrays), "An output must lie outside every sequential loop.")

    def _verify_arrays(self, arrays: Sequence[Array]) -> None:
        self.verify(array.element for array in arrays)
        for array in arrays:
            require(array.element.kind in (Kind.REAL, Kind.BOOL), "An array's element must be REAL or BOOL.")
            _require_bound(array.element, array.axes)

    def _verify_node(self, node: Expr) -> None:
        if node.op not in self._operations:
            self._operations[node.op] = operation_of(node.op)
        operation = self._operations[node.op]
        require(operation, "An op must have a row in operations.py or functions.py.")
        assert operation is not None
        _verify_signature(node, operation)
        if node.op in _RULES:
            _RULES[node.op](node)
        _verify_dependencies(node)
        if node.kind is Kind.INDEX:
            low, high = _implied_bounds(node)
            require(node.bounds[0] <= low and high <= node.bounds[1], "An index's bounds must hold all its values.")


def _loops(nodes: Iterable[Expr]) -> frozenset[int]:
    return frozenset().union(*(node.loops for node in nodes))


def _verify_signature(node: Expr, operation: Operation) -> None:
    kinds = list(operation.operands.values())
    if any(name.startswith("*") for name in operation.operands):
        kinds = kinds[:-1] + kinds[-1:] * (len(node.args) - len(kinds) + 1)
    require([arg.kind for arg in node.args] == kinds, "The operands must have the number and kinds in the op's row.")
    gives = operation.gives or (Kind.BOOL if isinstance(node.attr, bool) else Kind.REAL)
    require(node.kind is gives, "The result must have the kind in the op's row.")
    if node.kind is Kind.BUFFER and node.op != "constant":
        is_pair = isinstance(node.attr, tuple) and len(node.attr) == 2
        require(is_pair and node.attr[0] == node.shape, "A buffer's attr must be its shape and its attribute.")
    types, attribute = list(operation.attribute.values()), attribute_of(node)
    if len(types) > 1:
        fits = type(attribute) is tuple and len(attribute) == len(types) and all(map(_has_type, attribute, types))
    else:
        fits = _has_type(attribute, types[0]) if types else attribute is None
    require(fits, "The attribute must have the fields in the op's row.")


def _has_type(item: Any, expected: Any) -> bool:
    if typing.get_origin(expected) is tuple:
        return type(item) is tuple and all(_has_type(each, typing.get_args(expected)[0]) for each in item)
    return isinstance(item, expected)


def _verify_dependencies(node: Expr) -> None:
    """`axes`, `varies` and `loops` decide what moves out of a loop or to the host, so they must say all."""
    axes = frozenset().union(*(arg.axes for arg in node.args))
    varies, loops = any(arg.varies for arg in node.args), _loops(node.args)
    if node.kind is Kind.BUFFER:
        axes, varies = frozenset(), node.op != "constant"
    match node.op:
        case "axis":
            axes = frozenset([node.attr])
        case "part":
            varies = True
        case "iteration":
            varies, loops = True, frozenset([node.attr[0]])
        case "cell":
            require(len(node.loops) == 1, "A cell must belong to one sequential loop.")
            loops = node.loops
        case "recurrence":
            loops -= attribute_of(node).own_loops
    require(node.axes == axes, "An expression's axes must be those that are free in it.")
    require(node.varies == varies, "An expression must vary exactly if it depends on an input or a loop.")
    require(node.loops == loops, "An expression's loops must be those whose iteration or cells it reads.")


def _implied_bounds(index: Expr) -> tuple[int, int]:
    match index.op:
        case "affine":
            factors, offset = index.attr
            ends = [[factor * end for end in arg.bounds] for arg, factor in zip(index.args, factors, strict=True)]
            return offset + sum(map(min, ends)), offset + sum(map(max, ends))
        case "quotient":
            low, high = index.args[0].bounds
            return low // index.attr, high // index.attr
        case "axis":
            return 0, index.attr.extent - 1
        case "iteration":
            return 0, index.attr[1] - 1
    return 0, index.attr - 1  # Of "to_index" and "part".


def is_below(index: Expr, extent: int) -> bool:
    """Whether 0 <= index < extent, whatever values its variables take."""
    if index.bounds[0] >= 0 and index.bounds[1] < extent:
        return True
    # The bounds of a remainder, i - n * (i // n), treat its two terms as unrelated. So every value is computed.
    nodes = list(walk([index], lambda node: node.op in ("affine", "quotient")))
    variables = [node for node in nodes if node.op not in ("affine", "quotient")]
    grids = np.ix_(*(range(node.bounds[0], node.bounds[1] + 1) for node in variables))
    values: dict[Expr, Any] = dict(zip(variables, grids, strict=True))
    for node in nodes:
        if node.op == "quotient":
            values[node] = values[node.args[0]] // node.attr
        elif node.op == "affine":
            factors, offset = node.attr
            values[node] = offset + sum(values[arg] * factor for arg, factor in zip(node.args, factors, strict=True))
    return bool(np.all((values[index] >= 0) & (values[index] < extent)))


def verify_indices(indices: Sequence[Expr], shape: Sequence[int]) -> None:
    require(len(indices) == len(shape), "A buffer must have an index for each dimension.")
    require(all(map(is_below, indices, shape)), "An index must lie within its buffer's shape.")


def _require_bound(value: Expr, axes: Iterable[Axis]) -> None:
    require(value.axes.issubset(axes), "Each axis of a value must be bound by the array or buffer that holds it.")


def _require_shape(node: Expr, shape: Iterable[int]) -> None:
    require(node.shape == tuple(shape), "A buffer's shape must be that of its contents.")


def _load(node: Expr) -> None:
    source, *indices = node.args
    require(source.op not in ("recurrence", "external", "output"), "A load must read a buffer that holds values.")
    verify_indices(indices, source.shape)


def _affine(node: Expr) -> None:
    require(len(node.attr[0]) == len(node.args), "An affine index must have a factor for each term.")


def _quotient(node: Expr) -> None:
    # C's division rounds towards zero.
    require(node.attr > 0 and node.args[0].bounds[0] >= 0, "A quotient must not involve a negative number.")


def _bounded_log1p(node: Expr) -> None:
    require(node.args[1].op == "literal", "The bound of a logarithm must be a literal.")


def _stored(node: Expr) -> None:
    _require_bound(node.args[0], axes_of(node.shape))


def _prefix_sum(node: Expr) -> None:
    operation, dim = attribute_of(node)
    require(operation in ("SUM", "PRODUCT", "LOG_SUM_EXP"), "A prefix sum's operation must be one that C has.")
    require(0 <= dim < len(node.shape), "A prefix sum must run along one of its dimensions.")
    _stored(node)


def _assembly(node: Expr) -> None:
    require(len(attribute_of(node)) == len(node.args), "An assembly must have a box for each piece.")
    is_taken = np.zeros(node.shape, dtype=bool)
    for piece in pieces_of(node):
        spans = zip(piece.box, node.shape, strict=False)
        is_inside = all(span and 0 <= span[0] <= span[-1] < extent for span, extent in spans)
        require(is_inside and len(piece.box) == len(node.shape), "A box must lie within its assembly.")
        place = tuple(slice(span.start, span.stop, span.step) for span in piece.box)
        require(not is_taken[place].any(), "An assembly's boxes must not overlap.")
        is_taken[place] = True
        _require_bound(piece.value, piece.axes)


def _reduction(node: Expr) -> None:
    operation, kept = attribute_of(node)
    require(operation in IDENTITY, "A reduction's operation must be one that C has.")
    require(set(kept) < node.args[0].axes, "A reduction must keep some of its value's axes or none, but not all.")
    _require_shape(node, (axis.extent for axis in kept))


def _scatter(node: Expr) -> None:
    (rows, kept), (value, key) = attribute_of(node), node.args
    require(key.axes <= {rows} and not key.varies, "A scatter's key must depend on the data of its rows alone.")
    _require_bound(value, [rows, *kept])
    _require_shape(node, [*(axis.extent for axis in kept), *node.shape[-1:]])
    verify_indices([key], node.shape[-1:])


def _recurrence(node: Expr) -> None:
    loop = attribute_of(node)
    require(isinstance(loop, Recurrence) and loop.iteration.op == "iteration", "A recurrence must have an iteration.")
    require(node.args == loop.values, "A recurrence's operands must be all the values that it computes.")
    own = loop.iteration.loops
    updates = [(each.cell, value) for each in loop.carried for value in (each.first, each.next)]
    for cell, value in [*updates, *loop.restored]:
        require(cell.op == "cell" and cell.loops == own, "A recurrence must set only its own loop's cells.")
        _require_bound(value, axes_of(cell.shape))
    require(
        own.isdisjoint(_loops(each.first for each in loop.carried)), "A first value must come from outside its loop."
    )
    for item in loop.series:
        _require_bound(item.element, item.axes)
    if loop.conditional:
        require(loop.carried and in_register(loop.carried[0].cell), "A loop's condition must be a scalar cell.")


def _final(node: Expr) -> None:
    (producer,), place = node.args, attribute_of(node)
    carried = attribute_of(producer).carried if producer.op == "recurrence" else ()
    require(0 <= place < len(carried), "A final must be that of a recurrence's cell.")
    _require_shape(node, carried[place].cell.shape)


def _outcome(node: Expr) -> None:
    require(node.args[0].op in ("recurrence", "external"), "An outcome must be that of a recurrence or an external.")


_RULES: dict[str, Callable[[Expr], None]] = {
    "load": _load,
    "affine": _affine,
    "quotient": _quotient,
    "bounded_log1p": _bounded_log1p,
    "constant": lambda node: _require_shape(node, contents(node).shape),
    "stored": _stored,
    "routine": _stored,
    "prefix_sum": _prefix_sum,
    "assembly": _assembly,
    "reduction": _reduction,
    "scatter": _scatter,
    "recurrence": _recurrence,
    "external": lambda node: require(not node.loops, "Torch cannot be called from within a sequential loop."),
    "final": _final,
    "outcome": _outcome,
}
