"""One step of the explicit Runge-Kutta pair of orders 5 and 4 of Dormand and Prince (1980)."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cobnut._loops.stepping.ode_system import Parts, Step, System
from cobnut._loops.stepping.tolerance import Tolerance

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

# The step times the Jacobian's largest eigenvalue. Stability ends at 3.3, and accuracy alone keeps it far below this.
_NEAR_INSTABILITY = 2.0


def _combination(weights: Sequence[float], stages: Sequence[Parts]) -> list[Tensor]:
    terms = [[weight * part for part in stage] for weight, stage in zip(weights, stages, strict=True) if weight]
    return [functools.reduce(torch.add, column) for column in zip(*terms, strict=True)]


def moved(values: Parts, step: Tensor, slopes: Parts) -> list[Tensor]:
    return [value + step * slope for value, slope in zip(values, slopes, strict=True)]


class DormandPrince:
    def __init__(self, system: System, tolerance: Tolerance, watches_stiffness: bool) -> None:
        self._system, self._tolerance, self._watches_stiffness = system, tolerance, watches_stiffness

    def step(self, time: Tensor, step: Tensor, stop: Tensor, values: Parts, slopes: Parts, peak: Tensor) -> Step:
        stages, points = [slopes], []
        for node, weights in zip(_NODES, _WEIGHTS, strict=True):
            points.append(moved(values, step, _combination(weights, stages)))
            stages.append(self._system.slopes(stop if node == 1 else time + node * step, points[-1]))
        with torch.no_grad():
            errors = [step * each for each in _combination(_ERROR_WEIGHTS, stages)]
            # The last stage but one is at the end of the step too, and is ready sooner.
            squared = self._tolerance.squared_error(time, step, values, points[-1], slopes, stages[-2], errors, peak)
            if not self._watches_stiffness:
                return Step(points[-1], stages[-1], squared)
            # Those two stages differ mostly along the fastest direction (Hairer and Wanner, 1996, section IV.2).
            scales = torch.where(peak > 0, 1 / peak, 0.0)
            turn, gap = (((each[-1][0] - each[-2][0]) * scales).abs().sum() for each in (stages, points))
        return Step(points[-1], stages[-1], squared, step * turn > _NEAR_INSTABILITY * gap)
