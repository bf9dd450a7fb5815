"""Everything that a fit holds, as plain data. A `Fit` is made from it, and files and stores read and write it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from cobnut._results.inputs import Inputs
from cobnut._results.posterior import Posterior

LOG_LIKELIHOOD = "log_lik"
"""The generated quantity that holds each row's log likelihood, by the convention of Stan's users."""


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """How the draws were made. `Fit` has an attribute for each field, and describes it."""

    seed: int
    warmup: int | None = None
    engine: str
    device: str
    metric: str = "diagonal"
    choices: dict[str, str] = field(default_factory=dict)
    complete: bool = True
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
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

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> RunFacts:
        """Older files lack `warmup`, `metric` or `choices`. Any other gap, or a wrong type of collection, raises."""
        checked = {
            "choices": dict(saved.get("choices") or {}),
            "complete": saved["complete"],
            "warnings": list(saved["warnings"]),
            "timings": dict(saved["timings"]),
        }
        return cls(**{**saved, **checked})


@dataclass(frozen=True, eq=False, kw_only=True)
class Contents:
    """To change a part, make another with `dataclasses.replace`. The tensors are never copied.

    Attributes:
        draws: the variables that the fit gives by name, each shaped (chain, draw, ...).
        stats: the sampler's statistics, each shaped (chain, draw).
        dims: for a variable, the dimension name of each axis after chain and draw.
        coords: labels by dimension name.
        facts: how the draws were made.
        groups: what else ArviZ's tree holds, by the name of its group: the data, and predictions that have joined.
        homes: the group of each of `draws` that does not belong in "posterior".
        inputs: how the model read its data, if the fit holds them.
    """

    draws: dict[str, Tensor]
    stats: dict[str, Tensor] = field(default_factory=dict)
    dims: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    coords: dict[str, list[Any]] = field(default_factory=dict)
    facts: RunFacts
    groups: Mapping[str, Posterior] = field(default_factory=dict)
    homes: Mapping[str, str] = field(default_factory=dict)
    inputs: Inputs | None = None

    @property
    def sample_shape(self) -> tuple[int, int]:
        """The numbers of chains, and of draws in each."""
        for tensors in (self.draws, self.stats):
            for values in tensors.values():
                chains, length = (*values.shape, 0, 0)[:2]
                return chains, length
        return 0, 0

    @property
    def chains(self) -> int:
        return self.sample_shape[0]

    @property
    def length(self) -> int:
        """The number of draws in each chain."""
        return self.sample_shape[1]

    @property
    def posterior(self) -> Posterior:
        """`draws` with their dimensions and labels, whichever group each belongs in."""
        return Posterior(self.draws, self.dims, self.coords)

    def with_facts(self, **changes: Any) -> Contents:
        return replace(self, facts=replace(self.facts, **changes))

    def with_warnings(self, more: list[str]) -> Contents:
        return self.with_facts(warnings=[*self.facts.warnings, *more])

    def with_generated(self, values: dict[str, Tensor]) -> Contents:
        draws = self.draws | values
        homes = {LOG_LIKELIHOOD: "log_likelihood"} if LOG_LIKELIHOOD in draws else {}
        return replace(self, draws=draws, homes={**self.homes, **homes})

    def check_shapes(self) -> None:
        """Raises ValueError unless every tensor starts with one (chain, draw), and `dims` fit the other axes."""
        common = self.sample_shape
        for name, values in self.draws.items():
            shape = tuple(values.shape)
            if shape[:2] != common:
                raise ValueError(f"draws[{name!r}] has shape {shape}; all must start with one (chain, draw).")
            if name in self.dims and len(self.dims[name]) != len(shape) - 2:
                raise ValueError(
                    f"dims[{name!r}] is {self.dims[name]!r} for shape {shape}; "
                    "give one entry for each axis after chain and draw."
                )
        for name, values in self.stats.items():
            if values.shape != common:
                raise ValueError(f"stats[{name!r}] has shape {tuple(values.shape)}; it must be (chain, draw).")

    def all_homes(self) -> dict[str, str]:
        """The group of every one of `draws`."""
        return {name: self.homes.get(name, "posterior") for name in self.draws}

    def tree(self) -> dict[str, Posterior]:
        """ArviZ's groups, with the draws and the statistics in theirs. "posterior" comes first."""
        groups, homes = dict(self.groups), self.all_homes()
        for home in dict.fromkeys(homes.values() or ["posterior"]):
            other = groups.get(home, Posterior({}, {}, {}))
            own = [name for name in homes if homes[name] == home]
            groups[home] = Posterior(
                other.draws | {name: self.draws[name] for name in own},
                other.dims | {name: self.dims[name] for name in own if name in self.dims},
                other.coords | self.coords,
            )
        if self.stats:
            groups["sample_stats"] = Posterior(self.stats, {}, {})
        return {name: groups[name] for name in sorted(groups, key=lambda name: (name != "posterior", name))}

    @classmethod
    def from_tree(
        cls,
        tree: Mapping[str, Posterior],
        homes: Mapping[str, str],
        coords: dict[str, list[Any]],
        facts: RunFacts,
        inputs: Inputs | None,
    ) -> Contents:
        """The inverse of `tree`, given `all_homes`."""
        groups = dict(tree)
        draws = {name: groups[home].draws[name] for name, home in homes.items()}
        dims = {name: groups[home].dims[name] for name, home in homes.items() if name in groups[home].dims}
        # A fit that was derived from another shows that one's statistics in its tree, and has none of its own.
        is_sampled = {home for name, home in homes.items() if name != LOG_LIKELIHOOD or len(homes) == 1} <= {
            "posterior"
        }
        stats = groups.pop("sample_stats").draws if is_sampled and "sample_stats" in groups else {}
        for home in set(homes.values()):
            others = {name: values for name, values in groups[home].draws.items() if homes.get(name) != home}
            groups[home] = replace(groups[home], draws=others)
        contents = cls(
            draws=draws, stats=stats, dims=dims, coords=coords, facts=facts, groups=groups, homes=homes, inputs=inputs
        )
        contents.check_shapes()
        return contents
