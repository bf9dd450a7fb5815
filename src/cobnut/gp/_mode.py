"""Finds the posterior mode, by rounds of L-BFGS that each start from a fresh chart."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.gp._clues import find_clue
from cobnut.gp._hyperparameters import Raw, first_values
from cobnut.gp._problem import Problem
from cobnut.gp._system import Spectrum
from cobnut.gp._whitening import Chart

_REFUSED = 1e30  # Makes a line search step back, which infinity or NaN would not.
_LONGEST_ROUND = 30
_SCOUTING_STEPS = 5
_LEAST_GAIN = 0.5  # In log density. A climb that gains less has come back to the same mode, or to one as good.
_PROFILE_FROM = 1000  # Points. From here, decomposing K costs as much as several steps in the other hyperparameters.


class _Mode(NamedTuple):
    height: float
    point: Raw
    settled: bool
    weights: Tensor


def find_mode(problem: Problem, start: Raw, max_steps: int) -> tuple[Raw, bool]:
    """The best point found, and whether it had stopped improving. Frozen hyperparameters stay as in `start`."""
    start, tolerance = Raw(*(each.detach() for each in start)), max(1e-6, 1e-10 * problem.y.numel())
    if "log_lengthscale" in problem.frozen:
        return _climb(problem, start, max_steps, tolerance, problem.data_covariance(start))
    climb = _climb if len(problem.x) < _PROFILE_FROM else _climb_the_profile
    fresh = first_values(problem.x.shape[1], problem.y, start.loadings.shape[1], problem.given_noise is None)
    fresh = fresh.with_fields(problem.frozen, start)

    def mode_from(point: Raw) -> _Mode:
        point, settled = climb(problem, point, max_steps, tolerance)
        known = problem.data_covariance(point)
        return _Mode(problem.objective(point, known).item(), point, settled, problem.weights(point, known[0]))

    def best_scout(*lengthscales: Tensor) -> tuple[float, Raw]:
        scouts = (_scout(problem, fresh._replace(log_lengthscale=each.log()), tolerance) for each in lengthscales)
        return max(scouts, key=lambda scout: scout[0])

    # A quick signal looks like noise until its own length scales are short and the others long, and that reading is a
    # mode of its own. Over lengths this long, all the other inputs together barely change the kernel.
    long = torch.full_like(start.log_lengthscale, 3 * math.sqrt(len(start.log_lengthscale)))
    best = mode_from(start)
    if clue := find_clue(problem.x, problem.y.nan_to_num()):
        height, rival = best_scout(clue.lengthscale(long), clue.lengthscale(long, stretch=3))
        if height > best.height:
            best = mode_from(rival)
    # A strong signal may hide a weaker one, which then shows in what the fit leaves over.
    while (clue := find_clue(problem.x, best.weights)) and clue.is_significant:
        height, rival = best_scout(clue.lengthscale(long), clue.lengthscale(best.point.lengthscale()))
        if height == -math.inf or (other := mode_from(rival)).height < best.height + _LEAST_GAIN:
            break
        best = other
    return best.point, best.settled


def _scout(problem: Problem, start: Raw, tolerance: float) -> tuple[float, Raw]:
    """Where a few steps lead while the length scales are held, after the height there."""
    held = problem.data_covariance(start)
    if not problem.objective(start, held).isfinite():  # Beside a tiny noise, long length scales may not factorise.
        return -math.inf, start
    point, _ = _climb(problem, start, _SCOUTING_STEPS, tolerance, held)
    return problem.objective(point, held).item(), point


def _climb(
    problem: Problem, point: Raw, max_steps: int, tolerance: float, held: tuple[Spectrum, Tensor] | None = None
) -> tuple[Raw, bool]:
    """With `held`, the present data covariance, the length scales stay as they are."""
    still = problem.frozen if held is None else problem.frozen | {"log_lengthscale"}
    if not any(value.numel() for name, value in point._asdict().items() if name not in still):
        return point, True

    def reached(*step: Tensor) -> Raw:
        return chart(*step).with_fields(still, point)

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
