"""Gives the model's own calls of `log_prob`, and of the tails, the checks of `m.observe`.

The model may yet mask a row, or mix it with another component's, so a failed check marks that row and raises nothing.
A value outside the support has no mass, and gets minus infinity. An argument out of its range gives no distribution at
all, and gets NaN: `torch.where` discards that, but `logsumexp` does not take it for a component without mass.
"""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, constraints
from torch.distributions.constraints import Constraint

from cobnut._compiler.ir.graph import Value, View, views_of
from cobnut._model.checks.validity import arguments, by_row, describe, parts
from cobnut._model.dimensions import expands_to
from cobnut._model.origins import from_data, where_in
from cobnut._model.outcomes import as_outcome, labels_in
from cobnut._model.run import Run, Scored
from cobnut._support.source_lines import is_users
from cobnut._support.torch_internals import transforms_are_active, untraced
from cobnut.constraints._supports import contains, innermost, is_real
from cobnut.distributions._base import foreign
from cobnut.distributions._base.support import in_support, log_density, support_of
from cobnut.distributions._multivariate.normal_by_precision import compiled_log_density

_METHODS = frozenset({"log_prob", "log_cdf", "log_survival", "cdf"})
_CALL_ON_BEHALF_OF_USER = (foreign.log_cdf.__code__, foreign.log_survival.__code__)
_MASKED = "MaskedDistribution"  # Pyro's. Its rows are checked when it asks its base for them, before it masks them.
_PROPAGATE_NON_FINITE = {"add", "sub", "rsub", "mul", "neg", "sum", "mean", "dot", "clone", "_to_copy", "cat", "stack"}


@contextlib.contextmanager
def checking_log_probs(run: Run) -> Iterator[None]:
    """Every distribution has its own `log_prob`, and a model may define more, so this patches attribute look-up."""
    thread, before = threading.get_ident(), vars(Distribution).get("__getattribute__")

    def look_up(dist: Distribution, name: str) -> Any:
        found = object.__getattribute__(dist, name)
        if name == "log_prob" and getattr(found, "__func__", None) is MultivariateNormal.log_prob:
            found = functools.partial(compiled_log_density, found.__self__)
        if name in _METHODS and threading.get_ident() == thread and _is_checked(dist, sys._getframe(1)):
            return functools.partial(_Call(run, dist, name), found)
        return found

    Distribution.__getattribute__ = look_up  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del Distribution.__getattribute__
        if before:
            Distribution.__getattribute__ = before  # type: ignore[method-assign]


def _is_checked(dist: Distribution, caller: FrameType) -> bool:
    code = caller.f_code
    if not (is_users(code.co_filename) or code in _CALL_ON_BEHALF_OF_USER or code.co_qualname.startswith(_MASKED)):
        return False
    return hasattr(dist, "_event_shape") and not any(type(each).__name__ == _MASKED for each in parts(dist))


class _Call:
    def __init__(self, run: Run, dist: Distribution, name: str) -> None:
        self._run, self._tracer, self._dist, self._name = run, run.tracer, dist, name
        self._subject = f"{type(dist).__name__}.{name}"
        self._fault: str | None = None

    def __call__(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ranges, self._fault = list(arguments(self._dist)), None  # Before the method adds those that it derives.
        given = [*args, *kwargs.values()]
        is_density = self._name == "log_prob" and len(given) == 1 and isinstance(given[0], Tensor | int | float)
        result = self._log_prob(given[0]) if is_density else method(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.numel():
            return result
        for name, argument, constraint in ranges:
            if not is_real(constraint) and (holds := self._in_range(name, argument, constraint, result)) is not None:
                # Unlike a `where` around the result, a sum still lets the compiler condense least squares.
                result = result + torch.where(holds, 0.0, math.nan)
                self._run.marks_with_nan = True
        # A tail at a single bound may only normalise a prior, so it does not count as scoring data.
        is_score = is_density or (len(given) == 1 and isinstance(given[0], Tensor) and given[0].dim() > 0)
        if is_score and not transforms_are_active() and self._tracer.is_traced(result):
            self._run.scored.append(self._scored(torch.as_tensor(given[0]), result))
        return result

    def _scored(self, value: Tensor, result: Tensor) -> Scored:
        tracer = self._tracer
        return Scored(tracer.view(result), tracer.origins(result), tracer.origins(value), value, result, self._fault)

    def _log_prob(self, given: Tensor | float) -> Tensor:
        dist, is_labelled = self._dist, labels_in(self._run, torch.as_tensor(given))
        value = as_outcome(self._run, self._subject, dist, torch.as_tensor(given))
        holds = in_support(dist, value) if value.numel() else None
        scored: Any = value if is_labelled or not isinstance(given, Tensor) else given
        if holds is None or self._always(holds):
            return log_density(dist, scored)
        if isinstance(support := innermost(support_of(dist) or constraints.real), constraints.integer_interval):
            # Some methods index with the value.
            lowest = support.lower_bound if isinstance(support.lower_bound, int) and not dist.event_shape else None
            scored = scored if lowest is None else torch.where(holds, scored, lowest)
        result = log_density(dist, scored)
        blank = ~by_row(~value.isnan(), value.dim() - len(dist.event_shape))
        self._note(holds | blank, "the value", value, "is outside the support,", support_of(dist))
        return torch.where(
            _broadcastable(holds, result),
            result,
            torch.where(_broadcastable(blank, result), math.nan, -math.inf).to(result.dtype),
        )

    def _in_range(self, name: str, argument: Tensor, constraint: Constraint, result: Tensor) -> Tensor | None:
        """For each row, whether the argument is in its range. None if that is certain."""
        holds, batch = contains(constraint, argument), self._dist.batch_shape
        if self._always(holds):
            return None
        # A class that gives no batch shape to `Distribution.__init__` may have one all the same.
        holds = _broadcastable(by_row(holds, len(batch)) if batch or self._dist.event_shape else holds, result)
        self._note(holds, f"the argument {name!r}", argument, "is NaN or outside", constraint)
        return holds

    def _is_fixed(self, holds: Tensor) -> bool:
        return not transforms_are_active() and not self._tracer.is_traced(holds)

    def _always(self, holds: Tensor) -> bool:
        return self._is_fixed(holds) and bool(holds.all())

    def _note(self, holds: Tensor, noun: str, tensor: Tensor, failure: str, constraint: Constraint | None) -> None:
        """Records a failed check. One that depends on parameters is evaluated only in a run that explains a point."""
        is_fixed = self._is_fixed(holds)
        if transforms_are_active() or not (is_fixed or self._tracer.exact):
            return
        with untraced():
            if not holds.all():
                cause = f"{noun}{from_data(self._tracer, tensor)} {failure} {describe(self._tracer, constraint)}"
                self._run.failed_checks.append(f"{self._subject}: {cause}{where_in(~holds)}")
                self._fault = self._run.failed_checks[-1] if is_fixed else self._fault


def _broadcastable(holds: Tensor, result: Tensor) -> Tensor:
    """`holds` by row if it broadcasts to `result`, and otherwise whether it holds in every row."""
    return holds if expands_to(holds.shape, result.shape) else holds.all()


def fault_in(run: Run, term: Tensor) -> str | None:
    """Why `term` is never finite, if it is a plain sum over rows of `log_prob` of which the data rule one out."""
    faults = {each.result.base: each.fault for each in run.scored if each.fault}
    if not faults or not run.tracer.is_traced(term):
        return None

    def carried(views: list[View]) -> str | None:
        return next((faults[view.base] for view in views if view.base in faults and _is_whole(view)), None)

    for call in run.tracer.graph.calls:
        if call.name in _PROPAGATE_NON_FINITE and (fault := carried(views_of(call))):
            faults[call.results[0]] = fault
    return carried([run.tracer.view(term)])


def _is_whole(view: View) -> bool:
    read = math.prod(extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride)
    return isinstance(view.base, Value) and read == math.prod(view.base.shape)
