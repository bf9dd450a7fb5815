"""What one run of a model function has declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cobnut._compiler.ir.graph import View
from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.checks.label_codes import LabelCodes
from cobnut._model.checks.one_based.json_indices import JsonIndices
from cobnut._model.checks.truncation import Declaration, Truncation
from cobnut._model.dimensions import Dimensions, Shape
from cobnut._model.origins import Origin
from cobnut._model.terms import Term, TermKind
from cobnut._support.source_lines import Line, current_line, error_here
from cobnut.constraints._interface import Transform


class Reading(NamedTuple):
    """A parameter's constrained value, with the log Jacobian of its transform."""

    value: Tensor
    log_jacobian: Tensor | None = None
    logs: tuple[Tensor, ...] = ()  # As from `Transform.logs`.


Reader = Callable[[Tracer, str, Shape, Transform], Reading]
"""Reads a parameter, from its name, its unconstrained shape and its transform."""


class Variable(NamedTuple):
    """A parameter or a recorded quantity."""

    value: Tensor
    dims: tuple[str | None, ...]


class Observation(NamedTuple):
    value: Tensor
    dims: tuple[str | None, ...]
    is_discrete: bool
    mask: Tensor | None
    terms: list[Term]  # The log density of each row, and then the conditions on it.


class Scored(NamedTuple):
    """One call of `log_prob`, or of a tail at several values, whose result depends on parameters."""

    result: View
    origins: frozenset[Origin]
    value_origins: frozenset[Origin]
    value: Tensor
    density: Tensor
    fault: str | None  # Why some row is not finite, whatever the parameters are.


@dataclass
class Run:
    """The state that the statements of a `Model` build up."""

    tracer: Tracer
    read: Reader
    dimensions: Dimensions
    codes: LabelCodes
    json_indices: JsonIndices
    frozen: Mapping[str, Any] | None = None  # The constants of the fit that is being replayed.
    spares: dict[str, Any] = field(default_factory=dict)  # The value that fills each observation's masked rows.
    known_outcomes: Mapping[str, Shape] = field(default_factory=dict)  # While predicting: the fit's observations.
    lines: dict[str, Line | None] = field(default_factory=dict)  # Where each named statement was made.
    free_shapes: dict[str, Shape] = field(default_factory=dict)  # Of each parameter's unconstrained coordinates.
    declarations: dict[str, Declaration] = field(default_factory=dict)
    flat: list[str] = field(default_factory=list)  # Parameters with no prior and an unbounded support.
    non_negative: set[str] = field(default_factory=set)  # Parameters whose support starts at 0 or above.
    narrowed: set[str] = field(default_factory=set)  # Parameters whose support may be smaller than their prior's.
    factored: set[str] = field(default_factory=set)  # Parameters whose inverse starts from a Cholesky factor.
    auxiliary: set[str] = field(default_factory=set)  # Parameters whose values do not determine all of their terms.
    variables: dict[str, Variable] = field(default_factory=dict)
    observations: dict[str, Observation] = field(default_factory=dict)
    constants: dict[str, Tensor | float] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    truncations: dict[str, Truncation] = field(default_factory=dict)  # Those whose mass may depend on parameters.
    observed_labels: set[str] = field(default_factory=set)  # The entries whose codes are the classes of an outcome.
    indexed: set[tuple[Origin, int]] = field(default_factory=set)  # What lies behind each axis that the data index.
    scored: list[Scored] = field(default_factory=list)  # The model's own calls of `log_prob`.
    failed_checks: list[str] = field(default_factory=list)  # Messages for the checks that those calls failed.
    marks_with_nan: bool = False  # Whether one of those calls may give NaN for an argument out of range.
    faults: list[str] = field(default_factory=list)  # Why these data cannot be fitted. They may still be predicted.

    def declare(self, kind: str, name: str) -> str:
        """Claims `name` for a statement. Returns the words with which messages about that statement begin."""
        if not isinstance(name, str):
            raise error_here(f"{kind} has {type(name).__name__} where its name belongs. Give a string first.")
        self.check_outside_loops(f"{kind} {name!r}")
        if name in self.lines:
            raise error_here(
                f"The name {name!r} is used twice, first at {self.lines[name]}. Give each statement its own "
                "name; in a loop, declare one vector instead."
            )
        self.lines[name] = current_line()
        return f"{kind} {name!r}"

    def check_outside_loops(self, subject: str) -> None:
        if self.tracer.open_loops:
            raise error_here(
                f"{subject} is inside cn.scan or cn.odeint, whose function is traced once for all steps. Declare "
                "parameters before the loop and pass them as xs; return what you need as y, and use it after the loop."
            )

    def add_term(self, kind: TermKind, site: str, value: Tensor) -> None:
        """Adds a copy of `value`, since the model may go on to change it in place."""
        self.terms.append(Term(kind, site, current_line(), value.to(torch.get_default_dtype(), copy=True)))

    def axis_labels(self, tensor: Tensor) -> dict[str, list[Any]]:
        """The labelled dimensions of the parameters behind `tensor`."""
        names = (origin.name for origin in self.tracer.origins(tensor) if origin.kind == "parameter")
        dims = {dim for name in names if name in self.variables for dim in self.variables[name].dims}
        return {dim: labels for dim, labels in self.dimensions.coords.items() if dim in dims}
