"""Functions that build, reorder or reduce containers. Those that only move elements add nothing to the graph."""

import math
from collections.abc import Callable

import numpy as np
import torch

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.scalars import LOG_ADD_EXP, LOG_SUM_EXP, ROOT, SQUARE
from cobnut._stan.functions.use import PROBABILITY, Builtin, Use, joined, table, with_core
from cobnut._stan.machine.machine import flattened
from cobnut._stan.machine.places import Place
from cobnut._stan.machine.variables import Variable
from cobnut._stan.value_types import MATRIX, ROW_VECTOR, VECTOR, Type

_PRODUCT = Op(lambda x: x.prod(-1), "(n)->()", padding=(1,))
_LARGEST = Op(lambda x: x.amax(-1), "(n)->()", padding=(-math.inf,), in_numpy=lambda x: x.max(-1))
_LEAST = Op(lambda x: x.amin(-1), "(n)->()", padding=(math.inf,), in_numpy=lambda x: x.min(-1))
_LARGER, _SMALLER = Op(torch.maximum, in_numpy=np.maximum), Op(torch.minimum, in_numpy=np.minimum)
_SORTED = Op(lambda x: x.sort(-1).values, "(n)->(n)")
_MAGNITUDE = ops.arithmetic(abs)


def indexed(use: Use, array: Array, *indices: Array) -> Array:
    return Place.of(Variable(array, use.machine.lanes)).indexed(use.machine, indices).load(use.machine)


def as_matrix(array: Array, type_: Type) -> Array:
    return array[:, :, None] if type_ == VECTOR else array[:, None] if type_ == ROW_VECTOR else array


def _by_columns(use: Use, array: Array) -> Array:
    """Flat. A matrix goes by columns, and an array by rows."""
    return flattened(array.swapaxes(1, 2) if use.types[0] == MATRIX else array)


def _extreme(of_all: Op, of_two: Op, of_none: float) -> Builtin:
    def extreme(use: Use, first: Array, second: Array | None = None) -> Array:
        if second is not None:
            return use(of_two, first, second)
        if not first.size and use.types[0].base == "int":
            raise use.machine.error(f"{use.name} cannot take an empty array of integers. Check its size first.")
        return use(of_all, flattened(first)) if first.size else number(of_none)

    return extreme


def _mean(use: Use, x: Array) -> Array:
    if not x.size:
        raise use.machine.error(f"{use.name} cannot take an empty container. Check its size first.")
    return use(ops.DIVIDE, use.total(x), number(x[0].size))


def _variance(use: Use, x: Array) -> Array:
    squares = use.total(use(SQUARE, use(ops.SUBTRACT, x, _mean(use, x))))
    return use(ops.DIVIDE, squares, number(max(x[0].size - 1, 1)))


def _log_sum_exp(use: Use, *args: Array) -> Array:
    return use.elementwise(LOG_ADD_EXP, *args) if args[1:] else use(LOG_SUM_EXP, flattened(args[0]))


def log_softmax(use: Use, x: Array) -> Array:
    return use(ops.SUBTRACT, x, use(LOG_SUM_EXP, x))


softmax = with_core("(n)->(n)", lambda x: x.softmax(-1), padding=(-math.inf,))


def _quantile(use: Use, x: Array, levels: Array) -> Array:
    """Type 7 of Hyndman and Fan (1996)."""
    use.within("the probability", use.machine.known(levels, "The probability of a quantile"), PROBABILITY)
    place, ordered = levels * (x.shape[1] - 1) + 1, use(_SORTED, x)
    low, high = indexed(use, ordered, np.floor(place)), indexed(use, ordered, np.ceil(place))
    return use(ops.ADD, low, use(ops.MULTIPLY, place % 1, use(ops.SUBTRACT, high, low)))


def _appended(axis: int) -> Builtin:
    def append(use: Use, *parts: Array) -> Array:
        own = ROW_VECTOR if axis == 2 else VECTOR
        if use.name == "append_array" or all(each.is_scalar or each == own for each in use.types):
            arrays, along = [each if each.ndim > 1 else each[:, None] for each in parts], 1
        else:
            arrays, along = list(map(as_matrix, parts, use.types)), axis
        arrays = [each for each in arrays if each.shape[along]] or arrays[:1]
        use.same_size(*(np.moveaxis(each, along, 1)[:, :0] for each in arrays))
        return joined(arrays, along)

    return append


def _repeated(use: Use, x: Array, *sizes: Array) -> Array:
    counts = tuple(map(use.size, sizes))
    use.machine.check_size((len(x), *counts, *x.shape[1:]))
    if use.name == "rep_matrix" and use.types[0] == VECTOR:
        return np.broadcast_to(x[:, :, None], (*x.shape, *counts))
    return np.broadcast_to(x.reshape(len(x), *[1] * len(counts), *x.shape[1:]), (len(x), *counts, *x.shape[1:]))


def _filled(value: Callable[[int], float]) -> Builtin:
    return lambda use, size: _repeated(use, number(value(use.size(size))), size)


def _one_hot(use: Use, size: Array, place: Array) -> Array:
    places = np.arange(1.0, use.size(size) + 1)[None]
    indexed(use, places, place)
    return use(ops.EQUAL, places, place)


def _linspaced(use: Use, size: Array, low: Array, high: Array) -> Array:
    count, low, high = use.size(size), *(use.machine.known(each, f"A bound of {use.name}") for each in (low, high))
    use.at_most("the lower bound", low, high, "at most the upper one")
    steps, low, high = np.arange(count)[None], low[:, None], high[:, None]
    if count < 2:
        return high + steps
    if use.name != "linspaced_int_array":
        return np.where(steps == count - 1, high, low + steps * ((high - low) / (count - 1)))
    # As in Eigen: an even whole step, or each value equally often.
    repeats = np.ceil(count / (high - low + 1))
    return np.where(repeats > 1, low + steps // repeats, low + steps * ((high - low) // (count - 1)))


def _to_matrix(use: Use, x: Array, *sizes: Array) -> Array:
    if not sizes:
        return as_matrix(x, use.types[0])
    rows, columns, *order = map(use.size, sizes)
    if rows * columns != x[0].size:
        raise use.mismatch(x.shape[1:], (rows, columns))
    if order == [0]:
        return _by_columns(use, x).reshape(len(x), rows, columns)
    return _by_columns(use, x).reshape(len(x), columns, rows).swapaxes(1, 2)


def _identity(use: Use, size: Array) -> Array:
    use.machine.check_size((use.size(size),) * 2)
    return np.eye(use.size(size))[None]


CONTAINERS = table(
    ("sum", Use.total),
    ("prod", lambda use, x: use(_PRODUCT, flattened(x))),
    ("min", _extreme(_LEAST, _SMALLER, math.inf)),
    ("max", _extreme(_LARGEST, _LARGER, -math.inf)),
    ("mean", _mean),
    ("variance", _variance),
    ("sd", lambda use, x: use(ROOT, _variance(use, x))),
    ("log_sum_exp", _log_sum_exp),
    ("norm1", lambda use, x: use.total(use(_MAGNITUDE, x))),
    ("norm2", lambda use, x: use(ROOT, use.total(use(SQUARE, x)))),
    ("quantile", _quantile),
    ("cumulative_sum", with_core("(n)->(n)", lambda x: x.cumsum(-1), padding=(0,))),
    ("sort_asc", lambda use, x: use(_SORTED, x)),
    ("sort_desc", lambda use, x: use(_SORTED, x)[:, ::-1]),
    ("sort_indices_asc", with_core("(n)->(n)", lambda x: x.sort(dim=-1, stable=True).indices + 1)),
    ("sort_indices_desc", with_core("(n)->(n)", lambda x: (-x).sort(dim=-1, stable=True).indices + 1)),
    ("rank", lambda use, x, place: use.total(use(ops.LESS, x, indexed(use, x, place)))),
    ("softmax", softmax),
    ("log_softmax", log_softmax),
    ("reverse", lambda _, x: x[:, ::-1]),
    ("transpose", lambda _, x: x.swapaxes(1, -1)),
    ("append_array append_row", _appended(1)),
    ("append_col", _appended(2)),
    ("rep_array rep_vector rep_row_vector rep_matrix", _repeated),
    ("zeros_array zeros_int_array zeros_vector zeros_row_vector", _filled(lambda _: 0)),
    ("ones_array ones_int_array ones_vector ones_row_vector", _filled(lambda _: 1)),
    ("uniform_simplex", _filled(lambda size: 1 / max(size, 1))),
    ("one_hot_array one_hot_int_array one_hot_vector one_hot_row_vector", _one_hot),
    ("linspaced_array linspaced_int_array linspaced_vector linspaced_row_vector", _linspaced),
    ("identity_matrix", _identity),
    ("to_vector to_row_vector to_array_1d", _by_columns),
    ("to_matrix", _to_matrix),
    ("to_array_2d", lambda _, x: x),
)
