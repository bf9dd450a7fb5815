"""The diagnostics of every element of a fit, kept or not, and the names of the worst."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from cobnut._results.diagnostics.cache import Columns
from cobnut._results.diagnostics.measures import USUAL, Statistic, measure
from cobnut._results.posterior import Posterior
from cobnut._results.warnings.wording import and_more, printable

MAX_RHAT = 1.01
MIN_ESS = 400
# With fewer draws a chain, R-hat and ESS are mostly noise.
MIN_DRAWS = 20
MOST_NAMED = 3


class Dropped(NamedTuple):
    """The parameters that `keep=` left out."""

    shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, tuple[str | None, ...]]
    columns: Columns  # Those that running moments give.


class Elements:
    """Every element's diagnostics, on the host. One that is undefined is NaN, which passes every limit."""

    def __init__(
        self,
        kept: Posterior,
        measured: dict[str, np.ndarray],
        dropped: Dropped | None = None,
        others: Mapping[str, Statistic] | None = None,
    ) -> None:
        """`measured` holds what is known of the `kept` elements. The usual statistics and the `others` join it."""
        if unknown := {name: each for name, each in {**USUAL, **(others or {})}.items() if name not in measured}:
            measured |= {name: each.cpu().numpy() for name, each in measure(list(kept.draws.values()), unknown).items()}
        self._posterior, self._columns, self._kept_count = kept, measured, len(measured["r_hat"])
        if dropped:
            no_draws = {name: torch.empty(0, 0, *shape, device="cpu") for name, shape in dropped.shapes.items()}
            self._posterior = Posterior(kept.draws | no_draws, {**kept.dims, **dropped.dims}, kept.coords)
            undefined = np.full(len(dropped.columns["r_hat"]), math.nan)
            self._columns = {name: np.r_[own, dropped.columns.get(name, undefined)] for name, own in measured.items()}
        self.peak = np.maximum(np.abs(self["lowest"]), np.abs(self["highest"]))
        self.ess = np.fmin(self["ess_bulk"], self["ess_tail"])

    def __getitem__(self, statistic: str) -> np.ndarray:
        return self._columns[statistic]

    def of(self, names: Collection[str]) -> np.ndarray:
        """A mask of these variables' elements."""
        mask = np.zeros(len(self.peak), dtype=bool)
        for name, span in self._posterior.spans():
            mask[span] = name in names
        return mask

    def worst(self, bad: np.ndarray, values: np.ndarray | None = None, form: str = "", sign: int = 1) -> str:
        """Name the worst bad element of the worst few variables, so one long vector cannot hide the rest."""
        badness = np.where(bad, 0 if values is None else sign * values, -math.inf)
        found = [
            (name, span.start, span.start + int(badness[span].argmax()))
            for name, span in self._posterior.spans()
            if bad[span].any()
        ]
        found.sort(key=lambda item: -badness[item[2]])
        named = []
        for name, start, element in found[:MOST_NAMED]:
            notes = [] if values is None or not form else [f"{values[element]:{form}}"]
            notes += ["not kept"] if element >= self._kept_count else []
            text = printable(self._posterior.element_name(name, element - start))
            named.append(f"{text} ({', '.join(notes)})" if notes else text)
        return and_more(named, int(bad.sum()))
