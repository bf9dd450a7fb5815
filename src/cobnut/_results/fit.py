"""`Fit`, the public face of a run's results, and the functions by which the rest of cobnut reads one.

They are functions, since a method with no leading underscore would be a public name.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, KeysView, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from cobnut._results.contents import Contents, RunFacts
from cobnut._results.diagnostics.cache import Columns, SummaryCache
from cobnut._results.inputs import Inputs
from cobnut._results.posterior import Posterior

# xarray would lengthen every start-up, so the methods that need it import it.
if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Fit:
    """Draws by name: `fit["mu"]` is a tensor shaped (chain, draw, ...). Iterating gives the names.

    `cn.sample`, `cn.load` and their like make one. The constructor is private.

    Attributes:
        stats: the sampler's statistics by name, each shaped (chain, draw).
        coords: labels by dimension name.
        seed: the seed that repeats the run.
        warmup: the iterations of each chain before its draws, if known.
        engine, device, metric: what ran it, where, and with which metric.
        choices: why, in a sentence for each of "device", "engine", "team" and "metric".
        complete: False if the run, or its final checks, were interrupted.
        warnings: what looked wrong, in plain words.
        timings: seconds by phase.
    """

    # A pickle holds the attributes by name, so none can be renamed. Those of 0.1.0 may lack these three.
    _groups: Mapping[str, Posterior] = {}
    _homes: Mapping[str, str] = {}
    _inputs: Inputs | None = None
    _summary: SummaryCache | None = None  # No pickle holds it.

    def __init__(self, contents: Contents) -> None:
        contents.check_shapes()
        facts = contents.facts
        # Users may edit the public lists and dictionaries, so those are this fit's own.
        self.stats = dict(contents.stats)
        self.coords = {dim: list(labels) for dim, labels in contents.coords.items()}
        self.seed = facts.seed
        self.warmup = facts.warmup
        self.engine = facts.engine
        self.device = facts.device
        self.metric = facts.metric
        self.choices = dict(facts.choices)
        self.complete = facts.complete
        self.warnings = list(facts.warnings)
        self.timings = dict(facts.timings)
        self._draws = dict(contents.draws)
        self._dims = {name: tuple(contents.dims[name]) for name in contents.draws if name in contents.dims}
        self._homes, self._inputs = contents.homes, contents.inputs
        # A group that shares the labels of the draws goes on sharing them, so that an edit relabels both.
        self._groups = {
            name: dataclasses.replace(group, coords=self.coords) if group.coords is contents.coords else group
            for name, group in contents.groups.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._draws:
            hint = f" Did you mean fit.stats[{name!r}]?" if name in self.stats else ""
            raise KeyError(f"This fit has no variable {name!r}; it has {_listed(self._draws, 50)}.{hint}")
        return self._draws[name]

    def __contains__(self, name: object) -> bool:
        return name in self._draws

    def __iter__(self) -> Iterator[str]:
        return iter(self._draws)

    def keys(self) -> KeysView[str]:
        """The variables' names, in the model's order."""
        return self._draws.keys()

    def summary(self) -> pd.DataFrame:
        """One row an element: mean, sd, quantiles, Monte Carlo errors, effective sample sizes and R-hat."""
        from cobnut._results.summary import summarise

        self._summary = self._summary or SummaryCache()
        return summarise(contents_of(self).posterior, self._summary)

    def to_xarray(self) -> xr.DataTree:
        """The draws, the data and whatever has joined them, in ArviZ's groups. It shares memory with CPU draws."""
        from cobnut._results.io.tree import to_tree

        return to_tree(contents_of(self).tree())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file that `load`, xarray and ArviZ read. A failure leaves `path` as it was."""
        from cobnut._results.io.netcdf import write

        write(path, contents_of(self))

    def to_csv(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write one file a chain, as CmdStan does, and return their paths. The folder is made if need be."""
        from cobnut._results.io.stan_csv import write

        return write(folder, contents_of(self))

    def __repr__(self) -> str:
        notes = "" if self.complete else "; incomplete"
        if self.warnings:
            notes += f"; {len(self.warnings)} warning{'s' if len(self.warnings) > 1 else ''}"
        chains, length = sample_shape(self)
        return f"<Fit of {_listed(self._draws, 6)}; chains={chains}, draws={length}{notes}>"

    def __getstate__(self) -> dict[str, Any]:
        # Variables are often views of one buffer, and pickle would write all of it for each of them.
        def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: values.detach().clone() for name, values in tensors.items()}

        groups = {name: dataclasses.replace(group, draws=copied(group.draws)) for name, group in self._groups.items()}
        own = {name: value for name, value in vars(self).items() if name != "_summary"}
        return own | {"_draws": copied(self._draws), "stats": copied(self.stats), "_groups": groups}


def contents_of(fit: Fit) -> Contents:
    """All that the fit holds now, with whatever the user has assigned to its attributes. Nothing is copied."""
    facts = RunFacts(
        seed=fit.seed,
        warmup=fit.warmup,
        engine=fit.engine,
        device=fit.device,
        metric=fit.metric,
        choices=fit.choices,
        complete=fit.complete,
        warnings=fit.warnings,
        timings=fit.timings,
    )
    return Contents(
        draws=fit._draws,
        stats=fit.stats,
        dims=fit._dims,
        coords=fit.coords,
        facts=facts,
        groups=fit._groups,
        homes=fit._homes,
        inputs=fit._inputs,
    )


def sample_shape(fit: Fit) -> tuple[int, int]:
    """The numbers of chains, and of draws in each."""
    return contents_of(fit).sample_shape


def inputs_of(fit: Fit) -> Inputs | None:
    """How the model read its data. None for predictions and likelihoods, and for files before version 3."""
    return fit._inputs


def constant_data(fit: Fit) -> dict[str, Tensor]:
    """The arrays that the model took, and its constants."""
    return fit._groups["constant_data"].draws if "constant_data" in fit._groups else {}


def observed_data(fit: Fit) -> dict[str, Tensor]:
    """The value of each observation, by its name."""
    return fit._groups["observed_data"].draws if "observed_data" in fit._groups else {}


def join_groups(fit: Fit, groups: Mapping[str, Posterior]) -> None:
    """Adds to `fit.to_xarray()`, as `cn.predict` and `cn.log_likelihood` promise. Nothing else changes a made fit."""
    fit._groups = {**fit._groups, **groups}


def note_summary(fit: Fit, columns: Columns) -> None:
    """Spares `fit.summary()` from computing these again. They are of the fit's draws as they are now."""
    fit._summary = SummaryCache()
    fit._summary.note(fit._draws, columns)


def _listed(names: Iterable[str], most: int) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "nothing") + rest
