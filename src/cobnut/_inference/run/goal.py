"""`ess=`: whether a run has gone far enough, how far it goes next, and what to say if it never gets there."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from cobnut._inference.engines.settings import Settings, checked_count
from cobnut._results.warnings.elements import MAX_RHAT, MIN_DRAWS, Elements

# A run grows by a factor between these. The least bounds the cost of all checks, and the most that of a poor estimate.
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 2.0
_MARGIN = 1.1
_ROUND = 10  # Kept draws.
_UNMIXED_RHAT = 1.1  # Each half of a chain then has about five effective draws, or fewer.


@dataclass(frozen=True)
class Goal:
    ess: float
    max_draws: int

    def shortfall(self, ess: np.ndarray, rhat: np.ndarray, length: int) -> np.ndarray:
        """How many times its `length` a run should need, for the elements on the last axis. Up to 1 is enough.

        ESS grows with the draws, and R-hat's excess falls likewise. Elements that have neither ask for nothing.
        """
        with np.errstate(divide="ignore"):
            factors = np.fmax(self.ess / ess, (rhat - 1) / (MAX_RHAT - 1))
        return np.asarray(np.fmax.reduce(factors, -1, initial=MIN_DRAWS / length))

    def is_at_limit(self, settings: Settings) -> bool:
        return settings.kept >= self.max_draws // settings.thin

    def next_draws(self, settings: Settings, shortfall: float = math.inf) -> int:
        growth = min(max(_MARGIN * shortfall, _LEAST_GROWTH), _MOST_GROWTH)
        kept = _ROUND * math.ceil(growth * settings.kept / _ROUND)
        return min(kept, self.max_draws // settings.thin) * settings.thin

    def missed(self, elements: Elements, settings: Settings) -> str:
        """The warning of a run that has stopped short."""
        rhat, length = elements["r_hat"], settings.kept
        limit = (
            f"max_draws={self.max_draws:,}"
            if self.is_at_limit(settings)
            else f"{settings.draws:,} draws a chain, with no memory for more (use store=, keep= or thin=),"
        )
        start = f"The run stopped at {limit} before reaching ess={self.ess:,g} and an R-hat of {MAX_RHAT}."
        if length < MIN_DRAWS:
            return f"{start} Neither can be judged from fewer than {MIN_DRAWS} kept draws a chain. Raise max_draws."
        if (unmixed := rhat > _UNMIXED_RHAT).any():
            return (
                f"{start} The chains do not mix in {elements.worst(unmixed, rhat, '.2f')}, by R-hat, so more draws are "
                "unlikely to help. Look for several modes, or for parameters that the data and priors do not bound."
            )
        needed = _MARGIN * float(self.shortfall(elements.ess, rhat, length)) * settings.draws
        slow = (elements.ess < self.ess) | (rhat > MAX_RHAT)
        return (
            f"{start} The chains mix, but slowly: the ESS is lowest for "
            f"{elements.worst(slow, np.floor(elements.ess), ',.0f', sign=-1)}. "
            f"About max_draws={100 * math.ceil(needed / 100):,} should do."
        )


def goal_of(ess: float | None, max_draws: int, settings: Settings) -> Goal | None:
    max_draws = checked_count("max_draws", max_draws, 1)
    if ess is None:
        return None
    if isinstance(ess, bool) or not isinstance(ess, numbers.Real) or not 0 < float(ess) < math.inf:
        raise ValueError(f"ess={ess!r} is not possible. Give a positive number, such as 1000, or None.")
    if max_draws < settings.draws:
        raise ValueError(
            f"max_draws={max_draws:,} is less than draws={settings.draws:,}, which with ess= is the least that a "
            "chain runs. Raise max_draws, or lower draws."
        )
    return Goal(float(ess), max_draws)
