"""The draws of one group's fits: diagnosed all at once, and made into a `Fit` when one is asked for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._data.data import ROWS
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.settings import Settings
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.starts.report import ModeReport
from cobnut._many.data_sets import DataSets
from cobnut._many.groups import Group
from cobnut._model.dimensions import Dimensions
from cobnut._model.run import Variable
from cobnut._model.running import BoundModel
from cobnut._results import Fit
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.diagnostics.measures import Chunk, measure
from cobnut._results.io.mapped import streaming
from cobnut._results.posterior import Posterior
from cobnut._results.diagnostics.measures import SUMMARY
from cobnut._results.warnings import problems
from cobnut._results.warnings.multimodality import MIN_CHAINS

_STATISTICS = SUMMARY | {"lowest": Chunk.lowest, "highest": Chunk.highest}


class Batch:
    def __init__(
        self,
        sets: DataSets,
        group: Group,
        values: dict[str, Tensor],
        stats: dict[str, Tensor],
        seeds: list[int],
        settings: Settings,
        report: dict[str, Any],
        device: torch.device,
    ) -> None:
        """Each tensor is `(fit, chain, draw, ...)`."""
        self._sets, self._group, self._values, self._stats = sets, group, values, stats
        self._seeds, self._settings, self._report = seeds, settings, report
        self.members: list[int] = group.members.tolist()
        self._shapes = {name: each.shape[3:] for name, each in values.items()}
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
        # Memory must not grow with the number of a store's draws, so they are thinned here. Only `rows` reads them all.
        every = problems.thinning(*self._stats["lp"].shape[1:]) if self._settings.streams else 1
        with streaming(self._values.values(), self._device):
            columns = self._measured(every)
        self.problems, self._checked = self._screened(columns), columns
        self._columns = columns if every == 1 else None

    def _measured(self, every: int) -> dict[str, np.ndarray]:
        """Each statistic, as `(fit, element)`."""
        table = measure([each[:, :, ::every].movedim(0, 2) for each in self._values.values()], _STATISTICS)
        count, whole = len(self.members), torch.stack(list(table.values())).cpu()
        parts = whole.split([count * shape.numel() for shape in self._shapes.values()], 1) if self._shapes else [whole]
        columns = torch.cat([part.unflatten(1, (count, part.shape[1] // count)) for part in parts], 2)
        return dict(zip(table, columns.numpy(), strict=True))

    def _screened(self, columns: dict[str, np.ndarray]) -> list[str]:
        """For each fit, a word for each kind of trouble. Chains apart are looked for only in `_warnings`."""
        chains, length = self._stats["lp"].shape[1:]
        counts = {name: self._stats[name].sum((1, 2)).cpu().numpy() for name in ("diverging", "reached_max_treedepth")}
        peak = np.maximum(abs(columns["lowest"]), abs(columns["highest"]))
        varies = columns["lowest"] != columns["highest"]
        everywhere = np.ones(len(self.members), bool)
        flags = {
            "interrupted": everywhere & (length < self._settings.kept),
            "too few draws": everywhere & (length < problems.MIN_DRAWS),
            "several modes": np.array([bool(self._modes(place).warnings) for place in range(len(self.members))]),
            "divergences": counts["diverging"] > 0,
            "tree depth": counts["reached_max_treedepth"] >= problems.MIN_DEPTH_SHARE * chains * length,
            "huge or not finite": (~(peak < problems.HUGE) & varies).any(1),
            "R-hat": (columns["r_hat"] > problems.MAX_RHAT).any(1),
            "ESS": (np.minimum(columns["ess_bulk"], columns["ess_tail"]) < problems.MIN_ESS).any(1),
            "stuck": ~varies.any(1) & bool(varies.size),
        }
        found = [""] * len(self.members)
        for place in np.flatnonzero(np.any(list(flags.values()), 0)):
            found[place] = ", ".join(word for word, flag in flags.items() if flag[place])
        return found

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
        facts = RunFacts(
            seed=self._seeds[place],
            warmup=settings.warmup,
            complete=self._report["length"] == settings.kept,
            warnings=modes.warnings,
            timings=timings,
            **self._report["facts"] | {"choices": self._report["facts"]["choices"] | {"modes": modes.choice}},
        )
        stats = {name: each[place] for name, each in self._stats.items()}
        contents = Contents(
            draws=posterior.draws, stats=stats, dims=posterior.dims, coords=dimensions.coords, facts=facts
        )
        if self.problems[place] or settings.chains >= MIN_CHAINS:
            contents = contents.with_warnings(self._warnings(place, contents, bound))
        return Fit(attach_data(contents, bound, usage._replace(observed=observed, constants=constants)))

    def _warnings(self, place: int, contents: Contents, bound: BoundModel) -> list[str]:
        bad_gradient, measured = None, {}
        if point := self._report["bad_gradients"].get(str(self.members[place])):
            own = TracedModel(bound, None, self._sets.dtype)
            bad_gradient = own.explain_failure(torch.tensor(point[: own.dim], dtype=own.dtype, device="cpu"))
        if self._checked:
            elements = self._own_elements(place)
            measured = {name: column[place, elements] for name, column in self._checked.items()}
            measured["rhat"] = measured["r_hat"]
        return problems.find_problems(
            contents,
            flat=self._group.traced.flat,
            max_depth=self._report["max_depth"],
            target_accept=self._report["target_accept"],
            bounded=self._settings.streams,
            bad_gradient=bad_gradient,
            measured=measured,
        )
