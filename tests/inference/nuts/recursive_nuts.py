"""The slow, obvious twin of the kernel's WALNUTS: a recursion that keeps every point, on the same random numbers."""

import math
from dataclasses import dataclass

import numpy as np

from tests.random.philox_twin import normal, philox, uniform

FOR_MOMENTUM, FOR_JITTER, FOR_SUBTREE, FOR_LEAF = 2, 3, 4, 5
MAX_HALVINGS = 10


@dataclass
class Point:
    position: np.ndarray
    momentum: np.ndarray
    log_density: float
    gradient: np.ndarray
    substeps: int = 0  # The leapfrog steps that led here from the point before.

    @property
    def energy(self):
        return self.momentum @ self.momentum / 2 - self.log_density


def leapfrog(density, point, step):
    momentum = point.momentum + step / 2 * point.gradient
    position = point.position + step * momentum
    log_density, gradient = density(position)
    return Point(position, momentum + step / 2 * gradient, log_density, gradient)


def turns(points):
    total = sum(point.momentum for point in points)
    return not (total @ points[0].momentum > 0 and total @ points[-1].momentum > 0)


def turns_in_three_quarters(points):
    """Each span is judged at its outer end."""
    momenta, quarter = np.array([point.momentum for point in points]), len(points) // 4
    total = 0
    for ordered in momenta, momenta[::-1]:
        total += ordered[: 3 * quarter].sum(0) @ ordered[0]
    return total < 0


class Transition:
    """One transition under a unit metric."""

    def __init__(self, density, position, step, max_depth, seed, chain, cross_checks=True, quarters=True):
        self.density, self.cross_checks, self.quarters, self.longest = density, cross_checks, quarters, 4 * 2**max_depth
        self.bits = lambda purpose, number: philox(seed, (number, purpose, 0, chain))
        momentum = np.array([normal(*self.bits(FOR_MOMENTUM, i)) for i in range(len(position))])
        self.start = self.draw = Point(position, momentum, *density(position))
        self.step_size = step * (1 + 0.1 * (2 * uniform(*self.bits(FOR_JITTER, 0)[:2]) - 1))
        self.steps, self.depth, self.acceptance, self.diverged = 0, 0, 0.0, False
        self.gradients = self.refinements = 0
        self.is_irreversible = self.is_too_long = False
        self.reached_limit = self.run(max_depth) or self.is_too_long

    def run(self, max_depth):
        trajectory = [self.start]
        while self.depth < max_depth and sum(point.substeps for point in trajectory) <= self.longest:
            bits = self.bits(FOR_SUBTREE, self.depth)
            direction = 1 if bits[2] >> 31 else -1
            older = trajectory[::direction]
            self.subtree = []
            newer = self.build(older[-1], direction * self.step_size, self.depth)
            if newer is None:
                return False
            if math.log(uniform(*bits[:2])) < log_weight(newer) - log_weight(older):
                self.draw = self.choose(newer)
            self.depth += 1
            if self.joined_turns(older, newer):
                return False
            trajectory = (older + newer)[::direction]
        return True

    def build(self, edge, step, depth):
        """The next 2^depth points, or None if they diverge or turn back."""
        if depth == 0:
            self.subtree.append(point := self.refined_step(edge, step))
            self.is_too_long = bool(point) and sum(each.substeps for each in self.subtree[1:]) > self.longest
            return [point] if point and not self.is_too_long else None
        older = self.build(edge, step, depth - 1)
        newer = older and self.build(older[-1], step, depth - 1)
        return older + newer if newer and not self.joined_turns(older, newer) else None

    def attempt(self, start, step, halvings):
        """Where it ends, its error, whether it blew up, and whether that was at a wall."""
        point, energies = start, [start.energy]
        for done in range(2**halvings):
            point = leapfrog(self.density, point, step / 2**halvings)
            self.gradients += 1
            if not math.isfinite(point.energy):
                return point, point.energy - start.energy, True, done >= 16 and np.ptp(energies) <= 3
            energies.append(point.energy)
            if max(energies) - min(energies) > 1000:
                return point, point.energy - start.energy, True, False
        return point, point.energy - start.energy, False, False

    def search(self, start, step, last=MAX_HALVINGS):
        """The halvings of the first attempt that settles, or else `last`; its end; and whether it blew up."""
        coarser = math.nan
        for halvings in range(last + 1):
            before = self.gradients
            end, error, blew_up, is_wall = self.attempt(start, step, halvings)
            if step * self.direction > 0 and not halvings and math.isfinite(error):
                self.acceptance += math.exp(min(0, self.start.energy - end.energy))
            if is_wall or abs(error) <= 3 or abs(error - coarser) <= 0.75 or halvings == MAX_HALVINGS:
                self.last_cost = self.gradients - before
                return halvings, end, blew_up
            coarser = error
        self.last_cost = self.gradients - before
        return last + 1, end, blew_up

    def refined_step(self, edge, step):
        self.steps, self.direction = self.steps + 1, step
        halvings, end, self.diverged = self.search(edge, step)
        self.refinements += halvings > 0
        self.gradients += halvings > 0  # The kernel evaluates the step's start again.
        if halvings and not self.diverged:
            back, *_ = self.search(end, -step, halvings)
            if back >= halvings:  # The kernel does not retrace the attempt that it has made forwards.
                self.gradients -= self.last_cost
            self.is_irreversible = back != halvings
        if self.is_irreversible:
            return None
        self.diverged |= end.energy - self.start.energy > 1000
        end.substeps = 2**halvings
        return None if self.diverged else end

    def joined_turns(self, older, newer):
        if self.quarters and len(older) >= 8 and turns_in_three_quarters(older + newer):
            return True
        across = turns(older + newer[:1]) or turns(older[-1:] + newer)
        return turns(older + newer) or (self.cross_checks and across)

    def choose(self, points):
        """Each point in turn replaces the choice with its share of the weight so far."""
        chosen, before = points[0], self.steps - len(points)
        for count, point in enumerate(points[1:], start=2):
            if math.log(uniform(*self.bits(FOR_LEAF, before + count)[:2])) < -point.energy - log_weight(points[:count]):
                chosen = point
        return chosen


def log_weight(points):
    return np.logaddexp.reduce([-point.energy for point in points])
