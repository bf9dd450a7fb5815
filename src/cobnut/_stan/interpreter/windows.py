"""The built-in functions that are indexing, or that measure. They need not read their whole argument."""

import math
from collections.abc import Callable

import numpy as np

from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Shape
from cobnut._stan.machine.places import Index, Span
from cobnut._stan.value_types import ROW_VECTOR, Type


def _span(first: Array | int, count: Array) -> Span:
    return Span(np.atleast_1d(first) + 0.0, first + count - 1)


WINDOWS: dict[str, Callable[..., list[Index]]] = {
    "head": lambda _, count: [_span(1, count)],
    "tail": lambda shape, count: [_span(shape[0] - count + 1, count)],
    "segment": lambda _, first, count: [_span(first, count)],
    "block": lambda _, row, column, rows, columns: [_span(row, rows), _span(column, columns)],
    "sub_col": lambda _, row, column, rows: [_span(row, rows), column],
    "sub_row": lambda _, row, column, columns: [row, _span(column, columns)],
    "col": lambda _, column: [Span(), column],
    "row": lambda _, row: [row],
}
"""The indices, from the container's shape and the other arguments."""

MEASURES: dict[str, Callable[[Shape, Type], Array]] = {
    "dims": lambda shape, _: np.array([shape], np.float64),
    "size": lambda shape, type_: number(shape[0] if type_.array_dims else math.prod(shape)),
    "num_elements": lambda shape, _: number(math.prod(shape)),
    "rows": lambda shape, type_: number(1 if type_ == ROW_VECTOR else shape[0]),
    "cols": lambda shape, type_: number(1 if type_.base == "vector" else shape[-1]),
}
