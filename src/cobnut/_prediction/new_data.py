"""Reads new rows as a fit's own were read: with the same options, types, codes and constants."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import same_bits
from cobnut._data.csv_cells import TextColumn
from cobnut._data.data import ROWS, Data, Entry, dimension_labels, entry_names, find_entry, listed_labels, raw_entry
from cobnut._data.data_values import Values, brief
from cobnut._data.rereading import as_new_rows, refuse_blank_marker, with_entries
from cobnut._model.outcomes import class_labels
from cobnut._model.running import BoundModel, ModelFunction
from cobnut._prediction.new_labels import as_fitted_labels, extended_labels
from cobnut._prediction.replay.dry_run import DryRun
from cobnut._prediction.replay.replay import WithoutOutcomes
from cobnut._results.fit import Fit, constant_data, contents_of, inputs_of
from cobnut._results.inputs import Inputs


def bind(model: ModelFunction, fit: Fit, data: Any, new_levels: str | None) -> BoundModel:
    """The model on `data`, or on the fit's if that is None. With `new_levels=None` nothing may be new or absent."""
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is {fit!r:.60}. Give what cn.sample returned, or cn.load(path).")
    inputs = inputs_of(fit)
    if not inputs and set(contents_of(fit).homes.values()) - {"posterior"}:
        raise ValueError("fit holds predictions or likelihoods. Give the fit that they were made from.")
    dtype = next((fit[name].dtype for name in fit if fit[name].is_floating_point()), torch.float64)
    only_compared = functools.cache(lambda: _only_compared(model, fit))  # Needed only if a label is new.
    rows = training_data(fit) if data is None else _aligned(fit, Data(data), new_levels, only_compared)
    frozen = (
        inputs.numbers | {name: constant_data(fit)[key] for name, key in inputs.constants.items()} if inputs else {}
    )
    if new_levels is None:
        bound = BoundModel(model, rows, dtype, frozen)
    else:
        bound = WithoutOutcomes(model, rows, dtype, frozen, inputs.outcomes if inputs else None)
    if data is not None and entry_names(rows) and not bound.entries:
        raise ValueError(f"The model takes none of the data's {brief(entry_names(rows))}. Make them its arguments.")
    if data is not None and inputs:
        _match_entries(bound, fit, inputs)
    return bound


def training_data(fit: Fit) -> Data:
    """The data of the fit, rebuilt from the arrays and labels that it holds."""
    if not (inputs := inputs_of(fit)):
        return Data(None, coords=fit.coords)
    entries: dict[str, Any] = {name: constant_data(fit).get(name) for name in inputs.entries}
    entries |= {name: Values(np.asarray(entries[name]), levels) for name, levels in inputs.levels.items()}
    factors = {dim: dim.removesuffix(ROWS) for dim in fit.coords if dim.endswith(ROWS)}
    rows = {dim: factor for dim, factor in factors.items() if factor != dim and factor in fit.coords}
    # A column that only labels an observation's rows is no argument of the model, but its labels were kept.
    entries = {factor: np.array(fit.coords[dim], dtype=object) for dim, factor in rows.items()} | entries
    coords = {dim: labels for dim, labels in fit.coords.items() if dim not in rows}
    return Data(entries, factors=rows.values(), coords=coords)


def _only_compared(model: ModelFunction, fit: Fit) -> set[str]:
    """The factors that the model compares with some of their labels, and that neither index nor size anything."""
    if not (inputs := inputs_of(fit)):
        return set()
    try:
        fitted = bind(model, fit, None, None)
    except ValueError:  # It is not the fitted model, which a later check reports.
        return set()
    with warnings.catch_warnings(action="ignore"):
        codes = DryRun(fitted).run.codes
    # A loop over all the codes serves as an index.
    by_code = {name for name, seen in codes.compared_codes.items() if len(seen) < len(inputs.levels.get(name, ()))}
    return (codes.compared | by_code) - {name for name, _ in codes.indexed} - set(inputs.parameter_dims)


def _aligned(fit: Fit, data: Data, new_levels: str | None, only_compared: Callable[[], set[str]]) -> Data:
    """`data`, with the fit's levels first in each factor and parameter's axis. Rows keep their own labels."""
    if not (inputs := inputs_of(fit)):
        return Data(data, coords=extended_labels(data, fit.coords, new_levels, only_compared))
    data = as_new_rows(data, inputs.spelling, _present(data, inputs.one_based).values())
    factors = _present(data, inputs.levels)
    for name, column in factors.items():
        refuse_blank_marker(data, column, inputs.levels[name])
    data = with_entries(
        data,
        {
            column: as_fitted_labels(cells, column, inputs.levels[name])
            for name, column in factors.items()
            if isinstance(cells := raw_entry(data, column), TextColumn)
        },
    )
    data = Data(data, factors=factors)
    sized = {dim: labels for dim, labels in fit.coords.items() if dim in inputs.parameter_dims}
    # A fit that saw only "yes" knows what "no" is.
    answers = {
        name: list(dict.fromkeys([*labels, *class_labels(name, labels, inputs.numbers)]))
        for name, labels in inputs.levels.items()
        if name in inputs.outcomes and len(labels) == 1
    }
    return Data(data, coords=extended_labels(data, sized | inputs.levels | answers, new_levels, only_compared))


def _present(data: Data, names: Iterable[str]) -> dict[str, str]:
    columns = {name: find_entry(data, name) for name in names}
    return {name: column for name, column in columns.items() if column and raw_entry(data, column) is not None}


def _match_entries(bound: BoundModel, fit: Fit, inputs: Inputs) -> None:
    """Gives each new entry the columns, type and order of levels that it had in the fit."""
    for name, old in ((name, old) for name, old in constant_data(fit).items() if name in inputs.entries):
        entry = bound.entries.get(name)
        if not entry and name not in inputs.outcomes and name in bound.arguments:
            raise ValueError(f"The model was fitted with {name!r}, which the new data lack. Add it.")
        if entry and entry.columns and name in (inputs.columns or {}):
            entry = bound.entries[name] = _by_column_name(name, entry, (inputs.columns or {})[name])
        if entry and entry.value is not None and name not in inputs.levels:
            bound.entries[name] = _in_fitted_type(bound, name, entry, old)
            bound.entries[name] = _in_order_of_levels(bound, fit, inputs, name, old)


def _by_column_name(name: str, entry: Entry, columns: list[str]) -> Entry:
    """The matrix with its columns in the fitted order."""
    given, numbered = list(entry.columns or ()), list(map(str, range(len(columns))))
    if given == columns or (len(given) == len(columns) and numbered in (given, columns)):  # Numbers are no names.
        return entry
    if sorted(given) != sorted(columns) or len(set(given)) < len(given):
        lacking, extra = (
            [each for each in columns if each not in given],
            [each for each in given if each not in columns],
        )
        cause = f"lacks {brief(lacking)}" if lacking else f"also has {brief(extra)}" if extra else "repeats a name"
        raise ValueError(
            f"{name!r} was fitted with the columns {brief(columns)}, and now {cause}. Give it just those, in any order."
        )
    value = torch.as_tensor(entry.value)[..., list(map(given.index, columns))]
    return dataclasses.replace(entry, value=value, columns=tuple(columns))


def _in_fitted_type(bound: BoundModel, name: str, entry: Entry, old: Tensor) -> Entry:
    """The entry in its fitted type. A few new rows may happen to be whole numbers, or spell truth as 0 and 1."""
    if entry.is_codes:
        labels = brief(dimension_labels(bound.data, name) or [])
        raise ValueError(
            f"{name!r} holds the labels {labels}, but held numbers when the model was fitted. Give numbers."
        )
    new = torch.as_tensor(entry.value)
    if old.is_floating_point() or (new.to(old.dtype) == new).all():
        new = new.to(old.dtype)
    elif old.dtype == torch.bool and not new.isnan().any():
        raise ValueError(f"{name!r} was true or false when the model was fitted. Give those, or 1 and 0.")
    return dataclasses.replace(entry, value=new if new.dim() or new.is_floating_point() else new.item())  # type: ignore[arg-type]


def _in_order_of_levels(bound: BoundModel, fit: Fit, inputs: Inputs, name: str, old: Tensor) -> Entry:
    """Reorders an array that has a value for each level. New levels are coded last, but may be listed in order."""
    entry, data = bound.entries[name], bound.data
    new = torch.as_tensor(entry.value)
    for dim, before in fit.coords.items() if name not in inputs.outcomes else ():
        now = listed_labels(data, dim)
        if now is None or len(now) == len(before):
            continue
        if (old.shape, new.shape) != tuple((len(n), *old.shape[1:]) for n in (before, now)):
            continue
        codes = (constant_data(fit).get(dim), bound.entries[dim].value if dim in bound.entries else None)
        is_a_column = [getattr(each, "shape", None) for each in codes] == [old.shape[:1], new.shape[:1]]
        if is_a_column or same_bits(new[: len(old)].to(old.dtype), old):
            continue
        positions = {
            label: position
            for position, label in enumerate(sorted(now, key=lambda each: (isinstance(each, str), each)))
        }
        by_label = new[[positions[label] for label in now]]
        if same_bits(by_label[: len(old)].to(old.dtype), old):
            return dataclasses.replace(entry, value=by_label)
        if list(positions) != now or torch.isin(old, new).all():
            raise ValueError(
                f"{name!r} has a value for each {dim!r}, but does not start with the fitted ones, so its order is "
                f"unknown. List them as {brief(now)}. To change the fitted values too, give it as a column of the rows."
            )
    return entry
