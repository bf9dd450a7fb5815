"""The adaptive Runge-Kutta pair of orders 5 and 4 of Dormand and Prince (1980).

It is written once, in torch. By itself it runs in Python; in a model it is traced, and its loops are the kernel's. The
state is a tuple: the solution, and perhaps its sensitivities, whose errors count as much. Steps end on the times that
are asked for, so nothing is interpolated. Step control follows Hairer, Nørsett and Wanner (1993), section II.4.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Parts = Sequence[Tensor]
Slopes = Callable[[Tensor, Parts], Parts]

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


class Limits(NamedTuple):
    rtol: float
    atol: float
    max_steps: int


class Control(Protocol):
    """The three ways in which the solver branches."""

    def choose(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor: ...

    def repeat(self, step: Callable[[Parts], Parts], state: Parts, most: int) -> Parts:
        """Steps while `state[0]` is true."""

    def each(
        self, step: Callable[[Parts, Tensor], tuple[Parts, Parts]], state: Parts, ends: Tensor
    ) -> tuple[Parts, Parts]:
        """The last state, and what each step kept, stacked."""


def _combination(weights: Sequence[float], stages: Sequence[Parts]) -> list[Tensor]:
    terms = [[weight * part for part in stage] for weight, stage in zip(weights, stages, strict=True) if weight]
    return [functools.reduce(torch.add, column) for column in zip(*terms, strict=True)]


class Solver:
    def __init__(self, slopes: Slopes, limits: Limits, control: Control) -> None:
        self._slopes, self._limits, self._control = slopes, limits, control

    def solve(self, first: Parts, times: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Whether it succeeded; each part at every time; and the first part's slope at every time."""
        zero = times.new_zeros(())
        slopes = self._slopes(zero, first)
        size = self._first_size(first[0].detach(), slopes[0].detach(), times[-1])
        state = [times[-1] >= 0, zero, size, zero, zero, *first, *slopes]
        (succeeded, *_), (*parts, slope) = self._control.each(self._interval, state, times)
        return succeeded, parts, slope

    def _first_size(self, y: Tensor, slope: Tensor, span: Tensor) -> Tensor:
        scale = self._limits.atol + self._limits.rtol * y.abs()
        size, speed = (y / scale).square().mean(), (slope / scale).square().mean()
        guess = torch.where((size > 1e-10) & (speed > 1e-10), 0.01 * (size / speed).sqrt(), 0.0)
        return torch.clamp(guess.to(span.dtype), 1e-6 * span, 0.01 * span)

    def _interval(self, state: Parts, end: Tensor) -> tuple[Parts, Parts]:
        sound = state[0] & (end >= state[1])
        attempt = functools.partial(self._attempt, end)
        state = self._control.repeat(attempt, [sound & (end > state[1]), *state[1:]], self._limits.max_steps + 1)
        _, time, _, _, _, *rest = state
        return [sound & (time == end), *state[1:]], rest[: len(rest) // 2 + 1]

    def _attempt(self, end: Tensor, state: Parts) -> Parts:
        _, time, size, spent, rough_until, *rest = state
        values, slopes = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        lands = 1.01 * size >= end - time
        step = torch.where(lands, end - time, size)
        stages: list[Parts] = [slopes]
        for node, weights in zip(_NODES, _WEIGHTS, strict=True):
            new = [value + step * slope for value, slope in zip(values, _combination(weights, stages), strict=True)]
            stages.append(self._slopes(time + node * step, new))
        with torch.no_grad():
            squared = self._squared_error(values, new, [step * each for each in _combination(_ERROR_WEIGHTS, stages)])
        accepted = squared <= 1
        growth = torch.where(squared < torch.inf, (0.9 * (-0.1 * squared.log()).exp()).clamp(0.2, 10), 0.2)
        # Steps do not grow within one that was rejected, or they could leap the very pulse that it had found.
        rough_until = torch.where(accepted, rough_until, time + step)
        growth = torch.where(time + step < rough_until, growth.clamp(max=1), growth)
        arrived = accepted & lands
        # A step that was cut short to land says little about the size that the next could have.
        size = torch.where(arrived & (growth > 1), torch.maximum(size, step * growth), step * growth)
        time, spent = torch.where(arrived, end, torch.where(accepted, time + step, time)), spent + ~arrived
        going = ~arrived & (spent < self._limits.max_steps) & (size > 1e-15 * (time.abs() + end.abs()))
        chosen = map(functools.partial(self._control.choose, accepted), (*new, *stages[-1]), rest)
        return [going, time, size, spent, rough_until, *chosen]

    def _squared_error(self, old: Parts, new: Parts, errors: Parts) -> Tensor:
        """In units of the tolerance: the mean square of the worst part. NaN if a new value is not finite."""
        atol, rtol = self._limits.atol, self._limits.rtol
        means = (
            ((error + (after - after)) / (atol + rtol * torch.maximum(before.abs(), after.abs()))).square().mean()
            for before, after, error in zip(old, new, errors, strict=True)
        )
        return functools.reduce(torch.maximum, means)
