"""A dry run of a model, at fixed parameter values. It shows each statement's tensors."""

import enum
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.dimensions import Dims, Shape, expands_to
from cobnut._model.model import Model, as_tensor, check_distribution, run_of
from cobnut._model.origins import Origin
from cobnut._model.run import Reading, Run
from cobnut._model.running import BoundModel, torch_settings
from cobnut._prediction.replay.replay import TracedRun, has_a_loop
from cobnut._prediction.replay.snapshot import tensors_of
from cobnut._support.torch_internals import untraced
from cobnut.constraints._interface import Transform

CANNOT_RUN = (ValueError, RuntimeError, LookupError, AssertionError, ArithmeticError, TypeError, AttributeError)
"""What a correct model may raise on rows that it was not written for."""

_MOST_STEPS_IN_PYTHON = 2000
"""A longer scan is quicker to compile than to run step by step."""


class StatementKind(enum.Enum):
    PARAMETER = enum.auto()
    OBSERVATION = enum.auto()
    RECORD = enum.auto()


class Statement(NamedTuple):
    kind: StatementKind
    shape: Shape  # For an observation, its distribution's.
    tensors: list[Tensor]  # Those of its distribution, or the recorded one.
    value: Tensor | None = None  # If it is observed.
    classes: int = 0  # The number of classes of a categorical, multinomial or Dirichlet observation.


class DryRun:
    """Runs the model once. An error is not raised, but kept as `error`, with the `statements` that came before it.

    A parameter's element has the same value whatever the parameter's size, so runs on other rows can be compared. That
    value is arbitrary, unless the model's `draw` has one.
    """

    def __init__(self, bound: BoundModel, perturbed: dict[str, int] | None = None, exact: bool = False) -> None:
        """`perturbed` gives an axis for some parameters. Their first element along it gets another value.

        A traced loop shows only its first step, unless the run is `exact`.
        """
        self.statements: dict[str, Statement] = {}
        self.error: Exception | None = None
        self._perturbed, self._phases = perturbed or {}, defaultdict[str, int](itertools.count().__next__)
        self._bound = bound
        try:
            with torch_settings(bound.dtype):
                bound.run(self._read, exact, make_model=self._make_model)
        except CANNOT_RUN as error:
            self.error = error

    @property
    def succeeded(self) -> bool:
        """Whether the model has run to its end, and each observed value suits its distribution."""
        observed = [(each.shape, each.value.shape) for each in self.statements.values() if each.value is not None]
        return not self.error and all(itertools.starmap(expands_to, observed))

    @property
    def has_a_loop(self) -> bool:
        return has_a_loop(self.run.tracer.graph.calls)

    @property
    def may_hide_changes(self) -> bool:
        """Whether arbitrary parameters overflow, or may in a loop. Values that are lost compare equal to each other."""
        tensors = (each for statement in self.statements.values() for each in statement.tensors)
        return self.has_a_loop or not all(each.isfinite().all() for each in tensors if self.run.tracer.is_traced(each))

    def in_full(self, bound: BoundModel, perturbed: dict[str, int] | None = None) -> "DryRun":
        """Another run of this model, whose values are to be compared, so it takes every step of a scan or an ODE."""
        extents = [extent for each in bound.entries.values() for extent in getattr(each.value, "shape", ())]
        has_a_solver = any(each.is_solver for each in self.run.tracer.failures)  # An exact run would solve in Python.
        is_short = max(extents, default=0) <= _MOST_STEPS_IN_PYTHON and not has_a_solver
        other = DryRun(bound, perturbed, exact=self.has_a_loop and is_short)
        if self.has_a_loop and not is_short:
            other._run_compiled_loops(bound)
        return other

    def _run_compiled_loops(self, bound: BoundModel) -> None:
        """Writes into the statements' tensors, which are copies, so that they keep their origins."""
        stated = [tensor for each in self.statements.values() for tensor in (*each.tensors, each.value)]
        tensors = [each for each in stated if each is not None and self.run.tracer.is_traced(each)]
        for tensor, value in zip(tensors, TracedRun(bound, self.run).true_values(tensors), strict=True):
            tensor.detach().copy_(value)

    def _make_model(self, run: Run) -> Model:
        self.run, run.tracer.solves_closely = run, True  # Other times give an ODE other steps, and so other errors.
        run.tracer.max_operations *= 3  # A Python loop over twice the rows is never compiled.
        return _StatementRecorder(run, self.statements)

    def _read(self, tracer: Tracer, name: str, shape: Shape, transform: Transform) -> Reading:
        # Irrational steps, modulo 1, give every element a value of its own.
        with untraced():
            steps = torch.full(shape, 0.5 + 0.381966 * self._phases[name])
            for axis, extent in enumerate(shape):
                along = torch.arange(extent).view(-1, *[1] * (len(shape) - axis - 1))
                shift = 0.3 if self._perturbed.get(name) == axis else 0.0
                steps += along * (2 + axis) ** 0.5 + shift * (along == 0)
            value = transform.forward(0.1 + 0.8 * (steps % 1))[0]
            if (draw := self._bound.draw.get(name)) is not None and draw.dim() == value.dim():
                common = [slice(min(extents)) for extents in zip(draw.shape, value.shape, strict=True)]
                if (moved := self._perturbed.get(name)) is not None:
                    common[moved] = slice(1, common[moved].stop)
                value[tuple(common)] = draw[tuple(common)].to(value)
            return Reading(tracer.input(value, Origin("parameter", name)).requires_grad_(self._bound.differentiates))


def _classes(dist: Distribution) -> int:
    if isinstance(dist, torch.distributions.Categorical):
        return dist.param_shape[-1]
    is_shares = any(
        word in kind.__name__ for kind in type(dist).__mro__ for word in ("Multinomial", "Dirichlet", "OneHot")
    )
    return dist.event_shape[-1] if is_shares and dist.event_shape else 0


class _StatementRecorder(Model):
    """Records each statement. It ignores the labels of rows, since the run may have another number of rows."""

    def __init__(self, run: Run, statements: dict[str, Statement]) -> None:
        super().__init__(run)
        self._statements = statements

    def param(self, name: str, prior: Distribution | None = None, **options: Any) -> Tensor:
        tensors = tensors_of(prior)
        value = super().param(name, prior, **options)
        self._statements[name] = Statement(StatementKind.PARAMETER, tuple(value.shape), tensors)
        return value

    def observe(self, name: str, dist: Distribution, value: Any, *, mask: Any = None, dims: Dims = None) -> None:
        subject = run_of(self).declare("Observation", name)
        check_distribution(subject, dist)
        seen = None if value is None else as_tensor(subject, value).clone()
        shape = (*dist.batch_shape, *dist.event_shape)
        self._statements[name] = Statement(StatementKind.OBSERVATION, shape, tensors_of(dist), seen, _classes(dist))

    def record(self, name: str, value: Any, dims: Dims = None) -> Tensor:
        recorded = super().record(name, value)
        self._statements[name] = Statement(
            StatementKind.RECORD, tuple(recorded.shape), [run_of(self).variables[name].value]
        )
        return recorded
