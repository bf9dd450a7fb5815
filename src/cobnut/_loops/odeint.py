"""`cn.odeint`: its arguments, and the gradients of its times."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cobnut._compiler.tracing.exact_runs import EagerLoop
from cobnut._compiler.tracing.readable import active_tracer, is_sampled
from cobnut._compiler.tracing.trace import Failure, Tracer
from cobnut._loops.plain_ode import solve_in_python
from cobnut._loops.stepping.ode_system import Limits, Population, Problem, Solution
from cobnut._loops.switches import Field, mark_as_time, suspend_watching
from cobnut._loops.traced_ode import trace_ode, trace_population
from cobnut._loops.vmapped_ode import population_of
from cobnut._support.source_lines import current_line, error_here
from cobnut._support.torch_internals import VmapLevel, guarded, requires_grad, untraced

_MOST_STEPS = 10**8
_CLOSE_RTOL = {torch.float64: 1e-10, torch.float32: 1e-6}
_MOST_IN_PYTHON = 3  # Members, in an explanation. Each takes a second or more.
_Task = TypeVar("_Task", Problem, Population)


def odeint(
    f: Callable[..., Tensor],
    y0: Any,
    times: Any,
    *args: Any,
    t0: Any = None,
    rtol: float = 1e-6,
    atol: float | None = None,
    max_steps: int = 10_000,
    method: str = "auto",
) -> Tensor:
    """Solves dy/dt = `f(t, y, *args)` from `y0` at `t0`. Returns y at every time, `(len(times), *y0.shape)`.

    `times` may repeat, but not decrease. `t0` is by default the first of them.

    The `method` is "explicit" (Dormand-Prince), "stiff" (Radau IIA), or "auto", which changes over when the equation
    turns stiff. Without an `atol`, each component is held to `rtol` of its own size. Steps end on the jumps of `f`.
    If the solution blows up, or needs more than `max_steps` steps, the whole result is NaN. Gradients reach `y0`, `t0`,
    `times`, `args` and tensors that `f` closes over, also where they set the time of a jump.
    """
    with suspend_watching():
        return _odeint(f, y0, t0, times, args, _checked_limits(rtol, atol, max_steps, method))


def _odeint(f: Callable[..., Tensor], y0: Any, t0: Any, times: Any, args: tuple[Any, ...], limits: Limits) -> Tensor:
    y0 = torch.as_tensor(y0)
    y0 = y0 if y0.is_floating_point() else y0.to(torch.get_default_dtype())
    if (tracer := active_tracer()) and tracer.solves_closely:
        limits = _tightened(limits)
    t0, times = _checked_times(t0, times, y0.device)
    field = _checked_field(f, args, y0.shape, t0.detach())
    if not y0.numel():
        return y0.expand(len(times), *y0.shape).clone()
    start, origin = y0.flatten(), t0.detach()
    if tracer and tracer.traces_every_ode:
        start = start * tracer.one().to(start.dtype)
    if requires_grad(t0) and torch.is_grad_enabled():  # To first order, a later start is an earlier value.
        start = start - field(torch.zeros_like(origin), start.detach()).detach() * _change(t0, y0)
    problem = Problem(field, start, times.detach() - origin, origin, limits)
    succeeded, values, slopes = _solve(problem)
    if requires_grad(times) and torch.is_grad_enabled():
        values = values + slopes.detach() * _change(times, y0).unsqueeze(1)
    return (values * torch.where(succeeded, 1.0, math.nan)).reshape(len(times), *y0.shape)


def _change(times: Tensor, like: Tensor) -> Tensor:
    """Zero, with the gradient of `times`."""
    return (times - times.detach()).to(like.dtype)


def _checked_limits(rtol: float, atol: float | None, max_steps: int, method: str) -> Limits:
    if method not in ("auto", "explicit", "stiff"):
        raise error_here(f"cn.odeint: method={method!r:.60} is not available. Choose 'auto', 'explicit' or 'stiff'.")
    for name, value in (("rtol", rtol), ("atol", 1 if atol is None else atol)):
        if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise error_here(f"cn.odeint: {name}={value!r:.60} is not possible. Give a positive number, such as 1e-6.")
    if not (isinstance(max_steps, numbers.Real) and 1 <= max_steps <= _MOST_STEPS and max_steps % 1 == 0):
        raise error_here(
            f"cn.odeint: max_steps={max_steps!r:.60} is not possible. Give a whole number from 1 to {_MOST_STEPS:,}."
        )
    return Limits(float(rtol), None if atol is None else float(atol), int(max_steps), method)


def _tightened(limits: Limits) -> Limits:
    """The number of steps grows as the fifth root of the accuracy, and is given twice that."""
    share = min(1.0, _CLOSE_RTOL[torch.get_default_dtype()] / limits.rtol)
    steps = min(int(2 * limits.max_steps / share**0.2), _MOST_STEPS)
    return Limits(share * limits.rtol, limits.atol and share * limits.atol, steps, limits.method)


def _checked_times(t0: Any, times: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    times = torch.as_tensor(times, dtype=torch.float64, device=device)
    if times.dim() != 1 or not len(times):
        raise error_here(f"cn.odeint: times has shape {tuple(times.shape)}. Give a vector of one or more times.")
    # A reduction across the rows keeps its fitted value in a prediction, so a forecast goes on from the same start.
    t0 = times.min() if t0 is None else torch.as_tensor(t0, dtype=torch.float64, device=device)
    if t0.numel() != 1:
        raise error_here(f"cn.odeint: t0 has shape {tuple(t0.shape)}. Give one number, the time at which y is y0.")
    _check_times(t0.reshape(()), times)
    return t0.reshape(()), times


def _check_times(start: Tensor, times: Tensor) -> None:
    """Any leading axes are those of members."""
    if vmap := VmapLevel.current():
        with vmap.outside():
            return _check_times(vmap.whole(start), vmap.whole(times))
    # Times from parameters that are out of order are a failure, like any other.
    known_times, known_start = not is_sampled(times), not is_sampled(start)
    with untraced():
        if known_times:
            _check_order(times.reshape(-1, times.shape[-1]))
        if known_times and known_start and (bad := ~(start.isfinite() & (start <= times[..., 0]))).any():
            first, at = start[bad][0].item(), times[..., 0][bad][0].item()
            raise error_here(
                f"cn.odeint: the solution starts at t0={first}, and times[0] is {at}. "
                "Give a finite t0 that is no later than any of the times."
            )
    return None


def _check_order(rows: Tensor) -> None:
    """There is a row for each member of a `vmap`."""
    bad = ~rows.isfinite() | torch.cat([rows[:, :1].isnan(), rows[:, 1:] < rows[:, :-1]], 1)
    if bad.any():
        member, place = bad.nonzero()[0].tolist()
        after = f", after {rows[member, place - 1].item()}" if place else ""
        whose, remedy = f" of member {member}", " Pad a short series by repeating its last time."
        raise error_here(
            f"cn.odeint: times must be finite and in order, but times[{place}]{whose * (len(rows) > 1)} is "
            f"{rows[member, place].item()}{after}. Sort the rows by time.{remedy * (len(rows) > 1)}"
        )


def _checked_field(f: Callable[..., Tensor], args: tuple[Any, ...], shape: torch.Size, origin: Tensor) -> Field:
    """f as a function of a flat state, and of a time that counts from `origin`."""
    if not callable(f):
        raise error_here(f"cn.odeint: f is a {type(f).__name__}. Give a function, f(t, y, *args) -> dy/dt.")

    def field(time: Tensor, y: Tensor) -> Tensor:
        slope = f(mark_as_time((origin + time).to(y.dtype)), y.reshape(shape).clone(), *args)
        if not isinstance(slope, Tensor) or slope.shape != shape:
            got = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else f"a {type(slope).__name__}"
            raise error_here(
                f"cn.odeint: f returns {got}, and y0 has shape {tuple(shape)}. Return one tensor of that shape, "
                "for instance with torch.stack."
            )
        return slope.flatten()

    return field


def _solve(problem: Problem) -> Solution:
    if not (vmap := VmapLevel.current()):
        return _in_model_or_python(problem, trace_ode, solve_in_python)
    with vmap.outside():
        population = population_of(vmap, problem)
        if not population.tensors:
            return _solve(problem)
        if VmapLevel.current():  # The outer members run side by side.
            whole = _one_by_one(_solve, population)
        else:
            whole = _in_model_or_python(population, trace_population, functools.partial(_one_by_one, solve_in_python))
    return Solution(*map(vmap.batched, whole))


def _one_by_one(solve: Callable[[Problem], Solution], population: Population) -> Solution:
    members = zip(*(each.unbind() for each in population.tensors), strict=True)
    return Solution(*map(torch.stack, zip(*(solve(population.member(items)) for items in members), strict=True)))


def _in_model_or_python(
    task: _Task, trace: Callable[[Tracer, _Task], Solution | None], run: Callable[[_Task], Solution]
) -> Solution:
    tracer = active_tracer()
    solution = trace(tracer, task) if tracer else None
    if tracer and tracer.solves_closely and not solution:
        return _of_data_alone(tracer, task, run)
    if not (tracer and solution):
        return run(task)
    if tracer.exact:
        solve = functools.partial(run, task)
        if tracer.evaluate and not tracer.open_loops and isinstance(task, Population) and task.size > _MOST_IN_PYTHON:
            solve = functools.partial(_with_one_in_python, task, Solution(*tracer.evaluate(solution)))
        with untraced(), guarded(), EagerLoop(tracer.lines):
            taken = solve()
        solution = Solution(*map(tracer.stand_in, taken, solution))
    tracer.failures.append(Failure(~solution.succeeded.all(), current_line()))
    return solution


def _with_one_in_python(population: Population, compiled: Solution) -> Solution:
    """For an explanation. Python solves the first member that has failed, and that one stands for any others."""
    failed = ~compiled.succeeded
    one = solve_in_python(population.member([each[int(failed.byte().argmax())] for each in population.tensors]))
    pairs = zip(one, compiled, strict=True)
    return Solution(*(torch.where(failed.view(-1, *[1] * own.dim()), own, others) for own, others in pairs))


def _of_data_alone(tracer: Tracer, task: _Task, run: Callable[[_Task], Solution]) -> Solution:
    """For a prediction's checks. They need only its origins, and tracing each step is far slower."""
    problem = task if isinstance(task, Problem) else task.member([each[0] for each in task.tensors])
    origins = tracer.origins([problem.start, problem.times, problem.field(problem.times[0], problem.start)])
    with untraced(), guarded():  # Whole numbers and booleans keep the meaning that they have in a model.
        taken = run(task)
    solution = Solution(*(each.clone() for each in taken))
    for each in solution:
        tracer.add_origins(each, origins)
    return solution
