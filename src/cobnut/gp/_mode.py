"""Finds the posterior mode by L-BFGS, in rounds. Each round whitens the coordinates again at the present point."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut.gp._hyperparameters import Raw, initial_values
from cobnut.gp._problem import Problem
from cobnut.gp._screening import screen_inputs
from cobnut.gp._system import Spectrum
from cobnut.gp._whitening import Whitening

_PENALTY = 1e30  # The loss where the objective is not finite. The line search backs off from it, but not from NaN.
_LONGEST_ROUND = 30
_PILOT_STEPS = 5
_LEAST_GAIN = 0.5  # In log density. A restart that gains less has found the same mode, or one that is no better.
# From this many points, decomposing K costs as much as several steps in the other hyperparameters.
_PROFILE_FROM = 1000


class _Mode(NamedTuple):
    value: float
    point: Raw
    converged: bool
    weights: Tensor


def find_mode(problem: Problem, start: Raw, max_steps: int) -> tuple[Raw, bool]:
    """The best point found, and whether L-BFGS converged there. Frozen hyperparameters stay as in `start`."""
    start, tolerance = Raw(*(each.detach() for each in start)), max(1e-6, 1e-10 * problem.y.numel())
    if "log_lengthscale" in problem.frozen:
        return _optimise(problem, start, max_steps, tolerance, problem.data_covariance(start))
    optimise = _optimise if len(problem.x) < _PROFILE_FROM else _optimise_profile
    fresh = initial_values(problem.x.shape[1], problem.y, start.loadings.shape[1], problem.given_noise is None)
    fresh = fresh.with_fields(problem.frozen, start)

    def mode_from(point: Raw) -> _Mode:
        point, converged = optimise(problem, point, max_steps, tolerance)
        known = problem.data_covariance(point)
        return _Mode(problem.objective(point, known).item(), point, converged, problem.weights(point, known[0]))

    def best_pilot_run(*lengthscales: Tensor) -> tuple[float, Raw]:
        runs = (_pilot_run(problem, fresh._replace(log_lengthscale=each.log()), tolerance) for each in lengthscales)
        return max(runs, key=lambda run: run[0])

    # A signal with a short length scale in a few inputs can be mistaken for noise, which is a local mode. So restart
    # with short length scales in the inputs that screening finds, and `long` ones in the rest. Those are so long that
    # all the other inputs together barely change the kernel.
    long = torch.full_like(start.log_lengthscale, 3 * math.sqrt(len(start.log_lengthscale)))
    best = mode_from(start)
    if signal := screen_inputs(problem.x, problem.y.nan_to_num()):
        value, candidate = best_pilot_run(signal.lengthscale(long), signal.lengthscale(long, stretch=3))
        if value > best.value:
            best = mode_from(candidate)
    # A strong signal may hide a weaker one, which then shows in the residuals.
    while (signal := screen_inputs(problem.x, best.weights)) and signal.is_significant:
        value, candidate = best_pilot_run(signal.lengthscale(long), signal.lengthscale(best.point.lengthscale()))
        if value == -math.inf or (other := mode_from(candidate)).value < best.value + _LEAST_GAIN:
            break
        best = other
    return best.point, best.converged


def _pilot_run(problem: Problem, start: Raw, tolerance: float) -> tuple[float, Raw]:
    """Takes a few steps with the length scales fixed. Returns the objective's value there, and the point."""
    fixed_covariance = problem.data_covariance(start)
    # With a tiny noise and long length scales, the covariance may fail to factorise.
    if not problem.objective(start, fixed_covariance).isfinite():
        return -math.inf, start
    point, _ = _optimise(problem, start, _PILOT_STEPS, tolerance, fixed_covariance)
    return problem.objective(point, fixed_covariance).item(), point


def _optimise(
    problem: Problem,
    point: Raw,
    max_steps: int,
    tolerance: float,
    fixed_covariance: tuple[Spectrum, Tensor] | None = None,
) -> tuple[Raw, bool]:
    """Runs L-BFGS from `point`. Returns the point reached, and whether it converged.

    If `fixed_covariance`, the data covariance at `point`, is given, the length scales do not move.
    """
    fixed = problem.frozen if fixed_covariance is None else problem.frozen | {"log_lengthscale"}
    if not any(value.numel() for name, value in point._asdict().items() if name not in fixed):
        return point, True

    def reached(*step: Tensor) -> Raw:
        return whitening(*step).with_fields(fixed, point)

    taken = 0
    while taken < max_steps:
        whitening = Whitening(point, (fixed_covariance or problem.data_covariance(point))[0], problem.noise(point))
        steps = min(10 + taken, _LONGEST_ROUND, max_steps - taken)
        step, gain, _ = _lbfgs(
            lambda *step: problem.objective(reached(*step), fixed_covariance), point, steps, tolerance
        )
        point, taken = reached(*step), taken + steps
        if gain < 100 * tolerance:
            return point, True
    return point, False


def _optimise_profile(problem: Problem, start: Raw, max_steps: int, tolerance: float) -> tuple[Raw, bool]:
    """Maximises the profile posterior of the length scales, which needs fewer decompositions of K.

    After each move of the length scales, the other hyperparameters are optimised with K fixed. By the envelope theorem,
    the gradient in the length scales is then that of the profile.
    """
    best, best_value, converged = start, -math.inf, False
    # B's scale adjusts to the length scales, so the profile curves about ten times less than the objective does with B
    # fixed.
    unit = 3 * Whitening(start, problem.data_covariance(start)[0], problem.noise(start)).lengthscale_unit

    def profile(step: Tensor) -> Tensor:
        nonlocal best, best_value, converged
        lengths = start.log_lengthscale + unit * step
        points, covariance = problem.data_covariance(best._replace(log_lengthscale=lengths))
        point = best._replace(log_lengthscale=lengths.detach())
        point, inner_converged = _optimise(problem, point, max_steps, tolerance, (points, covariance.detach()))
        value = problem.objective(point._replace(log_lengthscale=lengths), (points, covariance))
        if value > best_value:
            best, best_value, converged = point, value.item(), inner_converged
        return value

    _, _, steps = _lbfgs(profile, [start.log_lengthscale], max_steps, 100 * tolerance)
    return best, converged and steps < max_steps


def _lbfgs(
    objective: Callable[..., Tensor], like: Sequence[Tensor], steps: int, tolerance: float
) -> tuple[list[Tensor], float, int]:
    """Maximises `objective`, starting from zeros with the shapes of `like`.

    Returns the best arguments, how much the objective rose, and the number of steps taken.
    """
    # The optimiser runs on the CPU. Its own arithmetic is hundreds of tiny operations, each of which would wait for a
    # GPU.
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
        losses.append(value.item() if usable else _PENALTY)
        return losses[-1]

    optimiser.step(loss)
    return unpacked(flat.detach()), losses[0] - min(losses), optimiser.state[flat]["n_iter"]
