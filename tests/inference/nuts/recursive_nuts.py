"""The slow, obvious twin of the kernel's NUTS: a recursion that keeps every point, on the same random numbers."""

import math
from dataclasses import dataclass

import numpy as np

from tests.random.philox_twin import normal, philox, uniform

FOR_MOMENTUM, FOR_JITTER, FOR_SUBTREE, FOR_LEAF = 2, 3, 4, 5


@dataclass
class Point:
    position: np.ndarray
    momentum: np.ndarray
    log_density: float
    gradient: np.ndarray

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


class Transition:
    """One transition under a unit metric."""

    def __init__(self, density, position, step, max_depth, seed, chain, cross_checks=True):
        self.density, self.cross_checks = density, cross_checks
        self.bits = lambda purpose, number: philox(seed, (number, purpose, 0, chain))
        momentum = np.array([normal(*self.bits(FOR_MOMENTUM, i)) for i in range(len(position))])
        self.start = self.draw = Point(position, momentum, *density(position))
        self.step_size = step * (1 + 0.1 * (2 * uniform(*self.bits(FOR_JITTER, 0)[:2]) - 1))
        self.steps, self.depth, self.acceptance, self.diverged = 0, 0, 0.0, False
        self.reached_limit = self.run(max_depth)

    def run(self, max_depth):
        trajectory = [self.start]
        while self.depth < max_depth:
            bits = self.bits(FOR_SUBTREE, self.depth)
            direction = 1 if bits[2] >> 31 else -1
            older = trajectory[::direction]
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
            point = leapfrog(self.density, edge, step)
            self.steps += 1
            error = point.energy - self.start.energy
            self.diverged = not (math.isfinite(error) and error <= 1000)
            self.acceptance += 0 if self.diverged else math.exp(min(0, -error))
            return None if self.diverged else [point]
        older = self.build(edge, step, depth - 1)
        newer = older and self.build(older[-1], step, depth - 1)
        return older + newer if newer and not self.joined_turns(older, newer) else None

    def joined_turns(self, older, newer):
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
