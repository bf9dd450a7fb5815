"""An ODE in a model: the solver's loops are traced, and carry the forward sensitivities beside the solution.

The sensitivities S have a column for each number that the solution depends on. They obey S' = (df/dy) S + df/dθ, with
both Jacobians from autograd. The backward pass is then one product with S.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.buffers import is_tiny
from cobnut._compiler.trace import Tracer
from cobnut._loops.dormand_prince import Limits, Parts, Solver
from cobnut._loops.traced_loop import Reads, TracedLoop, check_first_order, partial_gradients

Field = Callable[[Tensor, Tensor], Tensor]
"""The slope of a flat state at a time."""


class Solution(NamedTuple):
    succeeded: Tensor
    values: Tensor  # (time, state)
    slopes: Tensor


def trace_ode(tracer: Tracer, field: Field, start: Tensor, times: Tensor, limits: Limits) -> Solution | None:
    """None if no parameter enters the problem."""
    reads, probe, failures = Reads(), TracedLoop(tracer, 1), list(tracer.failures)
    with probe.body():
        time, y = probe.state(times[0]).value, probe.state(start).value
        with reads.watching(tracer):
            field(time, y).clone()  # In case it returns a tensor from outside as it is.
    tracer.failures = list(failures)
    outside = [each for each in reads.made_before() if tracer.loops(each) <= tracer.open_loops.keys()]
    if not any(map(tracer.is_traced, [start, times, *outside])):
        return None
    wanted = torch.is_grad_enabled()
    captured = [each for each in outside if wanted and each.requires_grad and each.numel()]
    system = _Sensitivities(tracer, field, captured, len(start) * (wanted and start.requires_grad))
    first = [start.detach(), torch.eye(len(start), system.columns) * bool(system.for_start)][: 1 + bool(system.columns)]
    with torch.no_grad():
        succeeded, (values, *sensitivities), slopes = Solver(system, limits, _Traced(tracer)).solve(first, times)
    tracer.failures = failures  # A solver that fails within the field only makes this one try a shorter step.
    if sensitivities:
        sources = [start] * bool(system.for_start) + captured
        values = _Linearised.apply(values, sensitivities[0], *sources)
    return Solution(succeeded, values, slopes)


class _Sensitivities:
    def __init__(self, tracer: Tracer, field: Field, captured: Sequence[Tensor], for_start: int) -> None:
        self._tracer, self._field, self._captured, self.for_start = tracer, field, captured, for_start
        self.columns = for_start + sum(each.numel() for each in captured)

    def __call__(self, time: Tensor, parts: Parts) -> Parts:
        if not self.columns:
            return [self._field(time, parts[0])]
        with torch.enable_grad():
            y = parts[0].detach().requires_grad_()
            slope = self._field(time, y)
            with self._tracer.differentiating():
                by_state, by_columns = self._jacobians(y, slope)
        return [slope.detach(), by_state @ parts[1] + by_columns]

    def _jacobians(self, y: Tensor, slope: Tensor) -> Parts:
        if is_tiny(y.shape):
            rows = [self._row(y, each * self._tracer.one()) for each in slope.unbind()]
            return [torch.stack(column) for column in zip(*rows, strict=True)]
        loop = TracedLoop(self._tracer, len(y))
        with loop.body():
            row = self._row(y, (slope * loop.item(torch.eye(len(y)))).sum())
        return loop.close([], [], row)[1]

    def _row(self, y: Tensor, element: Tensor) -> Parts:
        grads = partial_gradients(element, [y], self._captured)
        by_state, *others = (
            torch.zeros(each.numel()) if grad is None else grad.flatten()
            for each, grad in zip((y, *self._captured), grads, strict=True)
        )
        return [by_state, torch.cat([torch.zeros(self.for_start), *others])]


class _Linearised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, sensitivities: Tensor, *sources: Tensor) -> Tensor:
        ctx.saved = sensitivities, [each.shape for each in sources]
        ctx.set_materialize_grads(False)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        sensitivities, shapes = ctx.saved
        if grads[0] is None:
            return (None,) * (2 + len(shapes))
        check_first_order("cn.odeint")
        parts = (grads[0].unsqueeze(-1) * sensitivities).sum((0, 1)).split([shape.numel() for shape in shapes])
        return None, None, *(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))


class _Traced:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def choose(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def repeat(self, step: Callable[[Parts], Parts], state: Parts, most: int) -> Parts:
        loop = TracedLoop(self._tracer, most)
        with loop.body():
            states = [loop.state(each) for each in state]
            following = step([each.value for each in states])
        return loop.close(states, following, conditional=True)[0]

    def each(
        self, step: Callable[[Parts, Tensor], tuple[Parts, Parts]], state: Parts, ends: Tensor
    ) -> tuple[Parts, Parts]:
        loop = TracedLoop(self._tracer, len(ends))
        with loop.body():
            states = [loop.state(each) for each in state]
            following, kept = step([each.value for each in states], loop.item(ends))
        return loop.close(states, following, kept)
