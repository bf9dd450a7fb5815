"""`Fit`: the draws of a run and the facts about it, as plain data."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from cobnut._results.inputs import Inputs
from cobnut._results.posterior import Posterior

# xarray would lengthen every start-up, so the methods that need it import it.
if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from cobnut._results.io.netcdf import Contents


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

    # The tree's other groups; the group of each variable that is not in "posterior"; and how the data were read.
    _groups: Mapping[str, Posterior] = {}
    _homes: Mapping[str, str] = {}
    _inputs: Inputs | None = None

    def __init__(
        self,
        *,
        draws: Mapping[str, Tensor],
        stats: Mapping[str, Tensor],
        dims: Mapping[str, Sequence[str | None]],
        coords: Mapping[str, Iterable[Any]],
        seed: int,
        engine: str,
        device: str,
        complete: bool,
        warnings: Iterable[str],
        timings: Mapping[str, float],
        metric: str = "diagonal",
        choices: Mapping[str, str] | None = None,
        warmup: int | None = None,
    ) -> None:
        self._chains, self._length = _common_shape(draws, stats, dims)
        self._draws = dict(draws)
        self._dims = {name: tuple(dims[name]) for name in draws if name in dims}
        self.stats = dict(stats)
        self.coords = {dim: list(labels) for dim, labels in coords.items()}
        self.seed = seed
        self.warmup = warmup
        self.engine = engine
        self.device = device
        self.metric = metric
        self.choices = dict(choices or {})
        self.complete = complete
        self.warnings = list(warnings)
        self.timings = dict(timings)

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

        return summarise(self._posterior)

    def to_xarray(self) -> xr.DataTree:
        """The draws, the data and whatever has joined them, in ArviZ's groups. It shares memory with CPU draws."""
        from cobnut._results.io.tree import to_tree

        return to_tree(self._tree())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file that `load`, xarray and ArviZ read. A failure leaves `path` as it was."""
        from cobnut._results.io.netcdf import write

        write(path, self._contents())

    def to_csv(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write one file a chain, as CmdStan does, and return their paths. The folder is made if need be."""
        from cobnut._results.io.stan_csv import write

        return write(folder, self)

    def _all_homes(self) -> dict[str, str]:
        return {name: self._homes.get(name, "posterior") for name in self._draws}

    def _tree(self) -> dict[str, Posterior]:
        groups, homes = dict(self._groups), self._all_homes()
        for home in dict.fromkeys(homes.values() or ["posterior"]):
            other, own = groups.get(home, Posterior({}, {}, {})), [name for name in homes if homes[name] == home]
            groups[home] = Posterior(
                other.draws | {name: self._draws[name] for name in own},
                other.dims | {name: self._dims[name] for name in own if name in self._dims},
                other.coords | self.coords,
            )
        groups |= {"sample_stats": Posterior(self.stats, {}, {})} if self.stats else {}
        return {name: groups[name] for name in sorted(groups, key=lambda name: (name != "posterior", name))}

    def _contents(self) -> Contents:
        from cobnut._results.io.netcdf import Contents

        return Contents(self._tree(), self._all_homes(), self.coords, self._inputs, self._run())

    def _run(self) -> dict[str, Any]:
        return {
            "seed": int(self.seed),
            "warmup": self.warmup,
            "engine": str(self.engine),
            "device": str(self.device),
            "metric": str(self.metric),
            "choices": self.choices,
            "complete": bool(self.complete),
            "warnings": self.warnings,
            "timings": {phase: float(seconds) for phase, seconds in self.timings.items()},
        }

    def __repr__(self) -> str:
        notes = "" if self.complete else "; incomplete"
        if self.warnings:
            notes += f"; {len(self.warnings)} warning{'s' * (len(self.warnings) > 1)}"
        return f"<Fit of {_listed(self._draws, 6)}; chains={self._chains}, draws={self._length}{notes}>"

    def __getstate__(self) -> dict[str, Any]:
        # Variables are often views of one buffer, and pickle would write all of it for each of them.
        def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: values.detach().clone() for name, values in tensors.items()}

        groups = {name: dataclasses.replace(group, draws=copied(group.draws)) for name, group in self._groups.items()}
        return vars(self) | {"_draws": copied(self._draws), "stats": copied(self.stats), "_groups": groups}

    @property
    def _posterior(self) -> Posterior:
        return Posterior(self._draws, self._dims, self.coords)


def from_contents(contents: Contents) -> Fit:
    groups, homes = dict(contents.groups), contents.homes
    # A fit that was derived from another shows that one's statistics in its tree, and has none of its own.
    is_sampled = set(homes.values()) <= {"posterior"}
    fit = Fit(
        draws={name: groups[home].draws[name] for name, home in homes.items()},
        stats=groups.pop("sample_stats").draws if is_sampled and "sample_stats" in groups else {},
        dims={name: groups[home].dims[name] for name, home in homes.items() if name in groups[home].dims},
        coords=contents.coords,
        **contents.run,
    )
    for home in set(homes.values()):
        others = {name: values for name, values in groups[home].draws.items() if homes.get(name) != home}
        groups[home] = dataclasses.replace(groups[home], draws=others)
    fit._groups, fit._homes, fit._inputs = groups, homes, contents.inputs
    return fit


def _common_shape(
    draws: Mapping[str, Tensor], stats: Mapping[str, Tensor], dims: Mapping[str, Sequence[str | None]]
) -> tuple[int, ...]:
    """Return the (chain, draw) that every tensor starts with."""
    tensors = [*draws.values(), *stats.values()]
    common = tuple(tensors[0].shape[:2]) if tensors else (0, 0)
    for name, values in draws.items():
        shape = tuple(values.shape)
        if len(shape) < 2 or shape[:2] != common:
            raise ValueError(f"draws[{name!r}] has shape {shape}; all must start with one (chain, draw).")
        if name in dims and len(dims[name]) != len(shape) - 2:
            raise ValueError(
                f"dims[{name!r}] is {dims[name]!r} for shape {shape}; "
                "give one entry for each axis after chain and draw."
            )
    for name, values in stats.items():
        if values.ndim != 2 or values.shape != common:
            raise ValueError(f"stats[{name!r}] has shape {tuple(values.shape)}; it must be (chain, draw).")
    return common


def _listed(names: Iterable[str], most: int) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "nothing") + rest
