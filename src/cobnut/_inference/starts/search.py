"""The host's side of the search for starting points. search.h is the chains'.

Chains search at iteration -1, and then wait. The host sends them back to that iteration for as long as it has work for
them: to search in better coordinates, to finish paths, to evaluate points, or to look for more modes. Then it places
each chain at its start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains, SharedArray, stride_of
from cobnut._inference.engines.settings import Settings
from cobnut._inference.starts import prior
from cobnut._inference.starts.asking import Rounds, answer
from cobnut._inference.starts.ends import (
    Ends,
    choose_ends,
    may_have_several_modes,
    without_overshoots,
    without_runaways,
)
from cobnut._inference.starts.finishing import beyond_a_valley, finish
from cobnut._inference.starts.funnels import (
    may_have_stalled,
    may_hide_modes,
    start_above_funnels,
    without_funnels,
)
from cobnut._inference.starts.modes import NO_TABLE, Survey, TableShape, are_modes, survey
from cobnut._inference.starts.protocol import DECLARATIONS, MOST_SEARCHING_CHAINS, PHASES, ends_of, send_back
from cobnut._inference.starts.recentring import recentre
from cobnut._model.layout import Layout
from cobnut._runtime import defines

_MOST_MODES, _MOST_LEADING = 16, 32
_MOST_MODES_OF_MANY, _MOST_LEADING_OF_MANY = 8, 8  # Each of many fits has a table.
VISITS_VECTORS = _MOST_MODES // 8

_TRIES_BESIDE_INIT = 8
# Evaluations of one chain, for each iteration of warm-up: in all, if it is one of a few or of many; and on one path.
_BUDGET, _BUDGET_OF_MANY, _FEW_CHAINS, _LONGEST_PATH = 0.4, 0.15, 16, 0.25
# A mode is as hard to find in a short run as in a long one, so a fit searches at least as much as the defaults would.
# Only a warm-up too short to tune anything searches less.
_USUAL_CHAINS, _USUAL_WARMUP, _SHORTEST_WARMUP = 4, 1000, 100


class Fits(NamedTuple):
    """The models of a run's fits. Each stands for `counts` consecutive ones."""

    models: Sequence[TracedModel]
    counts: Sequence[int]
    seed: int | None = None  # The call's, if the fits have seeds of their own.


class _Plan(NamedTuple):
    """The kernel reads `budget` as `s->search[BUDGET]`, and so on."""

    budget: float
    longest_path: float
    fit_chains: int
    prior_rows: int


class Search:
    def __init__(self, fits: Fits, settings: Settings, layout: Layout) -> None:
        self._fits, self._settings, self._count, stride = fits, settings, sum(fits.counts), stride_of(layout)
        self._chains, self._prior_rows = settings.chains // self._count, prior.count_for(layout.dim)
        most = (_MOST_MODES, _MOST_LEADING) if settings.is_one_fit else (_MOST_MODES_OF_MANY, _MOST_LEADING_OF_MANY)
        self._shape = shape = TableShape(most[0], min(most[1], layout.dim), stride)
        self._dtype = np.dtype(f"f{layout.dtype.itemsize}")
        self.has_ended = False
        self.facts: dict[int, dict[str, Any]] = {}  # `Survey.facts`, of the fits that had several peaks or a funnel.
        self._rounds: Rounds[None] | None = None
        self.arrays = {
            "search": SharedArray("const wide", (len(_Plan._fields),), is_saved=False),
            "prior_starts": SharedArray("const real", (len(fits.models), self._prior_rows, stride), is_saved=False),
            "modes": SharedArray("const real", (self._count, shape.modes, shape.offsets["MODE_SIZE"])),
        }
        sizes = defines({"MOST_MODES": shape.modes, "LEADING": shape.leading} | shape.offsets)
        self.declarations = f"{DECLARATIONS}{sizes}enum {{ {', '.join(_Plan._fields).upper()} }};\n"

    def begin(self, chains: Chains) -> None:
        fits, states, warmup = self._fits, chains.states, self._settings.warmup
        model_of = np.repeat(np.arange(len(fits.models)), np.multiply(fits.counts, self._chains))
        states["fit"], own = np.divmod(np.arange(len(states)), self._chains)
        searching = self._chains if chains.has_given_starts else min(self._chains, MOST_SEARCHING_CHAINS)
        states["iteration"] = np.where(own < searching, -1, 0)
        states["first_prior_start"] = model_of * self._prior_rows
        states["coordinates"] = np.array([model.dim for model in fits.models])[model_of]
        usual = _USUAL_WARMUP * min(1, warmup / _SHORTEST_WARMUP)
        budget = warmup * (_BUDGET if self._chains <= _FEW_CHAINS else _BUDGET_OF_MANY)
        budget = max(budget, _BUDGET * usual * _USUAL_CHAINS / searching)
        plan = _Plan(budget, _LONGEST_PATH * max(warmup, usual), searching, self._prior_rows)
        if chains.has_given_starts:  # With effects held fixed, the scale of a hierarchy would climb down its funnel.
            plan = plan._replace(budget=min(budget, _TRIES_BESIDE_INIT), longest_path=0)
        chains.write("search", torch.tensor(plan, dtype=chains.wide, device="cpu"))
        starts = torch.zeros(self.arrays["prior_starts"].shape, dtype=chains.layout.dtype, device="cpu")
        flags = np.zeros((len(fits.models), chains.stride), bool)
        for rows, own_flags, model in zip(starts, flags, fits.models, strict=True):
            own_flags[chains.places[: model.dim].numpy()] = prior.are_logarithmic(model).numpy()
            # Many fits share these, so they must not depend on one fit's data.
            seed, may_use_data = (self._settings.seed, True) if fits.seed is None else (fits.seed, False)
            rows[:, chains.places[: model.dim]] = prior.prior_starts(model, len(rows), seed, may_use_data)
        chains.write("prior_starts", starts)
        self._logarithmic = flags.repeat(fits.counts, 0)

    def synchronise(self, chains: Chains) -> None:
        """Call it whenever all chains are at iteration 0, until it `has_ended`."""
        self._rounds = self._rounds or self._direct(chains)
        with np.errstate(all="ignore"):
            next(self._rounds, None)

    def _direct(self, chains: Chains) -> Rounds[None]:
        """All that it decides from lies in the chains, so after a checkpoint is restored it can begin again."""
        if chains.has_given_starts:  # Each chain keeps to its own ends.
            ends = ends_of(chains, 1)
            self._place(chains, ends, ends, {})
            return
        models = [
            model for model, count in zip(self._fits.models, self._fits.counts, strict=True) for _ in range(count)
        ]
        while True:
            ends = ends_of(chains, self._chains)
            if not (yield from recentre(chains, ends, models)):
                ends = without_overshoots(ends, self._logarithmic)
                rest = without_runaways(without_funnels(ends), self._logarithmic, torch.finfo(chains.layout.dtype).eps)
                rest = yield from self._without_stalled(chains, ends, rest)
                sags = yield from beyond_a_valley(chains, rest)
                if not finish(chains, rest, sags):
                    surveys = yield from self._survey(chains, rest, sags)
                    doubted = [fit for fit, each in surveys.items() if each.may_miss_modes]
                    if not _search_again(chains, doubted + np.flatnonzero(may_hide_modes(ends, rest)).tolist()):
                        self._place(chains, ends, rest, surveys)
                        return
            yield

    def _without_stalled(self, chains: Chains, ends: Ends, rest: Ends) -> Rounds[Ends]:
        is_stalled = may_have_stalled(ends, rest)
        fits = np.flatnonzero(is_stalled.any(1)).tolist()
        asking = {fit: are_modes(rest.at((fit, is_stalled[fit])), self._shape, self._dtype) for fit in fits}
        for fit, found in (yield from answer(chains, self._chains, asking)).items():
            is_stalled[fit, np.flatnonzero(is_stalled[fit])[found]] = False
        return rest.without(is_stalled)

    def _survey(self, chains: Chains, ends: Ends, sags: np.ndarray) -> Rounds[dict[int, Survey]]:
        """Of the fits that may have several modes."""
        lost = chains.states["highest_lost"].reshape(self._count, -1).max(1)
        alike = self._chains, self._shape, self._dtype
        fits = np.flatnonzero(may_have_several_modes(ends) | sags.any(1)).tolist()
        asking = {fit: survey(ends.at(fit), sags[fit], lost[fit], *alike) for fit in fits}
        return {fit: each for fit, each in (yield from answer(chains, self._chains, asking)).items() if each}

    def _place(self, chains: Chains, ends: Ends, rest: Ends, surveys: dict[int, Survey]) -> None:
        """`rest` are the ends that have not been forgotten."""
        states, rivals = chains.states, len(chains.states) // len(ends.value)
        chosen = np.arange(len(ends.value))[:, None], choose_ends(rest, rivals)
        starts = np.stack([ends.entry[chosen], ends.entry_variance[chosen]], 2)
        states["phase"], states["failed"] = PHASES.index("PLACED"), np.repeat(ends.paths.sum(1) == 0, rivals)
        states["evaluations"] = 0  # They then do not depend on when a checkpoint was taken.
        tables = np.zeros(self.arrays["modes"].shape if surveys else 0)
        for fit, found in surveys.items():
            starts[fit], self.facts[fit] = found.starts, found.facts
            tables[fit, : len(found.table)] = found.table
            states["modes"][fit * rivals : (fit + 1) * rivals] = len(found.table)
        if surveys:
            chains.write("modes", torch.from_numpy(tables).to(chains.layout.dtype))
        for fit in start_above_funnels(starts, ends, rest):
            self.facts[fit] = self.facts.get(fit, NO_TABLE) | {"has_funnel": True}
        starts = starts.reshape(len(states), 2, -1)
        if states["failed"].any():  # These keep the last point that they tried, for the error.
            starts[states["failed"] != 0, :1] = chains.read_rows("far_position", 1)[states["failed"] != 0]
        chains.write_rows("position", starts[:, :1])
        chains.write_rows("variance", starts[:, 1:])
        self.has_ended = True

    def state(self) -> dict[str, Any]:
        return {"has_ended": self.has_ended, "facts": list(self.facts.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self.has_ended, self.facts = state["has_ended"], dict(state["facts"])


def _search_again(chains: Chains, fits: list[int]) -> bool:
    """Once, for those fits. Where there are two modes there may be more, and one that is missed has no weight."""
    states = chains.states
    again = np.flatnonzero(np.isin(states["fit"], fits) & (states["attempt"] > 0) & (states["searches_again"] == 0))
    send_back(chains, again, "STARTING", searches_again=1, has_finished_ends=0)
    return len(again) > 0
