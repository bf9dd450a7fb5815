"""Finds the posterior mode, by rounds of L-BFGS that each start from a fresh chart."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cobnut.gp._chart import Chart
from cobnut.gp._hyperparameters import Raw, first_values
from cobnut.gp._problem import Problem
from cobnut.gp._system import Spectrum

_REFUSED = 1e30  # Makes a line search step back, which infinity or NaN would not.
_LONGEST_ROUND = 30
_RIVAL_LENGTHS = (1 / 4, 1 / 16)  # As shares of the first length scales.
_SCOUTING_STEPS = 5
_PROFILE_FROM = 1000  # Points. From here, decomposing K costs as much as several steps in the other hyperparameters.


def find_mode(problem: Problem, start: Raw, max_steps: int) -> tuple[Raw, bool]:
    """The best point found, and whether it had stopped improving."""
    start, tolerance = Raw(*(each.detach() for each in start)), max(1e-6, 1e-10 * problem.y.numel())
    climb = _climb if len(problem.x) < _PROFILE_FROM else _climb_the_profile
    found, settled = climb(problem, start, max_steps, tolerance)
    # From too long a length scale, a quick signal looks like noise, and that reading is a mode of its own.
    fresh = first_values(problem.x.shape[1], problem.y, start.loadings.shape[1], problem.given_noise is None)
    rivals = [_scout(problem, fresh, math.log(share), tolerance) for share in _RIVAL_LENGTHS]
    height, rival = max(rivals, key=lambda pair: pair[0])
    if height > problem.objective(found):
        return climb(problem, rival, max_steps, tolerance)
    return found, settled


def _scout(problem: Problem, start: Raw, shift: float, tolerance: float) -> tuple[float, Raw]:
    """Where a few steps lead when the log length scales are shifted and held, after the height there."""
    start = start._replace(log_lengthscale=start.log_lengthscale + shift)
    held = problem.data_covariance(start)
    point, _ = _climb(problem, start, _SCOUTING_STEPS, tolerance, held)
    return problem.objective(point, held).item(), point


def _climb(
    problem: Problem, point: Raw, max_steps: int, tolerance: float, held: tuple[Spectrum, Tensor] | None = None
) -> tuple[Raw, bool]:
    """With `held`, the present data covariance, the length scales stay as they are."""

    def reached(*step: Tensor) -> Raw:
        return chart(*step) if held is None else chart(*step)._replace(log_lengthscale=point.log_lengthscale)

    taken = 0
    while taken < max_steps:
        chart = Chart(point, (held or problem.data_covariance(point))[0], problem.noise(point))
        steps = min(10 + taken, _LONGEST_ROUND, max_steps - taken)
        step, gain, _ = _maximise(lambda *step: problem.objective(reached(*step), held), point, steps, tolerance)
        point, taken = reached(*step), taken + steps
        if gain < 100 * tolerance:
            return point, True
    return point, False


def _climb_the_profile(problem: Problem, start: Raw, max_steps: int, tolerance: float) -> tuple[Raw, bool]:
    """Moves the length scales alone, and after each move takes the rest to their mode. There the gradient in the length
    scales is that of the profile, by the envelope theorem."""
    best, highest, settled = start, -math.inf, False
    # B's scale follows the length scales, which leaves the profile about ten times flatter than a slice.
    unit = 3 * Chart(start, problem.data_covariance(start)[0], problem.noise(start)).lengthscale_unit

    def profile(step: Tensor) -> Tensor:
        nonlocal best, highest, settled
        lengths = start.log_lengthscale + unit * step
        points, covariance = problem.data_covariance(best._replace(log_lengthscale=lengths))
        point = best._replace(log_lengthscale=lengths.detach())
        point, rests = _climb(problem, point, max_steps, tolerance, (points, covariance.detach()))
        value = problem.objective(point._replace(log_lengthscale=lengths), (points, covariance))
        if value > highest:
            best, highest, settled = point, value.item(), rests
        return value

    _, _, steps = _maximise(profile, [start.log_lengthscale], max_steps, 100 * tolerance)
    return best, settled and steps < max_steps


def _maximise(
    objective: Callable[..., Tensor], like: Sequence[Tensor], steps: int, tolerance: float
) -> tuple[list[Tensor], float, int]:
    """From zeros shaped as `like`: the best arguments found, what they gain, and the steps taken."""
    # The optimiser's own arithmetic is hundreds of tiny steps, each of which would wait for a GPU.
    flat = torch.zeros(sum(each.numel() for each in like), dtype=torch.float64, device="cpu", requires_grad=True)
    limits = {"max_iter": steps, "max_eval": 25 * steps, "history_size": _LONGEST_ROUND}
    optimiser = torch.optim.LBFGS(
        [flat], **limits, tolerance_grad=0, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )
    losses: list[float] = []

    def unpacked(vector: Tensor) -> list[Tensor]:
        parts = vector.to(like[0].device).split([each.numel() for each in like])
        return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]

    def loss() -> float:
        value = -objective(*unpacked(flat))
        (gradient,) = torch.autograd.grad(value, flat)
        usable = bool(value.isfinite() and gradient.isfinite().all())
        if not (usable or losses):
            raise RuntimeError(
                "The likelihood is not finite at the present hyperparameters. Give a larger noise, or make a new model."
            )
        flat.grad = gradient if usable else torch.zeros_like(flat)
        losses.append(value.item() if usable else _REFUSED)
        return losses[-1]

    optimiser.step(loss)
    return unpacked(flat.detach()), losses[0] - min(losses), optimiser.state[flat]["n_iter"]
