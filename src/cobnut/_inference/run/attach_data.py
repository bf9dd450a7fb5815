"""Attaches to a fit's contents the data that it was made from, so that it can predict and be plotted alone."""

import dataclasses

import torch

from cobnut._data.data import dimension_labels
from cobnut._data.rereading import spelling_of
from cobnut._density.identity import rough_sums
from cobnut._density.traced import TracedModel
from cobnut._model.data_usage import DataUsage
from cobnut._model.running import BoundModel
from cobnut._model.terms import term_key
from cobnut._results.contents import Contents
from cobnut._results.inputs import Inputs, sum_of_first_draws
from cobnut._results.posterior import Posterior


def term_sums(traced: TracedModel) -> dict[str, float]:
    """Enough to tell that another model has been given in the place of this one."""
    sums: dict[str, float] = {}
    for term in traced.terms:
        key = term_key(term.kind, term.site)
        sums[key] = sums.get(key, 0.0) + rough_sums(term.value)[0]
    return sums


def attach_data(contents: Contents, bound: BoundModel, usage: DataUsage, traced: TracedModel | None = None) -> Contents:
    """`contents` with the data. Given `traced`, they also get the sums by which another model is told from this one."""
    groups, inputs = data_groups(bound, usage, contents.coords)
    sums = term_sums(traced) if traced else {}
    inputs = dataclasses.replace(inputs, sums=sums, first_draws=sum_of_first_draws(contents.draws))
    return dataclasses.replace(contents, groups={**contents.groups, **groups}, inputs=inputs)


def data_groups(bound: BoundModel, usage: DataUsage, coords: dict[str, list]) -> tuple[dict[str, Posterior], Inputs]:
    """ArviZ's `observed_data` and `constant_data`, and what else is needed to read the latter as a model's data."""
    entries, constants, numbers = bound.entries, {}, {}
    arrays = {name: torch.as_tensor(entry.value) for name, entry in entries.items() if entry.value is not None}
    for name, value in usage.constants.items():
        if not isinstance(value, torch.Tensor):
            numbers[name] = value
            continue
        constants[name] = name
        while constants[name] in entries.keys() | arrays.keys():
            constants[name] += "_"
        arrays[constants[name]] = value
    levels = {name: dimension_labels(bound.data, name) or [] for name, entry in entries.items() if entry.is_codes}
    one_based = [name for name, entry in entries.items() if entry.one_based]
    spelling = spelling_of(bound.data)
    groups = {
        "observed_data": Posterior(
            {name: each.value for name, each in usage.observed.items()},
            {name: each.dims for name, each in usage.observed.items()},
            coords,
            lead=0,
        ),
        "constant_data": Posterior(arrays, {}, {}, lead=0),
    }
    inputs = Inputs(
        list(entries),
        levels,
        one_based,
        usage.outcomes,
        spelling,
        usage.parameters,
        usage.parameter_dims,
        {},
        constants,
        numbers,
        {name: list(entry.columns) for name, entry in entries.items() if entry.columns},
    )
    return {name: group for name, group in groups.items() if group.draws}, inputs
