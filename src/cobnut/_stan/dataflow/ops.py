"""What an operation of the graph is, and those few that the language itself needs."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Op:
    """A torch function that broadcasts over any leading axes.

    Attributes:
        signature: the other, core axes, as for a generalised ufunc: "(m,n),(n)->(m)". Empty if there are none.
        shape: gives the result's core shape from the arguments', where the signature cannot.
        padding: for each argument, what may be put before its elements with no effect; None repeats the first.
        flags: how many of the first arguments are conditions, and so arrive as booleans.
        in_numpy: the same function, where that is quicker on a few known numbers.
        is_cheap: whether computing it again costs less than looking it up.
    """

    function: Callable[..., Tensor]
    signature: str = ""
    shape: Callable[..., Shape] | None = None
    padding: tuple[float | None, ...] = ()
    flags: int = 0
    in_numpy: Callable[..., Any] | None = None
    is_random: bool = False
    is_solver: bool = False
    is_cheap: bool = False

    @functools.cached_property
    def _axes(self) -> list[list[str]]:
        return [re.findall(r"\w+", each) for each in re.findall(r"\((.*?)\)", self.signature)]

    def ranks(self, count: int) -> list[int]:
        return list(map(len, self._axes[:-1])) if self.signature else [0] * count

    def core(self, shapes: Sequence[Shape]) -> Shape | None:
        """The result's core shape, or None if the arguments' do not agree."""
        if not self.signature:
            return ()
        extents: dict[str, int] = {}
        for names, shape in zip(self._axes, shapes, strict=False):
            if any(extents.setdefault(name, extent) != extent for name, extent in zip(names, shape, strict=True)):
                return None
        return self.shape(*shapes) if self.shape else tuple(extents[name] for name in self._axes[-1])

    def __call__(self, *args: Tensor) -> Tensor:
        flags = (each if each.dtype == torch.bool else each != 0 for each in args[: self.flags])
        return self.function(*flags, *map(as_real, args[self.flags :]))


def as_real(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def arithmetic(function: Callable[..., Any]) -> Op:
    """From a function that serves tensors and NumPy's arrays alike."""
    return Op(function, in_numpy=function, is_cheap=True)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    for rows, vector in ((first, second), (second, first)):
        if vector.shape[:-1].numel() == 1 and rows.dim() == vector.dim() == 2 and len(rows) > 1:
            return rows @ vector[0]
    return (first * second).sum(-1)


def _pick(options: Tensor, index: Tensor) -> Tensor:
    """An index that is out of range has failed a check of its own."""
    place = torch.where((index >= 1) & (index <= options.shape[-1]), index - 1, 0.0).long()
    batch = torch.broadcast_tensors(options[..., 0], place)[0].shape
    return options.expand(*batch, -1).gather(-1, place.expand(batch).unsqueeze(-1)).squeeze(-1)


INPUT = Op(torch.clone)
"""Its value comes from outside the graph, as a parameter's does."""

ALIAS = Op(torch.clone)
"""Stands for elements that are not yet known, and is gone once they are."""

ADD, SUBTRACT, MULTIPLY, DIVIDE = map(arithmetic, (operator.add, operator.sub, operator.mul, operator.truediv))
NEGATE = arithmetic(operator.neg)
EQUAL, UNEQUAL, LESS, AT_MOST = map(arithmetic, (operator.eq, operator.ne, operator.lt, operator.le))
AND = Op(operator.and_, flags=2, in_numpy=np.logical_and)
OR = Op(operator.or_, flags=2, in_numpy=np.logical_or)
NOT = Op(operator.inv, flags=1, in_numpy=np.logical_not)
ALL = Op(lambda flags: flags.all(-1), "(n)->()", padding=(1,), flags=1)
SELECT = Op(torch.where, flags=1, in_numpy=np.where)
SUM = Op(lambda x: x.sum(-1), "(n)->()", padding=(0,), in_numpy=lambda x: x.sum(-1))
DOT = Op(_dot, "(n),(n)->()", padding=(0, 0))
PICK = Op(_pick, "(n),()->()")
