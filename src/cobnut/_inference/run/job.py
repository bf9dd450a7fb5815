"""One call of `cn.sample`, on one rank: its share of the work, its store, and the result of all."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._density.failures import no_start
from cobnut._density.generating import Generation
from cobnut._density.identity import data_identity, model_identity
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.draw_buffer import Draws, KeptValues, dropped_names, no_draws
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.settings import derived_seed
from cobnut._inference.engines.watch import Abandoned
from cobnut._inference.nuts.sampler import points_beyond_jumps, points_with_bad_gradients, statistics_of
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.checkpoints import Checkpoints
from cobnut._inference.run.choices import Choices, for_rows, restart_engine, start_engine
from cobnut._inference.run.clues import clues_of
from cobnut._inference.run.driver import drive
from cobnut._inference.run.generated import into_store, with_generated
from cobnut._inference.run.goal import Goal
from cobnut._inference.run.options import Options, starts_of
from cobnut._inference.run.progress_bar import progress_bar
from cobnut._inference.run.resuming import claim
from cobnut._inference.run.row_split import RowSplit, exceeds_a_card
from cobnut._inference.starts.report import without_modes
from cobnut._inference.warmup import centring
from cobnut._inference.warmup.pooled import warm_up_of
from cobnut._results import Fit, find_problems
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.diagnostics.batch_means import BATCH_COLUMNS, BatchMoments, measure_batches
from cobnut._results.fit import note_summary
from cobnut._results.interrupts import deferring_interrupt
from cobnut._results.io.mapped import streaming
from cobnut._results.io.store import Store
from cobnut._results.posterior import Posterior
from cobnut._results.warnings.elements import Dropped, Elements
from cobnut._runtime import parse_device
from cobnut._runtime.ranks import ALONE, Ranks


class Job:
    def __init__(
        self, traced: TracedModel, options: Options, ranks: Ranks, started: float, generation: Generation | None = None
    ) -> None:
        self._traced, self._options, self._started = traced, options, started
        self._generation = generation if generation and generation.wanted(options.keep) else None
        self._store = None if options.store is None else Store(options.store)
        self._asked: dict[str, Any] = {}
        if self._store or ranks.size > 1:
            self._asked = {
                "options": options.recorded(),
                "data": data_identity(traced.bound),
                "model": model_identity(traced),
            }
        self._ranks = ranks = options.if_agreed(ranks, self._asked)
        self.is_first, self._seed = ranks.rank == 0, ranks.gather(options.settings.seed)[0]
        self._divided = self._what_to_divide()
        # The ranks that divide the chains, and those that run the same ones in step.
        self._dividing_chains, self._in_step = (ALONE, ranks) if self._divided == "rows" else (ranks, ALONE)
        self._chains = self._dividing_chains.share(options.settings.chains)
        needed = self._generation.generator.parameters if self._generation else ()
        self._own, self._names = traced, options.kept_names(traced, needed)
        if self._divided == "rows":
            split = RowSplit(traced, ranks)
            self._own, self._names = split.part, split.kept(self._names, options.keep is not None)
        self._settings = options.settings  # Their draws grow as the run is extended.
        self._measured: dict[str, np.ndarray] = {}  # Of the kept elements, if they are known for the present draws.
        self._missed_goal: list[str] = []  # Its warning.

    def _what_to_divide(self) -> str | None:
        options = self._options
        if self._ranks.size == 1 or options.split != "auto":
            return options.split if self._ranks.size > 1 else None
        may_batch = options.engine != "fused" and str(options.device).startswith(("auto", "cuda"))
        return "rows" if all(self._ranks.gather(may_batch and exceeds_a_card(self._traced.bound))) else "chains"

    def run(self) -> Fit:
        with self._opened():
            if self._store and self._ranks.gather(self._store.has_ended)[0]:
                return Fit(self._store.load())
            with self._ranks.together():
                started = self._start() if self._chains else None
            if self._store:
                self._prepare(self._store, started and started[1])
            compiled = time.perf_counter()
            report = self._sample(started)
            fit = Fit(self._finish(started and started[0], report, compiled))
        # Hashing a store's draws would bring them all into memory.
        if self._measured and not (self._store or self._generation):
            with contextlib.suppress(KeyboardInterrupt):
                note_summary(fit, self._measured)
        return fit

    def _finish(self, engine: Engine | None, report: dict[str, Any] | None, compiled: float) -> Contents:
        """Ctrl-C from here on costs the checks, and none of the draws."""
        result = None
        try:
            with deferring_interrupt():
                result = self._result(engine, report, compiled)
            moments, points = self._moments(engine), self._divergent_points(engine)
            with self._ranks.together():
                if self.is_first and engine:
                    result = self._diagnosed(result, engine.device, moments, points)
                    if self._store and result.facts.complete:
                        if self._generation:
                            result = result.with_warnings(
                                into_store(self._store, result, self._generation, self._options.keep)
                            )
                        self._store.write_ending(result.facts)
            if self._generation and not self._store:
                result = with_generated(result, self._generation, self._options.keep)
        except KeyboardInterrupt:
            if result is None or self._ranks.size > 1:
                raise
            result = _marked_unchecked(result)
        warnings, complete = self._ranks.gather([result.facts.warnings, result.facts.complete])[0]
        if self._generation and self._store and complete:
            result = self._store.load(verify=False)
        return result.with_facts(warnings=warnings, complete=complete)

    def _result(self, engine: Engine | None, report: dict[str, Any] | None, compiled: float) -> Contents:
        reports = list(filter(None, self._ranks.gather(report)))
        if self._store:
            stored = self._store.load(verify=False)
            return dataclasses.replace(stored, facts=self._facts(reports, stored.length, compiled))
        values, stats = self._gathered(engine)
        return self._contents((values, stats), self._facts(reports, stats["lp"].shape[1], compiled))

    def _facts(self, reports: list[dict[str, Any]], length: int, compiled: float) -> RunFacts:
        """From the report of each rank that sampled. `length` counts the draws of a chain."""
        settings, first = self._settings, reports[0]
        # Each rank searches for modes by itself.
        warnings = max((each["mode_warnings"] for each in reports), key=len) + self._missed_goal
        if not first["facts"]["complete"]:
            held = f"the fit holds {length:,} of {settings.kept:,} draws a chain."
            remedy = " resume=True goes on." if self._store else ""
            warnings.append(f"Sampling was interrupted: {held}{remedy}")
        seconds = first["earlier_seconds"] + time.perf_counter() - compiled
        timings = {"compile": compiled - self._started, "sample": seconds}
        return RunFacts(seed=self._seed, warmup=settings.warmup, warnings=warnings, timings=timings, **first["facts"])

    def _contents(self, draws: Draws, facts: RunFacts) -> Contents:
        traced, (values, stats) = self._traced, draws
        contents = Contents(draws=values, stats=stats, dims=traced.dims, coords=traced.coords, facts=facts)
        return attach_data(contents, traced.bound, traced.usage, traced)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        ranks, store = self._ranks, self._store
        with contextlib.ExitStack() as stack:
            if store:
                self._asked["ranks"] = ranks.describe(self._divided)
                if found := claim(stack, store, ranks, self._options, self._asked):
                    self._seed = found["options"]["seed"]
            yield

    def _start(self) -> tuple[Engine, Choices]:
        options, chains = self._options, self._chains
        seed = (
            derived_seed(self._seed, "rank", self._dividing_chains.rank) if self._dividing_chains.rank else self._seed
        )
        settings = dataclasses.replace(options.settings, chains=len(chains), seed=seed, streams=bool(self._store))
        settings = dataclasses.replace(settings, may_extend=options.goal is not None)
        starts = starts_of(self._traced, options.settings.chains, options.init)
        starts, device = None if starts is None else starts[chains.start : chains.stop], parse_device(options.device)
        arguments = (self._own, settings, options.nuts, self._names, starts, device, options.engine)
        if saved := self._store and self._store.read_checkpoint(self._dividing_chains.rank):
            return restart_engine(*arguments, Choices.from_json(saved["choices"]))
        if self._divided == "rows":
            choices = for_rows(self._traced, settings, device, options.engine, options.metric)
            return restart_engine(*arguments, choices)
        return start_engine(*arguments, options.metric)

    def _prepare(self, store: Store, choices: Choices | None) -> None:
        parts, settings = self._dividing_chains.gather(len(self._chains)), self._options.settings
        with self._ranks.together():
            if self.is_first and choices:
                facts = RunFacts(
                    seed=self._seed,
                    warmup=settings.warmup,
                    engine=choices.engine,
                    device=choices.device,
                    complete=False,
                )
                template = self._contents(self._no_draws(settings.chains), facts)
                if not store.description():
                    options = self._asked["options"] | {"seed": self._seed}
                    store.describe(self._asked | {"options": options, "parts": parts}, template)
                store.make_room(template)
        with self._ranks.together():
            if not store.description():
                raise FileNotFoundError(f"This rank cannot see store={store}. Give a folder that all ranks share.")

    def _sample(self, started: tuple[Engine, Choices] | None) -> dict[str, Any] | None:
        """Returns what the other ranks need to know, as JSON. A rank with no chains only keeps in step."""
        with self._dividing_chains.together():
            checkpoints, complete = started and self._take_up(*started), True
        try:
            self._drive(started and started[0], checkpoints)
        except KeyboardInterrupt as interrupt:
            if self._ranks.size > 1 or isinstance(interrupt, Abandoned):
                raise
            complete = False
        with self._dividing_chains.together():
            return started and self._report(*started, complete, checkpoints)

    def _take_up(self, engine: Engine, choices: Choices) -> Checkpoints | None:
        """Joins the engine to the other ranks' rows, and to the store."""
        if isinstance(engine, BatchedEngine) and self._divided == "rows":
            engine.add_ranks(self._ranks.adder(engine.device))
        if not self._store:
            return None
        place, facts = (self._dividing_chains.rank, self._chains.start), {"choices": dataclasses.asdict(choices)}
        return Checkpoints(engine, self._store, *place, facts, writes=self._in_step.rank == 0)

    def _drive(self, engine: Engine | None, checkpoints: Checkpoints | None) -> None:
        # A kill may have left some ranks' checkpoints from before the last extension.
        draws: int | None = max(self._ranks.gather(engine.settings.draws if engine else 0))
        with progress_bar(self._settings, self._options.progress if self.is_first else False) as show:
            while draws:
                with self._dividing_chains.together():
                    self._extend(engine, draws)
                    if engine:
                        drive(engine, show, checkpoints, self._in_step)
                        self._require_starts(engine)
                draws = self._next_draws(engine, self._options.goal) if self._options.goal else None

    def _extend(self, engine: Engine | None, draws: int) -> None:
        with deferring_interrupt():
            self._settings, self._measured = dataclasses.replace(self._settings, draws=draws), {}
            if engine and draws > engine.settings.draws:
                engine.extend(draws)

    def _require_starts(self, engine: Engine) -> None:
        if engine.failed:
            chain = engine.failed[0]
            raise ValueError(no_start(self._traced, f"Chain {self._chains[chain]}", engine.chains.position(chain)))

    def _next_draws(self, engine: Engine | None, goal: Goal) -> int | None:
        """How many draws the chains go on to, if any more. The first rank decides, from the draws of all."""
        settings, moments, draws, elements = self._settings, self._moments(engine), None, None
        values = {} if self._store else self._gathered(engine)[0]
        with self._ranks.together():
            if self.is_first and engine:
                values = self._store.load(verify=False).draws if self._store else values
                with streaming(values.values(), engine.device):
                    kept = Posterior(values, self._traced.dims, self._traced.coords)
                    elements = Elements(kept, self._measured, self._dropped(moments))
                if (shortfall := float(goal.shortfall(elements.ess, elements["r_hat"], settings.kept))) > 1:
                    draws = goal.next_draws(settings, shortfall)
        if not (draws := self._ranks.gather(draws)[0]):
            return None
        has_room = all(self._ranks.gather(not engine or engine.draws.has_room_for(draws // settings.thin)))
        if has_room and not goal.is_at_limit(settings):
            return draws
        self._missed_goal = [goal.missed(elements, settings)] if elements else []
        return None

    def _report(
        self, engine: Engine, choices: Choices, complete: bool, checkpoints: Checkpoints | None
    ) -> dict[str, Any]:
        division = {"ranks": f"{self._ranks.describe(self._divided)}."} if self._divided else {}
        centred = centring.describe(engine.chains, self._own)
        modes = warm_up_of(engine).mode_reports(engine.chains).get(0) or without_modes(engine.chains)
        return {
            "facts": choices.facts(engine, {"reparameterize": centred, "modes": modes.choice} | division)
            | {"complete": complete},
            "mode_warnings": modes.warnings,
            "earlier_seconds": checkpoints.earlier_seconds if checkpoints else 0.0,
        }

    def _gathered(self, engine: Engine | None) -> Draws:
        """The chains of all ranks."""
        ranks = self._dividing_chains
        values, stats = engine.results() if engine else self._no_draws(0)
        counts, length = ranks.gather(len(self._chains)), self._settings.kept

        def joined(own: Tensor) -> Tensor:
            shapes = {rank: (count, length, *own.shape[2:]) for rank, count in enumerate(counts) if count}
            return torch.cat([ranks.copy_from(rank, own, shape) for rank, shape in shapes.items()]).to(own.device)

        if ranks.size == 1:
            return values, stats
        return {name: joined(own) for name, own in values.items()}, {name: joined(own) for name, own in stats.items()}

    def _no_draws(self, chains: int) -> Draws:
        return no_draws(KeptValues.of(self._traced, self._names), statistics_of(self._traced), chains)

    def _moments(self, engine: Engine | None) -> BatchMoments | None:
        """The running moments of all ranks' chains."""
        ranks, own = self._dividing_chains, engine.dropped_moments() if engine else None
        if ranks.size == 1:
            return own
        found = ranks.gather(engine and ([own.length, *own.sums.shape] if own else []))
        if not all(each for each in found if each is not None):
            return None
        sums = own.sums.double() if own else torch.empty(0, dtype=torch.float64, device="cpu")
        parts = [ranks.copy_from(rank, sums, tuple(each[1:])) for rank, each in enumerate(found) if each]
        return BatchMoments(torch.cat(parts), found[0][0])

    def _dropped(self, moments: BatchMoments | None) -> Dropped | None:
        if not moments:
            return None
        shapes = {name: self._traced.shapes[name] for name in dropped_names(self._traced, self._names)}
        columns = dict(zip(BATCH_COLUMNS, measure_batches(moments).numpy(), strict=True))
        return Dropped(shapes, self._traced.dims, columns)

    def _divergent_points(self, engine: Engine | None) -> list[list[float] | None]:
        """A point whose gradient was not finite, and one beyond a jump, if any rank's chains have met such."""
        own: list[list[float] | None] = [None, None]
        if engine and engine.chains.states["divergences"].any():
            kinds = points_with_bad_gradients(engine.chains), points_beyond_jumps(engine.chains)
            own = [next((point.tolist() for point in each.values()), None) for each in kinds]
        return [next(filter(None, each), None) for each in zip(*self._ranks.gather(own), strict=True)]

    def _diagnosed(
        self, result: Contents, device: torch.device, moments: BatchMoments | None, points: list[list[float] | None]
    ) -> Contents:
        """`result` with its warnings of poor convergence."""
        try:
            if self._store:
                self._store.verify()
            with streaming([*result.draws.values(), result.stats["lp"]], device):
                problems = find_problems(
                    result,
                    flat=self._traced.flat,
                    varying=self._traced.varying,
                    max_depth=self._options.nuts.max_depth,
                    bounded=bool(self._store) and not self._options.goal,
                    investigate=lambda: clues_of(self._traced, *points),
                    dropped=self._dropped(moments),
                    measured=self._measured,
                )
        except KeyboardInterrupt:
            return _marked_unchecked(result)
        return result.with_warnings(problems)


def _marked_unchecked(result: Contents) -> Contents:
    warning = "The checks for convergence were interrupted. Read r_hat and the ESS in fit.summary()."
    return result.with_facts(complete=False).with_warnings([warning])
