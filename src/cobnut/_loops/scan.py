"""`cn.scan`: a Python loop by itself, and one loop of the kernel inside a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.tracing.exact_runs import EagerLoop
from cobnut._compiler.tracing.readable import active_tracer
from cobnut._loops.traced_scan import trace_scan
from cobnut._loops.trees import as_tensors, describe, flatten, unflatten
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced


def scan(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` along the first axis of `xs`, starting from `init`.

    Returns the last carry, and every `y` stacked along a new first axis. Each of `init`, `xs` and `y` is a tensor or a
    tuple of them, and `y` may be None. The carry keeps its shapes. Gradients reach tensors that `step` closes over.
    """
    if not callable(step):
        raise error_here(f"cn.scan: step is a {type(step).__name__}. Give a function, step(carry, x) -> (carry, y).")
    checked = _Step(step, as_tensors("init", init), as_tensors("xs", xs))
    first, series = flatten(checked.carry), flatten(checked.xs)
    if not series or any(each.shape[:1] != series[0].shape[:1] or not each.dim() for each in series):
        raise error_here(
            f"cn.scan: xs is {describe(checked.xs)}. Give one or more tensors with the same length along their first "
            "axis; torch.arange(n) counts n steps."
        )
    tracer = active_tracer()
    results = trace_scan(tracer, checked, first, series) if tracer and len(series[0]) else None
    if results is None:
        results = _run(checked, first, series)
    elif tracer and tracer.exact:
        with untraced(), EagerLoop(tracer.lines), tracer.around_steps():
            taken = _run(checked, first, series)
        results = list(map(tracer.stand_in, taken, results))
    return unflatten(checked.carry, results[: len(first)]), unflatten(checked.y, results[len(first) :])


class _Step:
    """The user's step, on flat lists of tensors."""

    y: Any

    def __init__(self, step: Callable[[Any, Any], Any], carry: Any, xs: Any) -> None:
        self._step, self.carry, self.xs = step, carry, xs

    def __call__(self, carry: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = self._step(unflatten(self.carry, carry), unflatten(self.xs, items))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            got = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise error_here(
                f"cn.scan: step returns {got}. Return (carry, y), with y = None if there is nothing to keep."
            )
        following, y = as_tensors("the carry that step returns", result[0]), as_tensors("y", result[1])
        if describe(following) != describe(self.carry):
            raise error_here(
                f"cn.scan: the carry changes from {describe(self.carry)} to {describe(following)}. Give init the "
                "shapes that step returns, and keep them."
            )
        if describe(getattr(self, "y", y)) != describe(y):
            raise error_here(f"cn.scan: y changes from {describe(self.y)} to {describe(y)}. Keep its shapes.")
        self.y = y
        return flatten(following), flatten(y)


def _run(step: _Step, carry: list[Tensor], series: list[Tensor]) -> list[Tensor]:
    if not len(series[0]):  # Only a step can tell the shapes of y.
        _, y = step([each.clone() for each in carry], [each.new_zeros(each.shape[1:]) for each in series])
        return [*carry, *(each.new_zeros(0, *each.shape) for each in y)]
    rows = []
    for items in zip(*(each.unbind() for each in series), strict=True):
        carry, y = step([each.clone() for each in carry], list(items))  # A step may change its carry in place.
        rows.append(y)
    return [*carry, *(torch.stack(column) for column in zip(*rows, strict=True))]
