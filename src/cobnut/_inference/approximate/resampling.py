"""From a mixture of normals to a `Fit`, by importance resampling."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._inference.approximate.normal import Normal
from cobnut._inference.approximate.objective import Objective
from cobnut._inference.approximate.psis import smoothed
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.generated import with_generated
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._runtime.host import Host
from cobnut._support.source_lines import warn_here

_LARGEST_K = 0.7
_FEWEST_PROPOSALS, _MOST_ROUNDS = 1000, 4
_LEAST_EFFECTIVE_SHARE, _FEWEST_DISTINCT = 0.05, 20
_WIDE_SHARE = 0.15  # Of the proposals, that come from a wider normal, so that the tails are covered (Hesterberg, 1995).
_CHUNK_NUMBERS = 2**22

_LOST_IN_ROUNDING = (
    "The approximation has gone so far out that rounding spoils its draws, so do not rely on them. The posterior may "
    "be improper. Give every parameter a proper prior."
)


class Approximation(NamedTuple):
    """What a method has found, and what its fit is to say."""

    normals: list[Normal]
    shares: Tensor
    metric: str
    method: str  # A sentence for `fit.choices`.
    advice: str  # For when the weights are poor.
    warnings: list[str]


def check_memory(objective: Objective, draws: int) -> None:
    traced = objective.traced
    proposed = _MOST_ROUNDS * max(draws, _FEWEST_PROPOSALS)
    needed = 8 * (proposed * (2 * traced.dim + 8) + draws * (traced.dim + traced.size_of(traced.shapes)))
    if needed > (objective.target if objective.device.type == "cuda" else Host()).free_bytes():
        raise MemoryError(f"draws={draws:,} needs {needed / 2**30:,.1f} GiB, more than is free. Ask for fewer.")


class Proposals:
    """Draws of an approximation, with their Pareto-smoothed weights. They are made in rounds of at least `draws`.

    Attributes:
        k: the shape of the weights' tail.
        effective: how many independent draws the weighted proposals are worth.
    """

    def __init__(self, objective: Objective, approximation: Approximation, draws: int) -> None:
        self._objective, self._approximation, self._draws = objective, approximation, draws
        self._chunks: list[tuple[Tensor, Tensor, Tensor]] = []
        self._add_round()

    @property
    def is_poor(self) -> bool:
        is_wasteful = self.effective < _LEAST_EFFECTIVE_SHARE * len(self._log_weights)
        return not self._is_even and (self.k > _LARGEST_K or is_wasteful)

    def resampled(self, worth: float) -> Fit:
        """Goes on for a few rounds, or until the proposals are `worth` so many draws. Then it chooses, and warns."""
        is_suspect = False  # Then every round is made, or the search would stop at the first k that passed by luck.
        for _ in range(_MOST_ROUNDS - 1):
            is_suspect |= self.is_poor
            if is_suspect or self.effective < worth:
                self._add_round()
        objective, traced = self._objective, self._objective.traced
        rows = systematic(capped(self._log_weights).exp(), self._draws, objective.uniform())
        points, lp = (torch.cat([chunk[part] for chunk in self._chunks])[rows][None] for part in (0, 1))
        values, facts = objective.density.constrain(points), self._facts()
        contents = Contents(draws=values, stats={"lp": lp}, dims=traced.dims, coords=traced.coords, facts=facts)
        contents = with_generated(contents, objective.generation) if objective.generation else contents
        for message in contents.facts.warnings:
            warn_here(message)
        return Fit(attach_data(contents, traced.bound, traced.usage, traced))

    def _add_round(self) -> None:
        objective, approximation = self._objective, self._approximation
        size, most = max(self._draws, _FEWEST_PROPOSALS), max(1, _CHUNK_NUMBERS // objective.dim)
        self._chunks += [_propose(objective, approximation, min(most, size - done)) for done in range(0, size, most)]
        log_ratios = torch.cat([chunk[2] for chunk in self._chunks])
        if not log_ratios.isfinite().any():
            problem = f"The posterior has no mass at any draw of its approximation. {approximation.advice}"
            raise ValueError(" ".join([problem, *approximation.warnings]))
        self._log_weights, self.k = smoothed(log_ratios)
        self.effective = 1 / (2 * self._log_weights).exp().sum().item()
        # k does not depend on the tail's scale, so it is only noise where no weight is twice the mean.
        self._is_even = log_ratios.softmax(0).max().item() * len(log_ratios) < 2

    def _facts(self) -> RunFacts:
        objective, approximation, count = self._objective, self._approximation, len(self._log_weights)
        weights = (
            f"Pareto k is {self.k:.2f}, and {count:,} proposals are worth {self.effective:,.0f} independent draws."
        )
        poor = f"The approximation is not close to the posterior: {weights} Means and intervals may be far off."
        warnings, noise = list(approximation.warnings), objective.noise(4)
        if not all(normal.survives_rounding(noise) for normal in approximation.normals):
            warnings.append(_LOST_IN_ROUNDING)
        if self.is_poor:
            warnings.append(f"{poor} {approximation.advice}")
        compiling, sampling = objective.compiled - objective.started, time.perf_counter() - objective.compiled
        return RunFacts(
            seed=objective.seed,
            engine=objective.density.engine,
            device=objective.target.name,
            metric=approximation.metric,
            choices={
                "method": approximation.method,
                "resampling": weights,
                "evaluations": f"{objective.gradients:,} gradients, and {objective.densities:,} of the density alone.",
            },
            warnings=warnings,
            timings={"compile": compiling, "sample": sampling},
        )


def capped(log_weights: Tensor) -> Tensor:
    """Lowers the largest until none is over a twentieth of their sum, which only poor weights are.

    Else one proposal could be nearly every draw, which gives an sd of zero and no autocorrelation to lower the ESS.
    """
    ascending = log_weights.cpu().sort().values
    # If the cap holds down all but the n smallest, those make up what the others leave of the twenty parts.
    caps = ascending.logcumsumexp(0)[-_FEWEST_DISTINCT:] - torch.arange(1, _FEWEST_DISTINCT + 1).double().log()
    return log_weights.clamp(max=caps[caps.isfinite()].min().item()).log_softmax(0)


def systematic(weights: Tensor, count: int, offset: Tensor) -> Tensor:
    """Rows in order, each its expected number of times, rounded up or down. `offset` is uniform on [0, 1).

    A row's copies are neighbours, like a Markov chain's rejections, so an ESS from autocorrelations allows for them.
    """
    totals = weights.cpu().cumsum(0)  # A GPU's running sum differs from run to run.
    marks = (torch.arange(count, dtype=torch.float64) + 1 - offset.cpu()) / count
    return torch.searchsorted(totals / totals[-1], marks).to(weights.device)


def _propose(objective: Objective, approximation: Approximation, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Independent points, their log density, and its excess over that of the whole mixture."""
    normals, shares, dim = approximation.normals, approximation.shares, objective.dim
    widening = 1 + 2 / math.sqrt(dim)  # With more, the two would not overlap.
    noise = objective.noise(count)
    noise = (widening * noise).where(objective.uniform(count, 1) < _WIDE_SHARE, noise)
    sources = (objective.uniform(count, 1) > shares.cpu().cumsum(0)[:-1].to(noise)).sum(1)
    points = torch.empty_like(noise)
    for number, normal in enumerate(normals):
        rows = (sources == number).nonzero()[:, 0]
        points[rows] = normal.from_noise(noise[rows])
    squares = torch.stack([normal.to_noise(points).square().sum(1) for normal in normals], 1).nan_to_num(math.inf)
    narrow = math.log1p(-_WIDE_SHARE) - squares / 2
    wide = math.log(_WIDE_SHARE) - dim * math.log(widening) - squares / (2 * widening**2)
    peaks = shares.log() - torch.stack([normal.log_volume() for normal in normals])
    lp = objective(points)
    log_ratios = lp - (peaks + narrow.logaddexp(wide)).logsumexp(1)
    return points, lp, log_ratios.nan_to_num(-math.inf, -math.inf, -math.inf)
