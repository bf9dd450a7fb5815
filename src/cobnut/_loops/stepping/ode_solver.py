"""Takes the adaptive steps of an ODE, by an explicit or an implicit method.

It is written once, in torch. By itself it runs in Python; in a model it is traced, and its loops are the kernel's. The
state is a tuple: the solution, and perhaps its sensitivities, whose errors count as much. Steps end on the times that
are asked for and on the jumps of f, so nothing is interpolated. Step control follows Hairer, Nørsett and Wanner (1993),
section II.4.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import tensors_in
from cobnut._loops.stepping.dormand_prince import DormandPrince, moved
from cobnut._loops.stepping.jumps import Bracket, Jumps, finite_or_zero
from cobnut._loops.stepping.ode_system import Control, Parts, Problem, System
from cobnut._loops.stepping.radau import Radau
from cobnut._loops.stepping.tolerance import Tolerance, larger, smaller

# A step that ends on a jump, or follows a decay far below its peak, is routine. This many count as one of `max_steps`.
_ROUTINE_STEPS = 16
_CAPPED_STEPS = 100  # The fewest steps over the span, if f depends on t.
# Chattering: each side of a switch pushes y into the other, so time stands still. This many such steps are a failure.
_MOST_CHATTER = 500
# The implicit method takes over once this many more steps have been held back by stability than have not.
_STIFF_STEPS = 50


class _State(NamedTuple):
    running: Tensor
    time: Tensor
    size: Tensor  # Of the next step.
    steps_used: Tensor  # Towards `max_steps`.
    rough_until: Tensor  # The end of the last step that was rejected.
    chatter: Tensor  # How many steps in a row have moved the time by no more than rounding.
    stiffness: Tensor  # Towards `_STIFF_STEPS`.
    peak: Tensor  # The largest size that each component has had.
    values: Parts
    slopes: Parts
    cells: Parts  # Of the switches of f.

    def flat(self) -> Parts:
        return tensors_in(self)

    @staticmethod
    def of(flat: Parts, parts: int) -> "_State":
        running, time, size, steps_used, rough_until, chatter, stiffness, peak, *rest = flat
        values, slopes, cells = rest[:parts], rest[parts : 2 * parts], rest[2 * parts :]
        return _State(running, time, size, steps_used, rough_until, chatter, stiffness, peak, values, slopes, cells)


class Solver:
    def __init__(self, problem: Problem, system: System, control: Control, first: Parts) -> None:
        self._problem, self._system, self._control, self._first = problem, system, control, first
        self._tolerance = Tolerance(problem, system)
        method = problem.limits.method
        self._methods: list[DormandPrince | Radau] = []
        if method != "stiff":
            self._methods.append(DormandPrince(system, self._tolerance, watches_stiffness=method == "auto"))
        if method != "explicit":
            self._methods.append(Radau(problem, system, control, self._tolerance))
        self._jumps = Jumps(problem, system, control) if system.at_start.switches else None
        self._span = problem.times[-1]
        # Stages are at most half a step apart, so even a pulse that is timed by a component of y is sampled.
        self._longest = self._span / (_CAPPED_STEPS if system.at_start.reads_time else _CAPPED_STEPS / 2)

    def solve(self) -> tuple[Tensor, list[Tensor], Tensor]:
        """Whether it succeeded; each part at every time; and the first part's slope at every time."""
        zero, y = torch.zeros_like(self._span), self._first[0].detach()
        slope, *others = self._system.slopes(zero, self._first)
        slopes = [slope, *map(finite_or_zero, others)]
        rate = finite_or_zero(slope.detach() / y).abs().amax()
        size = torch.clamp(0.01 / rate.to(zero.dtype), 1e-6 * self._span, 0.01 * self._span)
        cells = self._system.at_start.cells
        state = _State(self._span >= 0, zero, size, zero, zero, zero, zero, y.abs(), self._first, slopes, cells)
        (succeeded, *_), (*parts, slope) = self._control.each(self._interval, state.flat(), self._problem.times)
        return succeeded, parts, slope

    def _interval(self, flat: Parts, end: Tensor) -> tuple[Parts, Parts]:
        def attempt(method: DormandPrince | Radau, flat: Parts) -> Parts:
            return self._attempt(method, _State.of(flat, len(self._first)), end).flat()

        state, succeeded = _State.of(flat, len(self._first)), flat[0]
        most = _ROUTINE_STEPS * self._problem.limits.max_steps + 2 * _CAPPED_STEPS
        for method in self._methods:
            running = succeeded & (end > state.time)
            if len(self._methods) > 1:
                running = running & ((state.stiffness >= _STIFF_STEPS) == isinstance(method, Radau))
            flat = self._control.repeat(
                functools.partial(attempt, method), state._replace(running=running).flat(), most
            )
            state = _State.of(flat, len(self._first))
        return state._replace(running=succeeded & (state.time == end)).flat(), [*state.values, state.slopes[0]]

    def _attempt(self, method: DormandPrince | Radau, state: _State, end: Tensor) -> _State:
        """One step towards `end`, which may be rejected."""
        cut = 1.01 * state.size >= end - state.time
        stop, step = torch.where(cut, end, state.time + state.size), torch.where(cut, end - state.time, state.size)
        if self._jumps:
            bracket = self._jumps.bracket(state.time, stop, state.values[0], state.slopes[0], state.cells)
            cut, stop, step = cut | bracket.found, bracket.before, bracket.before - state.time
        values, slopes, squared, is_stiff = method.step(state.time, step, stop, state.values, state.slopes, state.peak)
        overshot = torch.tensor(False)
        if self._jumps and self._system.at_start.on_state:
            # The estimate of the error is too low for a step whose last stages are beyond a jump.
            overshot = self._jumps.changed(stop, values[0], state.cells)
            squared = torch.where(overshot & bracket.found, 1e6 * squared, squared)
        accepted = squared <= 1
        new = self._after_step(state, stop, accepted, values, slopes)
        new = new._replace(size=self._next_size(state, step, stop, cut, squared))
        routine = self._tolerance.has_decayed(values[0], state.peak)
        if self._jumps:
            new = self._cross_jump(self._jumps, state, new, bracket, overshot, accepted)
            routine = routine | bracket.found
        capped = ~cut & (state.size == self._longest)
        cost = torch.where(accepted, torch.where(capped, 0, torch.where(routine, 1 / _ROUTINE_STEPS, 1.0)), 1)
        new = self._count_step(state, new, cost, end)
        if is_stiff is None:
            return new
        stiffness = torch.where(
            accepted & ~cut, (state.stiffness + torch.where(is_stiff, 1, -1)).clamp(min=0), state.stiffness
        )
        return new._replace(running=new.running & (stiffness < _STIFF_STEPS), stiffness=stiffness)

    def _next_size(self, state: _State, step: Tensor, stop: Tensor, cut: Tensor, squared: Tensor) -> Tensor:
        # Steps do not grow within one that was rejected, or they could leap the very pulse that it had found.
        most = smaller(torch.where(stop < state.rough_until, step, 10 * step), self._longest)
        # A step that was cut short, and could have been longer, says little about the size that the next could have.
        least = torch.where(cut & (squared < 0.9**10), state.size, 0.2 * step)
        return larger(least, smaller(0.9 * step * (-0.1 * squared.log()).exp(), most))

    def _after_step(self, state: _State, stop: Tensor, accepted: Tensor, values: Parts, slopes: Parts) -> _State:
        choose, size = functools.partial(self._control.choose, accepted), values[0].detach().abs()
        return state._replace(
            time=choose(stop, state.time),
            rough_until=choose(state.rough_until, stop),
            peak=torch.where(accepted & (size > state.peak), size, state.peak),
            values=list(map(choose, values, state.values)),
            slopes=list(map(choose, slopes, state.slopes)),
        )

    def _cross_jump(
        self, jumps: Jumps, old: _State, new: _State, bracket: Bracket, overshot: Tensor, accepted: Tensor
    ) -> _State:
        """Goes from just before a jump to just after it, by Euler's method."""
        # f need not be finite at the very edge, so a step that fails within rounding of it is skipped.
        time_error = self._tolerance.time_error(new.time)
        skips = bracket.found & (bracket.before - new.time <= time_error)
        time = torch.where(skips, bracket.after, new.time)
        crossing = moved(new.values, time - new.time, new.slopes)
        size, crossed = torch.where(skips, larger(new.size, old.size), new.size), overshot & accepted
        if self._system.at_start.on_state:
            # If the solution met the jump a little before its tangent did, a slightly shorter step will do.
            size = torch.where(overshot & ~accepted & bracket.found & ~skips, 0.9 * (bracket.before - old.time), size)
            # Rounding could undo each approach, and leave y at the edge for ever.
            y, change = old.values[0], (time - old.time) * old.slopes[0]
            stuck = skips & (crossing[0] == y) & (change.abs() <= 4 * torch.finfo(y.dtype).eps * y.abs())
            crossing[0] = crossing[0] + torch.where(stuck, 2 * change, 0).detach()
        margin = time - torch.where(crossed, old.time, new.time)
        values, slopes, cells = jumps.cross(skips | crossed, time, margin, time_error, crossing, new.slopes, new.cells)
        return new._replace(time=time, size=size, values=values, slopes=slopes, cells=cells)

    def _count_step(self, old: _State, state: _State, cost: Tensor, end: Tensor) -> _State:
        """Counts the step, unless it arrived, and decides whether to go on."""
        arrived = state.time == end
        steps_used = state.steps_used + torch.where(arrived, 0, cost)
        shortest = 2e-16 * larger(state.time, 1e-6 * self._span)
        running = ~arrived & (steps_used < self._problem.limits.max_steps) & (state.size > shortest)
        state = state._replace(running=running, steps_used=steps_used)
        if not self._system.at_start.on_state:
            return state
        idle = state.time - old.time <= 64 * torch.finfo(state.peak.dtype).eps * self._span
        chatter = torch.where(idle, old.chatter + (state.time > old.time), 0)
        return state._replace(running=running & (chatter < _MOST_CHATTER), chatter=chatter)
