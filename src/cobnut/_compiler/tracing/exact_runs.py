"""Explains a failure by running the model in torch, with every loop taking all its steps: an *exact* run."""

import bisect
import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import map_leaves, tensors_in
from cobnut._compiler.lowering.integers import check_integers, is_integer_arithmetic
from cobnut._compiler.tracing.gradients import Node, gradients, nodes_behind
from cobnut._support.source_lines import Line, current_line
from cobnut._support.torch_internals import Operator, PlainMode, name_of, node_number

_APPLY = torch.autograd.Function.apply.__code__


class Lines:
    """The user's line behind each node of autograd's graph."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._lines: list[Line | None] = []

    def note(self) -> None:
        """Call from within an operation, whose node has just been made."""
        if not self._numbers or self._numbers[-1] < node_number():
            self._numbers.append(node_number())
            # The node of an `autograd.Function` belongs to the line that applies it.
            applying = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _APPLY)
            self._lines.append(current_line(None if torch.is_grad_enabled() else next(applying, None)))

    def of(self, node: Node) -> Line | None:
        place = bisect.bisect_right(self._numbers, node_number(node))
        return self._lines[place - 1] if place else None


class EagerLoop(PlainMode):
    """Notes the user's lines and checks the integers while Python runs a loop in place of a kernel."""

    def __init__(self, lines: Lines) -> None:
        super().__init__()
        self._lines = lines

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._lines.note()
        result = func(*args, **(kwargs or {}))
        if torch.Tag.pointwise in func.tags and is_integer_arithmetic(args, result):
            check_integers([args, result])
        return result


class _ZeroAbsorbs(PlainMode):
    """Makes zero times anything zero in a backward pass that torch runs, as chain_rule.py does in a kernel."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in ("mm", "bmm", "mv", "dot"):
            args = map_leaves(Tensor, lambda each: each.nan_to_num(0, 0, 0), args)
        result = func(*args, **(kwargs or {}))
        is_product = name in ("mul", "div") or name.endswith("_backward")
        if is_product and isinstance(result, Tensor) and torch.Tag.pointwise in func.tags:
            for factor in tensors_in(args if name == "mul" else args[:1]):
                result = result.masked_fill(factor == 0, 0)
        return result


class Blame(NamedTuple):
    operation: str
    line: Line | None


def gradients_and_blame(
    total: Tensor, inputs: Sequence[Tensor], lines: Lines
) -> tuple[list[Tensor | None], Blame | None]:
    """The gradients as a kernel has them, and the first operation that passes on one that is not finite."""
    blamed: list[Node] = []
    with _blaming(total, blamed), _ZeroAbsorbs():
        found = gradients(total, inputs, inputs)
    if not blamed:
        return found, None
    return found, Blame(blamed[0].name().partition("Backward")[0], lines.of(blamed[0]))


@contextlib.contextmanager
def _blaming(total: Tensor, blamed: list[Node]) -> Iterator[None]:
    def hook_for(node: Node) -> Any:
        def check(passed_on: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]) -> None:
            if not blamed and not all(each.isfinite().all() for each in tensors_in(passed_on)):
                blamed.append(node)

        return node.register_hook(check)

    with contextlib.ExitStack() as hooks:
        for node in nodes_behind([total.grad_fn]):
            hooks.enter_context(hook_for(node))
        yield
