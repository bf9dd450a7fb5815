"""What a model's code does with numbers: where it takes them out of torch, and where it indexes with them."""

import dis
import sys
from collections import Counter
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cobnut._compiler.ir.graph import leaves
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.index_checks import PLACE_OF_INDEX
from cobnut._model.origins import data_names
from cobnut._support.source_lines import Line, is_users
from cobnut._support.torch_internals import as_array

READERS = {"tolist", "numpy", "array", "dlpack", "item", "int", "index", "float"}
"""The methods that take values out of torch, if their result is no tensor. Names lack their underscores."""


class Place(NamedTuple):
    """One call or comparison in the model's code, or one axis of an indexing expression."""

    code: CodeType
    offset: int
    axis: int
    line: Line
    is_window: bool

    @classmethod
    def here(cls, axis: int = 0, is_window: bool = False) -> "Place":
        frame = sys._getframe()
        while frame.f_back and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return cls(frame.f_code, frame.f_lasti, axis, Line(frame.f_code.co_filename, frame.f_lineno), is_window)

    def is_subscript(self) -> bool:
        return dis.opname[self.code.co_code[self.offset]].endswith("_SUBSCR")

    def spells_out(self, values: Counter[float]) -> bool:
        """Whether they are all written within the expression, as the 2 is in `X[:, 2]`."""
        spans = [(each, _span(each)) for each in dis.get_instructions(self.code)]
        start, end = [span for each, span in spans if each.offset <= self.offset][-1]
        literals = leaves([each.argval for each, at in spans if each.opname == "LOAD_CONST" and start <= at[0] < end])
        return all(each in literals for each in values)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def indices_of(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The index for each axis, if the function of that name takes any."""
    if (place := PLACE_OF_INDEX.get(name)) is None:
        return ()
    index = args[place] if place < len(args) else kwargs.get("index", kwargs.get("indices", kwargs.get("input")))
    return index if type(index) is tuple else (index,)


def numbers_in(item: Any) -> np.ndarray:
    """The numbers of a tensor, an array or a scalar. A mask, or anything else, has none."""
    if isinstance(item, Tensor):
        item = as_array(item)
    is_numeric = isinstance(item, int | float | np.number | np.ndarray) and np.asarray(item).dtype.kind in "iuf"
    return np.asarray(item) if is_numeric else np.empty(0)


def counted(numbers: np.ndarray) -> Counter[float]:
    return Counter(numbers.ravel().tolist())


def numbers_from_outside(tracer: Tracer, item: Any) -> np.ndarray:
    """The fixed numbers in `item` that torch did not compute from the data, in one vector."""

    def is_from_outside(each: Any) -> bool:
        return not (isinstance(each, Tensor) and (tracer.is_traced(each) or data_names(tracer, each)))

    return np.concatenate([np.empty(0), *(numbers_in(each).ravel() for each in filter(is_from_outside, leaves(item)))])


def less_one(values: Counter[float]) -> Counter[float]:
    return Counter({value - 1: count for value, count in values.items()})
