"""The specification of expressions: every `op`, with its meaning, its operands, its attribute and its result's kind.

The elementary functions, such as "add" and "exp", are in `functions.py`. The verifier and the printer read both tables.
"""

import string
from typing import Any, NamedTuple

from cobnut._compiler.ir.expr import Axis, Expr, Kind
from cobnut._compiler.ir.functions import FUNCTIONS

REAL, BOOL, INDEX, BUFFER = Kind.REAL, Kind.BOOL, Kind.INDEX, Kind.BUFFER


class Operation(NamedTuple):
    meaning: str
    operands: dict[str, Kind]  # `args`, in order. A last name that starts with * stands for any number of them.
    attribute: dict[str, Any]  # The type of each field. `attr` is None, the only field, or a tuple of the fields.
    gives: Kind | None  # None for a literal, whose value decides.


OPERATIONS: dict[str, Operation] = {
    # Values: one number or truth for each point of the expression's axes.
    "literal": Operation(
        "A REAL number or a BOOL, which the C source spells out.",
        {}, {"value": float | bool}, None,
    ),
    "load": Operation(
        "One element of a buffer. There is an index for each dimension, and it lies within the shape.",
        {"source": BUFFER, "*indices": INDEX}, {}, REAL,
    ),
    "select": Operation(
        "One of two values. Both may be computed.",
        {"condition": BOOL, "if_true": REAL, "if_false": REAL}, {}, REAL,
    ),
    "guard": Operation(
        "x where `keep` holds, and zero elsewhere, so that a zero gradient is not multiplied by an infinity.",
        {"keep": BOOL, "x": REAL}, {}, REAL,
    ),
    "bounded_log1p": Operation(
        "log1p(x), where x is NaN or lies between 0 and 2^bits - 1. `bits` is a literal.",
        {"x": REAL, "bits": REAL}, {}, REAL,
    ),
    "from_index": Operation(
        "An index as a number.",
        {"index": INDEX}, {}, REAL,
    ),
    "within": Operation(
        "Whether low <= index <= high.",
        {"index": INDEX}, {"low": int, "high": int}, BOOL,
    ),

    # Indices: integers, whose least and greatest values are within their `bounds`.
    "axis": Operation(
        "The variable of a parallel loop, from 0 to the axis's extent - 1.",
        {}, {"axis": Axis}, INDEX,
    ),
    "iteration": Operation(
        "The counter of the sequential loop with this number, from 0 to count - 1.",
        {}, {"loop": int, "count": int}, INDEX,
    ),
    "part": Operation(
        "Which of the `count` teams that share a loop this one is. Only the batched engine has it.",
        {}, {"count": int}, INDEX,
    ),
    "affine": Operation(
        "offset + the sum of factor * term. With no terms it is a fixed index.",
        {"*terms": INDEX}, {"factors": tuple[int, ...], "offset": int}, INDEX,
    ),
    "quotient": Operation(
        "An index that is never negative, divided and rounded down.",
        {"index": INDEX}, {"divisor": int}, INDEX,
    ),
    "to_index": Operation(
        "A whole number as an index below `extent`. A negative one counts from the end, and any other is clamped.",
        {"x": REAL}, {"extent": int}, INDEX,
    ),

    # Buffers: arrays of REALs, with a `shape` and no free axes. But for a constant, `attr` is (shape, attribute).
    "constant": Operation(
        "A tensor that the host fills. Constants with equal identities are one buffer.",
        {}, {"identity": object}, BUFFER,
    ),
    "input": Operation(
        "The block of the function's input vector that begins at `start`.",
        {}, {"start": int}, BUFFER,
    ),
    "stored": Operation(
        "The value at each point of the shape's axes.",
        {"value": REAL}, {}, BUFFER,
    ),
    "assembly": Operation(
        "Each piece in its box, in the axes of the box's own shape, and zero elsewhere. The boxes do not overlap.",
        {"*pieces": REAL}, {"boxes": tuple[tuple[range, ...], ...]}, BUFFER,
    ),
    "reduction": Operation(
        "The SUM, PRODUCT or MAXIMUM of the value over all its axes but the `kept` ones, which are the dimensions.",
        {"value": REAL}, {"operation": str, "kept": tuple[Axis, ...]}, BUFFER,
    ),
    "scatter": Operation(
        "For each point of `kept` and each group, the sum of the value over the rows whose key, from data, is that.",
        {"value": REAL, "key": INDEX}, {"rows": Axis, "kept": tuple[Axis, ...]}, BUFFER,
    ),
    "prefix_sum": Operation(
        "The running SUM, PRODUCT or LOG_SUM_EXP, along one dimension, of the value in the shape's axes.",
        {"value": REAL}, {"operation": str, "dim": int}, BUFFER,
    ),
    "routine": Operation(
        "The value in the shape's axes, once the C function name(it, *operands, *sizes) has changed it in place.",
        {"value": REAL, "*operands": BUFFER}, {"name": str, "sizes": tuple[int, ...]}, BUFFER,
    ),
    "external": Operation(
        "A call that torch makes between two kernels. It holds nothing itself: its results are outcomes.",
        {"*operands": BUFFER}, {"name": str, "identity": object}, BUFFER,
    ),
    "recurrence": Operation(
        "A sequential loop, which computes these values as its `Recurrence` says. Its results are finals and outcomes.",
        {"*values": REAL}, {"recurrence": tuple}, BUFFER,
    ),
    "cell": Operation(
        "What a sequential loop carries into an iteration: a whole state, or this element of a tiny one.",
        {}, {"state": int, "element": int}, BUFFER,
    ),
    "final": Operation(
        "What the recurrence's cell in this place holds once the loop has ended.",
        {"recurrence": BUFFER}, {"place": int}, BUFFER,
    ),
    "outcome": Operation(
        "One result of an external call, or one series that a recurrence keeps from every iteration.",
        {"producer": BUFFER}, {"place": int}, BUFFER,
    ),

    # Buffers that appear only in schedules, where explicit writes fill them.
    "output": Operation(
        "The block of the function's output vector that begins at `start`.",
        {}, {"start": int}, BUFFER,
    ),
    "kept": Operation(
        "A costly value that one loop stores, so that a later loop over the same axes can read it.",
        {"value": REAL}, {}, BUFFER,
    ),
    "partial": Operation(
        "A scatter's sum over each chunk or piece of rows. These take the place of the groups, as the last dimension.",
        {"scatter": BUFFER}, {}, BUFFER,
    ),
    "parts": Operation(
        "Each team's share of a reduction, along a new first dimension. Only the batched engine has it.",
        {"total": BUFFER}, {}, BUFFER,
    ),
}  # fmt: skip


def operation_of(op: str) -> Operation | None:
    if op in OPERATIONS or op not in FUNCTIONS:
        return OPERATIONS.get(op)
    function = FUNCTIONS[op]
    fields = [name for _, name, _, _ in string.Formatter().parse(function.template) if name not in (None, "lane")]
    count = fields.count("") or len(set(fields))  # A template either numbers its operands or takes them in turn.
    operands = {f"x{place}": function.takes for place in range(count)}
    return Operation(f"In C, {function.in_c(list(operands), in_loop=True)}.", operands, {}, function.gives)


def attribute_of(node: Expr) -> Any:
    """`attr`, without the shape that a buffer's begins with."""
    return node.attr[1] if node.kind is BUFFER and node.op != "constant" else node.attr
