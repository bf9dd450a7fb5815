"""`cn.sample_many`."""

import contextlib
import dataclasses
import functools
import inspect
import time
from typing import Any

from cobnut._compiler.lowering.lower import CannotFuse
from cobnut._compiler.program import Program
from cobnut._data.data_values import brief
from cobnut._density.engines import check_precision
from cobnut._density.traced import TracedModel
from cobnut._inference.engines.fused import sampler_program
from cobnut._inference.run.choices import quickest_device
from cobnut._inference.run.options import Options, options_of
from cobnut._inference.run.resuming import as_first_begun, claim
from cobnut._inference.run.sample import sample
from cobnut._many.data_sets import DataSets
from cobnut._many.earlier_stores import grouped_as_before
from cobnut._many.fits import Fits
from cobnut._many.groups import PADDING, Grouping, into_groups
from cobnut._many.identity import call_identity
from cobnut._many.padding import PaddingRule
from cobnut._many.rounds import Rounds
from cobnut._model.running import ModelFunction, on_host
from cobnut._results.io.store import Store
from cobnut._runtime import Target, open_target, parse_device
from cobnut._runtime.ranks import Ranks
from cobnut._support.source_lines import warn_here, with_notes


@on_host()
def sample_many(model: ModelFunction, data: Any, *, by: str, **options: Any) -> Fits:
    """One independent fit for each label of the column `by`, all in one launch. `options` are those of `sample`.

    The result maps each label to its `Fit`. A data set that cannot be fitted is listed in its `failures` instead.
    """
    started, checked = time.perf_counter(), _checked(options)
    ranks = checked.ranks()
    with ranks.own_card(), contextlib.ExitStack() as stack:
        store = None if checked.store is None else Store(checked.store)
        with ranks.together():
            sets = DataSets(model, as_first_begun(data, checked), by, checked.dtype)
            earlier = store.description() if store and checked.resume else None
            compiler = _Compiler(checked, len(sets.labels), earlier)
            grouped = functools.partial(_grouped, sets, compiler, checked)
            grouping = grouped_as_before(grouped, sets, checked, earlier) or grouped(PADDING)
        target = compiler.target(grouping.groups[0].traced)
        asked = call_identity(sets, grouping, checked, by) if store or ranks.size > 1 else {}
        ranks = _opened(stack, store, ranks, checked, asked, target)
        rounds, compiled = Rounds(sets, ranks, target, store, checked), time.perf_counter() - started
        rounds.run(grouping.groups)
    failures = {number: with_notes(error) for number, error in grouping.failures.items()} | rounds.failures
    timings = rounds.timings | {"compile": compiled + rounds.timings["compile"]}
    fits = Fits(by, sets.labels, rounds.batches, failures, checked.settings.seed, timings)
    if ranks.rank == 0:
        _warn(fits)
    return fits


def _checked(options: dict[str, Any]) -> Options:
    known = {
        name: each.default
        for name, each in inspect.signature(sample).parameters.items()
        if each.kind is each.KEYWORD_ONLY
    }
    if unknown := sorted(options.keys() - known.keys()):
        raise TypeError(f"sample_many has no option {unknown[0]!r}. Choose from {', '.join(known)}.")
    if options.get("split") == "rows":
        raise ValueError('sample_many divides the data sets among ranks, not their rows. Leave out split="rows".')
    return options_of(**known | options)


class _Compiler:
    """The device is that of the `earlier` run in a store, or else is chosen for the first model that is traced."""

    def __init__(self, options: Options, fits: int, earlier: dict[str, Any] | None) -> None:
        self._options, self._fits = options, fits
        self._target: Target | None = None
        self._device = parse_device(options.device) or parse_device((earlier or {}).get("device", "auto"))

    def target(self, traced: TracedModel) -> Target:
        if self._target is None:
            settings = dataclasses.replace(self._options.settings, chains=self._options.settings.chains * self._fits)
            self._target = open_target(self._device or quickest_device(traced, settings, "fused"))
        return self._target

    def __call__(self, traced: TracedModel) -> Program | None:
        with contextlib.suppress(CannotFuse):
            return sampler_program(traced, self._options.kept_names(traced), self.target(traced))
        return None


def _grouped(sets: DataSets, compiler: _Compiler, options: Options, rule: PaddingRule | None) -> Grouping:
    fuses = options.engine != "batched" and options.metric in ("auto", "diagonal")
    grouping = into_groups(sets, compiler if fuses else None, options, rule)
    if not grouping.groups:
        number, error = min(grouping.failures.items())
        error.add_note(f"This is the error of {sets.labels[number]!r}. No other data set could be fitted either.")
        raise error
    options.check_names(dict.fromkeys(name for group in grouping.groups for name in group.traced.shapes))
    check_precision(compiler.target(grouping.groups[0].traced), options.dtype)
    return grouping


def _opened(
    stack: contextlib.ExitStack,
    store: Store | None,
    ranks: Ranks,
    options: Options,
    asked: dict[str, Any],
    target: Target,
) -> Ranks:
    """Settles the ranks and the seed, and locks the store."""
    ranks = options.if_agreed(ranks, asked)
    seed = ranks.gather(options.settings.seed)[0]
    if store:
        asked["ranks"] = ranks.describe("data sets")
        found = claim(stack, store, ranks, options, asked)
        seed = found["options"]["seed"] if found else seed
        with ranks.together():
            if not found and ranks.rank == 0:
                kind = target.name.partition(":")[0]
                store.describe(asked | {"options": asked["options"] | {"seed": seed}, "device": kind}, None)
    options.settings = dataclasses.replace(options.settings, seed=seed)
    return ranks


def _warn(fits: Fits) -> None:
    total = len(fits) + len(fits.failures)
    if fits.failures:
        label, message = next(iter(fits.failures.items()))
        warn_here(
            f"{len(fits.failures):,} of {total:,} data sets could not be fitted: {brief(list(fits.failures), 5)}. "
            f"Their errors are in .failures; that of {label!r} is: {message}"
        )
    if fits.problems:
        warn_here(
            f"{len(fits.problems):,} of {total:,} fits have warnings: {brief(list(fits.problems), 5)}. "
            "They are listed in .problems, and each fit's .warnings say what to do."
        )
