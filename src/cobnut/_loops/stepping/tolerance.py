"""How large an error one step of an ODE may make.

Without an `atol`, each component is held to `rtol` of its own size, whatever its units and however far it has decayed.
To that is added only what no shorter step could remove: the effect of rounding y and t.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from cobnut._loops.stepping.jumps import finite_or_zero
from cobnut._loops.stepping.ode_system import Parts, Problem, System
from cobnut._loops.switches import holding, watch

_ULPS = 4  # How many times the least rounding error is put down to rounding.
# Two absolute tolerances. Below the first, digits are about to underflow. The second, which is small in any units,
# is for a component that is still rising from zero, as under the far tail of a pulse.
_FLOORS = {torch.float64: (1e-300, 1e-40), torch.float32: (1e-36, 1e-30)}

_Damp = Callable[[Tensor], Tensor] | None


def generic_vector(like: Tensor) -> Tensor:
    """Numbers from 1 to 2 with no pattern that an equation is likely to share."""
    return 1 + torch.arange(len(like), device=like.device, dtype=like.dtype) * 0.618034 % 1


def larger(a: Tensor, b: Tensor) -> Tensor:
    """Cheaper in a kernel than `torch.maximum`, which looks for NaN. It is `a` if either is NaN."""
    return torch.where(a < b, b, a)


def smaller(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b < a, b, a)


class Tolerance:
    def __init__(self, problem: Problem, system: System) -> None:
        self._problem, self._system, self._limits = problem, system, problem.limits
        self._epsilon = torch.finfo(problem.start.dtype).eps
        self._floors = _FLOORS.get(problem.start.dtype, _FLOORS[torch.float32])
        self._first_time = torch.where(problem.times > 0, problem.times, problem.times[-1]).amin()

    def time_error(self, time: Tensor) -> Tensor:
        """How uncertain rounding makes the time, which f is given in the precision of y."""
        span = self._problem.times[-1]
        time_error = _ULPS * torch.finfo(torch.float64).eps * span
        if self._system.at_start.reads_time:
            time_error = time_error + torch.minimum(self._epsilon * (self._problem.origin + time).abs(), 1e-5 * span)
        return time_error

    def has_decayed(self, y: Tensor, peak: Tensor) -> Tensor:
        """Whether a component is being followed far below the largest size that it has had."""
        if self._limits.atol is not None:
            return torch.tensor(False)
        return ((y.abs() < 1e-6 * peak) & (y.abs() > self._floors[0] / self._limits.rtol)).any()

    def atols(
        self, time: Tensor, step: Tensor, old: Parts, new: Parts, slopes: Parts, last: Parts, peak: Tensor, damp: _Damp
    ) -> Parts:
        """`last` are the slopes at the step's end. `damp` gives what an implicit step leaves of a change."""
        if self._limits.atol is not None:
            return [each.new_full((), self._limits.atol) for each in old]
        size, change = larger(old[0].abs(), new[0].abs()), self._slope_noise(time, old[0], slopes[0])
        noise = step * (finite_or_zero((damp(change) if damp else change).abs()) * (_ULPS / 1024))
        noise = noise + self._floor((new[0] - old[0]).abs() + step * (last[0] - slopes[0]).abs(), size, peak)
        return [noise, *(self._system.derivative_atol(size, noise) for _ in old[1:])]

    def squared_error(
        self,
        time: Tensor,
        step: Tensor,
        old: Parts,
        new: Parts,
        slopes: Parts,
        last: Parts,
        errors: Parts,
        peak: Tensor,
        damp: _Damp = None,
    ) -> Tensor:
        """In units of the tolerance: the mean square of the worst part. NaN if the new solution is not finite."""
        sizes = [larger(a.abs(), b.abs()) for a, b in zip(old, new, strict=True)]
        bends = [(b - a).abs() for a, b in zip(slopes, last, strict=True)]
        atols = self.atols(time, step, old, new, slopes, last, peak, damp)
        if self._system.at_start.reads_time or self._system.at_start.switches:
            time_error = self.time_error(time)
        else:  # The span of a stiff equation may be so long that its rounding would hide the early part.
            time_error = _ULPS * torch.finfo(torch.float64).eps * larger(time, self._first_time)
        errors = [errors[0] + (new[0] - new[0]), *errors[1:]]
        means = (
            (error / (self._limits.rtol * size + atol + time_error * bend)).square().mean()
            for error, size, atol, bend in zip(errors, sizes, atols, bends, strict=True)
        )
        return functools.reduce(torch.maximum, means)

    def _slope_noise(self, time: Tensor, y: Tensor, slope: Tensor) -> Tensor:
        """How 1,024 roundings of y change the slope. At an equilibrium, one such as `level - y` is all noise."""
        field, nudged = self._problem.field, y * (1 + 1024 * self._epsilon * (2 * generic_vector(y) - 1.75))
        if self._system.at_start.on_state:  # The nudge may cross a jump, which is not noise.
            change = watch(field, time, nudged, holding(watch(field, time, y).cells)).slope - slope
        else:
            change = field(time, nudged) - slope
        return change

    def _floor(self, change: Tensor, size: Tensor, peak: Tensor) -> Tensor:
        """The least absolute tolerance.

        f may lose digits to a constant of its own, as `1 - exp(y)` does near zero. The steps then become far shorter
        than a smooth solution needs. In such steps, an error as small as the rounding of the peak is accepted.
        """
        rtol, (underflow, at_onset) = self._limits.rtol, self._floors
        stalled = change < 0.2 * rtol**0.2 * size
        rounding = torch.where(stalled, min(1000 * self._epsilon, 0.1 * rtol) * peak, 0)
        started = (self._problem.start != 0) | (peak > at_onset / rtol)
        return rounding + torch.where(started, peak.new_tensor(underflow), at_onset)
