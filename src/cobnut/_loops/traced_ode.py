"""An ODE in a model: the solver's loops are traced, and carry the forward sensitivities beside the solution.

The sensitivities S have a column for each number that the solution depends on. They obey S' = (df/dy) S + df/dθ, with
both Jacobians from autograd. The backward pass is then one product with S.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.build.buffers import is_tiny
from cobnut._compiler.tracing.trace import Tracer
from cobnut._loops.ode_blocks import GradientCuts, Probe, by_view, independent_blocks
from cobnut._loops.stepping.jumps import time_per_gap
from cobnut._loops.stepping.ode_solver import Solver
from cobnut._loops.stepping.ode_system import Parts, Population, Problem, Solution
from cobnut._loops.switches import Field, for_autograd, noting_times, watch
from cobnut._loops.traced_loop import Reads, TracedLoop, check_first_order, partial_gradients, repeat
from cobnut._support.torch_internals import guarded, untraced


class _Linearisation(NamedTuple):
    solution: Solution
    sensitivities: list[Tensor]  # One, or none if no gradient is wanted.
    sources: list[Tensor]  # What its columns are of.


def trace_ode(tracer: Tracer, problem: Problem) -> Solution | None:
    """None if no parameter enters the problem."""
    call = _Call(tracer, problem)
    if not any(map(tracer.is_traced, [problem.start, problem.times, *call.outside])):
        return None
    if call.probe and (blocks := independent_blocks(call.problem, call.probe)):
        population, layout = blocks
        succeeded, *parts = _side_by_side(tracer, population)
        return Solution(succeeded.all(), *map(layout.joined, parts))
    (succeeded, values, slopes), sensitivities, sources = _solve(tracer, call)
    return Solution(succeeded, _Linearised.apply(values, *sensitivities, *sources) if sources else values, slopes)


def trace_population(tracer: Tracer, population: Population) -> Solution | None:
    """The members lie along the first axis of each result. None if no parameter enters any of their problems."""
    call = _Call(tracer, population.member([each[0] for each in population.tensors]))
    is_traced = any(map(tracer.is_traced, [call.problem.start, call.problem.times, *call.outside]))
    return _side_by_side(tracer, population) if is_traced else None


def _side_by_side(tracer: Tracer, population: Population) -> Solution:
    loop = TracedLoop(tracer, population.size)
    with loop.body():
        items = [loop.item(each, of_member=True).requires_grad_(each.requires_grad) for each in population.tensors]
        solution, sensitivities, sources = _solve(tracer, _Call(tracer, population.member(items)))
    succeeded, values, slopes, *sensitivities = loop.close([], [], [*solution, *sensitivities], side_by_side=True)[1]
    wholes = dict(zip(map(id, items), population.tensors, strict=True))
    sources = [
        wholes[id(each)] if id(each) in wholes else each.expand(population.size, *each.shape) for each in sources
    ]
    return Solution(succeeded, _Linearised.apply(values, *sensitivities, *sources) if sources else values, slopes)


class _Call:
    """What one call of f shows, on a time and a state that are not known."""

    def __init__(self, tracer: Tracer, problem: Problem) -> None:
        reads, loop, failures = Reads(), TracedLoop(tracer, 1), list(tracer.failures)
        with loop.body():
            time, y = loop.state(problem.times[0]).value, loop.state(problem.start).value
            first = len(tracer.graph.calls)
            with reads.watching(tracer), noting_times() as times, guarded(), GradientCuts(tracer, loop.number) as cuts:
                slope = problem.field(time, y).clone()  # In case it returns a tensor from outside as it is.
        tracer.failures = failures
        self.given = problem.start
        self.problem = problem._replace(start=problem.start.to(torch.promote_types(problem.start.dtype, slope.dtype)))
        self.outside = [each for each in reads.made_before() if tracer.loops(each) <= tracer.open_loops.keys()]
        calls = [call for call in tracer.graph.calls[first:] if loop.number in call.loops]
        with untraced():
            unchanging = by_view(
                tracer, [each for each in reads.all() if tracer.loops(each) <= tracer.open_loops.keys()]
            )
            probe = Probe(calls, tracer.view(times[0]), tracer.view(y), tracer.view(slope), unchanging)
        self.probe = None if cuts.found else probe


def _solve(tracer: Tracer, call: _Call) -> _Linearisation:
    problem, start, failures = call.problem, call.problem.start, list(tracer.failures)
    wanted = torch.is_grad_enabled()
    captured = [each for each in call.outside if wanted and each.requires_grad and each.numel()]
    for_start = len(start) if wanted and start.requires_grad else 0  # Columns of the sensitivities.
    with torch.no_grad():
        system = _Sensitivities(tracer, problem, captured, for_start)
        first = [start.detach()]
        if system.columns:
            shape = len(start), system.columns
            first.append(torch.eye(*shape) if for_start else torch.zeros(shape))
        succeeded, (values, *sensitivities), slopes = Solver(problem, system, _Traced(tracer), first).solve()
    tracer.failures = failures  # A solver that fails within the field only makes this one try a shorter step.
    return _Linearisation(Solution(succeeded, values, slopes), sensitivities, [call.given] * bool(for_start) + captured)


class _Sensitivities:
    is_transposed = False

    def __init__(self, tracer: Tracer, problem: Problem, captured: Sequence[Tensor], for_start: int) -> None:
        self._tracer, self._field, self._captured, self._for_start = tracer, problem.field, captured, for_start
        self.columns = for_start + sum(each.numel() for each in captured)
        self.at_start = watch(problem.field, problem.times.new_zeros(()), problem.start.detach())
        self._slope = for_autograd(problem.field, self.at_start)
        inputs = torch.cat([problem.start[:for_start], *(each.flatten() for each in captured)]).to(problem.start.dtype)
        self._per_input = 1 / torch.where(inputs == 0, 1, inputs.abs())
        self._negligible = max(1e-3 * problem.limits.rtol, torch.finfo(inputs.dtype).eps)

    def slopes(self, time: Tensor, parts: Parts) -> Parts:
        if not self.columns:
            return [self._slope(time, parts[0])]
        with torch.enable_grad():
            y = parts[0].detach().requires_grad_()
            slope = self._slope(time, y)
            with self._tracer.differentiating():
                by_state, by_columns = self._jacobians(y, slope)
        return [slope.detach(), self._product(by_state, parts[1]) + by_columns]

    def jacobian(self, time: Tensor, y: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = y.detach().requires_grad_()
            slope = self._slope(time, leaf)
            with self._tracer.differentiating():
                return self._jacobians(leaf, slope)[0]

    def _product(self, jacobian: Tensor, sensitivities: Tensor) -> Tensor:
        """Each slope depends on few components, so much of the Jacobian is zero."""
        loops = self._tracer.loops(jacobian) | self._tracer.loops(sensitivities)
        return self._tracer.record("sparse_product", (jacobian, sensitivities), [sensitivities], loops)[0]

    def derivative_atol(self, size: Tensor, noise: Tensor) -> Tensor:
        """A sensitivity is negligible if doubling its input would change the solution by far less than `rtol`."""
        return (self._negligible * size + noise).unsqueeze(1) * self._per_input

    def has_moving_jumps(self, time: Tensor, parts: Parts) -> bool:
        with torch.enable_grad():
            return bool(self.columns) and watch(self._field, time, parts[0].detach().requires_grad_()).has_moving_jumps

    def saltation(self, parts: Parts, gap: Field, slope: Tensor, fall: Tensor) -> Parts:
        with torch.enable_grad():
            # The delay is one more component of the state, whose slope is 1.
            point = torch.cat([parts[0].new_zeros(1), parts[0]]).detach().requires_grad_()
            value = gap(point[0], point[1:])
            with self._tracer.differentiating():
                by_point, by_columns = self._row(point, value * self._tracer.one())
        rate = by_point[0] + (by_point[1:] * slope).sum()
        delays = ((by_point[1:, None] * parts[1]).sum(0) + by_columns) * time_per_gap(rate)
        return [torch.zeros_like(parts[0]), torch.where(fall[:, None] == 0, 0, fall[:, None] * delays)]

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
        return [by_state, torch.cat([torch.zeros(self._for_start), *others])]


class _Linearised(torch.autograd.Function):
    """All its tensors may have a first axis of members."""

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
        columns = [shape[sensitivities.dim() - 3 :].numel() for shape in shapes]
        parts = (grads[0].unsqueeze(-1) * sensitivities).sum((-3, -2)).split(columns, -1)
        return None, None, *(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))


class _Traced:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def choose(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def repeat(self, step: Callable[[Parts], Parts], state: Parts, most: int) -> Parts:
        return repeat(self._tracer, step, state, most)

    def each(
        self, step: Callable[[Parts, Tensor], tuple[Parts, Parts]], state: Parts, ends: Tensor
    ) -> tuple[Parts, Parts]:
        loop = TracedLoop(self._tracer, len(ends))
        with loop.body():
            states = [loop.state(each) for each in state]
            following, kept = step([each.value for each in states], loop.item(ends))
        return loop.close(states, following, kept)

    def rounded(self, y: Tensor) -> Tensor:
        if y.dtype == torch.float64:
            return y
        return self.repeat(lambda state: state, [torch.tensor(False), y], 1)[1]
