"""The options of `cn.sample`, checked."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from cobnut._density.engines import check_choice, check_engine
from cobnut._density.identity import digest, is_same_call
from cobnut._density.inverse import Inverse
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.moments import batches_for
from cobnut._inference.engines.settings import Settings, checked_seed
from cobnut._inference.nuts.settings import NutsSettings
from cobnut._inference.run.goal import Goal, goal_of
from cobnut._inference.starts.inits import read_init
from cobnut._inference.warmup.metric_choice import METRICS
from cobnut._model.running import check_dtype
from cobnut._runtime import open_target, parse_device
from cobnut._runtime.ranks import ALONE, JOIN_TIMEOUT, Ranks, join
from cobnut._support.source_lines import warn_here


@dataclasses.dataclass
class Options:
    settings: Settings
    nuts: NutsSettings
    goal: Goal | None
    has_seed: bool
    device: str | torch.device
    dtype: torch.dtype
    engine: str
    metric: str
    reparameterize: bool
    init: Mapping[str, Any] | None
    keep: Collection[str] | None
    store: str | os.PathLike[str] | None
    resume: bool
    split: str
    progress: bool | None

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, METRICS)
        check_choice("split", self.split, ("auto", "chains", "rows", "none"))
        check_engine(self.engine, parse_device(self.device))
        check_dtype(self.dtype)
        self.init = read_init(self.init)
        if not isinstance(self.store, str | os.PathLike | None) or self.store == "":
            raise TypeError(f"store={self.store!r} is not a path. Give the name of a folder.")
        if not isinstance(self.reparameterize, bool):
            raise TypeError(f"reparameterize={self.reparameterize!r} is not possible. Give True or False.")
        if self.resume and self.store is None:
            raise ValueError("resume=True needs store=, the folder of the run to go on with.")
        self.keep = None if self.keep is None else [self.keep] if isinstance(self.keep, str) else list(self.keep)

    def recorded(self) -> dict[str, Any]:
        """Those that decide the draws, as JSON. The device and the engine are recorded once they are chosen."""
        settings, init = self.settings, sorted((self.init or {}).items())
        return {
            **{name: getattr(settings, name) for name in ("chains", "warmup", "draws", "thin")},
            "ess": self.goal and self.goal.ess,
            "max_draws": self.goal and self.goal.max_draws,
            "max_depth": self.nuts.max_depth,
            "target_accept": float(self.nuts.target_accept),
            "seed": settings.seed if self.has_seed else None,
            "dtype": str(self.dtype),
            "metric": self.metric,
            "reparameterize": self.reparameterize,
            "keep": None if self.keep is None else sorted(map(str, self.keep)),
            "init": {name: digest(torch.as_tensor(value, dtype=torch.float64))[:12] for name, value in init},
        }

    def check_names(self, known: Iterable[str]) -> None:
        check_names("keep", self.keep or (), known)
        check_names("init", self.init or (), known)

    def kept_names(self, traced: TracedModel, needed: Collection[str] = ()) -> list[str]:
        return [name for name in traced.shapes if self.keep is None or name in self.keep or name in needed]

    def ranks(self) -> Ranks:
        found = ALONE if self.split == "none" else join(is_shared=self.split != "auto")
        return found or self._apart(f"Not every rank made this call within {JOIN_TIMEOUT} seconds")

    def if_agreed(self, ranks: Ranks, asked: dict[str, Any]) -> Ranks:
        """A program whose ranks each fit something of their own goes on doing so."""
        place = [str(self.store), bool(self.resume), self.split, self.engine, str(self.device).partition(":")[0]]
        agreed = is_same_call(ranks.gather(asked | {"place": place}), self.dtype)
        return ranks if agreed else self._apart("The ranks have different models, data or options")

    def _apart(self, cause: str) -> Ranks:
        if self.split != "auto":
            raise ValueError(f"{cause}, so split={self.split!r} is not possible. Give every rank the same arguments.")
        warn_here(
            f'{cause}, so this one samples by itself. Pass split="none" if that is meant, or split="chains" if not.'
        )
        return ALONE


def options_of(*, seed: int | None, **given: Any) -> Options:
    lengths = {name: given.pop(name) for name in ("chains", "warmup", "draws", "thin")}
    settings = Settings(seed=checked_seed(seed), **lengths)
    settings = dataclasses.replace(settings, batches=batches_for(settings.chains))
    nuts = NutsSettings(given.pop("max_depth"), given.pop("target_accept"))
    return Options(
        settings, nuts, goal_of(given.pop("ess"), given.pop("max_draws"), settings), seed is not None, **given
    )


def starts_of(traced: TracedModel, chains: int, init: Mapping[str, Any] | None) -> torch.Tensor | None:
    """Unconstrained, with a row for each chain."""
    if init is None:
        return None
    starts = Inverse(traced, open_target(torch.device("cpu")))("init", init)
    if starts.shape[:-1] not in ((), (1,), (chains,)):
        raise ValueError(
            f"init has leading shape {tuple(starts.shape[:-1])} but chains={chains}. "
            "Give one value for all chains, or one row for each."
        )
    return starts.expand(chains, -1)


def check_names(argument: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{argument} names {', '.join(map(repr, unknown))}. Choose from {', '.join(map(repr, known))}."
        )
