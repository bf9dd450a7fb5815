"""Tells an `m.add` that is a part of the prior from one that is a likelihood, or refuses to guess."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable

import torch

from cobnut._compiler.ir.graph import Call, Constant, View, needed_calls, same_bits, views_of
from cobnut._data.data import Entry
from cobnut._model.origins import Origin, data_names
from cobnut._model.run import Run, Scored
from cobnut._model.running import BoundModel
from cobnut._model.terms import Term, TermKind
from cobnut._prediction.freezing.fitted_rows import with_entries
from cobnut._prediction.replay.dry_run import DryRun
from cobnut._support.source_lines import located

_SELECTS = {"index", "index_select", "gather", "embedding", "take"}
_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "sum", "mean", "clone", "_to_copy", "cat", "stack"}
_OUTSIDE = "values from outside the model"

ViewTest = Callable[[View], bool]


def added_terms(run: Run) -> list[Term]:
    return [term for term in run.terms if term.kind is TermKind.ADDED]


def classify_added_terms(run: Run, bound: BoundModel, observes: bool) -> dict[int, bool]:
    """Whether each `m.add` that depends on parameters is a prior, by its place among them all."""
    terms = {place: term for place, term in enumerate(added_terms(run)) if run.tracer.is_traced(term.value)}
    untraced, scored = _untraced_uses(run, bound) if terms else ({}, [])
    found = {place: _is_prior(run, term, scored, untraced.get(place, set())) for place, term in terms.items()}
    if all(found.values()) and not (observes and bound.entries):  # Its data may then be values that it closes over.
        for term in (term for term in terms.values() if _may_score_outside_values(run, term)):
            raise _undecided(term, _OUTSIDE, "values")
    return found


def _untraced_uses(run: Run, bound: BoundModel) -> tuple[dict[int, set[str]], list[Scored]]:
    """Finds the entries that the tracer cannot follow, such as a whole number, by changing each in turn.

    Returns those that reach each term, by the term's place; and `run.scored` with them among its origins.
    """
    terms, scored, before = added_terms(run), list(run.scored), _dry_run_with(bound, run, {})
    untraced: dict[int, set[str]] = {}
    for name, entry in bound.entries.items():
        if not before or entry.value is None or entry.is_codes:
            continue
        after = _dry_run_with(bound, run, {name: dataclasses.replace(entry, value=entry.value + 1)})
        if not after or not all(
            _are_same(before.variables[n].value, after.variables[n].value) for n in run.free_shapes
        ):
            continue  # It is a size or a bound.
        origin = frozenset([Origin("data", name)])
        for place, (a, b) in enumerate(zip(added_terms(before), added_terms(after), strict=True)):
            if not _are_same(a.value, b.value) and not origin & run.tracer.origins(terms[place].value):
                untraced.setdefault(place, set()).add(name)
        for place, (old, new) in enumerate(zip(before.scored, after.scored, strict=True)):
            if not _are_same(old.density, new.density):
                scored[place] = scored[place]._replace(origins=scored[place].origins | origin)
            if not _has_parameters(old.value_origins) and not _are_same(old.value, new.value):
                scored[place] = scored[place]._replace(value_origins=scored[place].value_origins | origin)
    return untraced, scored


def _dry_run_with(bound: BoundModel, run: Run, entries: dict[str, Entry]) -> Run | None:
    """A dry run with these entries replaced. None unless the model then makes the statements of `run`."""
    other = with_entries(bound, entries)
    other.frozen = run.constants
    with warnings.catch_warnings(action="ignore"):
        dry_run = DryRun(other)
    outlines = [(each.free_shapes, len(each.scored), len(added_terms(each))) for each in (run, dry_run.run)]
    return None if dry_run.error or outlines[0] != outlines[1] else dry_run.run


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return same_bits(one.detach(), other.detach())


def _parts(run: Run, term: Term, scored: list[Scored]) -> tuple[list[Call], list[Scored]]:
    calls = needed_calls(run.tracer.graph, [run.tracer.view(term.value)])
    made = {result for call in calls for result in call.results}
    return calls, [each for each in scored if each.result.base in made]


def _is_prior(run: Run, term: Term, scored: list[Scored], untraced: set[str]) -> bool:
    names, (calls, scored) = set(data_names(run.tracer, term.value)) | untraced, _parts(run, term, scored)
    # Values of no origin may be a grid over which a latent variable is summed out, unless their density is just added.
    of_unknown = [each for each in scored if not each.value_origins and _varies(each.value)]
    if of_unknown and (not names or _is_added(of_unknown, calls, run.tracer.view(term.value))):
        raise _undecided(term, _OUTSIDE, "values")
    if not names:
        return True
    of_data = [each for each in scored if _data(each.value_origins) and not _has_parameters(each.value_origins)]
    of_parameters = [each for each in scored if _has_parameters(each.value_origins)]
    of_parameters_alone = [each for each in of_parameters if not _data(each.value_origins)]
    are_arguments = names <= {name for each in of_parameters_alone for name in _data(each.origins)}
    has_form = _is_penalty(calls, _is_data) or _is_sum_of(of_parameters, calls, run.tracer.view(term.value), _is_data)
    if not (of_data or of_unknown) and (
        are_arguments or (not untraced and _only_selects(calls, _is_data) and has_form)
    ):
        return True
    outcomes = {name for each in run.observations.values() for name in data_names(run.tracer, each.value)}
    if (of_data or names & outcomes) and not of_parameters_alone:
        return False
    raise _undecided(term, f"the data {', '.join(map(repr, sorted(names)))}", min(names))


def _may_score_outside_values(run: Run, term: Term) -> bool:
    """Whether the term may be a likelihood of values that the model closes over. Zero is only a soft constraint."""
    calls, scored = _parts(run, term, run.scored)
    if any(not each.value_origins and each.value.any() for each in scored):
        return True
    of_parameters = [each for each in scored if _has_parameters(each.value_origins)]
    is_penalty = _only_selects(calls, _is_outside) and _is_penalty(calls, _is_outside)
    return not (is_penalty or _is_sum_of(of_parameters, calls, run.tracer.view(term.value), _is_outside))


def _undecided(term: Term, used: str, name: str) -> ValueError:
    message = (
        f"This m.add uses {used}, and may be a prior or a likelihood, so cn.sample_prior can neither keep it nor leave "
        f"it out. If it is a prior, pass those through m.constant, as in m.constant({name!r}, {name}). If it is a "
        "likelihood, state it with m.observe; or give the model an outcome that defaults to None, skip this m.add "
        "then, and leave the outcome out of the data. If it is both, split it in two."
    )
    return ValueError(located(message, term.line))


def _data(origins: Iterable[Origin]) -> set[str]:
    return {origin.name for origin in origins if origin.kind == "data"}


def _has_parameters(origins: Iterable[Origin]) -> bool:
    return any(origin.kind == "parameter" for origin in origins)


def _is_data(view: View) -> bool:
    return isinstance(view.base, Constant) and view.base.from_data


def _is_outside(view: View) -> bool:
    return isinstance(view.base, Constant) and not view.base.from_data and _varies(view.base.tensor)


def _varies(values: torch.Tensor) -> bool:
    return bool((values != values.flatten()[:1]).any()) if values.dim() else False


def _only_selects(calls: list[Call], is_data: ViewTest) -> bool:
    """Whether the data do nothing but pick elements of parameters."""
    return all(
        call.name in _SELECTS and view is not call.args[0] for call in calls for view in views_of(call) if is_data(view)
    )


def _is_penalty(calls: list[Call], is_data: ViewTest) -> bool:
    """Whether the picked elements enter through the size of their differences, as in an ICAR prior. An outcome may be
    an index too, as the winner of a match is, but its likelihood then has another form."""
    stages: dict[object, str] = {}
    for call in calls:
        views = views_of(call)
        before = [stages[view.base] for view in views if view.base in stages]
        stage = "picked" if any(map(is_data, views)) else _next_stage(call, before) if before else None
        stages |= dict.fromkeys(call.results, stage) if stage else {}
    return bool(calls) and stages.get(calls[-1].results[0]) == "size"


def _next_stage(call: Call, before: list[str]) -> str:
    if len(set(before)) > 1:
        return "other"
    is_product = call.name in ("mul", "dot") and len(before) == 2
    if before[0] == "difference" and (is_product or call.name in ("pow", "abs", "linalg_vector_norm")):
        return "size"
    if before == ["picked", "picked"] and call.name == "sub":
        return "difference"
    return before[0] if call.name in _LINEAR or (call.name == "pow" and before[0] == "size") else "other"


def _is_added(scored: list[Scored], calls: list[Call], term: View) -> bool:
    """Whether one of these results of `log_prob` reaches the term through sums and weights alone."""
    reached: set[object] = {each.result.base for each in scored}
    for call in calls:
        if call.name in _LINEAR | _SELECTS | {"where", "dot"} and any(view.base in reached for view in views_of(call)):
            reached |= set(call.results)
    return term.base in reached


def _is_sum_of(scored: list[Scored], calls: list[Call], term: View, is_data: ViewTest) -> bool:
    """Whether the picked elements reach the term only through these results of `log_prob`."""
    densities = {each.result.base for each in scored}
    loose: set[object] = set()
    for call in calls:
        if any(is_data(view) or view.base in loose for view in views_of(call)):
            loose |= set(call.results) - densities
    return term.base not in loose
