"""One call of a built-in function, and the ranges that its arguments must lie in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cobnut._stan.dataflow import ops
from cobnut._stan.dataflow.boxes import Array, compact, has_boxes, is_box, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.machine.machine import Machine, along, flattened
from cobnut._stan.value_types import Type


class Range(NamedTuple):
    words: str
    holds: Op
    is_implied: bool = False  # Whether a parameter that fails it makes the result NaN or infinite anyway.


def _range(words: str, holds: Callable[[Any], Any], is_implied: bool = False) -> Range:
    return Range(words, ops.arithmetic(holds), is_implied)


A_NUMBER = _range("a number", lambda x: x == x, is_implied=True)
FINITE = _range("finite", lambda x: abs(x) < math.inf, is_implied=True)
POSITIVE = _range("positive", lambda x: x > 0)
NOT_NEGATIVE = _range("0 or more", lambda x: x >= 0)
PROBABILITY = _range("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
PROPORTION = _range("above 0 and below 1", lambda x: (x > 0) & (x < 1))


@dataclass(frozen=True)
class Use:
    machine: Machine
    name: str
    types: tuple[Type, ...] = ()
    by_element: bool = False  # Whether a density leaves its terms unsummed.

    def __call__(self, op: Op, *args: Array) -> Array:
        """An argument with fewer axes is repeated along the later ones of the batch."""
        ranks = op.ranks(len(args))
        most = max(each.ndim - rank for each, rank in zip(args, ranks, strict=True))
        spread = (
            each.reshape(
                each.shape[: each.ndim - rank] + (1,) * (most + rank - each.ndim) + each.shape[each.ndim - rank :]
            )
            for each, rank in zip(args, ranks, strict=True)
        )
        return self.machine.apply(op, *spread)

    def elementwise(self, op: Op, *args: Array) -> Array:
        """For scalars, and containers of one size."""
        self.same_size(*(each for each in args if each.ndim > 1))
        return self(op, *args)

    def same_size(self, *arrays: Array) -> None:
        if len(shapes := list(dict.fromkeys(each.shape[1:] for each in arrays))) > 1:
            raise self.mismatch(*shapes[:2])

    def mismatch(self, *shapes: tuple[int, ...]) -> Exception:
        sizes = " and ".join(str(list(each)) for each in shapes)
        return self.machine.error(f"{self.name} cannot take the sizes {sizes}. Correct the sizes, or the indices.")

    def total(self, array: Array) -> Array:
        return array if array.ndim == 1 else self(ops.SUM, flattened(array))

    def size(self, value: Array) -> int:
        return self.machine.size(value, f"A size in {self.name}")

    def within(self, what: str, value: Array, wanted: Range) -> None:
        value = compact(value, range(1, value.ndim))
        if wanted.is_implied:
            value = np.where(is_box(value), 0.0, value)
        self.require(self(wanted.holds, value), what, wanted.words, value)

    def at_most(self, what: str, value: Array, bound: Array, words: str, is_lower: bool = False) -> None:
        holds = self.elementwise(ops.AT_MOST, *((bound, value) if is_lower else (value, bound)))
        self.require(holds, what, words, np.broadcast_to(along(value, holds), holds.shape))

    def require(self, holds: Array, what: str, words: str, value: Array | None = None) -> None:
        def detail(at: tuple[int, ...]) -> str:
            place = f"[{', '.join(str(each + 1) for each in at[1:])}]" if at[1:] else ""
            found = "" if value is None or has_boxes(value) else f" is {value[at]:.10g}, and".replace("nan", "NaN")
            return f"{subject}{place}{found} must be {words}. Correct the data, or the program."

        subject = f"In {self.name}, {what}" if self.name else what
        self.machine.require(holds, f"{subject} must be {words}.", detail)


Builtin = Callable[..., Any]
"""Takes a `Use`, and then an array for each argument."""


def pointwise(function: Callable[..., Tensor] | Op) -> Builtin:
    op = function if isinstance(function, Op) else Op(function)
    return lambda use, *args: use.elementwise(op, *args)


def with_core(signature: str, function: Callable[..., Tensor], **options: Any) -> Builtin:
    op = Op(function, signature, **options)
    return lambda use, *args: use(op, *args)


def table(*rows: tuple[str, Builtin]) -> dict[str, Builtin]:
    """Each row has names, and what they all compute."""
    return {name: builtin for names, builtin in rows for name in names.split()}


def joined(arrays: list[Array], axis: int) -> Array:
    lanes = max(map(len, arrays))
    return np.concatenate([np.broadcast_to(each, (lanes, *each.shape[1:])) for each in arrays], axis)


ZERO, ONE = number(0), number(1)
