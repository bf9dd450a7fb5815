"""Reads new rows with the codes, indices and constants that a fit was made with."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from cobnut.compiler.graph import same_bits
from cobnut.model.data import ROWS, Data, dimension_labels, labels_in_use, read_entry
from cobnut.model.data_values import Values, brief
from cobnut.model.running import BoundModel, ModelFunction
from cobnut.prediction.replay import WithoutOutcomes
from cobnut.results import Fit


def bind(model: ModelFunction, fit: Fit, data: Any, new_levels: str | None) -> BoundModel:
    """With `new_levels=None` nothing may be new, or absent."""
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is {fit!r:.60}. Give what cn.sample returned, or cn.load(path).")
    inputs = fit._inputs
    dtype = next((fit[name].dtype for name in fit if fit[name].is_floating_point()), torch.float64)
    data = _training_data(fit) if data is None else _aligned(fit, Data(data), new_levels)
    frozen = inputs.numbers | {name: _arrays(fit)[key] for name, key in inputs.constants.items()} if inputs else {}
    if new_levels is None:
        return BoundModel(model, data, dtype, frozen)
    return WithoutOutcomes(model, data, dtype, frozen, inputs.outcomes if inputs else None)


def is_training_data(bound: BoundModel, fit: Fit) -> bool:
    arrays = _arrays(fit)
    entries = {name: torch.as_tensor(each.value) for name, each in bound.entries.items() if each.value is not None}
    if not fit._inputs or entries.keys() != arrays.keys() & set(fit._inputs.entries):
        return False
    return all(same_bits(value, arrays[name]) for name, value in entries.items())


def _arrays(fit: Fit) -> dict[str, torch.Tensor]:
    return fit._groups["constant_data"].draws if "constant_data" in fit._groups else {}


def _training_data(fit: Fit) -> Data:
    if not fit._inputs:
        return Data(None, coords=fit.coords)
    entries: dict[str, Any] = {name: _arrays(fit).get(name) for name in fit._inputs.entries}
    entries |= {name: Values(np.asarray(entries[name]), levels) for name, levels in fit._inputs.levels.items()}
    factors = {dim: dim.removesuffix(ROWS) for dim in fit.coords if dim.endswith(ROWS)}
    rows = {dim: factor for dim, factor in factors.items() if factor != dim and factor in fit.coords}
    # A column that only labels an observation's rows is no argument of the model, but its labels were kept.
    entries = {factor: np.array(fit.coords[dim], dtype=object) for dim, factor in rows.items()} | entries
    coords = {dim: labels for dim, labels in fit.coords.items() if dim not in rows}
    return Data(entries, factors=rows.values(), coords=coords)


def _aligned(fit: Fit, data: Data, new_levels: str | None) -> Data:
    """The labels of rows are the new data's own. Those of factors and of parameters' axes start as the fit's."""
    inputs = fit._inputs
    levels = inputs.levels if inputs else {}
    data = Data(
        data,
        factors=_present(data, levels),
        one_based=_present(data, inputs.one_based if inputs else ()),
    )
    for name in inputs.entries if inputs else ():
        if name not in levels and (entry := read_entry(data, name, torch.float64)) and entry.is_codes:
            raise ValueError(
                f"{name!r} holds the labels {brief(dimension_labels(data, name) or [])}, but held numbers when the "
                "model was fitted. Give numbers."
            )
    sized = {dim: labels for dim, labels in fit.coords.items() if not inputs or dim in inputs.parameter_dims}
    return Data(data, coords={dim: _extended(data, dim, old, new_levels) for dim, old in (sized | levels).items()})


def _present(data: Data, names: Iterable[str]) -> list[str]:
    return [name for name in names if (match := data._match(name, data._entries)) and data._entries[match] is not None]


def _extended(data: Data, dim: str, old: list[Any], new_levels: str | None) -> list[Any]:
    if (used := labels_in_use(data, dim)) is not None:
        known = {*old, *map(str, old)}  # As in `reorder`, a label also matches its spelling.
        unseen = [label for label in used if label not in known and str(label) not in known]
    else:  # The data index this dimension by number, so its labels can only grow at the end.
        given = dimension_labels(data, dim) or old
        if given[: len(old)] != old:
            raise ValueError(
                f"coords[{dim!r}] is {brief(given)}, but was {brief(old)} when the model was fitted. "
                "Start it with those, or leave it out."
            )
        unseen = given[len(old) :]
    if unseen and new_levels != "sample":
        remedy = 'pass new_levels="sample" to draw such groups from their prior' if new_levels else "leave out its rows"
        raise ValueError(
            f"{dim!r} has {brief(unseen)}, which the fit has not seen; it knows {brief(old)}. "
            f"Correct the spelling, or {remedy}."
        )
    return [*old, *unseen]
