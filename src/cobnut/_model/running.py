"""Runs a model function under the tracer."""

import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from cobnut._compiler.tracing.escapes import EscapeGuard
from cobnut._compiler.tracing.trace import Tracer
from cobnut._data.data import Data, Entry, entry_names, read_entry, read_factor
from cobnut._model.checks.blanks import BlankTracer
from cobnut._model.checks.direct_indices import DirectIndices
from cobnut._model.checks.empty_arrays import completing_empty_arrays
from cobnut._model.checks.event_axes import check_event_axes, note_event_axes
from cobnut._model.checks.index_checks import IndexChecks
from cobnut._model.checks.label_codes import LabelCodes, Labelled
from cobnut._model.checks.one_based.json_indices import JsonIndices
from cobnut._model.checks.one_based.subtracted_one import refusing_subtracted_ones
from cobnut._model.checks.whole_numbers import WholeNumbers
from cobnut._model.dimensions import Dimensions, Shape
from cobnut._model.log_probs import checking_log_probs
from cobnut._model.model import Model
from cobnut._model.origins import Origin
from cobnut._model.programs import Program
from cobnut._model.run import Reader, Reading, Run
from cobnut._support.source_lines import Line, is_users, located
from cobnut._support.torch_internals import no_distribution_checks, untraced
from cobnut.constraints._interface import Transform

ModelFunction = Callable[..., Any]
ModelOrPath = ModelFunction | str | os.PathLike[str]
"""The path is a Stan program's."""

_settings_lock = threading.RLock()  # The default dtype belongs to the whole process.


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """New tensors are on the CPU, whatever default device the caller has set."""
    with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


@contextlib.contextmanager
def torch_settings(dtype: torch.dtype) -> Iterator[None]:
    """torch as a model expects it, whatever the caller has switched on or off."""
    with _settings_lock, on_host(), no_distribution_checks(), torch.inference_mode(False), torch.enable_grad():
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with torch.autocast("cpu", enabled=False):
                yield
        finally:
            torch.set_default_dtype(before)


def check_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in (torch.float64, torch.float32):
        raise ValueError(f"dtype={dtype!r} is not available. Choose torch.float64 or torch.float32.")
    return dtype


class BoundModel:
    """A model function with the data that it names."""

    spares: Mapping[str, Any] = {}  # `Run.spares` of another run, so that both fill their masked rows alike.
    outcomes: Sequence[str] | None = None  # While predicting: the entries that the fit observed.
    draw: Mapping[str, torch.Tensor] = {}  # While predicting: values of the parameters for the dry runs.
    differentiates = True  # While predicting: whether the model's own code needs gradients to its parameters.

    def __init__(
        self, function: ModelFunction, data: Any, dtype: torch.dtype, frozen: Mapping[str, Any] | None = None
    ) -> None:
        """`frozen` holds the values of `m.constant`, if they are not to be computed again."""
        if not callable(function):
            raise TypeError(f"model is {function!r:.60}. Give a model function, or the path of a .stan file.")
        self.function, self.dtype, self.frozen = function, dtype, frozen
        self.data = data if isinstance(data, Data) else Data(data)
        self.program = inner if isinstance(inner := inspect.unwrap(function), Program) else None
        self.arguments: list[str] = []
        self.entries = self.program.read_entries(self.data) if self.program else self._read_entries()
        self._is_checked = frozen is not None  # A prediction's model was checked when it was fitted.

    @property
    def line(self) -> Line | None:
        if self.program:
            return self.program.line
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return Line(code.co_filename, code.co_firstlineno) if code else None

    def _read_entries(self) -> dict[str, Entry]:
        parameters = list(inspect.signature(self.function).parameters.values())
        if not parameters:
            raise TypeError(located("The model takes no arguments. Write it as def model(m, ...).", self.line))
        entries, self.arguments = {}, [each.name for each in parameters[1:]]
        for parameter in (each for each in parameters[1:] if each.kind is not each.VAR_POSITIONAL):
            for name in entry_names(self.data) if parameter.kind is parameter.VAR_KEYWORD else [parameter.name]:
                if entry := self._read_entry(name):
                    entries[name] = entry
                elif parameter.default is parameter.empty:
                    entries[name] = self._absent(name)
        return entries

    def _absent(self, name: str) -> Entry:
        raise ValueError(located(self._missing(name), self.line))

    def _read_entry(self, name: str) -> Entry | None:
        try:
            entry = read_entry(self.data, name, torch.float64)
        except ValueError as error:
            raise ValueError(located(str(error), self.line)) from None
        if entry and isinstance(entry.value, torch.Tensor) and entry.value.is_floating_point():
            return dataclasses.replace(entry, value=_rounded(name, entry.value, self.dtype))
        return entry

    def _missing(self, name: str) -> str:
        names = entry_names(self.data)
        shown = ", ".join(map(repr, names[:30])) + (", ..." if names[30:] else "")
        have = f"the data have only {shown}" if names else "no data were given"
        return f"The model takes {name!r}, but {have}. Add that column, or rename the argument."

    def run(
        self,
        read: Reader,
        exact: bool = False,
        make_model: Callable[[Run], Model] = Model,
        watch: Callable[..., None] | None = None,
    ) -> Run:
        """Runs the function once, with parameters from `read`. Call inside `torch_settings`.

        `watch` is shown the tracer, and the operands and results of each operation.
        """
        run = self._run(read, exact, make_model, watch)
        if run.dimensions.event_axes and not self._is_checked:
            if plain := run if make_model is Model else self._trial():
                check_event_axes(plain, self._trial)
            self._is_checked = True
        return run

    def _trial(self, batched: Collection[str] = ()) -> Run | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._run(_read_any_value, False, Model, None, batched)
        except Exception:  # Any failure shows that the model was not written for these shapes.
            return None

    def _run(
        self,
        read: Reader,
        exact: bool,
        make_model: Callable[[Run], Model],
        watch: Callable[..., None] | None,
        batched: Collection[str] = (),
    ) -> Run:
        codes = LabelCodes()
        tracer = BlankTracer(codes, exact)
        run = Run(
            tracer, read, Dimensions(self.data, batched), codes, JsonIndices(tracer), self.frozen, dict(self.spares)
        )
        arguments: dict[str, Any] = {name: entry.value for name, entry in self.entries.items()}
        for name, entry in self.entries.items():
            if isinstance(entry.value, torch.Tensor):
                arguments[name] = tracer.data(entry.value, Origin("data", name))
                if entry.is_codes and (factor := read_factor(self.data, name)):
                    run.codes.mark(arguments[name], Labelled(name, factor.labels or [], factor.alphabetical))
        one_based = [name for name, entry in self.entries.items() if entry.one_based]
        in_doubt = [name for name, entry in self.entries.items() if entry.may_count_from_one]
        index_checks = IndexChecks(tracer, run.codes, run.axis_labels, run.indexed, one_based)
        model = make_model(run)
        try:
            with (
                tracer,
                EscapeGuard(tracer),
                WholeNumbers(tracer, run.codes),
                completing_empty_arrays(arguments),
                run.json_indices.watching(arguments, in_doubt),
                refusing_subtracted_ones(tracer, self.entries),
                tracer.inspected_by(index_checks),
                tracer.following_blanks(arguments, self.outcomes or ()),
                DirectIndices(index_checks),  # The last mode entered is the first to see a call.
                run.codes.comparing_with_labels(),
                checking_log_probs(run),
                tracer.watched_by(functools.partial(watch, tracer)) if watch else contextlib.nullcontext(),
            ):
                self.function(model, **arguments)
                _check_blanks(tracer, run)
        except Exception as error:
            name_the_line(error)
            if not self._is_checked:
                note_event_axes(run, error)
            raise
        return run


def _read_any_value(tracer: Tracer, name: str, shape: Shape, transform: Transform) -> Reading:
    with untraced():
        return Reading(tracer.input(transform.forward(torch.full(shape, 0.3))[0], Origin("parameter", name)))


def _check_blanks(tracer: BlankTracer, run: Run) -> None:
    """Call at the end of a run, still under the tracer."""
    for name, variable in run.variables.items():
        if name not in run.free_shapes:
            run.variables[name] = variable._replace(value=tracer.without_undecided(variable.value))
    tracer.check_terms(run.terms, {name: each.mask for name, each in run.observations.items()})


def _rounded(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`values` in the model's precision, with a warning if that blurs the differences between them."""
    if dtype != values.dtype and (finite := values[values.isfinite()]).numel() > 1:
        error, spread = (finite.to(dtype) - finite).abs().max(), finite.max() - finite.min()
        if spread and error > 1e-4 * spread:
            warnings.warn(
                f"{dtype} changes data {name!r} by up to {error:.3g}, and their whole range is {spread:.3g}. "
                "Centre them before passing them in, or use torch.float64.",
                stacklevel=2,
            )
    return values.to(dtype)


def name_the_line(error: Exception) -> None:
    """An error from torch says nothing of the model; a note adds its line."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if frames and "\n  at " not in str(error):
        error.add_note(f"  at {Line(frames[-1].filename, frames[-1].lineno or 0)}")
