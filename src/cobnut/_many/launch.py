"""The fits that one engine runs, on one rank."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.failures import no_start
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.draw_buffer import Draws, KeptValues, computed_names, no_draws
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.settings import derived_seed
from cobnut._inference.nuts.sampler import points_beyond_jumps, points_with_bad_gradients, statistics_of
from cobnut._inference.run.checkpoints import Checkpoints
from cobnut._inference.run.choices import Choices, restart_engine, start_engine
from cobnut._inference.run.driver import drive
from cobnut._inference.run.options import Options
from cobnut._inference.run.progress_bar import progress_bar
from cobnut._inference.starts.report import without_modes
from cobnut._inference.warmup import centring
from cobnut._inference.warmup.metric_choice import DIAGONAL
from cobnut._inference.warmup.pooled import warm_up_of
from cobnut._many.batch import Batch, BatchDraws
from cobnut._many.data_sets import DataSets
from cobnut._many.engine import ManyEngine, kept_values
from cobnut._many.groups import Group
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.diagnostics.batch_means import BATCH_COLUMNS, measure_batches
from cobnut._results.interrupts import deferring_interrupt
from cobnut._results.io.store import Store
from cobnut._runtime import Target, parse_device
from cobnut._runtime.ranks import Ranks


class Launch:
    """Groups whose programs have one structure; or one data set whose model needs another engine or metric."""

    def __init__(self, groups: list[Group], rank: int, sets: DataSets, options: Options) -> None:
        self.rank, self._groups, self._sets, self._options = rank, groups, sets, options
        self._names, self._is_fused = options.kept_names(groups[0].traced), groups[0].program is not None
        self.members = np.concatenate([group.members for group in groups]).tolist()
        # A fit's stream depends on its label, and not on which others there are.
        self._seeds = [derived_seed(options.settings.seed, str(sets.labels[number])) for number in self.members]
        self.draws, self.compile_seconds = self._no_draws(), 0.0
        self.report: dict[str, Any] = {"length": 0, "failures": {}}  # As JSON, for the other ranks.
        # The diagnostics of the parameters that are not kept, as (statistic, fit, element).
        self._dropped = torch.empty(len(BATCH_COLUMNS), len(self.members), 0, dtype=torch.float64, device="cpu")

    def _kept(self) -> KeptValues:
        if self._is_fused:
            return kept_values(self._groups, self._names, self._options.settings.chains)
        return KeptValues.of(self._groups[0].traced, self._names)

    def _no_draws(self) -> Draws:
        chains = len(self.members) * self._options.settings.chains
        return no_draws(self._kept(), statistics_of(self._groups[0].traced), chains)

    def run(self, target: Target, store: Store | None, owner: str | None, shown: bool | None) -> None:
        """`owner` ties `store` to the whole call's. After Ctrl-C it keeps what it has, and raises."""
        started = time.perf_counter()
        held = self._draws_held(store) if store and store.has_run_of(owner) else 0
        engine, choices = self._start(target, store)
        checkpoints, self.compile_seconds = None, time.perf_counter() - started
        if store:
            self._prepare(store, owner, choices)
            checkpoints = Checkpoints(engine, store, 0, 0, {"choices": dataclasses.asdict(choices)})
        try:
            with progress_bar(engine.settings, shown) as show:
                drive(engine, show, checkpoints, has_other_draws=not store)
            if store and held < self._options.settings.kept:
                store.verify()
        finally:
            if not engine.is_halted:  # Otherwise a step has been abandoned, and still runs.
                with deferring_interrupt():
                    self._keep(engine, choices, store)

    def _keep(self, engine: Engine, choices: Choices, store: Store | None) -> None:
        self.draws = self.stored(store) if store else engine.results()
        self._measure_dropped(engine)
        self.report = {
            "length": self.draws[1]["lp"].shape[1],
            "statistics": list(self.draws[1]),  # A store from an earlier release has fewer.
            "failures": self._failures(engine),
            "bad_gradients": self._by_member(points_with_bad_gradients(engine.chains)),
            "jumps": self._by_member(points_beyond_jumps(engine.chains)),
            "dropped": list(self._dropped.shape),
            "facts": choices.facts(
                engine, {"reparameterize": self._centring(engine), "modes": without_modes(engine.chains).choice}
            ),
            "modes": {
                str(self.members[fit]): list(each)
                for fit, each in warm_up_of(engine).mode_reports(engine.chains).items()
            },
        }

    def _measure_dropped(self, engine: Engine) -> None:
        if moments := engine.dropped_moments():
            side_by_side = moments.sums.unflatten(0, (len(self.members), -1)).movedim(0, 3).flatten(3)
            self._dropped = measure_batches(moments._replace(sums=side_by_side)).unflatten(1, (len(self.members), -1))

    def _centring(self, engine: Engine) -> str:
        traced = self._groups[0].traced
        if traced.centring and self._is_fused:
            names = ", ".join(map(repr, traced.centring.is_centred))
            return f"Each chain centred the elements of {names} as far as suited its data."
        return centring.describe(engine.chains, traced)

    def _draws_held(self, store: Store) -> int:
        """Launches are known by their numbers, which another release's compiler might give to other data sets."""
        held, found = store.verify(), store.description() or {}
        chains = len(self.members) * self._options.settings.chains
        if found["parts"] != [chains] or found.get("members", self.members) != self.members:
            raise ValueError(
                f"Cannot resume store={store}: it holds other data sets than this version of cobnut would put there. "
                "Use the version that began it, or delete the folders named launch-* to fit the data sets again."
            )
        return held

    def _start(self, target: Target, store: Store | None) -> tuple[Engine, Choices]:
        options, groups = self._options, self._groups
        settings = dataclasses.replace(options.settings, seed=self._seeds[0], streams=bool(store))
        if self._is_fused:
            engine = ManyEngine(groups, self._seeds, options.settings.seed, target, settings, options.nuts, self._names)
            reason = (
                "as asked." if str(options.device) != "auto" else "which should be the quickest for so many chains."
            )
            return engine, Choices(target.name, "fused", reason, "with all fits in one launch.", DIAGONAL)
        arguments = (
            groups[0].traced,
            settings,
            options.nuts,
            self._names,
            groups[0].starts,
            parse_device(options.device),
            options.engine,
        )
        if saved := store and store.read_checkpoint(0):
            return restart_engine(*arguments, Choices.from_json(saved["choices"]))
        return start_engine(*arguments, options.metric)

    def _prepare(self, store: Store, owner: str | None, choices: Choices) -> None:
        values, stats = self._no_draws()
        facts = RunFacts(seed=self._options.settings.seed, engine=choices.engine, device=choices.device, complete=False)
        template = Contents(draws=values, stats=stats, facts=facts)
        if not store.description():
            own = {"owner": owner, "members": self.members, "parts": [template.chains]}
            store.describe(own | {"options": dataclasses.replace(self._options, goal=None).recorded()}, template)
        store.make_room(template)

    @staticmethod
    def stored(store: Store) -> Draws:
        """The rank that runs a launch verifies its draws."""
        contents = store.load(verify=False)
        return contents.draws, contents.stats

    def fetch(self, ranks: Ranks, device: torch.device, store: Store | None) -> None:
        """Every rank gets the draws, and the diagnostics of what was dropped."""
        self._dropped = ranks.copy_from(self.rank, self._dropped, tuple(self.report["dropped"]))
        if store:
            self.draws = self.stored(store)
            return

        def copied(group: dict[str, Tensor]) -> dict[str, Tensor]:
            shapes = {name: (len(own), self.report["length"], *own.shape[2:]) for name, own in group.items()}
            return {name: ranks.copy_from(self.rank, group[name], shape).to(device) for name, shape in shapes.items()}

        statistics = self.report.get("statistics", self.draws[1])
        self.draws = copied(self.draws[0]), copied({name: self.draws[1][name] for name in statistics})

    def _failures(self, engine: Engine) -> dict[str, str]:
        chains, found = self._options.settings.chains, {}
        for place, chain in {chain // chains: chain for chain in reversed(engine.failed)}.items():
            try:
                own = TracedModel(self._sets.bound(self.members[place]), None, self._sets.dtype)
                message = no_start(own, f"Chain {chain % chains}", engine.chains.position(chain)[: own.dim])
            except ValueError as error:
                message = str(error)
            found[str(self.members[place])] = message
        return found

    def _by_member(self, points: dict[int, Tensor]) -> dict[str, list[float]]:
        """One of its chains' points for each member that has any. It is explained when that fit is asked for."""
        chains = self._options.settings.chains
        return {str(self.members[chain // chains]): point.tolist() for chain, point in reversed(points.items())}

    def batches(self, device: torch.device) -> Iterator[Batch]:
        first, fits = 0, len(self.members)
        for group in self._groups:
            span = slice(first, first := first + len(group.members))
            values, stats = (
                {name: each.unflatten(0, (fits, -1))[span] for name, each in part.items()} for part in self.draws
            )
            if self._is_fused:
                values = group.traced.split(values["values"][..., : group.traced.size_of(self._names)], self._names)
            draws = BatchDraws(values, stats, self._own_dropped(group, span))
            yield Batch(self._sets, group, draws, self._seeds[span], self._options, self.report, device)

    def _own_dropped(self, group: Group, span: slice) -> dict[str, np.ndarray]:
        """Each statistic as (fit, element), or nothing. The group's dropped elements follow its own kept ones."""
        traced, first = group.traced, self._kept().dropped.start
        start, end = (traced.size_of(names) - first for names in (self._names, computed_names(traced, self._names)))
        own = self._dropped[:, span, start:end]
        return dict(zip(BATCH_COLUMNS, own.numpy(), strict=True)) if own.numel() else {}


def into_launches(groups: Sequence[Group], sets: DataSets, options: Options, ranks: int) -> list[Launch]:
    found: dict[Any, list[Group]] = defaultdict(list)
    for number, group in enumerate(groups):
        # Padding a fit's parameters to the largest's at most doubles them.
        traced = group.traced
        kind = (
            (group.program.template.structure, *traced.shapes, ((traced.dim - 1) // 8).bit_length())
            if group.program
            else number
        )
        for rank in range(ranks):
            if (own := group.members % ranks == rank).any():
                found[rank, kind].append(group if own.all() else group.only(own))
    return [Launch(alike, rank, sets, options) for (rank, _), alike in found.items()]
