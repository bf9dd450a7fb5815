"""How one run of a model used its data. A fit keeps this, and so it holds nothing of the graph."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cobnut._model.checks.validity import along
from cobnut._model.origins import data_names
from cobnut._model.run import Observation, Run, Variable


class DataUsage(NamedTuple):
    observed: dict[str, Variable]  # The observed values that depend on no parameter. A masked row is NaN.
    outcomes: list[str]  # The entries of the data from which any observed value is computed.
    constants: dict[str, Tensor | float]
    parameters: list[str]
    parameter_dims: list[str]


def data_usage(run: Run) -> DataUsage:
    fixed = {name: each for name, each in run.observations.items() if not run.tracer.is_traced(each.value)}
    outcomes = {name for each in run.observations.values() for name in data_names(run.tracer, each.value)}
    observed = {name: Variable(_observed_values(run, each), each.dims) for name, each in fixed.items()}
    dims = {dim for name in run.free_shapes for dim in run.variables[name].dims if dim is not None}
    return DataUsage(observed, sorted(outcomes), run.constants, list(run.free_shapes), sorted(dims))


def as_counts(values: Tensor) -> Tensor:
    """Integers if every value is one, since ArviZ tells a discrete outcome by its type."""
    return values.long() if ((values == values.round()) & (values.abs() < 2**63)).all() else values


def _observed_values(run: Run, observation: Observation) -> Tensor:
    value, mask = observation.value.detach(), observation.mask
    if mask is not None and not run.tracer.is_traced(mask):
        value = torch.where(along(mask, value), value, math.nan)
    return as_counts(value) if observation.is_discrete else value
