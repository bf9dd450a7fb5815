"""An ODE in plain PyTorch: Python runs the solver's loops, and autograd goes back through its steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from cobnut._loops.stepping.jumps import finite_or_zero, time_per_gap
from cobnut._loops.stepping.ode_solver import Solver
from cobnut._loops.stepping.ode_system import Parts, Problem, Solution
from cobnut._loops.stepping.tolerance import generic_vector
from cobnut._loops.switches import Field, for_autograd, watch


def solve_in_python(problem: Problem) -> Solution:
    probe = problem.field(problem.times.new_zeros(()), problem.start)
    start = problem.start.to(torch.promote_types(problem.start.dtype, probe.dtype))
    problem = problem._replace(start=start)
    wanted = torch.is_grad_enabled() and (start.requires_grad or probe.requires_grad)
    first = [start, generic_vector(start)] if wanted else [start]
    succeeded, (values, *_), slopes = Solver(problem, _Equations(problem), _Python(), first).solve()
    return Solution(succeeded, values, slopes)


def _derivative(output: Tensor, leaf: Tensor) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(output, leaf, materialize_grads=True, retain_graph=True)[0]


class _Equations:
    """The equations, and a second part that only serves to control the step size.

    At an equilibrium the solution allows steps that are too long for its gradient. So the second part follows
    v' = (df/dy)ᵀ v, which grows and decays at the same rates as the gradient.
    """

    is_transposed = True

    def __init__(self, problem: Problem) -> None:
        self._field, self._rtol = problem.field, problem.limits.rtol
        with torch.no_grad():
            self.at_start = watch(problem.field, problem.times.new_zeros(()), problem.start)
        self._slope = for_autograd(problem.field, self.at_start)

    def slopes(self, time: Tensor, parts: Parts) -> Parts:
        slope = self._slope(time, parts[0])
        if len(parts) == 1:
            return [slope]
        change = torch.zeros(slope.shape, dtype=parts[0].dtype, device=slope.device, requires_grad=True)
        projected = (self._slope(time, parts[0].detach() + change) * parts[1]).sum()
        return [slope, finite_or_zero(_derivative(projected, change))]

    def jacobian(self, time: Tensor, y: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = y.detach().requires_grad_()
            return torch.stack([_derivative(each, leaf) for each in self._slope(time, leaf)])

    def derivative_atol(self, size: Tensor, noise: Tensor) -> Tensor:
        return torch.full_like(size, 10 * self._rtol)

    def has_moving_jumps(self, time: Tensor, parts: Parts) -> bool:
        return watch(self._field, time, parts[0]).has_moving_jumps

    def saltation(self, parts: Parts, gap: Field, slope: Tensor, fall: Tensor) -> Parts:
        """The solution gains zero, with the gradient of the jump's time."""
        if not fall.any():
            return list(map(torch.zeros_like, parts))
        delay = torch.zeros((), dtype=torch.float64, device=slope.device, requires_grad=True)
        rate = _derivative(gap(delay, parts[0].detach() + delay * slope), delay)
        value = gap(delay.detach(), parts[0])
        gain = (fall * time_per_gap(rate) * (value - value.detach())).to(parts[0].dtype)
        return [gain, *map(torch.zeros_like, parts[1:])]


class _Python:
    def choose(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return if_true if condition else if_false

    def repeat(self, step: Callable[[Parts], Parts], state: Parts, most: int) -> Parts:
        while state[0]:
            state = step(state)
        return state

    def each(
        self, step: Callable[[Parts, Tensor], tuple[Parts, Parts]], state: Parts, ends: Tensor
    ) -> tuple[Parts, Parts]:
        rows = []
        for end in ends:
            state, kept = step(state, end)
            rows.append(kept)
        return state, [torch.stack(column) for column in zip(*rows, strict=True)]

    def rounded(self, y: Tensor) -> Tensor:
        return y
