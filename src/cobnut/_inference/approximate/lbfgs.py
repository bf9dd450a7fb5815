"""L-BFGS (Nocedal and Wright, chapter 7) from many starts at once, for a log density that may be NaN in places.

A *turn* is one evaluation for every path. Each is at its own place in its line search, so none waits for another.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDING = 8 * torch.finfo(torch.float64).eps  # The relative error of a log density.
_MOST_PAIRS, _FEWEST_PAIRS, _MOST_NUMBERS = 40, 6, 2**21
_MOST_TRIALS, _WOLFE_TRIALS, _PATIENCE = 50, 8, 30
_TURNS_BETWEEN_WAITS = 8  # On a GPU. A path that ends meanwhile stands still.

WithGradient = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass
class Paths:
    """The first axis of each tensor is the path."""

    position: Tensor
    value: Tensor
    gradient: Tensor
    # The estimate of the inverse Hessian: a diagonal, and a ring of pairs of a step and the gradient's fall along it.
    # Each pair is scaled so that its product is 1.
    diagonal: Tensor
    steps: Tensor
    falls: Tensor
    products: Tensor  # Of each step with each later fall.
    learned: Tensor  # How many pairs have entered the ring since it was last emptied.
    # The line search: the next trial is `length` along `direction`, between lengths known to be too short and too long.
    direction: Tensor
    length: Tensor
    short: Tensor
    long: Tensor
    trials: Tensor
    # Since the value last rose by more than its rounding: the steps taken, and the least gain that any expected.
    idle: Tensor
    least_gain: Tensor
    has_ended: Tensor  # Whether it can get no further.

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, rows: Tensor) -> "Paths":
        return Paths(**{name: tensor[rows] for name, tensor in vars(self).items()})

    def __setitem__(self, rows: Tensor, other: "Paths") -> None:
        for name, tensor in vars(self).items():
            tensor[rows] = getattr(other, name)

    @property
    def has_pairs(self) -> Tensor:
        return self.learned > 0

    @property
    def noise(self) -> Tensor:
        return ROUNDING * (1 + self.value.abs())

    @property
    def has_converged(self) -> Tensor:
        return self.least_gain < (100 * self.noise).clamp(min=1e-6)

    def is_running(self, precisely: bool) -> Tensor:
        """A path stops once its gain is lost in the value's rounding. `precisely` goes on by the gradient alone."""
        return ~self.has_ended & (self.least_gain > (1e-22 if precisely else self.noise))

    def times_inverse_hessian(self, vectors: Tensor) -> Tensor:
        """For columns shaped (path, dim, n). Each of Nocedal's two loops is one triangular solve."""
        size = self.steps.shape[1]
        numbers = self.learned[:, None] - size + torch.arange(size, device=vectors.device)  # From the oldest.
        rows, slots = torch.arange(len(self), device=vectors.device)[:, None], numbers % size
        is_used, ages = (numbers >= 0)[..., None], slots.argsort(1)
        products = self.products[rows, slots].gather(2, slots[:, None].expand(-1, size, -1))
        products = products.where(is_used & is_used.mT, 0)

        def solved(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
            in_order = right[rows, slots].where(is_used, 0)
            return torch.linalg.solve_triangular(matrix, in_order, upper=upper, unitriangular=True)[rows, ages]

        first = solved(products, self.steps @ vectors, upper=True)
        scaled = self.diagonal[..., None] * (vectors - (first.mT @ self.falls).mT)
        return scaled + (solved(products.mT, first - self.falls @ scaled, upper=False).mT @ self.steps).mT


def begin(position: Tensor, value: Tensor, gradient: Tensor) -> Paths:
    """Paths from points at which the value and gradient are finite."""
    count, dim = position.shape
    pairs = max(_FEWEST_PAIRS, min(_MOST_PAIRS, 3 * dim, _MOST_NUMBERS // (count * dim)))
    return Paths(
        position=position.clone(),
        value=value.clone(),
        gradient=gradient.clone(),
        diagonal=torch.ones_like(position),
        steps=position.new_zeros(count, pairs, dim),
        falls=position.new_zeros(count, pairs, dim),
        products=position.new_zeros(count, pairs, pairs),
        learned=torch.zeros_like(value, dtype=torch.int64),
        direction=_steepest(gradient),
        length=torch.ones_like(value),
        short=torch.zeros_like(value),
        long=torch.full_like(value, math.inf),
        trials=torch.zeros_like(value),
        idle=torch.zeros_like(value),
        least_gain=torch.full_like(value, math.inf).where(gradient.any(1), 0),
        has_ended=torch.zeros_like(value, dtype=torch.bool),
    )


def advance(objective: WithGradient, paths: Paths, turns: int, precisely: bool = False) -> None:
    """Moves `paths` uphill, in place. Those that have stopped leave the batch."""
    stride = _TURNS_BETWEEN_WAITS if paths.value.is_cuda else 1
    rows = paths.is_running(precisely).nonzero()[:, 0]
    batch = paths[rows]
    for turn in range(turns):
        is_running = batch.is_running(precisely)
        if turn % stride == 0 and not is_running.all():
            paths[rows] = batch
            kept = is_running.nonzero()[:, 0]
            rows, batch, is_running = rows[kept], batch[kept], is_running[kept]
        if not len(rows):
            return
        batch = _turn(objective, batch, is_running)
    paths[rows] = batch


def _turn(objective: WithGradient, old: Paths, is_running: Tensor) -> Paths:
    """Tries Wolfe's conditions. Where a gain is lost in rounding, the slope decides (Hager and Zhang, 2005)."""
    position = old.position + old.length[:, None] * old.direction
    value, gradient = objective(position)
    slope, its_slope = (old.gradient * old.direction).sum(1), (gradient * old.direction).sum(1)
    gain, noise, expected = value - old.value, old.noise, old.length * slope
    has_risen = (gain > noise.maximum(1e-4 * expected)) | ((gain.abs() <= noise) & (its_slope > -0.9 * slope))
    is_flatter = its_slope <= 0.9 * slope
    is_last = is_running & (old.trials >= _MOST_TRIALS)
    is_cornered = (old.trials >= _WOLFE_TRIALS) & old.long.isfinite()  # At a wall, the slope never flattens.
    moves = is_running & has_risen & (is_flatter | ((is_cornered | is_last) & (gain > noise)))
    fails, runs_off = is_last & ~moves, is_last & has_risen & old.long.isinf()
    searches, has_gained = is_running & ~moves & ~fails, moves & (gain > noise)

    short, long = old.length.where(has_risen, old.short), old.long.where(has_risen, old.length)
    to_peak = (expected / (2 * (expected - gain))).nan_to_num(0).clamp(0.1, 0.5)  # Of a parabola.
    length = torch.where(long.isinf(), 4 * short, torch.where(short > 0, (short + long) / 2, to_peak * long))
    new = _with_pair(old, position - old.position, old.gradient - gradient, moves, forgets=fails)
    new.position, new.gradient = (
        position.where(moves[:, None], old.position),
        gradient.where(moves[:, None], old.gradient),
    )
    new.value = value.where(moves, old.value)
    newton = new.times_inverse_hessian(new.gradient[..., None])[..., 0]
    new.direction = newton.where(new.has_pairs[:, None], _steepest(new.gradient))
    new.length, new.trials = length.where(searches, 1), (old.trials + 1).where(searches, 0)
    new.short, new.long = short.where(searches, 0), long.where(searches, math.inf)

    # Without curvature, the direction says nothing of the distance to go, unless the gradient is zero.
    to_gain = (new.gradient * new.direction).sum(1)
    to_gain = to_gain.where((new.has_pairs & (to_gain >= 0)) | (new.gradient == 0).all(1), math.inf)
    new.least_gain = to_gain.where(has_gained, old.least_gain.minimum(to_gain))
    new.idle = (old.idle + moves).where(~has_gained, 0)
    new.has_ended = old.has_ended | (new.idle >= _PATIENCE) | (fails & ~old.has_pairs) | runs_off
    return new


def _with_pair(paths: Paths, step: Tensor, fall: Tensor, moves: Tensor, forgets: Tensor) -> Paths:
    """Learns from the steps along which the density curves down. After a failed search the pairs may be stale, and go.

    The ring is written in place. The diagonal's update is Gilbert and Lemaréchal's, as in Pathfinder. It finds
    each coordinate's own scale.
    """
    unit = (step * fall).sum(1, keepdim=True).rsqrt()
    step, fall, old = unit * step, unit * fall, paths.diagonal
    shares = step.square() / old
    unexplained = (1 - shares / shares.sum(1, keepdim=True)).clamp(min=0)
    diagonal = 1 / ((old * fall.square()).sum(1, keepdim=True) / old * unexplained + fall.square())
    learns = moves & (diagonal.isfinite() & (diagonal > 0)).all(1)
    rows, slots = torch.arange(len(paths), device=step.device), paths.learned % paths.steps.shape[1]
    for ring, latest in ((paths.steps, step), (paths.falls, fall)):
        ring[rows, slots] = latest.where(learns[:, None], ring[rows, slots])
    products = (paths.steps @ fall[..., None])[..., 0]
    paths.products[rows, :, slots] = products.where(learns[:, None], paths.products[rows, :, slots])
    learned = (paths.learned + learns).masked_fill(forgets, 0)
    return dataclasses.replace(paths, diagonal=diagonal.where(learns[:, None], old), learned=learned)


def _steepest(gradient: Tensor) -> Tensor:
    """The gradient, scaled so that its largest element is 1."""
    return (gradient / gradient.abs().amax(1, keepdim=True)).nan_to_num(0)
