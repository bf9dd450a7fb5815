"""`cn.scan`: a Python loop by itself, and one loop of the kernel inside a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cobnut._compiler.tracing.exact_runs import EagerLoop
from cobnut._compiler.tracing.readable import active_tracer
from cobnut._loops.traced_scan import FlatStep, trace_scan
from cobnut._loops.trees import as_tensors, describe, flatten, unflatten
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import VmapLevel, untraced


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
    results = _scan(checked, first, series)
    return unflatten(checked.carry, results[: len(first)]), unflatten(checked.y, results[len(first) :])


def _scan(step: FlatStep, first: list[Tensor], series: list[Tensor]) -> list[Tensor]:
    """The last carry, then the ys."""
    if not ((tracer := active_tracer()) and len(series[0])):
        return _run(step, first, series)
    if vmap := VmapLevel.current():
        return _as_one_batch(vmap, step, first, series)
    if (results := trace_scan(tracer, step, first, series)) is None:
        return _run(step, first, series)
    if not tracer.exact:
        return results
    with untraced(), EagerLoop(tracer.lines), tracer.around_steps():
        taken = _run(step, first, series)
    return list(map(tracer.stand_in, taken, results))


def _as_one_batch(vmap: VmapLevel, step: FlatStep, first: list[Tensor], series: list[Tensor]) -> list[Tensor]:
    """A loop whose carry holds all the members. The compiler finds again that they are independent."""
    differs = list(map(vmap.batches, series))

    def whole_step(carry: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        with vmap.inside_again():
            own = [vmap.batched(each) if is_batched else each for each, is_batched in zip(items, differs, strict=True)]
            following, ys = step(list(map(vmap.batched, carry)), own)
        return list(map(vmap.whole, following)), list(map(vmap.whole, ys))

    with vmap.outside():
        by_step = [vmap.whole(each).transpose(0, 1) if vmap.batches(each) else each for each in series]
        results = _scan(whole_step, list(map(vmap.whole, first)), by_step)
        results[len(first) :] = [each.transpose(0, 1) for each in results[len(first) :]]
    return list(map(vmap.batched, results))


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


def _run(step: FlatStep, carry: list[Tensor], series: list[Tensor]) -> list[Tensor]:
    if not len(series[0]):  # Only a step can tell the shapes of y.
        _, y = step([each.clone() for each in carry], [each.new_zeros(each.shape[1:]) for each in series])
        return [*carry, *(each.new_zeros(0, *each.shape) for each in y)]
    rows = []
    for items in zip(*(each.unbind() for each in series), strict=True):
        carry, y = step([each.clone() for each in carry], list(items))  # A step may change its carry in place.
        rows.append(y)
    return [*carry, *(torch.stack(column) for column in zip(*rows, strict=True))]
