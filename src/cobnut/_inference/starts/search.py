"""The host's side of the search for starting points. search.h is the chains'.

Chains search at iteration -1, and then wait. If a fit may have several modes, the host sends its chains back to that
iteration to evaluate points for it, and if it has, to search for longer. Then it places each chain at its start.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cobnut._density.traced import TracedModel
from cobnut._inference.engines.chains import Chains, SharedArray, stride_of
from cobnut._inference.engines.settings import Settings
from cobnut._inference.engines.state import Field, rare
from cobnut._inference.starts import prior
from cobnut._inference.starts.asking import POINTS, Questions
from cobnut._inference.starts.ends import Ends, are_unfinished, choose_ends, may_have_several_modes
from cobnut._inference.starts.modes import IDLE_CHANCES, Survey, TableShape, survey
from cobnut._model.layout import Layout
from cobnut._runtime import defines

PHASES = (
    "FRESH",
    "STARTING",
    "PROBING",
    "BUILDING",
    "CLIMBING",
    "EVALUATING",
    "PLACED",
    "JUMPING",
    "RECENTRING",
    "RECENTRED",
    "RELEASED",
)
"""What a chain is doing. Checkpoints hold these numbers, so a new phase goes last."""

# Rows among the subtrees' vectors. Points to evaluate take the place of L-BFGS's pairs, which come first.
_ENTRY_ROW, _ENDS_ROW, _MOST_ENDS, _END_VECTORS = 10, 12, 8, 5
BORROWED_VECTORS = _ENDS_ROW + _MOST_ENDS * _END_VECTORS

_MOST_MODES, _MOST_LEADING = 16, 32
_MOST_MODES_OF_MANY, _MOST_LEADING_OF_MANY = 8, 8  # Each of many fits has a table.
VISITS_VECTORS = _MOST_MODES // 8

_MOST_SEARCHING_CHAINS = 64  # Of one fit.
_TRIES_BESIDE_INIT = 8
# Evaluations of one chain, for each iteration of warm-up: in all, if it is one of a few or of many; and on one path.
_BUDGET, _BUDGET_OF_MANY, _FEW_CHAINS, _LONGEST_PATH = 0.4, 0.15, 16, 0.25

SEARCH_STATE = (
    Field("int", "modes"),  # In its fit's table.
    *rare(
        Field("int", "fit"),  # Its number, among those of the launch.
        Field("int", "coordinates"),  # Of its fit.
        Field("i64", "first_prior_start"),  # The row at which its fit's begin.
        # The path under way (search.h).
        Field("wide", "slope"),
        Field("wide", "stretch"),  # Lengthens the step where the density does not curve down.
        Field("wide", "entry_mass"),
        Field("int", "is_held"),
        Field("int", "pairs"),
        Field("int", "path_steps"),
        Field("int", "paths"),  # Those that have ended,
        Field("int", "ends"),  # and how many distinct ends are kept.
        Field("wide", "highest_end", start=-math.inf),
        Field("wide", "highest_lost", start=-math.inf),  # Of the peaks that there was no room to keep.
        Field("int", "searches_again"),
        Field("int", "points_left"),
        # Jumps between modes (jumps.h). The counts are of the iterations after warm-up.
        Field("int", "mode"),
        Field("int", "proposed_mode"),
        Field("int", "has_tried_jump"),
        Field("int", "has_jumped"),  # Warm-up included, but see `judge_jump`.
        Field("int", "jumps"),
        Field("int", "crossings"),
    ),
)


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
        self.has_ended = False
        self.facts: dict[int, dict[str, Any]] = {}  # `Survey.facts`, of the fits that had several peaks.
        self._surveys: Questions[Survey | None] | None = None
        self.arrays = {
            "search": SharedArray("const wide", (len(_Plan._fields),), is_saved=False),
            "prior_starts": SharedArray("const real", (len(fits.models), self._prior_rows, stride), is_saved=False),
            "modes": SharedArray("const real", (self._count, shape.modes, shape.offsets["MODE_SIZE"])),
        }
        rows = {"POINTS": POINTS, "ENTRY_ROW": _ENTRY_ROW, "ENDS_ROW": _ENDS_ROW, "END_VECTORS": _END_VECTORS}
        sizes = {"MOST_ENDS": _MOST_ENDS, "MOST_MODES": shape.modes, "LEADING": shape.leading}
        lists = (PHASES, _Plan._fields, (*Ends._fields[_END_VECTORS - 1 :], "crowds"))
        enums = "".join(f"enum {{ {', '.join(names).upper()} }};\n" for names in lists)
        self.declarations = defines(rows | sizes | shape.offsets | {"IDLE_CHANCES": str(IDLE_CHANCES)}) + enums

    def begin(self, chains: Chains) -> None:
        fits, states, warmup = self._fits, chains.states, self._settings.warmup
        model_of = np.repeat(np.arange(len(fits.models)), np.multiply(fits.counts, self._chains))
        states["fit"], own = np.divmod(np.arange(len(states)), self._chains)
        searching = self._chains if chains.has_given_starts else min(self._chains, _MOST_SEARCHING_CHAINS)
        states["iteration"] = np.where(own < searching, -1, 0)
        states["first_prior_start"] = model_of * self._prior_rows
        states["coordinates"] = np.array([model.dim for model in fits.models])[model_of]
        budget = warmup * (_BUDGET if self._chains <= _FEW_CHAINS else _BUDGET_OF_MANY)
        plan = _Plan(budget, _LONGEST_PATH * warmup, searching, self._prior_rows)
        if chains.has_given_starts:  # With effects held fixed, the scale of a hierarchy would climb down its funnel.
            plan = plan._replace(budget=min(budget, _TRIES_BESIDE_INIT), longest_path=0)
        chains.write("search", torch.tensor(plan, dtype=chains.wide, device="cpu"))
        starts = torch.zeros(self.arrays["prior_starts"].shape, dtype=chains.layout.dtype, device="cpu")
        for rows, model in zip(starts, fits.models, strict=True):
            # Many fits share these, so they must not depend on one fit's data.
            seed, may_use_data = (self._settings.seed, True) if fits.seed is None else (fits.seed, False)
            rows[:, chains.places[: model.dim]] = prior.prior_starts(model, len(rows), seed, may_use_data)
        chains.write("prior_starts", starts)

    def synchronise(self, chains: Chains) -> None:
        """Call it whenever all chains are at iteration 0, until it `has_ended`."""
        with np.errstate(all="ignore"):
            if self._surveys is None:  # Also after a checkpoint is restored, since the ends are still in place.
                self._ends = ends = _ends_of(chains, 1 if chains.has_given_starts else self._chains)
                is_open = may_have_several_modes(ends) | (self._settings.is_one_fit & (are_unfinished(ends).sum(1) > 0))
                several = [] if chains.has_given_starts else np.flatnonzero(is_open).tolist()
                lost = chains.states["highest_lost"].reshape(self._count, -1).max(1)
                dtype = np.dtype(f"f{chains.layout.dtype.itemsize}")
                alike = self._chains, self._shape, dtype, chains.is_centred
                self._surveys = Questions(
                    {fit: survey(ends.at(fit), lost[fit], *alike) for fit in several}, self._chains
                )
            else:
                self._surveys.take_answers(chains)
            if self._surveys.ask(chains):
                chains.states["phase"] = PHASES.index("EVALUATING")
                return
            found, self._surveys = {fit: each for fit, each in self._surveys.finished.items() if each}, None
            if not self._search_again(chains, [fit for fit, each in found.items() if each.may_miss_modes]):
                self._place(chains, self._ends, found)
                self.has_ended = True
            del self._ends

    def _search_again(self, chains: Chains, fits: list[int]) -> bool:
        """Once, for those fits. Where there are two modes there may be more, and one that is missed has no weight."""
        states = chains.states
        if not fits or states["searches_again"].any():
            return False
        again = np.isin(states["fit"], fits) & (states["attempt"] > 0)
        for name, value in {
            "searches_again": 1,
            "iteration": -1,
            "evaluations": 0,
            "phase": PHASES.index("STARTING"),
        }.items():
            states[name][again] = value
        return True

    def _place(self, chains: Chains, ends: Ends, surveys: dict[int, Survey]) -> None:
        states, rivals = chains.states, len(chains.states) // len(ends.value)
        chosen = np.arange(len(ends.value))[:, None], choose_ends(ends, rivals)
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
        starts = starts.reshape(len(states), 2, -1)
        if states["failed"].any():  # These keep the last point that they tried, for the error.
            starts[states["failed"] != 0, :1] = chains.read_rows("far_position", 1)[states["failed"] != 0]
        chains.write_rows("position", starts[:, :1])
        chains.write_rows("variance", starts[:, 1:])

    def state(self) -> dict[str, Any]:
        return {"has_ended": self.has_ended, "facts": list(self.facts.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self.has_ended, self.facts = state["has_ended"], dict(state["facts"])


def _ends_of(chains: Chains, rivals: int) -> Ends:
    """Each group of `rivals` chains pools its ends. A chain that the user has given a start keeps to its own."""
    counts = chains.states["ends"].reshape(-1, rivals)[:, :_MOST_SEARCHING_CHAINS]
    most = max(1, counts.max())
    used = slice(_ENDS_ROW, _ENDS_ROW + _END_VECTORS * int(most))
    kept = chains.vectors("subtrees", used, _MOST_SEARCHING_CHAINS if len(counts) == 1 else None)
    rows = (
        kept.unflatten(0, (len(counts), -1))[:, :_MOST_SEARCHING_CHAINS]
        .to("cpu", copy=True)
        .numpy()
        .astype(float, copy=False)
    )
    rows = rows.reshape(len(counts), -1, _END_VECTORS, chains.stride)
    peak, variance, entry, entry_variance, facts = np.moveaxis(rows, 2, 0)
    exists = (np.arange(most) < counts[..., None]).reshape(len(facts), -1)
    # In float32 a finite log density may overflow as it is stored.
    value = np.where(exists, facts[..., 0].clip(-1e300), -np.inf)
    return Ends(peak, variance, entry, entry_variance, value, exists & (facts[..., 1] != 0), facts[..., 2])
