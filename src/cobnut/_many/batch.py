"""The draws of one group's fits: diagnosed all at once, and made into a `Fit` when one is asked for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cobnut._data.data import ROWS
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.draw_buffer import dropped_names
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.clues import clues_of
from cobnut._inference.run.options import Options
from cobnut._inference.starts.report import ModeReport
from cobnut._many.data_sets import DataSets
from cobnut._many.groups import Group
from cobnut._model.dimensions import Dimensions
from cobnut._model.run import Variable
from cobnut._model.running import BoundModel
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.diagnostics.measures import SUMMARY, USUAL, Statistic, measure
from cobnut._results.fit import note_summary
from cobnut._results.io.mapped import streaming
from cobnut._results.posterior import Posterior
from cobnut._results.warnings import problems
from cobnut._results.warnings.elements import MAX_RHAT, MIN_DRAWS, MIN_ESS, Dropped, Elements
from cobnut._results.warnings.multimodality import MIN_CHAINS, MultimodalityCheck
from cobnut._results.warnings.stuck import MIN_MOVING_SHARE, MIN_RELATIVE_SPREAD, stuck_chains
from cobnut._results.warnings.trajectories import MIN_DEPTH_SHARE, Clues, has_low_bfmi


class BatchDraws(NamedTuple):
    values: dict[str, Tensor]  # Each is (fit, chain, draw, ...),
    stats: dict[str, Tensor]  # as are these.
    dropped: dict[str, np.ndarray]  # The diagnostics of the parameters that are not kept, each (fit, element).


class Batch:
    def __init__(
        self,
        sets: DataSets,
        group: Group,
        draws: BatchDraws,
        seeds: list[int],
        options: Options,
        report: dict[str, Any],
        device: torch.device,
    ) -> None:
        self._sets, self._group, (self._values, self._stats, self._dropped) = sets, group, draws
        self._seeds, self._options, self._settings, self._report = seeds, options, options.settings, report
        # Memory must not grow with the number of a store's draws, so they are thinned. But `ess=` must count them all.
        self._is_bounded = options.store is not None and not options.goal
        self.falls_short = np.zeros(len(seeds), bool)  # Of `ess=`, once checked.
        self.members: list[int] = group.members.tolist()
        self._shapes = {name: each.shape[3:] for name, each in self._values.items()}
        self._device, self.problems = device, ["checks interrupted"] * len(self.members)
        # Each statistic, of the draws that `check` has judged, and of all the draws. They differ only in a long store.
        self._checked: dict[str, np.ndarray] | None = None
        self._columns: dict[str, np.ndarray] | None = None
        row_dims = [dim for dim, labels in group.traced.coords.items() if len(labels) == sets.counts[group.members[0]]]
        nested = any(sets.level_counts(dim) is not None for dim in group.traced.coords)
        self._are_labelled_alike = not (
            row_dims or nested or any(group.capacity in shape for shape in self._shapes.values())
        )
        self._names: list[str] | None = None

    def check(self) -> None:
        """Finds `problems`. If this is cut short, each fit is checked when it is asked for."""
        every = problems.thinning(*self._stats["lp"].shape[1:]) if self._is_bounded else 1
        lp = self._stats["lp"][:, :, ::every]
        is_long, chains = lp.shape[2] >= MIN_DRAWS, lp.shape[1]
        offsets = {"mode_offset": MultimodalityCheck(chains, ())} if is_long and chains >= MIN_CHAINS else {}
        with streaming(self._values.values(), self._device):
            columns = self._measured(every, USUAL | offsets)
            is_stuck = self._has_stuck_chains(lp, every) if is_long else np.zeros(len(lp), bool)
        are_apart = np.zeros(len(lp), bool)
        if offsets:
            in_lp = measure([lp.movedim(0, 2)], offsets)["mode_offset"].cpu().numpy()
            are_apart = (columns.pop("mode_offset") > 0).any(1) | (in_lp > 0)
        judged = self._with_dropped(columns)
        if goal := self._options.goal:
            self.falls_short = goal.shortfall(judged["ess"], judged["r_hat"], self._report["length"]) > 1
        self.problems, self._checked = self._screened(judged, is_stuck, are_apart), columns
        self._columns = columns if every == 1 else None

    def _has_stuck_chains(self, lp: Tensor, every: int) -> np.ndarray:
        """The log densities clear nearly all fits at once. Only the others' draws are read."""
        moving, spread = (lp.diff().abs() > 0).sum(2), lp.std(2)
        is_slow = moving < MIN_MOVING_SHARE * (lp.shape[2] - 1)
        found = (is_slow | (spread < MIN_RELATIVE_SPREAD * spread.nanmedian(1, True).values)).any(1).cpu().numpy()
        for place in np.flatnonzero(found):
            found[place] = bool(stuck_chains([each[place, :, ::every] for each in self._values.values()], lp[place]))
        return found

    def _measured(self, every: int, statistics: Mapping[str, Statistic] = USUAL) -> dict[str, np.ndarray]:
        """Each statistic, as `(fit, element)`."""
        table = measure([each[:, :, ::every].movedim(0, 2) for each in self._values.values()], statistics)
        count, whole = len(self.members), torch.stack(list(table.values())).cpu()
        parts = whole.split([count * shape.numel() for shape in self._shapes.values()], 1) if self._shapes else [whole]
        columns = torch.cat([part.unflatten(1, (count, part.shape[1] // count)) for part in parts], 2)
        return dict(zip(table, columns.numpy(), strict=True))

    def _with_dropped(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The range, R-hat and smaller ESS of every element, kept or not."""
        kept = {name: columns[name] for name in ("lowest", "highest", "r_hat")}
        kept["ess"] = np.minimum(columns["ess_bulk"], columns["ess_tail"])
        if not self._dropped:
            return kept
        dropped = self._dropped | {"ess": self._dropped["ess_bulk"]}
        return {name: np.concatenate([own, dropped[name]], 1) for name, own in kept.items()}

    def _screened(self, columns: dict[str, np.ndarray], is_stuck: np.ndarray, are_apart: np.ndarray) -> list[str]:
        """For each fit, a word for each kind of trouble."""
        chains, length = self._stats["lp"].shape[1:]
        counts = {name: self._stats[name].sum((1, 2)).cpu().numpy() for name in ("diverging", "reached_max_treedepth")}
        peak = np.maximum(abs(columns["lowest"]), abs(columns["highest"]))
        varies = columns["lowest"] != columns["highest"]
        everywhere = np.ones(len(self.members), bool)
        flags = {
            "interrupted": everywhere & (length < self._settings.kept),
            "too few draws": everywhere & (length < MIN_DRAWS),
            "several modes": np.array([bool(self._modes(place).warnings) for place in range(len(self.members))]),
            "divergences": counts["diverging"] > 0,
            "tree depth": counts["reached_max_treedepth"] >= MIN_DEPTH_SHARE * chains * length,
            "energy": has_low_bfmi(self._stats["energy"]),
            "huge or not finite": (~(peak < problems.HUGE) & varies).any(1),
            "R-hat": (columns["r_hat"] > MAX_RHAT).any(1),
            "ESS": (columns["ess"] < MIN_ESS).any(1),
            "short of ess": self.falls_short,
            "stuck": is_stuck | (~varies.any(1) & bool(varies.size)) | (~varies & self._must_vary()).any(1),
            "chains apart": are_apart,
        }
        found = [""] * len(self.members)
        for place in np.flatnonzero(np.any(list(flags.values()), 0)):
            found[place] = ", ".join(word for word, flag in flags.items() if flag[place])
        return found

    def _must_vary(self) -> np.ndarray:
        """For each column of `_with_dropped`."""
        traced = self._group.traced
        names = [*self._shapes, *(dropped_names(traced, list(self._values)) if self._dropped else ())]
        return np.array([name in traced.varying for name in names], bool).repeat([traced.size_of([n]) for n in names])

    def _modes(self, place: int) -> ModeReport:
        found = self._report["modes"].get(str(self.members[place]))
        return ModeReport(*found) if found else ModeReport(self._report["facts"]["choices"]["modes"], [])

    def _unpadded(self, tensor: Tensor, place: int, lead: int = 0) -> Tensor:
        if self._group.capacity not in tensor.shape[lead:]:
            return tensor
        axis = lead + tensor.shape[lead:].index(self._group.capacity)
        return tensor.narrow(axis, 0, self._sets.counts[self.members[place]])

    def _posterior(self, place: int, dimensions: Dimensions) -> Posterior:
        draws = {name: self._unpadded(each[place], place, 2) for name, each in self._values.items()}
        dims = {
            name: dimensions.label(name, self._group.traced.dims[name], each.shape[2:]) for name, each in draws.items()
        }
        return Posterior(draws, dims, dimensions.coords)

    def rows(self, place: int) -> tuple[list[str], np.ndarray]:
        """The names of the fit's elements, and their columns of `summary`."""
        if self._names is None or not self._are_labelled_alike:
            data = self._sets.table.part(self._sets.rows(self._group.members[place : place + 1])[0])
            self._names = self._posterior(place, Dimensions(data)).element_names()
        if self._columns is None:
            self._columns = self._measured(1)
        elements = self._own_elements(place)
        return self._names, np.stack([self._columns[name][place, elements] for name in SUMMARY], 1)

    def _own_elements(self, place: int) -> np.ndarray | slice:
        """Which of the group's elements the fit has: all but those in rows of padding."""
        if not any(self._group.capacity in shape for shape in self._shapes.values()):
            return slice(None)
        sizes = [shape.numel() for shape in self._shapes.values()]
        parts = zip(torch.arange(sum(sizes), device="cpu").split(sizes), self._shapes.values(), strict=True)
        return torch.cat([self._unpadded(part.view(shape), place).flatten() for part, shape in parts]).numpy()

    def fit(self, place: int, timings: dict[str, float]) -> Fit:
        bound, usage, settings = self._sets.bound(self.members[place]), self._group.usage, self._settings
        dimensions, observed = Dimensions(bound.data), {}
        posterior = self._posterior(place, dimensions)
        for name, (stack, dims) in usage.observed.items():
            value = self._unpadded(stack[place], place)
            named = [dim and dim.removesuffix(ROWS) for dim in dims]
            observed[name] = Variable(value, dimensions.label_rows(name, named, value.shape))
        constants = {
            name: self._unpadded(each[place], place) if isinstance(each, Tensor) else each
            for name, each in usage.constants.items()
        }
        modes = self._modes(place)
        # Only Ctrl-C leaves a fit short of its goal before the limit.
        was_to_go_on = self.falls_short[place] and self._options.goal and not self._options.goal.is_at_limit(settings)
        facts = RunFacts(
            seed=self._seeds[place],
            warmup=settings.warmup,
            complete=self._report["length"] == settings.kept and not was_to_go_on,
            warnings=modes.warnings,
            timings=timings,
            **self._report["facts"] | {"choices": self._report["facts"]["choices"] | {"modes": modes.choice}},
        )
        stats = {name: each[place] for name, each in self._stats.items()}
        contents = Contents(
            draws=posterior.draws, stats=stats, dims=posterior.dims, coords=dimensions.coords, facts=facts
        )
        if self.problems[place]:
            contents = contents.with_warnings(self._warnings(place, contents, bound, dimensions))
        fit = Fit(attach_data(contents, bound, usage._replace(observed=observed, constants=constants)))
        if self._columns and self._options.store is None:
            note_summary(fit, self._own_columns(self._columns, place))
        return fit

    def _own_columns(self, columns: dict[str, np.ndarray] | None, place: int) -> dict[str, np.ndarray]:
        elements = self._own_elements(place)
        return {name: column[place, elements] for name, column in (columns or {}).items()}

    def _own_dropped(self, place: int, dimensions: Dimensions) -> Dropped | None:
        if not self._dropped:
            return None
        traced = self._group.traced
        shapes = {name: traced.shapes[name] for name in dropped_names(traced, list(self._values))}
        dims = {name: dimensions.label(name, traced.dims[name], shape) for name, shape in shapes.items()}
        return Dropped(shapes, dims, {name: column[place] for name, column in self._dropped.items()})

    def _warnings(self, place: int, contents: Contents, bound: BoundModel, dimensions: Dimensions) -> list[str]:
        def investigate() -> Clues:
            points = [self._report[kind].get(str(self.members[place])) for kind in ("bad_gradients", "jumps")]
            if not any(points):
                return clues_of(self._group.traced, None, None)
            return clues_of(
                TracedModel(bound, None, self._sets.dtype, may_centre=self._options.reparameterize), *points
            )

        measured, dropped = self._own_columns(self._checked, place), self._own_dropped(place, dimensions)
        found = problems.find_problems(
            contents,
            flat=self._group.traced.flat,
            varying=self._group.traced.varying,
            max_depth=self._options.nuts.max_depth,
            bounded=self._is_bounded,
            investigate=investigate,
            dropped=dropped,
            measured=measured,
        )
        if not (goal := self._options.goal) or not self.falls_short[place]:
            return found
        if not contents.facts.complete:
            return [f"Sampling was interrupted before it reached ess={goal.ess:,g}.", *found]
        return [goal.missed(Elements(contents.posterior, measured, dropped), self._settings), *found]
