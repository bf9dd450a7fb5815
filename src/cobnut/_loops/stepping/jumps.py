"""Finds the next change of cell among the switches of an ODE, and takes the solution and its derivatives across it.

If the slope falls by d at a time τ that depends on θ, the sensitivity to θ gains d dτ/dθ: see Galán, Feehery and Barton
(1999), "Parametric sensitivity functions for hybrid discrete/continuous systems".
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._loops.stepping.ode_system import Control, Parts, Problem, System
from cobnut._loops.switches import holding, watch

_BISECTIONS = 64


class Bracket(NamedTuple):
    found: Tensor
    before: Tensor  # The last time at which no cell has changed.
    after: Tensor


def _changes(old: Parts, new: Parts) -> list[Tensor]:
    """Which elements of the old cells differ in the new.

    In plain Python the lists may not match, since f may branch. It can do so only after a change in a shared switch.
    """
    changes = [torch.zeros_like(cell, dtype=torch.bool) for cell in old]
    for place, (a, b) in enumerate(zip(old, new, strict=False)):
        if a.shape == b.shape:
            changes[place] = (a != b) & (a == a) & (b == b)
    return changes


def _any(flags: Parts) -> Tensor:
    return functools.reduce(torch.logical_or, (each.any() for each in flags), torch.tensor(False))


def _first(flags: Parts, order: Sequence[int]) -> list[Tensor]:
    """All false but the first that is true, if the flags are taken in `order`."""
    picked, earlier = list(flags), torch.tensor(False)
    for number in order:
        each = flags[number]
        places = torch.arange(each.numel(), device=each.device).reshape(each.shape)
        picked[number] = each & ~earlier & (places == torch.where(each, places, each.numel()).amin())
        earlier = earlier | each.any()
    return picked


class Jumps:
    def __init__(self, problem: Problem, system: System, control: Control) -> None:
        self._field, self._system, self._control = problem.field, system, control
        self._resolution = 2.0**-_BISECTIONS * problem.times[-1]

    @torch.no_grad()
    def changed(self, time: Tensor, y: Tensor, cells: Parts) -> Tensor:
        return _any(_changes(cells, watch(self._field, time, y).cells))

    @torch.no_grad()
    def bracket(self, time: Tensor, stop: Tensor, y: Tensor, slope: Tensor, cells: Parts) -> Bracket:
        """The first change up to `stop`, along the tangent. It is exact for the switches that depend on time alone."""

        def changed(at: Tensor) -> Tensor:
            ahead = y + (at - time) * slope
            return self.changed(at, self._control.rounded(ahead) if self._system.at_start.on_state else y, cells)

        def halve(state: Parts) -> Parts:
            _, before, after = state
            middle = 0.5 * (before + after)
            beyond = changed(middle)
            running = (before < middle) & (middle < after) & (after - before > self._resolution)
            # The ends never meet, so that a step from one to the other always moves the time.
            return [
                running,
                torch.where(running & ~beyond, middle, before),
                torch.where(running & beyond, middle, after),
            ]

        found = changed(stop)
        _, before, after = self._control.repeat(halve, [found, time, stop], _BISECTIONS)
        return Bracket(found, torch.where(found, before, stop), after)

    @torch.no_grad()
    def _lands_on_a_kink(self, time: Tensor, y: Tensor, cells: Parts) -> Tensor:
        now = watch(self._field, time, y)
        pairs = zip(_changes(cells, now.cells), now.switches, strict=False)
        return _any(
            [change & (each.cell == 0) for change, each in pairs if each.is_kink and change.shape == each.cell.shape]
        )

    def cross(
        self,
        wanted: Tensor,
        time: Tensor,
        margin: Tensor,
        time_error: Tensor,
        parts: Parts,
        slopes: Parts,
        cells: Parts,
    ) -> tuple[Parts, Parts, Parts]:
        """The parts, their slopes and the cells at `time`, if `wanted`. The jump was at most `margin` ago. On the
        very point of a kink, where f has no derivative, they are taken `time_error` later."""
        count = len(parts)

        def step(state: Parts) -> Parts:
            running, time, margin, *rest = state
            parts: Parts = rest[:count]
            slope, cells = rest[count], rest[2 * count :]
            past = torch.where(self._lands_on_a_kink(time, parts[0], cells), time_error, 0)
            time, margin = time + past, margin + past
            if self._system.has_moving_jumps(time, parts):
                parts = self._with_saltation(time, margin, time_error, parts, slope.detach(), cells)
            slopes = self._system.slopes(time, parts)
            with torch.no_grad():
                cells = watch(self._field, time, parts[0]).cells
            # A derivative may be infinite at the very edge, as that of sqrt(t - onset) is, and yet have an integral.
            return [~running, time, margin, *parts, slopes[0], *map(finite_or_zero, slopes[1:]), *cells]

        last = self._control.repeat(step, [wanted, time, margin, *parts, *slopes, *cells], 1)[3:]
        return last[:count], last[count : 2 * count], last[2 * count :]

    def _with_saltation(
        self, time: Tensor, margin: Tensor, time_error: Tensor, parts: Parts, slope: Tensor, cells: Parts
    ) -> Parts:
        """The parts, with what they gain because the time of the jump depends on the parameters.

        Several switches may change at once, and their times need not move alike. So all are held in their old cells
        and released one by one, which shows how much of the jump each makes. A kink cannot be held. Any jump that
        remains while the other switches are held is put down to the first kink that has changed.
        """
        y = parts[0].detach()
        with torch.no_grad():
            held = watch(self._field, time, y, holding(cells))
        arrival = torch.where(held.slope.isfinite(), held.slope, slope)

        def release(state: Parts) -> Parts:
            _, before, *rest = state
            gains, waiting = rest[: len(parts)], rest[len(parts) :]
            picked = _first(waiting, order)
            waiting = [each & ~pick for each, pick in zip(waiting, picked, strict=True)]
            with torch.no_grad():
                after = watch(self._field, time, y, holding(cells, waiting)).slope
            after = torch.where(after.isfinite(), after, before)

            def gap(delay: Tensor, y: Tensor) -> Tensor:
                # From both sides, since on one of them it may be flat, as that of relu(t - onset) > 0 is.
                earlier = self._gap(time + delay - margin, y - margin * arrival, cells, picked)
                return earlier + self._gap(time + delay, y, cells, picked)

            more = self._system.saltation(parts, gap, arrival, before - after)
            return [_any(waiting), after, *map(torch.add, gains, more), *waiting]

        waiting = _changes(cells, held.cells)[: len(held.switches)]
        order = sorted(range(len(waiting)), key=lambda number: not held.switches[number].is_kink)
        # `slope` is from just before the jump, unless a whole step has crossed it.
        at_a_kink = _any([each for each, switch in zip(waiting, held.switches, strict=False) if switch.is_kink])
        before = torch.where(at_a_kink & (margin <= 4 * time_error), slope, arrival)
        state = [_any(waiting), before, *map(torch.zeros_like, parts), *waiting]
        gains = self._control.repeat(release, state, sum(each.numel() for each in waiting))[2 : 2 + len(parts)]
        return list(map(torch.add, parts, gains))

    def _gap(self, time: Tensor, y: Tensor, cells: Parts, picked: Sequence[Tensor]) -> Tensor:
        pairs = zip(watch(self._field, time, y, holding(cells)).switches, picked, strict=False)
        zero = torch.zeros_like(time)
        # Outside a model, autograd must not meet the gaps that are not picked, whose slopes may be NaN.
        gaps = (self._control.choose(pick.any(), torch.where(pick, each.gap, 0).sum(), zero) for each, pick in pairs)
        return sum(gaps, zero)


def finite_or_zero(x: Tensor) -> Tensor:
    return torch.where(x.abs() < torch.inf, x, 0)


def time_per_gap(rate: Tensor) -> Tensor:
    """How much later a jump comes for each unit added to a gap that changes at `rate`. Nothing, if that is zero."""
    return finite_or_zero(-1 / rate)
