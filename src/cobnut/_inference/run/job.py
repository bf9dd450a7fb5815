"""One call of `cn.sample`, on one rank: its share of the work, its store, and the result of all."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cobnut._density.identity import data_identity, model_identity
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.batched import BatchedEngine
from cobnut._inference.engines.draw_buffer import Draws, KeptValues, no_draws
from cobnut._inference.engines.engine import Engine
from cobnut._inference.engines.settings import derived_seed
from cobnut._inference.nuts.sampler import points_with_bad_gradients, statistics_of
from cobnut._inference.run.attach_data import attach_data
from cobnut._inference.run.checkpoints import Checkpoints
from cobnut._inference.run.choices import Choices, for_rows, restart_engine, start_engine
from cobnut._inference.run.driver import drive
from cobnut._inference.run.options import Options, starts_of
from cobnut._inference.run.resuming import claim
from cobnut._inference.run.row_split import RowSplit, exceeds_a_card
from cobnut._inference.starts.report import without_modes
from cobnut._inference.warmup import centring
from cobnut._inference.warmup.pooled import warm_up_of
from cobnut._results import Fit, find_problems
from cobnut._results.contents import Contents, RunFacts
from cobnut._results.interrupts import deferring_interrupt
from cobnut._results.io.mapped import streaming
from cobnut._results.io.store import Store
from cobnut._runtime import parse_device
from cobnut._runtime.ranks import ALONE, Ranks


class Job:
    def __init__(self, traced: TracedModel, options: Options, ranks: Ranks, started: float) -> None:
        self._traced, self._options, self._started = traced, options, started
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
        self._own, self._names = traced, options.kept_names(traced)
        if self._divided == "rows":
            split = RowSplit(traced, ranks)
            self._own, self._names = split.part, split.kept(self._names, options.keep is not None)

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
            with self._dividing_chains.together():
                report = self._sample(*started) if started else None
            return Fit(self._finish(started and started[0], report, compiled))

    def _finish(self, engine: Engine | None, report: dict[str, Any] | None, compiled: float) -> Contents:
        """Ctrl-C from here on costs the checks, and none of the draws."""
        result = None
        try:
            with deferring_interrupt():
                result = self._result(engine, report, compiled)
            with self._ranks.together():
                if self.is_first and engine:
                    result = self._diagnosed(result, engine)
                    if self._store and result.facts.complete:
                        self._store.write_ending(result.facts)
        except KeyboardInterrupt:
            if result is None or self._ranks.size > 1:
                raise
            result = _marked_unchecked(result)
        warnings, complete = self._ranks.gather([result.facts.warnings, result.facts.complete])[0]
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
        settings, first = self._options.settings, reports[0]
        # Each rank searches for modes by itself.
        warnings = max((each["mode_warnings"] for each in reports), key=len)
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
                store.make_room(template, settings.kept)
        with self._ranks.together():
            if not store.description():
                raise FileNotFoundError(f"This rank cannot see store={store}. Give a folder that all ranks share.")

    def _sample(self, engine: Engine, choices: Choices) -> dict[str, Any]:
        """Returns what the other ranks need to know, as JSON."""
        checkpoints, complete = None, True
        if isinstance(engine, BatchedEngine) and self._divided == "rows":
            engine.add_ranks(self._ranks.adder(engine.device))
        if self._store:
            place, facts = (self._dividing_chains.rank, self._chains.start), {"choices": dataclasses.asdict(choices)}
            checkpoints = Checkpoints(engine, self._store, *place, facts, writes=self._in_step.rank == 0)
        try:
            drive(engine, self._options.progress if self.is_first else False, checkpoints, self._in_step)
        except KeyboardInterrupt:
            if self._ranks.size > 1:
                raise
            complete = False
        if engine.failed:
            chain = engine.failed[0]
            raise ValueError(self._traced.no_start(f"Chain {self._chains[chain]}", engine.chains.position(chain)))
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
        counts, length = ranks.gather(len(self._chains)), self._options.settings.kept

        def joined(own: Tensor) -> Tensor:
            shapes = {rank: (count, length, *own.shape[2:]) for rank, count in enumerate(counts) if count}
            return torch.cat([ranks.copy_from(rank, own, shape) for rank, shape in shapes.items()]).to(own.device)

        if ranks.size == 1:
            return values, stats
        return {name: joined(own) for name, own in values.items()}, {name: joined(own) for name, own in stats.items()}

    def _no_draws(self, chains: int) -> Draws:
        return no_draws(KeptValues.of(self._traced, self._names), statistics_of(self._traced), chains)

    def _diagnosed(self, result: Contents, engine: Engine) -> Contents:
        """`result` with its warnings of poor convergence."""
        nuts = self._options.nuts
        limits: dict[str, Any] = {"max_depth": nuts.max_depth, "target_accept": float(nuts.target_accept)}
        try:
            if self._store:
                self._store.verify()
            points = points_with_bad_gradients(engine.chains) if result.stats["diverging"].any() else {}
            limits["bad_gradient"] = next(map(self._traced.explain_failure, points.values()), None)
            with streaming([*result.draws.values(), result.stats["lp"]], engine.device):
                problems = find_problems(result, flat=self._traced.flat, bounded=bool(self._store), **limits)
        except KeyboardInterrupt:
            return _marked_unchecked(result)
        return result.with_warnings(problems)


def _marked_unchecked(result: Contents) -> Contents:
    warning = "The checks for convergence were interrupted. Read r_hat and the ESS in fit.summary()."
    return result.with_facts(complete=False).with_warnings([warning])
