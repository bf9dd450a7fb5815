"""Refuses a parameter whose `dims` name its event axis only because the lengths happen to agree.

`m.param("p", D.Dirichlet(torch.ones(3)), dims="group")` is one simplex over three groups, but one for each of four.
Where the rows' use of it leaves a doubt, the model is run with one for each. A model that means a single vector does
not fit its observations then.
"""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.dimensions import Dimensions
from cobnut._model.origins import Origin
from cobnut._support.source_lines import Line, located

# The trial takes this many times the memory of a run. Longer axes do not agree by chance.
_LONGEST = 100


class _Run(Protocol):
    tracer: Tracer
    dimensions: Dimensions
    lines: dict[str, Line | None]
    variables: dict[str, Any]
    observations: dict[str, Any]
    scored: list[Any]
    observed_labels: set[str]
    indexed: set[tuple[Origin, int]]


def check_event_axes(run: _Run, run_with_batches: Callable[[Collection[str]], _Run | None]) -> None:
    """In a run of `run_with_batches`, the `dims` of those parameters name only batch axes. It is None if it fails."""
    doubtful = [name for name, dim in run.dimensions.event_axes.items() if _may_be_a_batch(run, name, dim)]
    for names in dict.fromkeys([*((name,) for name in doubtful), tuple(doubtful)] if doubtful else []):
        if not (other := run_with_batches(names)):
            continue
        pairs = zip(run.scored, other.scored, strict=False)
        if any(b.density.numel() > max(a.density.numel(), b.value.numel()) for a, b in pairs):
            continue  # It would score each value more than once, which m.observe refuses.
        message = (
            f"{_single_vector(run, names[0])}, as the model's use of it suggests. "
            "If a single vector is meant, leave dims= out, and label it with m.record."
        )
        raise ValueError(located(message, run.lines[names[0]]))


def note_event_axes(run: _Run, error: Exception) -> None:
    """A model that takes such a vector for a matrix often fails further on, for a reason that hides the cause."""
    for name, dim in run.dimensions.event_axes.items():
        is_indexed = (Origin("parameter", name), run.dimensions.extent(dim)) in run.indexed
        if name in run.variables and (is_indexed or isinstance(error, IndexError)):
            error.add_note(f"  {_single_vector(run, name)}.")


def _single_vector(run: _Run, name: str) -> str:
    dim, dims = run.dimensions.event_axes[name], (*filter(None, run.variables[name].dims), None)
    return (
        f"Parameter {name!r} is a single vector along {dim!r}, since that has the length of its prior's event. "
        f"Write dims={dims!r} to have one for each {dim!r}"
    )


def _may_be_a_batch(run: _Run, name: str, dim: str) -> bool:
    """Whether it reaches a likelihood, and either the data index it or the rows of an observation are its levels."""
    origin, extent = Origin("parameter", name), run.dimensions.extent(dim)
    if extent is None or not 1 < extent <= _LONGEST:
        return False
    reached = [each for each in run.observations.values() if origin in run.tracer.origins(each.terms[0].value)]
    if (origin, extent) in run.indexed:
        return bool(reached) or any(origin in each.origins - each.value_origins for each in run.scored)
    has_a_row_each = dim not in run.observed_labels and run.dimensions.is_a_column(dim)
    return any(
        each.terms[0].value.shape[:1] == (extent,)
        and (each.dims[0] == dim or (has_a_row_each and dim not in each.dims))
        for each in reached
    )
