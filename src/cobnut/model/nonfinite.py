"""Traces a density that is not finite back to its term, and to the data."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from cobnut.compiler.source_lines import located
from cobnut.model.data import Entry
from cobnut.model.model import Run, Term
from cobnut.model.origins import data_names, first_place, where_in


def _gaps(run: Run, term: Term, entries: Mapping[str, Entry]) -> Iterator[tuple[str, Tensor]]:
    """The data behind `term` that are not all finite, and where."""
    for name in data_names(run.tracer, term.value):
        value = entries[name].value
        if isinstance(value, Tensor) and not value.isfinite().all():
            yield name, ~value.isfinite()


def _rows(flags: Tensor) -> Tensor:
    return flags.reshape(len(flags), -1).any(1)


def check_predictors(run: Run, entries: Mapping[str, Entry]) -> None:
    """Raises if a term fails in just those rows where its data have a gap."""
    for term in run.terms:
        failed = ~term.value.isfinite()
        if not failed.any() or failed.all():
            continue
        for name, gaps in _gaps(run, term, entries):
            if gaps.shape[:1] == failed.shape[:1] and (both := _rows(gaps) & _rows(failed)).any():
                message = (
                    f"Data {name!r} is NaN or infinite{where_in(both)}, and so is {term.subject}. "
                    "Correct the data, or leave such rows out with mask=."
                )
                raise ValueError(located(message, term.line))


def explain(run: Run, entries: Mapping[str, Entry]) -> str:
    def report(term: Term, problem: str) -> str:
        causes = [f" Data {name!r} is NaN or infinite{where_in(gaps)}." for name, gaps in _gaps(run, term, entries)]
        return located(f"{problem}.{''.join(causes)}", term.line)

    for term in run.terms:
        if (failed := ~term.value.isfinite()).any():
            value = term.value[first_place(failed)].item()
            return report(
                term,
                f"The value of {term.subject} is {value}{where_in(failed)}".replace(" is nan", " is NaN"),
            )
    for term in (term for term in run.terms if term.value.requires_grad):
        gradients = torch.autograd.grad(term.value.sum(), run.tracer.inputs, retain_graph=True, materialize_grads=True)
        for name, gradient in zip(run.free_shapes, gradients, strict=True):
            if (failed := ~gradient.isfinite()).any():
                return report(
                    term,
                    f"The gradient of {term.subject} with respect to {name!r} is not finite{where_in(failed)}",
                )
    return "Each term is finite, but their sum or its gradient overflows."
