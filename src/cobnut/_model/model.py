"""`Model`: the statements `param`, `observe`, `add`, `record`, `constant` and `module`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint

from cobnut._model.angles import is_one_turn, lives_on_circle
from cobnut._model.checks.truncation import Declaration, Truncation, writes_to
from cobnut._model.checks.validity import Validity, along
from cobnut._model.dimensions import Dims, Shape, expands_to
from cobnut._model.log_probs import fault_in
from cobnut._model.modules import WeightPrior, with_parameters
from cobnut._model.origins import Origin
from cobnut._model.outcomes import as_outcome, as_successes
from cobnut._model.run import Observation, Run, Variable
from cobnut._model.terms import Term, TermKind, describe_term
from cobnut._support.source_lines import current_line, error_here, located
from cobnut._support.torch_internals import extents_of
from cobnut.constraints._interface import Transform
from cobnut.constraints._supports import bounds, innermost, unit_vector
from cobnut.constraints._transforms import Angle, transform_onto
from cobnut.distributions._base.support import log_density, support_of


class Model:
    """The first argument of a model function. cobnut makes it; the function calls its methods."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def param(
        self,
        name: str,
        prior: Distribution | None = None,
        *,
        shape: int | Sequence[int] = (),
        support: Constraint | None = None,
        dims: Dims = None,
    ) -> Tensor:
        """Declares a parameter and returns its value. Adds its prior and log Jacobian to the density.

        `shape` is a batch shape, as in `Distribution.expand`; with no prior, which means a flat one, it is the whole
        shape. `dims` names axes, and sizes them from the data's labels. `support` defaults to the prior's and must lie
        within it. It may depend on earlier parameters. It never renormalises the prior, so the share of the prior that
        it keeps must be constant.
        """
        run, subject = self._run, self._run.declare("Parameter", name)
        chosen, transform = _support_and_transform(subject, prior, support)
        batch, event = (tuple(prior.batch_shape), tuple(prior.event_shape)) if prior else ((), ())
        whole = run.dimensions.parameter_shape(name, subject, shape, dims, batch, event)
        _check_shape_for_support(subject, whole, chosen, transform)
        validity = Validity(run.tracer, subject)
        validity.check_bounds(chosen)
        run.free_shapes[name] = transform.free_shape(whole)
        run.declarations[name] = Declaration(prior, transform, whole, writes_to(prior))
        if isinstance(transform, Angle) or innermost(chosen) is unit_vector:
            run.auxiliary.add(name)
        if isinstance(low := bounds(chosen)[0], int | float) and low >= 0:
            run.non_negative.add(name)
        if transform.factored:
            run.factored.add(name)
        value, log_jacobian, logs = run.read(run.tracer, name, run.free_shapes[name], transform)
        self._keep(subject, name, value, dims)
        if log_jacobian is not None:
            run.add_term(TermKind.JACOBIAN, name, log_jacobian)
        if prior:
            validity.check_arguments(prior)
            log_prior = log_density(prior, value, logs) if value.numel() else torch.zeros(())
            if support and validity.check_narrowing(support, prior, value):
                run.narrowed.add(name)
                loses_mass = not is_one_turn(run.tracer, prior, chosen)
                if loses_mass and validity.depends_on_parameters(prior, chosen, value, log_prior):
                    run.truncations[name] = Truncation(prior, chosen, value, current_line())
            run.add_term(TermKind.PRIOR, name, log_prior)
        elif any(isinstance(bound, float) and abs(bound) == torch.inf for bound in bounds(chosen)):
            run.flat.append(name)
        self._add_conditions(name, validity)
        return value.clone()  # The model may then change it in place.

    def observe(self, name: str, dist: Distribution, value: Any, *, mask: Any = None, dims: Dims = None) -> None:
        """Adds the log density of `value` under `dist`, which must broadcast to its shape.

        Rows where `mask` is false add nothing to the density or its gradient, and may hold NaN.
        """
        run, subject = self._run, self._run.declare("Observation", name)
        check_distribution(subject, dist)
        value = as_outcome(run, subject, dist, as_tensor(subject, value))
        observed = value.clone()
        rows, first = observed_rows(subject, dist, value), len(run.terms)
        axes = run.dimensions.label_rows(subject, dims, extents_of(value))
        mask = None if mask is None else as_mask(run, subject, mask, rows)
        validity = Validity(run.tracer, subject, mask)
        validity.check_arguments(dist)
        validity.check_value(dist, value)
        if mask is not None and not any(map(run.tracer.is_traced, (value, mask))):
            # Some log_prob methods index with the value, so masked rows borrow one that is valid.
            spare = run.spares.setdefault(name, _valid_value(dist, value, mask))
            value = torch.where(along(mask, value), value, spare)
        terms = log_density(dist, value) if value.numel() else torch.zeros(rows)
        run.add_term(TermKind.OBSERVATION, name, terms if mask is None else torch.where(mask, terms, 0.0))
        self._add_conditions(name, validity)
        run.observations[name] = Observation(observed, axes, is_discrete(dist), mask, run.terms[first:])

    def add(self, term: Tensor | float) -> None:
        """Adds the sum of `term` to the log density."""
        self._run.check_outside_loops("m.add")
        run = self._run
        run.add_term(TermKind.ADDED, "", as_tensor(describe_term(TermKind.ADDED, "").capitalize(), term))
        if fault := fault_in(run, run.terms[-1].value):
            remedy = "Correct the data or the model, or leave such rows out with torch.where(keep, log_prob, 0.0)."
            run.faults.append(located(f"{fault}. {remedy}", current_line()))
        if run.tracer.exact and run.failed_checks:  # Should this term fail, the explanation names the check.
            failure = run.failed_checks[0]
            run.terms.append(
                Term(TermKind.CONDITION, "", current_line(), torch.zeros(()), torch.tensor(False), failure)
            )

    def record(self, name: str, value: Any, dims: Dims = None) -> Tensor:
        """Keeps a derived quantity with the draws, and returns it."""
        subject = self._run.declare("Recorded quantity", name)
        value = as_tensor(subject, value)
        self._keep(subject, name, value.clone(), dims)
        return value

    def constant(self, name: str, value: Any) -> Any:
        """Returns `value`, a tensor or a number made from the data. Predictions get the value that the fit had."""
        run, subject = self._run, self._run.declare("Constant", name)
        if run.tracer.is_traced(value):
            raise error_here(f"{subject} depends on a parameter. Compute it from the data alone, or use m.record.")
        if run.frozen is not None:
            if name not in run.frozen:
                raise error_here(f"{subject} is not in the fit. Give the model that was fitted, or fit this one.")
            value = run.frozen[name]
        value = value if type(value) in (bool, int, float) else as_tensor(subject, value).detach().cpu()
        run.constants[name] = value.clone() if isinstance(value, Tensor) else value
        return run.tracer.data(value, Origin("constant", name)) if isinstance(value, Tensor) else value

    def module(self, name: str, net: torch.nn.Module, prior: WeightPrior) -> Callable[..., Any]:
        """Makes each weight of `net` a parameter, `f"{name}.{weight name}"`, and returns the net as a function.

        `prior` is a distribution, or a function from a weight's name and present value to one. Buffers, and weights
        that require no gradient, stay fixed. `net` itself is never changed.
        """

        def declare(weight: str, its_prior: Distribution, shape: Shape) -> Tensor:
            return self.param(f"{name}.{weight}", its_prior, shape=shape)

        return with_parameters(self._run.declare("Module", name), net, prior, declare)

    def _keep(self, subject: str, name: str, value: Tensor, dims: Dims) -> None:
        self._run.variables[name] = Variable(value, self._run.dimensions.label(subject, dims, extents_of(value)))

    def _add_conditions(self, name: str, validity: Validity) -> None:
        for failure, holds in validity.conditions:
            value = torch.where(holds.all(), 0.0, -torch.inf)
            self._run.terms.append(Term(TermKind.CONDITION, name, current_line(), value, holds, failure))


def run_of(model: Model) -> Run:
    """What the model function has declared so far. It is no attribute of `Model`, whose attributes are all public."""
    return model._run


def as_mask(run: Run, subject: str, mask: Any, rows: Shape) -> Tensor:
    """The `mask=` of an observation, as booleans of shape `rows`."""
    mask = as_tensor(f"The mask of {subject.lower()}", mask)
    if labelled := run.codes.find(mask):
        mask = (as_successes(run, f"The mask of {subject.lower()}", labelled, mask) == 1) & (mask >= 0)
    if mask.dtype != torch.bool and (run.tracer.is_traced(mask) or not ((mask == 0) | (mask == 1)).all()):
        raise error_here(f"{subject}: mask has dtype {mask.dtype} and values other than 0 and 1. Give booleans.")
    if not expands_to(mask.shape, rows):
        raise error_here(
            f"{subject}: mask has shape {tuple(mask.shape)}. Give one that broadcasts to the rows, {rows}."
        )
    return mask.bool().expand(rows)


def _valid_value(dist: Distribution, value: Tensor, mask: Tensor) -> Tensor | float:
    """The value of some row that `mask` keeps."""
    if not mask.any():
        return 0.0
    return value[mask][0] if dist.event_shape else value.where(mask, -torch.inf).amax()


def as_tensor(subject: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, RuntimeError):
        raise error_here(f"{subject} has a value of type {type(value).__name__}. Give a tensor or a number.") from None


def observed_rows(subject: str, dist: Distribution, value: Tensor) -> Shape:
    """The shape of `value` without the event's axes. Raises unless `dist` broadcasts to `value`."""
    wanted, event = (*dist.batch_shape, *dist.event_shape), tuple(dist.event_shape)
    rows = tuple(value.shape[: value.dim() - len(event)])
    if not expands_to(wanted, value.shape) or value.shape[len(rows) :] != event:
        raise error_here(
            f"{subject}: the distribution has shape {wanted}, which does not broadcast to the value's shape "
            f"{tuple(value.shape)}. Make them agree, for instance with .squeeze(-1) on a column."
        )
    return rows


def is_discrete(dist: Distribution) -> bool:
    support = support_of(dist)
    return bool(support and support.is_discrete)


def check_distribution(subject: str, candidate: Any) -> None:
    if not isinstance(candidate, Distribution):
        raise error_here(
            f"{subject} has {candidate!r:.60} where a distribution belongs. Give one such as D.Normal(0, 1)."
        )


def _support_and_transform(
    subject: str, prior: Distribution | None, support: Constraint | None
) -> tuple[Constraint, Transform]:
    if prior is not None:
        check_distribution(subject, prior)
    if support is not None and not isinstance(support, Constraint):
        raise error_here(
            f"{subject} has support={support!r}. Give a constraint, such as cn.constraints.interval(0, 1)."
        )
    own = support_of(prior) if prior else constraints.real
    if any(each and each.is_discrete for each in (own, support)):
        raise error_here(
            f"{subject} is discrete, and NUTS moves continuous parameters only. Sum it out of the model, "
            "with torch.logsumexp or D.MixtureSameFamily."
        )
    chosen = support or own
    if prior and lives_on_circle(subject, prior, support):
        return constraints.real, Angle()
    transform = chosen and transform_onto(chosen)
    if not chosen or not transform:
        raise error_here(
            f"{subject} has the support {chosen}, which cobnut cannot sample. Give support= from cn.constraints."
        )
    return chosen, transform


def _check_shape_for_support(subject: str, shape: Shape, support: Constraint, transform: Transform) -> None:
    inner = innermost(support)
    if inner.event_dim == 2 and not (len(shape) > 1 and shape[-2] == shape[-1] > 0):
        raise error_here(
            f"{subject} has shape {shape}, but {support} is a set of square matrices. End shape= with their size "
            "twice, as in shape=(3, 3)."
        )
    if support.event_dim > len(shape) or (shape and shape[-1] < max(transform.removes, inner is unit_vector)):
        raise error_here(
            f"{subject} has shape {shape}, but {support} is a set of vectors. Give their length in shape=."
        )
    for bound in bounds(support):
        if isinstance(bound, Tensor) and not expands_to(bound.shape, shape):
            raise error_here(
                f"{subject} has shape {shape}, but a bound of its support has shape {tuple(bound.shape)}. "
                "Give shape= so that the bounds broadcast to it."
            )
