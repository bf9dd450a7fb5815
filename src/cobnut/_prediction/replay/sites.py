"""Records, while a model runs, the distribution from which to draw each site: each parameter and observation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent
from torch.distributions.constraints import Constraint

from cobnut._model.checks.blanks import settled_rows
from cobnut._model.checks.validity import Validity, arguments, by_row
from cobnut._model.dimensions import Dims, Shape, expands_to
from cobnut._model.model import Model, as_mask, as_tensor, check_distribution, is_discrete, observed_rows, run_of
from cobnut._model.outcomes import as_outcome
from cobnut._model.run import Observation, Run
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced
from cobnut.constraints._supports import bounds, contains, innermost, is_real
from cobnut.distributions._base.foreign import univariate_base


class SiteDistribution(NamedTuple):
    """What a site's snapshot holds."""

    valid: Tensor  # For each row, whether its arguments are in range.
    dist: Distribution | None
    bounds: tuple[Any, Any] | None = None  # If it is to be truncated to them.


class Site(NamedTuple):
    snapshot: Snapshot  # Of a `SiteDistribution`.
    batch: Shape  # `shape` without the distribution's event axes.
    shape: Shape
    dims: tuple[str | None, ...]
    obstacle: str | None = None  # Why it cannot be drawn directly.
    is_cut: bool = False  # Whether `support=` truncates the prior.
    is_discrete: bool = False


class SiteRecorder(Model):
    """Fills `sites`. An observed value gives only its shape, and so may be None."""

    def __init__(self, run: Run, sites: dict[str, Site], shapes: Mapping[str, Shape]) -> None:
        super().__init__(run)
        self._sites, run.known_outcomes = sites, shapes

    def param(
        self,
        name: str,
        prior: Distribution | None = None,
        *,
        shape: int | Sequence[int] = (),
        support: Constraint | None = None,
        dims: Dims = None,
    ) -> Tensor:
        run = run_of(self)
        value = super().param(name, prior, shape=shape, support=support, dims=dims)
        while isinstance(prior, Independent) and type(prior).log_prob is Independent.log_prob:
            prior = prior.base_dist
        is_cut = name in run.narrowed
        ends = bounds(support) if support and (is_cut or not prior) else None
        self._sites[name] = Site(
            Snapshot(run.tracer, SiteDistribution(_valid_rows(prior), prior, ends)),
            tuple(value.shape[: value.dim() - len(prior.event_shape if prior else ())]),
            tuple(value.shape),
            run.variables[name].dims,
            _obstacle(prior, support if is_cut else None),
            is_cut,
        )
        return value

    def observe(self, name: str, dist: Distribution, value: Any, *, mask: Any = None, dims: Dims = None) -> None:
        run = run_of(self)
        subject = run.declare("Observation", name)
        check_distribution(subject, dist)
        if obstacle := _obstacle(dist, None):
            raise error_here(f"{subject} cannot be drawn, since {obstacle}. Give the class one.")
        if value is None:
            shape, usual = (*dist.batch_shape, *dist.event_shape), run.known_outcomes.get(name, ())
            shape = usual if expands_to(shape, usual) and len(shape) < len(usual) else shape
            rows = shape[: len(shape) - len(dist.event_shape)]
        else:
            value = as_outcome(run, subject, dist, as_tensor(subject, value))
            shape, rows = tuple(value.shape), observed_rows(subject, dist, value)
        axes = run.dimensions.label_rows(subject, dims, shape)
        mask = None if mask is None else as_mask(run, subject, mask, rows)
        Validity(run.tracer, subject, mask).check_arguments(dist)
        valid = _valid_rows(dist) & settled_rows(run.tracer, name, dist, mask)
        snapshot = Snapshot(run.tracer, SiteDistribution(valid, dist))
        self._sites[name] = Site(snapshot, rows, shape, axes, is_discrete=is_discrete(dist))
        if value is not None:
            run.observations[name] = Observation(value.clone(), axes, is_discrete(dist), mask, [])


def _valid_rows(dist: Distribution | None) -> Tensor:
    """For each row, whether the distribution's arguments are in range."""
    valid = torch.tensor(True)
    if dist is None:
        return valid
    for name, value, constraint in arguments(dist):
        holds = by_row(contains(constraint, value), len(dist.batch_shape))
        # An infinite logit is a sure outcome, and an infinite bound is none. An infinite rate or scale has overflowed.
        if not is_real(constraint) and name not in ("low", "high"):
            holds = holds & by_row(value.abs() < math.inf, len(dist.batch_shape))
        valid = valid & (holds if expands_to(holds.shape, dist.batch_shape) else holds.all())
    return valid


def _obstacle(dist: Distribution | None, narrower: Constraint | None) -> str | None:
    """Why the distribution, truncated to `narrower`, cannot be drawn from directly. None if it can."""
    if dist is None:
        return "it has no prior"
    if type(dist).sample is Distribution.sample and type(dist).rsample is Distribution.rsample:
        return f"{type(dist).__name__} has no sample method"
    if narrower is None:
        return None
    if dist.event_shape or innermost(narrower).event_dim:
        return "its support ties its elements together"
    try:
        with untraced():
            family = univariate_base("", dist)
            family.log_cdf(family._feasible_value())
    except NotImplementedError:
        return f"its support cuts a {type(dist).__name__}, which has no tails"
    return None
