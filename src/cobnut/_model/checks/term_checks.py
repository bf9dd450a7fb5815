"""Traces a fault in the density back to its term, and to the data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from cobnut._compiler.tracing.exact_runs import gradients_and_blame
from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data import Entry
from cobnut._model.origins import data_names, first_place, where_in
from cobnut._model.terms import Term, TermKind, describe_term
from cobnut._support.source_lines import located

SOLVER_FAILED = "cn.odeint failed: the solution blew up, or needed more than max_steps steps."
ALL_FINITE = "Each term is finite, but their sum or its gradient overflows."
_NO_SENSITIVITY = (
    "cn.odeint has a solution, but may have failed on its derivatives. Those of f must be finite all along it."
)


def _named(term: Term) -> str:
    return describe_term(term.kind, term.site)


def _gaps(tracer: Tracer, term: Term, entries: Mapping[str, Entry]) -> Iterator[tuple[str, Tensor]]:
    """The data behind `term` that are not all finite, and where."""
    for name in data_names(tracer, term.value):
        value = entries[name].value
        if isinstance(value, Tensor) and not value.isfinite().all():
            yield name, ~value.isfinite()


def _rows(flags: Tensor) -> Tensor:
    return flags.reshape(len(flags), -1).any(1)


def check_predictors(tracer: Tracer, terms: Sequence[Term], entries: Mapping[str, Entry]) -> None:
    """Raises if a term fails in just those rows where its data have a gap."""
    for term in terms:
        failed = ~term.value.isfinite()
        if not failed.any() or failed.all():
            continue
        for name, gaps in _gaps(tracer, term, entries):
            if gaps.shape[:1] == failed.shape[:1] and (both := _rows(gaps) & _rows(failed)).any():
                message = (
                    f"Data {name!r} is NaN or infinite{where_in(both)}, and so is {_named(term)}. "
                    "Correct the data, or leave such rows out with mask=."
                )
                raise ValueError(located(message, term.line))


def check_crossed_rows(tracer: Tracer, terms: Sequence[Term], entries: Mapping[str, Entry]) -> None:
    """Raises for an m.add that pairs every row with every other, as (N, 1) against (N,) does."""
    for term in (term for term in terms if term.kind is TermKind.ADDED):
        for name in data_names(tracer, term.value):
            shape = tuple(getattr(entries[name].value, "shape", []))
            if shape[1:] == (1,) and shape[0] > 1 and term.value.shape == (shape[0], shape[0]):
                message = (
                    f"m.add sums a term of shape {tuple(term.value.shape)}, from data {name!r} of shape {shape}. "
                    "If a column was broadcast against a row by mistake, use .squeeze(-1) on it. If every pair of "
                    "rows is meant, write m.add(term.sum())."
                )
                raise ValueError(located(message, term.line))


def explain(tracer: Tracer, terms: Sequence[Term], parameters: Iterable[str], entries: Mapping[str, Entry]) -> str:
    """Why the density or its gradient is not finite. `parameters` names the inputs of `tracer`, in order."""

    def report(term: Term, problem: str) -> str:
        causes = [f" Data {name!r} is NaN or infinite{where_in(gaps)}." for name, gaps in _gaps(tracer, term, entries)]
        return located(f"{problem}.{''.join(causes)}", term.line)

    for failure in tracer.failures:
        if failure.happened.any():
            return located(SOLVER_FAILED, failure.line)
    # A broken condition is the cause of whatever else its statement gives.
    first = next((term for term in terms if not term.value.isfinite().all()), None)
    for term in terms:
        if first and term.line == first.line and term.holds is not None and not term.holds.all():
            return report(term, term.failure + where_in(~term.holds))
    if first:
        failed = ~first.value.isfinite()
        value = str(first.value[first_place(failed)].item()).replace("nan", "NaN")
        return report(first, f"The value of {_named(first)} is {value}{where_in(failed)}")
    for term in (term for term in terms if term.value.requires_grad):
        gradients, blame = gradients_and_blame(term.value.sum(), tracer.inputs, tracer.lines)
        for name, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None and (failed := ~gradient.isfinite()).any():
                problem = f"The gradient of {_named(term)} with respect to {name!r} is not finite{where_in(failed)}"
                if not blame:
                    return report(term, problem)
                cause = f"{problem}, because the slope of {blame.operation.lower()} is infinite or NaN there"
                return report(term._replace(line=blame.line or term.line), cause)
    if solver := next((each for each in tracer.failures if each.is_solver), None):
        return located(_NO_SENSITIVITY, solver.line)
    return ALL_FINITE
