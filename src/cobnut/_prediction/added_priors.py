"""Tells an `m.add` that is a part of the prior from one that is a likelihood, or refuses to guess."""

from collections.abc import Iterable

from cobnut._compiler.graph import Call, Constant, View, needed_calls, views_of
from cobnut._compiler.source_lines import located
from cobnut._model.model import Run, Term
from cobnut._model.origins import Origin, data_names

_SELECTS = {"index", "index_select", "gather", "embedding", "take"}
_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "sum", "mean", "clone", "_to_copy", "cat", "stack"}


def is_prior(run: Run, term: Term) -> bool:
    names, view = set(data_names(run.tracer, term.value)), run.tracer.view(term.value)
    calls = needed_calls(run.tracer.graph, [view])
    made = {result for call in calls for result in call.results}
    scored = [each for each in run.scored if each.result.base in made]
    if any(each.is_of_outside_values for each in scored):
        raise _undecided(term, "values from outside the model", "values")
    if not names:
        return True
    of_data = [each for each in scored if _data(each.value_origins) and not _has_parameters(each.value_origins)]
    of_parameters = [each for each in scored if _has_parameters(each.value_origins)]
    of_parameters_alone = [each for each in of_parameters if not _data(each.value_origins)]
    are_arguments = names <= {name for each in of_parameters_alone for name in _data(each.origins)}
    has_form = _is_penalty(calls) or _is_sum_of({each.result.base for each in of_parameters}, calls, view)
    if not of_data and (are_arguments or (_only_selects(calls) and has_form)):
        return True
    outcomes = {name for each in run.observations.values() for name in data_names(run.tracer, each.value)}
    if (of_data or names & outcomes) and not of_parameters_alone:
        return False
    raise _undecided(term, f"the data {', '.join(map(repr, sorted(names)))}", min(names))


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


def _only_selects(calls: list[Call]) -> bool:
    """Whether the data do nothing but pick elements of parameters."""
    return all(
        call.name in _SELECTS and view is not call.args[0]
        for call in calls
        for view in views_of(call)
        if _is_data(view)
    )


def _is_penalty(calls: list[Call]) -> bool:
    """Whether the picked elements enter through the size of their differences, as in an ICAR prior. An outcome may be
    an index too, as the winner of a match is, but its likelihood then has another form."""
    stages: dict[object, str] = {}
    for call in calls:
        views = views_of(call)
        before = [stages[view.base] for view in views if view.base in stages]
        stage = "picked" if any(map(_is_data, views)) else _next_stage(call, before) if before else None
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


def _is_sum_of(densities: set[object], calls: list[Call], term: View) -> bool:
    """Whether the picked elements reach the term only through these results of `log_prob`."""
    loose: set[object] = set()
    for call in calls:
        if any(_is_data(view) or view.base in loose for view in views_of(call)):
            loose |= set(call.results) - densities
    return term.base not in loose
