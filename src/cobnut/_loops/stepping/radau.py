"""One step of the implicit Radau IIA method of order 5, for stiff equations (Hairer and Wanner, 1996, section IV.8).

Newton's method finds the three stages of every part at once, with the Jacobian from the start of the step. In the
eigenvectors of the method's matrix its equations fall apart into a real and a complex one, each of the state's size.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from cobnut._loops.stepping.jumps import finite_or_zero
from cobnut._loops.stepping.ode_system import Control, Parts, Problem, Step, System
from cobnut._loops.stepping.tolerance import Tolerance, larger

_ROOT = math.sqrt(6)
_NODES = np.array([(4 - _ROOT) / 10, (4 + _ROOT) / 10, 1])
# A collocation method integrates 1, t and t^2 exactly up to each node.
_POWERS = np.vander(_NODES, 3, increasing=True)
_INVERSE = _POWERS @ np.linalg.inv(_POWERS * _NODES[:, None] / [1, 2, 3])
_SHIFTS, _VECTORS = np.linalg.eig(_INVERSE)
_OWN = np.argsort(_SHIFTS.imag)[1:]  # The real eigenvalue, and one of the conjugate pair.
_INTO, _BACK, _SHIFTS = np.linalg.inv(_VECTORS)[_OWN], _VECTORS[:, _OWN] * [1, 2], _SHIFTS[_OWN]
_ERROR_WEIGHTS = np.array([[-13 - 7 * _ROOT, -13 + 7 * _ROOT, -1]]) / 3

_MOST_ITERATIONS = 10
_CONVERGED = 0.01**2  # The squared size of a correction, in units of the tolerance.


def _like(numbers: np.ndarray, like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=like.dtype, device=like.device)


def _mixed(weights: np.ndarray, stages: Tensor) -> Tensor:
    """Combinations of the rows of `stages`."""
    return (_like(weights, stages).reshape(*weights.shape, *[1] * (stages.dim() - 1)) * stages).sum(1)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each has a first axis of shifts. The vectors may have a last one of columns."""
    return (matrices.reshape(*matrices.shape, *[1] * (vectors.dim() - 2)) * vectors.unsqueeze(1)).sum(2)


class Radau:
    def __init__(self, problem: Problem, system: System, control: Control, tolerance: Tolerance) -> None:
        self._system, self._control, self._tolerance, self._rtol = system, control, tolerance, problem.limits.rtol

    def _inverses(self, jacobian: Tensor, step: Tensor) -> Parts:
        """The real and the imaginary parts of (shift - step J)^-1, by Gauss-Jordan elimination.

        It does not pivot, so that a lane can do it alone. If that spoils it, Newton's method does not converge, and a
        shorter step makes the diagonal dominant.
        """
        eye = torch.eye(len(jacobian), dtype=jacobian.dtype, device=jacobian.device)

        def eliminate(matrix: Parts, unit: Tensor) -> tuple[Parts, Parts]:
            rows = [(each * unit[:, None]).sum(1, keepdim=True) for each in matrix]
            columns = [(each * unit).sum(2, keepdim=True) for each in matrix]
            a, b = ((each * unit).sum(2, keepdim=True) for each in rows)
            a, b = a / (a * a + b * b), -b / (a * a + b * b)
            in_row, in_column = unit[:, None] > 0, unit > 0
            c, d = torch.where(in_column, 1.0, rows[0]), torch.where(in_column, 0.0, rows[1])
            c, d = a * c - b * d, a * d + b * c
            changes = columns[0] * c - columns[1] * d, columns[0] * d + columns[1] * c
            triples = zip(matrix, (c, d), changes, strict=True)
            return [torch.where(in_row, row, torch.where(in_column, 0.0, old) - less) for old, row, less in triples], []

        real, imaginary = (_like(each, eye)[:, None, None] * eye for each in (_SHIFTS.real, _SHIFTS.imag))
        return self._control.each(eliminate, [real - step.to(eye.dtype) * jacobian, imaginary], eye)[0]

    def step(self, time: Tensor, step: Tensor, stop: Tensor, values: Parts, slopes: Parts, peak: Tensor) -> Step:
        with torch.no_grad():
            inverse = self._inverses(finite_or_zero(self._system.jacobian(time, values[0])), step)
            inverses = [inverse, [each.mT for each in inverse] if self._system.is_transposed else inverse][
                : len(values)
            ]

            def damped(place: int, change: Tensor) -> Tensor:
                """What is left of a change once the stiff components have settled."""
                return _times(inverses[place][0][:1], change[None])[0] * _SHIFTS[0].real

            atols = self._tolerance.atols(
                time, step, values, values, slopes, slopes, peak, functools.partial(damped, 0)
            )

        def stage(_: Parts, node_and_unit: Tensor, *, moves: Parts) -> tuple[Parts, Parts]:
            node, unit = node_and_unit[0], node_and_unit[1:].to(moves[0].dtype)
            own = [
                value + (unit.reshape(3, *[1] * value.dim()) * each).sum(0)
                for value, each in zip(values, moves, strict=True)
            ]
            return [], self._system.slopes(torch.where(node == 1, stop, time + node * step), own)

        def correct(state: Parts) -> Parts:
            _, count, _, *moves = state
            table = _like(np.column_stack([_NODES, np.eye(3)]), time)
            stages = self._control.each(functools.partial(stage, moves=moves), [], table)[1]
            new, sizes = [], []
            for value, move, slope, (real, imaginary), atol in zip(values, moves, stages, inverses, atols, strict=True):
                residual = step.to(move.dtype) * slope - _mixed(_INVERSE, move)
                a, b = _mixed(_INTO.real, residual), _mixed(_INTO.imag, residual)
                change = _mixed(_BACK.real, _times(real, a) - _times(imaginary, b))
                change = change - _mixed(_BACK.imag, _times(real, b) + _times(imaginary, a))
                new.append(move + change)
                scale = self._rtol * larger(value.abs(), (value + new[-1][2]).abs()) + atol
                sizes.append((change / scale).detach().square().mean())
            size = functools.reduce(torch.maximum, sizes).to(time.dtype)
            return [(size > _CONVERGED) & (count + 1 < _MOST_ITERATIONS), count + 1, size, *new]

        zero, still = torch.zeros_like(time), [each.new_zeros(3, *each.shape) for each in values]
        _, _, size, *moves = self._control.repeat(correct, [step >= 0, zero, zero, *still], _MOST_ITERATIONS)
        new = [value + each[2] for value, each in zip(values, moves, strict=True)]
        last = self._system.slopes(stop, new)
        with torch.no_grad():
            # The estimate is of order 3, and so too large by about this factor when the tolerance is tight.
            share = min(1.0, 10 * self._rtol ** (1 / 3)) / _SHIFTS[0].real
            raw = (
                step.to(move.dtype) * slope + _mixed(_ERROR_WEIGHTS, move)[0]
                for slope, move in zip(slopes, moves, strict=True)
            )
            errors = [share * damped(place, each) for place, each in enumerate(raw)]
            squared = self._tolerance.squared_error(
                time, step, values, new, slopes, slopes, errors, peak, functools.partial(damped, 0)
            )
        return Step(new, last, torch.where(size <= _CONVERGED, squared, math.inf))
